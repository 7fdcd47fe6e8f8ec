"""Triton kernels that attend and reduce the map without storing it. attention_maps.py has the same in torch."""

import torch
import triton
import triton.language as tl

from hime_core.common.defaults import BINS

SLOTS = triton.next_power_of_2(BINS)
_TILE_BYTES = 2**14  # of a block of queries or keys; more would not fit in a small GPU's shared memory
_LENGTHS = ["tokens", "length"]  # so that no caption's length compiles a kernel anew


@triton.jit
def _tile(at, rows, count, stride, SIZE: tl.constexpr, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    across = tl.arange(0, WIDTH)[None, :]
    return tl.load(at + rows[:, None] * stride + across, (rows[:, None] < count) & (across < SIZE), 0.0)


@triton.jit
def _flags(at, queries, keys, tokens, length):  # type: ignore[no-untyped-def]
    inside = (queries[:, None] < tokens) & (keys[None, :] < length)
    return tl.load(at + queries[:, None] * length + keys[None, :], inside, 0) != 0


@triton.jit(do_not_specialize=_LENGTHS)
def attend_kernel(  # type: ignore[no-untyped-def]
    q, k, allowed, ends, normalisers, v, output,
    heads, group, tokens, length, q_row, q_head, q_token, k_row, k_head, k_token, v_row, v_head, v_token, scale,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes a block of one head's queries, and stores their output and their softmax normalisers."""
    head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    queries = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    asking = _tile(q + row * q_row + head * q_head, queries, tokens, q_token, SIZE, WIDTH)
    k += row * k_row + head // group * k_head
    v += row * v_row + head // group * v_head
    allowed += row * tokens * length
    top, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, WIDTH], tl.float32)
    for start in range(0, tl.max(tl.load(ends + row * tokens + queries, queries < tokens, 1), 0), BLOCK):
        keys = start + tl.arange(0, BLOCK)
        scores = tl.dot(asking, tl.trans(_tile(k, keys, length, k_token, SIZE, WIDTH)), input_precision="ieee")
        scores = tl.where(_flags(allowed, queries, keys, tokens, length), scores * scale, -1e30)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        values = _tile(v, keys, length, v_token, SIZE, WIDTH)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        top, total = higher, total * fade + tl.sum(weights, 1)
    total = tl.maximum(total, 1.0)  # padding attends to nothing
    tl.store(normalisers + (row * heads + head) * tokens + queries, top + tl.log(total), queries < tokens)
    across = tl.arange(0, WIDTH)[None, :]
    output += ((row * tokens + queries[:, None]) * heads + head) * SIZE + across
    tl.store(output, mixed / total[:, None], (queries[:, None] < tokens) & (across < SIZE))


@triton.jit(do_not_specialize=_LENGTHS)
def reduce_kernel(  # type: ignore[no-untyped-def]
    q, k, counted, normalisers, counts, columns,
    heads, group, tokens, length, q_row, q_head, q_token, k_row, k_head, k_token, scale,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BINS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """A program takes one block of the head-mean map. The first bin, which holds nearly all, is left to the caller."""
    row = tl.program_id(2).to(tl.int64)
    queries, keys = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wanted = _flags(counted + row * tokens * length, queries, keys, tokens, length)
    if tl.max(wanted.to(tl.int32)) > 0:
        mean = tl.zeros([BLOCK, BLOCK], tl.float32)
        for head in range(heads):
            asking = _tile(q + row * q_row + head * q_head, queries, tokens, q_token, SIZE, WIDTH)
            asked = _tile(k + row * k_row + head // group * k_head, keys, length, k_token, SIZE, WIDTH)
            normaliser = tl.load(normalisers + (row * heads + head) * tokens + queries, queries < tokens, 0.0)
            scores = tl.dot(asking, tl.trans(asked), input_precision="ieee") * scale
            mean += tl.exp(tl.minimum(scores - normaliser[:, None], 0.0))
        mean = tl.where(wanted, mean / heads, 0.0)
        slot = row * tl.num_programs(0) + tl.program_id(0)
        tl.store(columns + slot * length + keys, tl.sum(mean, 0), keys < length)
        bins = tl.minimum((mean * BINS).to(tl.int32), BINS - 1)
        if tl.max(bins) > 0:
            histogram = tl.histogram(tl.reshape(bins, [BLOCK * BLOCK]), SLOTS)
            tl.atomic_add(counts + row * SLOTS + tl.arange(0, SLOTS), histogram)


def attend_and_reduce(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, allowed: torch.Tensor, real: torch.Tensor, scale: float
) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
    """The attention's output, with the histogram and the column sums of its head-mean map over the `real` entries."""
    (rows, heads, tokens, size), length = query.shape, key.shape[2]
    q, k, v = (t if t.stride(3) == 1 else t.contiguous() for t in (query.to(value), key.to(value), value))
    width = max(16, triton.next_power_of_2(size))
    block = max(16, min(64, _TILE_BYTES // (width * v.element_size())))
    blocks = triton.cdiv(tokens, block)
    allowed = allowed.expand_as(real).contiguous()
    ends = (allowed * torch.arange(1, length + 1, dtype=torch.int32, device=q.device)).amax(2)  # of each query's keys
    normalisers = q.new_empty(rows, heads, tokens, dtype=torch.float32)
    output = q.new_empty(rows, tokens, heads, size)
    counts = q.new_zeros(rows, SLOTS, dtype=torch.int32)
    columns = q.new_zeros(rows, blocks, length, dtype=torch.float32)
    layout = heads, heads // k.shape[1], tokens, length, *q.stride()[:3], *k.stride()[:3]
    attend_kernel[blocks, heads, rows](
        q, k, allowed.view(torch.int8), ends, normalisers, v, output, *layout, *v.stride()[:3], scale, size, width,
        block, num_stages=2, enable_fp_fusion=True,
    )  # fmt: skip
    reduce_kernel[blocks, triton.cdiv(length, block), rows](
        q, k, (allowed & real).view(torch.int8), normalisers, counts, columns, *layout, scale, size, width, block,
        BINS, SLOTS, num_stages=2, enable_fp_fusion=True,
    )  # fmt: skip
    above = counts[:, 1:BINS].long()
    first = real.sum((1, 2)) - above.sum(1)
    return output.transpose(1, 2), (torch.cat([first[:, None], above], 1), columns.sum(1))
