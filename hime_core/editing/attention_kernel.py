"""A Triton kernel that reduces an attention map without ever storing it. capture.py has the same in torch."""

import torch
import triton
import triton.language as tl

from hime_core.editing.his import BINS

BLOCK = 32
SLOTS = triton.next_power_of_2(BINS + 1)  # the one after the bins takes the padding


@triton.jit
def _scores(q_at, k_at, allowed_at, queries, keys, tokens, length, scale, SIZE: tl.constexpr, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """One head's scaled scores for a block of queries and a block of keys, very low where the mask forbids."""
    across = tl.arange(0, WIDTH)[None, :]
    q = tl.load(q_at + queries[:, None] * SIZE + across, (queries[:, None] < tokens) & (across < SIZE), 0.0)
    k = tl.load(k_at + keys[:, None] * SIZE + across, (keys[:, None] < length) & (across < SIZE), 0.0)
    inside = (queries[:, None] < tokens) & (keys[None, :] < length)
    allowed = tl.load(allowed_at + queries[:, None] * length + keys[None, :], inside, 0)
    return tl.where(allowed != 0, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -1e30)


@triton.jit
def reduce_kernel(  # type: ignore[no-untyped-def]
    q, k, allowed, real, normalisers, counts, columns, heads, group, tokens, length, scale,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BINS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """A program takes a block of one row's queries: first each head's softmax normaliser, then the mean map."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    queries = block * BLOCK + tl.arange(0, BLOCK)
    slot = row * tl.num_programs(1) + block
    q += row * heads * tokens * SIZE
    k += row * (heads // group) * length * SIZE
    allowed += row * tokens * length
    real += row * tokens * length
    normalisers += slot * heads * BLOCK + tl.arange(0, BLOCK)

    for head in range(heads):
        q_at, k_at = q + head * tokens * SIZE, k + (head // group) * length * SIZE
        top, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in range(0, length, BLOCK):
            keys = start + tl.arange(0, BLOCK)
            scores = _scores(q_at, k_at, allowed, queries, keys, tokens, length, scale, SIZE, WIDTH)
            higher = tl.maximum(top, tl.max(scores, 1))
            total = total * tl.exp(top - higher) + tl.sum(tl.exp(scores - higher[:, None]), 1)
            top = higher
        tl.store(normalisers + head * BLOCK, top + tl.log(total))
    tl.debug_barrier()  # other threads of this program read what was just stored

    histogram = tl.zeros([SLOTS], tl.int32)
    for start in range(0, length, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        mean = tl.zeros([BLOCK, BLOCK], tl.float32)
        for head in range(heads):
            q_at, k_at = q + head * tokens * SIZE, k + (head // group) * length * SIZE
            scores = _scores(q_at, k_at, allowed, queries, keys, tokens, length, scale, SIZE, WIDTH)
            mean += tl.exp(scores - tl.load(normalisers + head * BLOCK)[:, None])
        inside = (queries[:, None] < tokens) & (keys[None, :] < length)
        counted = tl.load(real + queries[:, None] * length + keys[None, :], inside, 0) != 0
        mean = tl.where(counted, mean / heads, 0.0)
        bins = tl.where(counted, tl.minimum((mean * BINS).to(tl.int32), BINS - 1), BINS)
        histogram += tl.histogram(tl.reshape(bins, [BLOCK * BLOCK]), SLOTS)
        tl.store(columns + slot * length + keys, tl.sum(mean, 0), keys < length)
    tl.store(counts + slot * SLOTS + tl.arange(0, SLOTS), histogram)


def reduce_attention(
    query: torch.Tensor, key: torch.Tensor, allowed: torch.Tensor, real: torch.Tensor, scaling: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The histogram and the column sums of the head-mean map, over the `real` entries."""
    (rows, heads, tokens, size), length = query.shape, key.shape[2]
    blocks = triton.cdiv(tokens, BLOCK)
    normalisers = query.new_empty(rows, blocks, heads, BLOCK, dtype=torch.float32)
    counts = query.new_empty(rows, blocks, SLOTS, dtype=torch.int32)
    columns = query.new_empty(rows, blocks, length, dtype=torch.float32)
    masks = (mask.expand_as(real).contiguous().view(torch.int8) for mask in (allowed, real))
    tensors = query.contiguous(), key.to(query.dtype).contiguous(), *masks, normalisers, counts, columns
    shape = heads, heads // key.shape[1], tokens, length
    reduce_kernel[rows, blocks](
        *tensors, *shape, scaling, size, max(16, triton.next_power_of_2(size)), BLOCK, BINS, SLOTS
    )
    return counts.sum(1)[:, :BINS], columns.sum(1)
