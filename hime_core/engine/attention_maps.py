"""Attention that also reduces its head-mean map to a histogram and column sums, which is all that capture keeps."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from hime_core.common.defaults import BINS

Reduced = tuple[torch.Tensor, torch.Tensor]  # (rows, bins) counts, and the (rows, keys) attention that each key gets

_REDUCING = "hime_reducing"
_pass: ContextVar[tuple[Any, torch.Tensor]] = ContextVar("pass")  # the engine, and which entries are real


@contextmanager
def reducing(vlm: Any, real: torch.Tensor) -> Iterator[None]:
    """Attention modules return `Reduced` in place of their weights, over the (rows, queries, keys) that are `real`."""
    token = _pass.set((vlm.engine, real))
    vlm.decoder.set_attn_implementation(_REDUCING)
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
    groups = query.shape[1] // key.shape[1]
    scores = query.float() @ key.float().repeat_interleave(groups, 1).mT * scaling
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    weights = scores.masked_fill_(~allowed[:, None], torch.finfo(scores.dtype).min).softmax(-1)
    mean = weights.mean(1).masked_fill_(~real, 0.0)
    bins = (mean * BINS).long().clamp_(0, BINS - 1).masked_fill_(~real, BINS)  # padding has its own bin
    offsets = torch.arange(len(real), device=real.device)[:, None, None] * (BINS + 1)
    counts = (bins + offsets).flatten().bincount(minlength=len(real) * (BINS + 1)).view(len(real), -1)
    return weights.to(value.dtype) @ value.repeat_interleave(groups, 1), (counts[:, :BINS], mean.sum(1))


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


AttentionInterface.register(_REDUCING, _attention)
AttentionMaskInterface.register(_REDUCING, eager_mask)  # without this the mask is None, and attention not causal
