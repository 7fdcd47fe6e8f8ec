"""One photo captioned by the original and the edited model, with each mention judged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from hime_core.common import defaults
from hime_core.common.progress import announce, relaying
from hime_core.data.images import ImageLike
from hime_core.editing.edit import Edit
from hime_core.judging.detection import Detection
from hime_core.judging.opinions import with_second_opinions
from hime_core.judging.verdicts import Caption, Verifier
from hime_core.objects.vocabulary import Vocabulary, coco_vocabulary

if TYPE_CHECKING:
    from hime_core.engine.vlm import VLM


@dataclass(frozen=True)
class Comparison:
    original: Caption
    edited: Caption

    @classmethod
    def of(cls, original: str, edited: str, verifier: Verifier, vocabulary: Vocabulary | None = None) -> "Comparison":
        return cls(*(Caption.of(text, verifier, vocabulary or coco_vocabulary()) for text in (original, edited)))

    def document(self) -> dict[str, Any]:
        return {"original": self.original.model_dump(), "edited": self.edited.model_dump()}

    def dropped(self, verdict: str) -> list[str]:
        """Objects with this verdict that only the original names."""
        return sorted(self.original.named(verdict) - self.edited.named(verdict))

    def added(self, verdict: str) -> list[str]:
        """Objects with this verdict that only the edited caption names."""
        return sorted(self.edited.named(verdict) - self.original.named(verdict))


class Decoding(NamedTuple):
    prompt: str = defaults.PROMPT
    max_new_tokens: int = defaults.NEW_TOKENS
    num_beams: int = 1


def write_captions(
    vlm: "VLM", image: ImageLike, decoding: Decoding, edits: list[Edit | None], drafts: Sequence[str] = ()
) -> list[str]:
    """One photo's caption under each edit, decoded together and announced as they grow.

    `drafts` are texts that the captions may well repeat. They save time and change nothing.
    """
    announce("Captioning", [""] * len(edits))
    queries = [vlm.encode(image, decoding.prompt)] * len(edits)
    return vlm.generate(queries, edits, *decoding[1:], partial(announce, "Captioning"), drafts)


_DRAFTS = 12
Writer = Callable[[list[Edit | None], list[str]], list[str]]  # from edits and drafts to captions


class CaptionMemo:
    """The captions of one photo under one model and decoding. None is generated twice.

    Edits with equal matrices share an entry, so strength 0 is the original's very caption in any dtype.
    """

    def __init__(self) -> None:
        self._texts: dict[str | None, str] = {}

    def __len__(self) -> int:
        return len(self._texts)

    def known(self, edits: Sequence[Edit | None]) -> list[str] | None:
        """One caption an edit, if all have been written."""
        return None if self._missing(edits) else [self._texts[_key(edit)] for edit in edits]

    def captions(self, edits: Sequence[Edit | None], write: Writer) -> list[str]:
        """One caption an edit. While some are being written, all of them are announced as far as they go."""
        keys, new = [_key(edit) for edit in edits], self._missing(edits)

        def everything(texts: list[str]) -> list[str]:
            so_far = self._texts | dict(zip(map(_key, new), texts, strict=True))
            return [so_far[key] for key in keys]

        if new:
            with relaying(everything):
                written = write(new, list(self._texts.values())[-_DRAFTS:])
            self._texts |= dict(zip(map(_key, new), written, strict=True))
        return [self._texts[key] for key in keys]

    def _missing(self, edits: Sequence[Edit | None]) -> list[Edit | None]:
        return list({_key(edit): edit for edit in edits if _key(edit) not in self._texts}.values())


def _key(edit: Edit | None) -> str | None:
    return edit.digest if edit and edit.factors else None


def compare(
    vlm: "VLM",
    image: ImageLike,
    edit: Edit,
    verifier: Detection | Verifier,
    prompt: str = defaults.PROMPT,
    *,
    max_new_tokens: int = defaults.NEW_TOKENS,
    num_beams: int = 1,
) -> Comparison:
    """`verifier` is `Detector().detect(image)`, or any function from a category to its verdict."""
    write = partial(write_captions, vlm, image, Decoding(prompt, max_new_tokens, num_beams))
    original, edited = CaptionMemo().captions([None, edit], write)
    if isinstance(verifier, Detection):
        verifier = with_second_opinions(verifier, vlm, image, [original, edited]).verdict
    return Comparison.of(original, edited, verifier)
