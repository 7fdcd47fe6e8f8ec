"""The captions of the current photo: the original's, HIME's as published, one more edit's, and a decoder's."""

from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise
from re import finditer
from typing import NamedTuple, Self

from hime_core.common.errors import HimeError
from hime_core.engine.arms import Arm
from hime_core.engine.values import Decoding, check_prompt
from hime_core.judging.checker import shipped_calibration
from hime_core.judging.verdicts import Caption
from hime_core.methods import METHODS, PAPER, label
from hime_core.objects.vocabulary import Mention
from hime_core.workflows.compare import Comparison, PhotoCache
from hime_ui.page import examples
from hime_ui.page.choices import DECODED, PUBLISHED
from hime_ui.page.decoding import Decoded
from hime_ui.page.photo import Photo
from hime_ui.page.session import Session, Task
from hime_ui.page.studio import Editing

_SHORTEST_MATCH = 3  # words


@dataclass(frozen=True)
class Captioning(Task):
    title, kept = "Comparing captions", 4

    photo: Photo
    model: str
    editings: tuple[Editing, ...]
    decoded: Decoded | None
    decoding: Decoding

    @classmethod
    def of(cls, session: Session) -> Self:
        editings, model = tuple(map(session.editing, session.shown_slots)), session.choices.model
        if (photo := session.photo) is None:
            raise HimeError("Upload or paste a photo in the Compare tab, or pick an example.")
        check_prompt(session.choices.prompt)
        if model not in photo.caches and session.studio.pool.loading.is_usual:
            photo.caches[model] = examples.stored_cache(photo.path, session.profile) or PhotoCache()
        photo.judge_by(model, shipped_calibration(session.profile.model) or session.profile.provenance.marks)
        return cls(photo, model, editings, Decoded.of(session), session.decoding)

    @property
    def arms(self) -> list[Arm]:
        return [own.arm for own in (*self.editings, self.decoded) if own]

    def known(self) -> list[str] | None:
        cache = self.photo.caches.get(self.model, PhotoCache())
        return cache.texts(self.arms, self.decoding)

    def run(self, session: Session) -> None:
        """The photo keeps the captions, each under its own edit, so that a slider move writes only one."""
        self.photo.compare(session.studio.pool, self.model, self.arms, self.decoding)


class Column(NamedTuple):
    slot: str | None  # None for the original
    title: str
    setting: str
    caption: Caption
    summary: dict[str, list[str]] | None  # None until all captions are written and judged


def columns(session: Session) -> list[Column]:
    """As far as they are written. There are none if the choices make no comparison."""
    if (task := (outcome := session.outcome(Captioning)).task) is None:
        return []
    written = task.photo.written(task.model, task.arms, task.decoding)
    growing = outcome.so_far or [""] * len(written)
    texts = [done.text if done else text for done, text in zip(written, growing, strict=True)]
    marked = task.photo.marked(task.model, texts, session.choices.present, session.choices.absent)
    captions = marked.with_cuts([bool(done and done.stop == "limit") for done in written]).captions
    heads: list[tuple[str | None, str, str]] = [(None, "Original model", "no edit")]
    heads += [(slot, slot_title(session, slot), label(session.editing(slot).setting)) for slot in session.shown_slots]
    heads += [(DECODED, task.decoded.title, task.decoded.arm.name)] if task.decoded else []
    return [
        Column(*head, caption, Comparison((captions[0], caption)).summary() if outcome.result else None)
        for head, caption in zip(heads, captions, strict=True)
    ]


def slot_title(session: Session, slot: str) -> str:
    if slot == PUBLISHED:
        moved = session.editing(slot).setting != session.starting_setting(slot)
        return "HIME, with your setting" if moved else "HIME as published"
    if slot == PAPER:
        return f"{PAPER} (tuned)" if PAPER in session.profile.provenance.tuned else f"{PAPER} (a second setting)"
    return METHODS[slot].title


def pieces(caption: Caption, other: str) -> list[tuple[str, Mention | None, bool]]:
    """The text in pieces, each with its mention, and with whether `other` has the same words there."""
    own, theirs = (list(finditer(r"\S+\s*", text)) for text in (caption.text, other))
    matcher = SequenceMatcher(None, [w[0].strip() for w in own], [w[0].strip() for w in theirs], autojunk=False)
    same = [(own[a].start(), own[a + n - 1].end()) for a, _, n in matcher.get_matching_blocks() if n >= _SHORTEST_MATCH]
    found, start = [], 0
    for text, mention in caption.pieces():
        end = start + len(text)
        cuts = [start, *sorted({edge for span in same for edge in span if start < edge < end and not mention}), end]
        for low, high in pairwise(cuts):
            found.append((caption.text[low:high], mention, any(a <= low < b for a, b in same)))
        start = end
    return found
