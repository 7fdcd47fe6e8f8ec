"""`dola`, Decoding by Contrasting Layers (Chuang et al., 2024): favour what gains most in the later layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from hime_core.editing.edit import Edit
from hime_core.engine.arms import Traits
from hime_core.engine.values import Generation, PhotoPrompt
from hime_core.methods.decoders.contrast import implausible

if TYPE_CHECKING:
    from torch import Tensor

    from hime_core.engine.inputs import Query
    from hime_core.engine.vlm import VLM


@dataclass(frozen=True)
class Dola:
    traits: ClassVar = Traits(
        "DoLa",
        "contrasts the last layer with an early one, chosen at each step",
        adapted=True,
        alternatives=("norm=true", "half=high"),
    )

    half: Literal["low", "high"] = "low"  # of the layers, of which every second one is a candidate
    beta: Annotated[float, Field(ge=0, le=1)] = 0.1  # the plausibility cut
    repetition_penalty: Annotated[float, Field(ge=1, le=10)] = 1.2
    norm: bool = False  # whether an early state passes through the final norm, which the authors leave out

    def early_layers(self, vlm: "VLM") -> Sequence[int]:
        """By how many layers have run. Where the output layer is the embeddings, 0 would only repeat the last token."""
        depth, configs = len(vlm.layers), (vlm.model.config, vlm.decoder.config)
        tied = any(getattr(config, "tie_word_embeddings", False) for config in configs)
        layers = range(2 if tied else 0, depth // 2, 2) if self.half == "low" else range(depth // 2, depth, 2)
        return layers or [depth // 2]

    def generate(
        self, vlm: "VLM", prompts: Sequence[PhotoPrompt], edit: Edit | None, max_new_tokens: int, num_beams: int
    ) -> list[Generation]:
        from hime_core.engine.generate import LayerReader

        queries, written = vlm.encode_all(prompts), []
        for batch in vlm.batches_that_fit(queries, max_new_tokens, num_beams):
            reader = LayerReader(self.early_layers(vlm), partial(self._contrast, vlm, queries[batch]))
            written += vlm.generate(queries[batch], [edit], max_new_tokens, num_beams, adjust=reader)
        return written

    def _contrast(
        self, vlm: "VLM", queries: list["Query"], ids: "Tensor", scores: "Tensor", states: list["Tensor"]
    ) -> "Tensor":
        from transformers import RepetitionPenaltyLogitsProcessor

        cut, contrast = implausible(scores, self.beta), scores.log_softmax(-1)
        if (open_rows := (~cut).sum(-1) > 1).any():  # in the other rows, no early layer could change the choice
            contrast[open_rows] -= self._furthest(vlm, scores[open_rows], [state[open_rows] for state in states])
        ids, beams = ids.clone(), len(ids) // len(queries)
        for row, query in zip(ids.unflatten(0, (-1, beams)), queries, strict=True):
            row[:, : max(map(len, queries)) - len(query)] = query.tokens["input_ids"][0]  # padding was never said
        contrast = RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty))(ids, contrast)
        return contrast.masked_fill_(cut, -float("inf")).log_softmax(-1)

    def _furthest(self, vlm: "VLM", final: "Tensor", states: list["Tensor"]) -> "Tensor":
        """For each row, the log-probabilities of the early layer that differs most from the last."""
        head = vlm.model.get_output_embeddings()
        final = final.log_softmax(-1)
        chosen, most = final.clone(), final.new_full((len(final),), -1.0)
        for state in states:
            early = head(vlm.decoder.norm(state) if self.norm else state).float().log_softmax(-1)
            further = (divergence := _divergence(final, early)) > most
            chosen[further], most = early[further], most.maximum(divergence)
        return chosen


def _divergence(final: "Tensor", early: "Tensor") -> "Tensor":
    """Between log-probabilities: the two KL terms of Jensen-Shannon's the other way round, as in the authors' code.

    Jensen-Shannon's own is log 2 for every early layer that is sure of a wrong token, so rounding would choose.
    """
    mean = (final.exp() + early.exp()) / 2
    return (mean.xlogy(mean) - mean * (final + early) / 2).masked_fill_(final.isinf(), 0).sum(-1)
