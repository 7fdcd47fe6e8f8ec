"""One photo captioned by the original and the edited model, with each mention judged."""

from collections.abc import Callable
from dataclasses import dataclass

from hime_core import defaults
from hime_core.data.images import ImageLike
from hime_core.editing.edit import Edit
from hime_core.models.vlm import VLM
from hime_core.objects.verdicts import Caption, Judge
from hime_core.objects.vocabulary import Vocabulary, coco_vocabulary


@dataclass(frozen=True)
class Comparison:
    original: Caption
    edited: Caption

    @classmethod
    def of(cls, original: str, edited: str, judge: Judge, vocabulary: Vocabulary | None = None) -> "Comparison":
        return cls(*(Caption.of(text, judge, vocabulary or coco_vocabulary()) for text in (original, edited)))

    def dropped(self, verdict: str) -> list[str]:
        """Objects with this verdict that only the original names."""
        return sorted(self.original.named(verdict) - self.edited.named(verdict))

    def added(self, verdict: str) -> list[str]:
        """Objects with this verdict that only the edited caption names."""
        return sorted(self.edited.named(verdict) - self.original.named(verdict))


class CaptionMemo:
    """The captions of one photo under one prompt and decoding. None is generated twice.

    Edits with equal matrices share an entry, so strength 0 is the original's very caption in any dtype.
    """

    def __init__(self, image: ImageLike, prompt: str, max_new_tokens: int, num_beams: int) -> None:
        self._image, self._prompt, self._decoding = image, prompt, (max_new_tokens, num_beams)
        self._texts: dict[str | None, str] = {}

    def captions(
        self, vlm: VLM, edits: list[Edit | None], on_text: Callable[[list[str]], None] | None = None
    ) -> list[str]:
        """One caption an edit. Those not yet known decode together, in one batch."""
        keys = [edit.digest if edit and edit.factors else None for edit in edits]
        new = {key: edit for key, edit in zip(keys, edits, strict=True) if key not in self._texts}

        def report(texts: list[str]) -> None:
            if on_text:
                so_far = self._texts | dict(zip(new, texts, strict=True))
                on_text([so_far[key] for key in keys])

        if new:
            report([""] * len(new))
            queries = [vlm.encode(self._image, self._prompt)] * len(new)
            self._texts |= zip(new, vlm.generate(queries, list(new.values()), *self._decoding, report), strict=True)
        return [self._texts[key] for key in keys]


def compare(
    vlm: VLM,
    image: ImageLike,
    edit: Edit,
    judge: Judge,
    prompt: str = defaults.PROMPT,
    *,
    max_new_tokens: int = defaults.NEW_TOKENS,
    num_beams: int = 1,
) -> Comparison:
    """`judge` is `Detector().detect(image).verdict`, or any function from a category to its verdict."""
    original, edited = CaptionMemo(image, prompt, max_new_tokens, num_beams).captions(vlm, [None, edit])
    return Comparison.of(original, edited, judge)
