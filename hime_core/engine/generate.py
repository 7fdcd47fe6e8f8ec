"""The plain engine: transformers' own `generate`, with each row of a batch under its edit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from transformers import DynamicCache

from hime_core.common.progress import advance
from hime_core.editing.edit import Edit
from hime_core.engine.attention_maps import attend_and_reduce
from hime_core.engine.inputs import Query
from hime_core.engine.values import Generation

if TYPE_CHECKING:
    from hime_core.engine.vlm import VLM

type Edits = Sequence[Edit | None]  # one for the whole batch, or one for each row; None is the original model
type OnText = Callable[[list[str]], None] | None
type Adjust = Callable[[Any, Any], torch.Tensor] | None  # from the ids so far and the next logits to other logits


class LayerReader:
    """An `Adjust` that also reads, at each step, what these layers were given for every row's newest token."""

    def __init__(self, layers: Sequence[int], adjust: Callable[[Any, Any, list[torch.Tensor]], torch.Tensor]) -> None:
        self._layers, self._adjust = layers, adjust
        self._states: dict[int, torch.Tensor] = {}

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return self._adjust(ids, scores, [self._states[layer] for layer in self._layers])

    @contextmanager
    def reading(self, layers: Any) -> Iterator[None]:
        def keep(layer: int, module: Any, args: tuple[torch.Tensor, ...]) -> None:
            self._states[layer] = args[0][:, -1].clone()

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layers[layer].register_forward_pre_hook(partial(keep, layer)))
            yield


class Engine:
    """Runs a model through public calls alone. `FastEngine` overrides these methods, and gives the same answers."""

    attend_and_reduce = staticmethod(attend_and_reduce)

    def __init__(self, vlm: "VLM") -> None:
        self.vlm = vlm

    def running(self) -> AbstractContextManager[Any]:
        """Every use of the model is inside this block."""
        return nullcontext()

    def empty_cache(self, tokens: int) -> Any:
        """For keys and values, of about this many tokens a row."""
        return DynamicCache(config=self.vlm.model.config)

    def generate(
        self,
        queries: Sequence[Query],
        edits: Edits,
        max_new_tokens: int,
        num_beams: int,
        on_text: OnText = None,
        drafts: Sequence[Generation] = (),
        adjust: Adjust = None,
    ) -> list[Generation]:
        with self.vlm.editing(edits):
            return self.decode(self.vlm.encoder.collate(queries), max_new_tokens, num_beams, on_text, adjust)

    def generate_each(
        self, queries: Sequence[Query], edits: Edits, max_new_tokens: int, num_beams: int
    ) -> Iterator[list[Generation]]:
        """One batch under one edit after another."""
        return (self.generate(queries, [edit], max_new_tokens, num_beams) for edit in edits)

    def decode(
        self, inputs: dict[str, Any], max_new_tokens: int, num_beams: int, on_text: OnText = None, adjust: Adjust = None
    ) -> list[Generation]:
        """`inputs` is a left-padded batch, with any further arguments of `generate`. The caller holds the model."""
        model, tokenizer, (rows, start) = self.vlm.model, self.vlm.tokenizer, inputs["input_ids"].shape

        def report(ids: torch.Tensor, scores: Any, **unused: Any) -> torch.Tensor:
            """Stops nothing: a stopping criterion is the one callback that sees every row's tokens."""
            advance((ids.shape[1] - start) / max_new_tokens)
            if on_text:  # under beam search, each row's best candidate so far
                texts = tokenizer.batch_decode(ids[:: len(ids) // rows, start:], skip_special_tokens=True)
                on_text([text.strip() for text in texts])
            return ids.new_zeros(len(ids), dtype=torch.bool)

        options = {"max_new_tokens": max_new_tokens, "num_beams": num_beams, "stopping_criteria": [report]}
        with adjust.reading(self.vlm.layers) if isinstance(adjust, LayerReader) else nullcontext():
            ids = model.generate(**inputs, **options, logits_processor=[adjust] if adjust else None, do_sample=False)
        return [Generation.of(row, tokenizer, self.vlm.end_tokens) for row in ids[:, start:].tolist()]
