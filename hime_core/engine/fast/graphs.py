"""Decoding steps replayed as a CUDA graph, since launching a step's kernels takes longer than running them.

Each batch records its own graph, with its edit's hooks in place. That costs about two steps, compiles nothing,
and leaves no graph behind that could run under an earlier edit.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch

from hime_core.engine.fast.kv import pinned_cache
from hime_core.engine.fast.overriding import overridden

_TOLERANCE = 0.02  # of the norm of the states; the kernels are the same, so they differ at most by rounding


class Recorder:
    """Records graphs one after another into the same memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._last: torch.cuda.CUDAGraph | None = None  # keeps the memory pool alive

    def replayer(self, step: Callable[[], Any]) -> Iterator[Any]:
        """The results of calling `step` again and again. The first call is real, which also loads its kernels."""
        with self._aside():
            output = step()
        yield output
        graph = torch.cuda.CUDAGraph()
        with self._aside():
            graph.capture_begin(self._last.pool() if self._last else None, capture_error_mode="thread_local")
            try:
                output = step()
            finally:
                graph.capture_end()
        if self._last is None:
            self._check(graph, output, step)
        self._last = graph
        while True:
            with torch.cuda.device(self._device):
                graph.replay()
            yield output

    def _check(self, graph: torch.cuda.CUDAGraph, output: Any, step: Callable[[], Any]) -> None:
        """Raise unless a replay gives what the step itself does. Repeating a step writes the same keys again."""
        with torch.cuda.device(self._device):
            graph.replay()
        replayed, plain = output.last_hidden_state.float().clone(), step().last_hidden_state.float()
        if not (replayed - plain).norm() <= _TOLERANCE * plain.norm():
            raise RuntimeError("a replayed CUDA graph does not give the result of the step that it recorded")

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """The default stream cannot record."""
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            yield
        usual.wait_stream(self._stream)


def recorder_for(model: Any, quantize: str | None) -> Recorder | None:
    """None where a step would read a value back from the GPU, which a graph cannot."""
    config = model.get_decoder().config
    rope = str((getattr(config, "rope_parameters", None) or {}).get("rope_type"))
    reads_back = quantize == "int8" or "dynamic" in rope or rope == "longrope"
    usable = model.device.type == "cuda" and config._attn_implementation == "sdpa" and not reads_back
    return Recorder(model.device) if usable else None


def replaying(recorder: Recorder, model: Any, inputs: dict[str, Any], width: int) -> AbstractContextManager[None]:
    """Inside, the model's first call reads `inputs`. Each later one is replayed, and has up to `width` tokens a row."""
    body, cache, forward = model.base_model, inputs["cache"], model.base_model.forward
    steps: _Steps | None = None

    def call(**arguments: Any) -> Any:
        nonlocal steps
        if cache.get_seq_length() < inputs["input_ids"].shape[1]:
            return forward(**arguments)
        steps = steps or _Steps(recorder, forward, cache, inputs["attention_mask"], arguments["position_ids"], width)
        return steps(arguments["input_ids"], arguments["position_ids"])

    return overridden(body, call)


class _Steps:
    """A step whose tensors keep their shapes and addresses. What pads it is overwritten before any token sees it."""

    def __init__(
        self, recorder: Recorder, forward: Any, cache: Any, prompt: torch.Tensor, positions: torch.Tensor, width: int
    ) -> None:
        store, rows = cache.layers[0].stores[0], positions.shape[-2]
        self._cache = cache
        self._ids = ids = positions.new_zeros(rows, width)
        self._positions = places = positions.new_zeros(*positions.shape[:-1], width)
        self._start = start = positions.new_zeros(())
        columns = torch.arange(store.shape[2], device=store.device)
        real = torch.ones(rows, 1, 1, len(columns), dtype=torch.bool, device=store.device)
        real[:, 0, 0, : prompt.shape[1]] = prompt.repeat_interleave(rows // len(prompt), 0)  # beams follow their row

        def step() -> Any:
            slots = (start + columns[:width]).clamp(max=len(columns) - 1)
            hidden = ~(real & (columns <= slots[:, None]))
            mask = store.new_zeros(hidden.shape).masked_fill_(hidden, torch.finfo(store.dtype).min)
            pinned = pinned_cache(cache, slots)
            return forward(input_ids=ids, attention_mask=mask, position_ids=places, cache=pinned, use_cache=True)

        self._outputs = recorder.replayer(step)

    def __call__(self, ids: torch.Tensor, positions: torch.Tensor) -> Any:
        start, count = self._cache.get_seq_length(), ids.shape[1]
        self._ids[:, :count] = ids
        self._positions[..., :count] = positions
        self._start.fill_(start)
        output = next(self._outputs)
        for layer in self._cache.layers:
            layer.fill_to(start + count)
        return replace(output, last_hidden_state=output.last_hidden_state[:, :count], cache=self._cache)
