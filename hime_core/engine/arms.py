"""An arm is one way to answer: the original model, an edit, a decoder, or an edit with a decoder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from hime_core.common.keys import work_key
from hime_core.common.progress import portion
from hime_core.editing.edit import Edit
from hime_core.engine.values import Generation, PhotoPrompt

if TYPE_CHECKING:
    from hime_core.engine.vlm import VLM


class Decoder(Protocol):
    """A way to choose tokens other than greedy or beam search. As a dataclass, its fields are its parameters.

    The command line fills a field with `repr=False` from the profile's provenance, which must have one of that name.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def generate(
        self, vlm: "VLM", prompts: Sequence[PhotoPrompt], edit: Edit | None, max_new_tokens: int, num_beams: int
    ) -> list[Generation]: ...


@dataclass(frozen=True, eq=False)
class Arm:
    name: str
    edit: Edit | None = None
    decoder: Decoder | None = None

    @classmethod
    def of(cls, arm: "Arm | Edit") -> "Arm":
        return arm if isinstance(arm, Arm) else cls(arm.label, arm)

    @property
    def digest(self) -> str:
        """Equal for arms that answer alike, so an edit of strength 0 has the original's."""
        edit = (self.edit and self.edit.digest) or Edit.digest_of({})
        return work_key(edit=edit, kind=type(self.decoder).__name__, decoder=self.decoder) if self.decoder else edit


ORIGINAL = Arm("original")
_TOKENS_A_LOOK = 150  # that a batch writes in about the time that the vision tower takes


def answer(
    vlm: "VLM", prompts: Sequence[PhotoPrompt], arms: Sequence[Arm], max_new_tokens: int, num_beams: int
) -> Iterator[list[Generation]]:
    """The answers to all the prompts under one arm after another."""
    looking = _TOKENS_A_LOOK / (_TOKENS_A_LOOK + len(arms) * max_new_tokens)
    with portion(looking):
        queries = vlm.encode_all(prompts)
    for decoder, group in groupby(arms, lambda arm: arm.decoder):
        edits = [arm.edit for arm in group]
        if decoder is None:
            written = vlm.answer(queries, edits, max_new_tokens, num_beams)
        else:
            written = (decoder.generate(vlm, prompts, edit, max_new_tokens, num_beams) for edit in edits)
        for _ in edits:
            with portion((1 - looking) / len(arms)):
                answers = next(written)
            yield answers
