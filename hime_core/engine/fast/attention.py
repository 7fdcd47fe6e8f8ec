"""The kind of attention that runs fastest."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from hime_core.models.hardware import cpu_has

GROUPED = "hime_grouped"
# cuDNN's attention plans anew for every length, which takes longer than a caption's attention does.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# In bf16 on a CPU without AMX, plain products are up to twice as fast as SDPA, from about this many scores.
_PRODUCTS_FROM = math.inf if cpu_has("amx_tile") else 2**16
_SCORES_AT_ONCE = 2**21


@contextmanager
def fastest_attention(model: Any) -> Iterator[None]:
    """In place of SDPA, in the decoder and the vision tower."""
    with sdpa_kernel(_WITHOUT_CUDNN), ExitStack() as undo:
        for config in (model.get_decoder().config, getattr(model.config, "vision_config", None)):
            if config is not None and config._attn_implementation == "sdpa":
                undo.callback(setattr, config, "_attn_implementation", "sdpa")
                config._attn_implementation = GROUPED
        yield


def grouped_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Heads that share keys decode together. SDPA would take them one at a time, or copy the keys for each."""
    rows, heads, tokens, size = query.shape
    is_boolean = attention_mask is None or attention_mask.dtype == torch.bool
    if (
        is_boolean
        and query.is_cpu
        and query.dtype == torch.bfloat16
        and rows * heads * tokens * key.shape[2] >= _PRODUCTS_FROM
    ):
        if attention_mask is None and tokens > 1 and kwargs.get("is_causal", getattr(module, "is_causal", True)):
            attention_mask = torch.ones(1, 1, tokens, key.shape[2], dtype=torch.bool).tril()
        output = attend_by_products(query * (scaling or size**-0.5), key, value, attention_mask)
        return output.transpose(1, 2).contiguous(), None
    if tokens > 1:
        return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scaling, **kwargs)
    groups = query.reshape(rows, key.shape[1], -1, size)
    output = torch.nn.functional.scaled_dot_product_attention(groups, key, value, attention_mask, scale=scaling)
    return output.reshape(rows, 1, heads, -1), None


def attend_by_products(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, allowed: torch.Tensor | None
) -> torch.Tensor:
    """Attention as plain matrix products, a few heads at a time. `allowed` is (rows, 1, queries, keys)."""
    (rows, heads, tokens, size), (_, groups, length, _) = query.shape, key.shape
    queries, keys, values = query.reshape(rows * groups, -1, size), key.flatten(0, 1), value.flatten(0, 1)
    if allowed is not None:
        bias = query.new_zeros(rows, 1, tokens, length).masked_fill_(~allowed, torch.finfo(query.dtype).min)
    outputs, step = [], max(1, _SCORES_AT_ONCE // (queries.shape[1] * length))
    for start in range(0, len(queries), step):
        q, k, v = (part[start : start + step] for part in (queries, keys, values))
        scores = (k @ q.mT).mT if tokens == 1 else q @ k.mT  # the factor on the right is copied
        if allowed is not None:
            own = bias[torch.arange(start, start + len(q)) // groups]
            scores = (scores.unflatten(1, (-1, tokens)) + own).flatten(1, 2)
        outputs.append(scores.softmax(-1) @ v)
    return torch.cat(outputs).view(rows, heads, tokens, -1)


AttentionInterface.register(GROUPED, grouped_attention)
AttentionMaskInterface.register(GROUPED, sdpa_mask)
