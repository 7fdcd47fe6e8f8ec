"""Attention that also tells of its weights: their histogram and column sums, or their peaks over the heads."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from hime_core.common.defaults import BINS

Reduced = tuple[torch.Tensor, torch.Tensor]  # (rows, bins) counts, and the (rows, keys) attention that each key gets

_REDUCING, _PEAKS = "hime_reducing", "hime_peaks"
_pass: ContextVar[Any] = ContextVar("pass")  # what the attention function in use needs to know


def reducing(vlm: Any, real: torch.Tensor) -> AbstractContextManager[None]:
    """Attention modules return `Reduced` in place of their weights, over the (rows, queries, keys) that are `real`."""
    return _attending(vlm, _REDUCING, (vlm.engine, real))


@contextmanager
def last_layer_peaks(vlm: Any) -> Iterator[list[torch.Tensor]]:
    """Collects each pass's largest weight among the last layer's heads, as (rows, queries, keys)."""
    peaks: list[torch.Tensor] = []
    with _attending(vlm, _PEAKS, (vlm.layers[-1].self_attn, peaks)):
        yield peaks


@contextmanager
def _attending(vlm: Any, implementation: str, state: Any) -> Iterator[None]:
    token = _pass.set(state)
    vlm.decoder.set_attn_implementation(implementation)
    try:
        yield
    finally:
        vlm.decoder.set_attn_implementation(vlm.decoder.get_correct_attn_implementation(None))
        _pass.reset(token)


def attend_and_reduce(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    allowed: torch.Tensor,
    real: torch.Tensor,
    scaling: float,
    softcap: float | None = None,
) -> tuple[torch.Tensor, Reduced]:
    """In torch, with scores in fp32."""
    output, weights = _attend(query, key, value, allowed, scaling, softcap)
    mean = weights.mean(1).masked_fill_(~real, 0.0)
    bins = (mean * BINS).long().clamp_(0, BINS - 1).masked_fill_(~real, BINS)  # padding has its own bin
    offsets = torch.arange(len(real), device=real.device)[:, None, None] * (BINS + 1)
    counts = (bins + offsets).flatten().bincount(minlength=len(real) * (BINS + 1)).view(len(real), -1)
    return output, (counts[:, :BINS], mean.sum(1))


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    allowed: torch.Tensor,
    scaling: float,
    softcap: float | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the weights, each as (rows, heads, queries, ...). Heads that share keys are multiplied as one."""
    shape, grouped = (*query.shape[:3], -1), (*key.shape[:2], -1)
    scores = ((query.float() * scaling).reshape(*grouped, key.shape[3]) @ key.float().mT).view(shape)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    weights = scores.masked_fill_(~allowed[:, None], torch.finfo(scores.dtype).min).softmax(-1)
    return (weights.to(value.dtype).view(*grouped, key.shape[2]) @ value).view(shape), weights


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    scaling: float,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, Reduced]:
    (engine, real), allowed = _pass.get(), attention_mask[:, 0] == 0
    output, reduced = engine.attend_and_reduce(query, key, value, allowed, real, scaling, softcap=softcap)
    return output.transpose(1, 2).contiguous(), reduced


def _attention_with_peaks(
    module: Any, *tensors: torch.Tensor, scaling: float, softcap: float | None = None, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    (last, peaks), (query, key, value, mask) = _pass.get(), tensors
    output, weights = _attend(query, key, value, mask[:, 0] == 0, scaling, softcap)
    if module is last:
        peaks.append(weights.amax(1))
    return output.transpose(1, 2).contiguous(), None


for _name, _function in ((_REDUCING, _attention), (_PEAKS, _attention_with_peaks)):
    AttentionInterface.register(_name, _function)
    AttentionMaskInterface.register(_name, eager_mask)  # without this the mask is None, and attention not causal
