"""The panel that a click on a marked word opens."""

from dataclasses import dataclass
from typing import Any, Self

from hime_core.common.errors import HimeError
from hime_core.objects.vocabulary import Mention
from hime_ui.layer_plot import word_plot
from hime_ui.markup import page_parts, thumbnail
from hime_ui.page.captions import Captioning, columns, slot_title
from hime_ui.page.choices import DECODED, Word
from hime_ui.page.photo import Photo
from hime_ui.page.session import Outcome, Session, Task
from hime_ui.page.studio import Editing
from hime_ui.page.widgets import panel
from hime_ui.page.wiring import Lazy, View, Wiring


@dataclass(frozen=True)
class Explaining(Task):
    title, kept = "Explaining a word", 8

    photo: Photo
    editing: Editing
    prompt: str
    word: Word

    @classmethod
    def of(cls, session: Session) -> Self:
        """Raises HimeError unless the word is in a finished caption."""
        word, captioning = session.choices.word, session.outcome(Captioning)
        texts = dict(zip([None, *session.shown_slots, DECODED], captioning.result or (), strict=False))
        if word is None or texts.get(word.slot) != word.text:
            raise HimeError("No word of these captions is chosen.")
        return cls(captioning.task.photo, session.editing(_edit_slot(session, word)), session.choices.prompt, word)

    def run(self, session: Session) -> Any:
        picture, (_, text, start, end) = self.photo.picture, self.word
        return session.studio.pool.explain(
            self.editing.model, picture, text, (start, end), self.editing.edit, self.prompt
        )


class Why:
    def __init__(self, wiring: Wiring) -> None:
        self._panel = panel("why")
        wiring.automatic.append(Explaining)
        wiring.commands["word"] = choose_word

    def view(self, session: Session) -> View:
        if (task := (outcome := session.outcome(Explaining)).task) is None:
            return {self._panel: ""}
        mention = _mention(session, task.word.slot, task.word.start)
        return {self._panel: Lazy(_draw, outcome, mention, slot_title(session, _edit_slot(session, task.word)))}


def choose_word(session: Session, place: Any) -> None:
    """`place` is the number of a caption and where the mention starts, such as "0 57". Any other closes the panel."""
    words = {
        f"{number} {mention.start}": Word(column.slot, column.caption.text, mention.start, mention.end)
        for number, column in enumerate(columns(session))
        for mention in column.caption.mentions
    }
    session.choose(word=words.get(str(place)))
    if (outcome := session.outcome(Explaining)).task and outcome.error:
        session.start(Explaining)


def _edit_slot(session: Session, word: Word) -> str:
    """A word of the original's or a decoder's caption is explained under the edit that the sliders act on."""
    return word.slot if word.slot and word.slot != DECODED else session.slot


def _mention(session: Session, slot: str | None, start: int) -> Mention | None:
    mentions = (mention for column in columns(session) if column.slot == slot for mention in column.caption.mentions)
    return next((mention for mention in mentions if mention.start == start), None)


def _draw(outcome: Outcome, mention: Mention | None, edit_title: str) -> str:
    found, (_, text, start, end), editing = outcome.result or outcome.so_far, outcome.task.word, outcome.task.editing
    picture = thumbnail(outcome.task.photo.picture, 420) if found else ""
    plot = outcome.result and word_plot(editing.profile, editing.setting, found.layers, edit_title)
    return page_parts.why(text[start:end], mention, found, picture, plot, edit_title, outcome.error)
