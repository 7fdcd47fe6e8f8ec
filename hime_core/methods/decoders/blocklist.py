"""`blocklist`, a control: it lowers the words that the model most often invents, whatever the photo shows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from hime_core.common.errors import HimeError
from hime_core.editing.edit import Edit
from hime_core.engine.arms import Traits
from hime_core.engine.values import Generation, PhotoPrompt
from hime_core.objects.english import plural

if TYPE_CHECKING:
    from hime_core.engine.vlm import VLM


@dataclass(frozen=True)
class Blocklist:
    traits: ClassVar = Traits(
        "blocklist (ours)",
        "lowers the words that the model invents most often, whatever the photo shows",
        alternatives=("strength=1", "strength=4"),
    )

    strength: Annotated[float, Field(ge=0, le=100)] = 2.0  # what is taken off a word's logit
    words: Annotated[int, Field(ge=1)] = 30
    invented: tuple[str, ...] = field(default=(), repr=False)  # the profile's nouns, the most often invented first

    def __post_init__(self) -> None:
        if not self.invented:
            raise HimeError("`blocklist` needs the profile's most often invented words, which `hime tune` records.")

    def generate(
        self, vlm: "VLM", prompts: Sequence[PhotoPrompt], edit: Edit | None, max_new_tokens: int, num_beams: int
    ) -> list[Generation]:
        """A word of several tokens is lowered at its last, so that other words which start alike are spared."""
        from transformers import SequenceBiasLogitsProcessor

        forms = {form for noun in self.invented[: self.words] for form in (noun, plural(noun))}
        bias = SequenceBiasLogitsProcessor([[vlm.word_ids(form), -float(self.strength)] for form in sorted(forms)])
        queries = vlm.encode_all(prompts)
        return [
            generation
            for batch in vlm.batches_that_fit(queries, max_new_tokens, num_beams)
            for generation in vlm.generate(queries[batch], [edit], max_new_tokens, num_beams, adjust=bias)
        ]
