"""The engine with every speed-up in use."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from typing import Any

import torch

from hime_core.common.errors import first_line, log
from hime_core.engine.attention_maps import attend_and_reduce
from hime_core.engine.fast.attention import fastest_attention
from hime_core.engine.fast.drafting import LONGEST_GUESS, drafted_greedy
from hime_core.engine.fast.finishing import without_finished_rows
from hime_core.engine.fast.graphs import Recorder, recorder_for, replaying
from hime_core.engine.fast.kv import reserved_cache
from hime_core.engine.fast.packing import PackedLayers
from hime_core.engine.fast.prompts import Prompts
from hime_core.engine.fast.steps import lean_steps
from hime_core.engine.generate import Adjust, Edits, Engine, LayerReader, OnText
from hime_core.engine.inputs import Query
from hime_core.engine.values import Generation


class FastEngine(Engine):
    def __init__(self, vlm: Any) -> None:
        super().__init__(vlm)
        self._packed = PackedLayers(vlm.model)

    @cached_property
    def recorder(self) -> Recorder | None:
        """Not made before it is needed: on ZeroGPU, a model is loaded where there is no GPU."""
        return recorder_for(self.vlm.model, self.vlm.quantize)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._packed.in_use(), fastest_attention(self.vlm.model):
            yield

    def empty_cache(self, tokens: int) -> Any:
        return reserved_cache(self.vlm.model.config, 0, tokens)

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
        prompts = Prompts(self.vlm.model, self.vlm.encoder, queries, max_new_tokens, num_beams)
        return self._generate(prompts, edits, on_text, () if adjust else drafts, adjust)

    def generate_each(
        self, queries: Sequence[Query], edits: Edits, max_new_tokens: int, num_beams: int
    ) -> Iterator[list[Generation]]:
        """The prompts pass only once through the layers that none of the edits changes."""
        unedited = min((site.layer for edit in edits if edit for site in edit.factors), default=0)
        prompts = Prompts(self.vlm.model, self.vlm.encoder, queries, max_new_tokens, num_beams, unedited)
        return (self._generate(prompts, [edit]) for edit in edits)

    def _generate(
        self,
        prompts: Prompts,
        edits: Edits,
        on_text: OnText = None,
        drafts: Sequence[Generation] = (),
        adjust: Adjust = None,
    ) -> list[Generation]:
        recorder, model = self.recorder, self.vlm.model
        # Inference mode makes small operations cheaper. bitsandbytes would keep tensors that no fit could then use.
        lean = model.device.type == "cpu" and not self.vlm.quantize
        with self.vlm.editing(edits), torch.inference_mode(lean), torch.no_grad(), ExitStack() as patches:
            inputs = prompts.prefill() if len(edits) == 1 else prompts.without_prefill()
            drafted, windowed = None, any(inputs["cache"].is_sliding)
            if drafts and len(prompts.queries) == prompts.beams == 1 and not windowed:
                drafted = partial(drafted_greedy, [list(draft.tokens) for draft in drafts], inputs)
            watched = isinstance(adjust, LayerReader)  # its hooks must run at every step, and for every row
            if recorder and not windowed and not watched:
                patches.enter_context(replaying(recorder, model, inputs, 1 + LONGEST_GUESS * bool(drafted)))
            elif model.device.type == "cpu" and not windowed:
                patches.enter_context(lean_steps(self.vlm.decoder))
                if len(edits) == prompts.beams == 1 < len(prompts.queries) and not watched:
                    patches.enter_context(without_finished_rows(model, inputs, self.vlm.end_tokens))
            inputs |= {"custom_generate": drafted}
            return self.decode(inputs, prompts.new_tokens, prompts.beams, on_text, adjust)

    @staticmethod
    def attend_and_reduce(query: Any, key: Any, value: Any, *masks_and_scale: Any, softcap: Any = None) -> Any:
        kernel = query.is_cuda and not softcap and working_kernel(query.device, value.dtype, query.shape[3])
        return (kernel or partial(attend_and_reduce, softcap=softcap))(query, key, value, *masks_and_scale)


@cache
def working_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> Any:
    """The Triton kernel, if it runs here and agrees with torch. It needs Triton, a C compiler and a recent GPU."""
    generator = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, 70, head_size, generator=generator).to(device, dtype)
    allowed = torch.ones(1, 70, 70, dtype=torch.bool, device=device).tril()
    trial = query, key, value, allowed, torch.ones_like(allowed), head_size**-0.5
    try:
        from hime_core.engine.fast.attention_kernel import attend_and_reduce as kernel

        ours, theirs = ((output, columns) for output, (_, columns) in (kernel(*trial), attend_and_reduce(*trial)))
        torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0.05)
    except Exception as error:  # a compiler fails in many ways
        return log.warning("Capturing without the Triton kernels: %s", first_line(error))
    return kernel
