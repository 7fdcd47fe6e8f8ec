"""Attention that also reduces its head-mean map to a histogram and column sums, which is all that capture keeps."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from hime_core.analysis.his import BINS
from hime_core.common.errors import first_line
from hime_core.engine.fast.attention import attending

Reduced = tuple[torch.Tensor, torch.Tensor]  # (rows, bins) counts, and the (rows, keys) attention that each key gets

_REDUCING = "hime_reducing"
_real: ContextVar[torch.Tensor] = ContextVar("real")


@contextmanager
def reducing(config: Any, real: torch.Tensor) -> Iterator[None]:
    """Attention modules return `Reduced` in place of their weights, over the (rows, queries, keys) that are `real`."""
    token = _real.set(real)
    try:
        with attending(config, _REDUCING):
            yield
    finally:
        _real.reset(token)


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


@cache
def kernels_work(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the Triton kernels run here and agree with torch. They need Triton, a C compiler and a recent GPU."""
    generator = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, 70, head_size, generator=generator).to(device, dtype)
    allowed = torch.ones(1, 70, 70, dtype=torch.bool, device=device).tril()
    trial = query, key, value, allowed, torch.ones_like(allowed), head_size**-0.5
    try:
        from hime_core.engine.fast import attention_kernel

        paths = attention_kernel.attend_and_reduce, attend_and_reduce
        ours, theirs = ((output, columns) for output, (_, columns) in (path(*trial) for path in paths))
        torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0.05)
    except Exception as error:  # a compiler fails in many ways
        logging.getLogger("hime").warning("Capturing without the Triton kernels: %s", first_line(error))
        return False
    return True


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
    allowed = attention_mask[:, 0] == 0
    if query.is_cuda and not softcap and kernels_work(query.device, value.dtype, query.shape[3]):
        from hime_core.engine.fast import attention_kernel

        output, reduced = attention_kernel.attend_and_reduce(query, key, value, allowed, _real.get(), scaling)
    else:
        output, reduced = attend_and_reduce(query, key, value, allowed, _real.get(), scaling, softcap)
    return output.transpose(1, 2).contiguous(), reduced


AttentionInterface.register(_REDUCING, _attention)
AttentionMaskInterface.register(_REDUCING, eager_mask)  # without this the mask is None, and attention not causal
