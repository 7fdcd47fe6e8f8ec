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

    `Profile.arm` fills a field with `repr=False` from the profile's provenance, which must have one of that name.
    A decoder may also have `traits`, and a method `prepare(vlm)`, which `Arm.prepare` calls before any work.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def generate(
        self, vlm: "VLM", prompts: Sequence[PhotoPrompt], edit: Edit | None, max_new_tokens: int, num_beams: int
    ) -> list[Generation]: ...


@dataclass(frozen=True)
class Traits:
    """What a decoder may say of itself, as its class attribute `traits`."""

    title: str = ""  # in tables, where it is not the decoder's name
    description: str = ""
    adapted: bool = False  # whether it departs from its paper
    beams: int | None = None  # that it needs by default
    captions_only: bool = False  # whether it leaves an answer of yes or no alone
    alternatives: tuple[str, ...] = ()  # the parameters that tuning tries, such as "alpha=0.5"


def traits_of(decoder: object) -> Traits:
    return getattr(decoder, "traits", Traits())


@dataclass(frozen=True, eq=False)
class Arm:
    name: str
    edit: Edit | None = None
    decoder: Decoder | None = None
    beams: int | None = None  # its own, which take the place of those that a run or a comparison is given

    @classmethod
    def of(cls, arm: "Arm | Edit") -> "Arm":
        return arm if isinstance(arm, Arm) else cls(arm.label, arm)

    @property
    def digest(self) -> str:
        """Equal for arms that answer alike, so an edit of strength 0 has the original's."""
        key = (self.edit and self.edit.digest) or Edit.digest_of({})
        if self.decoder:
            key = work_key(edit=key, kind=type(self.decoder).__name__, decoder=self.decoder)
        return work_key(arm=key, beams=self.beams) if self.beams else key

    def prepare(self, vlm: "VLM") -> None:
        """Load the other models that it needs, and raise HimeError if it cannot run on this one."""
        if self.edit:
            self.edit.model.require_same(vlm.identity)
        if prepare := getattr(self.decoder, "prepare", None):
            prepare(vlm)


ORIGINAL = Arm("original")
_TOKENS_A_LOOK = 150  # that a batch writes in about the time that the vision tower takes


def original_with(beams: int) -> Arm:
    return Arm(f"{ORIGINAL.name} beams={beams}", beams=beams)


def answer(
    vlm: "VLM", prompts: Sequence[PhotoPrompt], arms: Sequence[Arm], max_new_tokens: int, num_beams: int
) -> Iterator[list[Generation]]:
    """The answers to all the prompts under one arm after another."""
    looking = _TOKENS_A_LOOK / (_TOKENS_A_LOOK + len(arms) * max_new_tokens)
    with portion(looking):
        queries = vlm.encode_all(prompts)
    for (decoder, beams), group in groupby(arms, lambda arm: (arm.decoder, arm.beams or num_beams)):
        edits = [arm.edit for arm in group]
        if decoder is None:
            written = vlm.answer(queries, edits, max_new_tokens, beams)
        else:
            written = (decoder.generate(vlm, prompts, edit, max_new_tokens, beams) for edit in edits)
        for _ in edits:
            with portion((1 - looking) / len(arms)):
                answers = next(written)
            yield answers
