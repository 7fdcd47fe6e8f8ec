"""Capturing attention histograms and pooled hidden states with hooks, one layer at a time.

Attention is causal, so a pair's two captions share the rows of their prompt: it runs once. Each layer's
attention map is reduced to a histogram and column sums before the next layer runs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from hime_core.common.defaults import MAX_PAIR_CHARACTERS, MAX_PAIR_TOKENS
from hime_core.common.errors import HimeError
from hime_core.engine.attention_maps import Reduced, reducing
from hime_core.engine.forcing import prefill, teacher_force
from hime_core.engine.inputs import Query
from hime_core.engine.vlm import VLM

# Algorithm 1's attention-weighted mean, the same without the first token, and Nullu's plain mean.
POOLINGS = ("attention", "attention-without-sink", "mean")

_MOST_ROWS = 16
_SCORES_ON_A_CPU, _SCORES_ON_A_GPU = 2**25, 2**28  # in one layer's attention maps


class Capture(NamedTuple):
    counts: torch.Tensor  # (captions, layers, bins)
    features: torch.Tensor  # (captions, poolings, layers, width)


class _Rows(NamedTuple):
    """What some rows of one layer's attention map come to."""

    counts: torch.Tensor  # of the entries between real tokens
    columns: torch.Tensor  # attention received by each key
    hidden: torch.Tensor  # the block's output at these rows


def require_short(vlm: VLM, caption: str, where: str) -> None:
    """Refuse a caption whose attention maps would fill the memory."""
    if len(caption) > MAX_PAIR_CHARACTERS or len(vlm.answer_ids(caption)) > MAX_PAIR_TOKENS:
        raise HimeError(
            f"{where}: a caption may have at most {MAX_PAIR_CHARACTERS:,} characters and {MAX_PAIR_TOKENS:,} tokens."
        )


def rows_to_capture(vlm: VLM, tokens: int) -> int:
    """How many sequences of this length to capture together."""
    scores = _SCORES_ON_A_GPU if vlm.device.type == "cuda" else _SCORES_ON_A_CPU
    by_maps = scores // (vlm.decoder.config.num_attention_heads * tokens**2)
    return max(1, min(_MOST_ROWS, by_maps, vlm.rows_that_fit(tokens, copies=6)))


@torch.no_grad()
def capture(vlm: VLM, queries: Sequence[Query], *sides: Sequence[str]) -> list[Capture]:
    """For each list in `sides`, capture its captions, the nth one following the nth query."""
    prompt: dict[int, _Rows] = {}
    captures, layers = [], list[tuple[torch.Tensor, torch.Tensor]]()

    def watch_captions(mask: torch.Tensor) -> AbstractContextManager[None]:
        keys = torch.cat([prefix.mask, mask], dim=1)
        return _watching(vlm, mask, keys, partial(_join, layers, prompt, keys))

    with vlm.editing():
        prefix = prefill(vlm, queries, lambda mask: _watching(vlm, mask, mask, prompt.__setitem__))
        for captions in sides:
            teacher_force(vlm, prefix, captions, watch_captions)
            counts, features = zip(*layers, strict=True)
            captures.append(Capture(torch.stack(counts, 1), torch.stack(features, 2)))
            layers.clear()
    return [_checked(found) for found in captures]


def _checked(found: Capture) -> Capture:
    """Last of all, since reading a value waits for the GPU."""
    if broken := (~found.features.isfinite()).any((0, 1, 3)).nonzero().tolist():
        raise HimeError(f"Layer {broken[0][0]} gave values that are not finite; load the model in bf16 or fp32.")
    return Capture(found.counts.cpu(), found.features.cpu())


def _join(
    layers: list[tuple[torch.Tensor, torch.Tensor]],
    prompt: dict[int, _Rows],
    keys: torch.Tensor,
    index: int,
    rows: _Rows,
) -> None:
    """Put a layer's caption rows below its prompt rows, and add the whole map's result to `layers`."""
    before = prompt[index]
    length = keys.sum(1, keepdim=True)
    counts = before.counts + rows.counts
    counts[:, :1] += length**2 - counts.sum(1, keepdim=True)  # the zeros where the prompt would look ahead
    columns = rows.columns.clone()
    columns[:, : before.columns.shape[1]] += before.columns
    without_sink = columns.scatter(1, keys.long().argmax(1, keepdim=True), 0.0)
    weights = torch.stack([columns, without_sink, keys.float()], dim=1)
    shares = (weights / weights.sum(-1, keepdim=True)).tensor_split([before.hidden.shape[1]], dim=2)
    layers.append((counts, shares[0] @ before.hidden.float() + shares[1] @ rows.hidden.float()))


@contextmanager
def _watching(
    vlm: VLM, rows: torch.Tensor, keys: torch.Tensor, receive: Callable[[int, _Rows], None]
) -> Iterator[None]:
    """Hand each layer's reduced attention and output to `receive`. `rows` and `keys` mark the real tokens."""
    reduced: list[torch.Tensor] = []

    def after_attention(module: Any, args: Any, output: tuple[torch.Tensor, Reduced]) -> None:
        reduced[:] = output[1]

    def after_layer(index: int, module: Any, args: Any, output: torch.Tensor) -> None:
        receive(index, _Rows(reduced[0], reduced[1], output.masked_fill(~rows[:, :, None], 0.0)))

    with reducing(vlm, rows[:, :, None] & keys[:, None, :]), ExitStack() as undo:
        for index, layer in enumerate(vlm.layers):
            undo.enter_context(layer.self_attn.register_forward_hook(after_attention))
            undo.enter_context(layer.register_forward_hook(partial(after_layer, index)))
        yield
