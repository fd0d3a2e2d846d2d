"""Attention over a token tree, reading paged KV in place.

Keys are taken by position, in attention blocks that start at fixed positions. So a row adds the
same terms in the same order, whether its ancestors are in consecutive slots or on a side branch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends import base
from forerun.backends.triton.pass_layout import BRANCH, IN_LINE, POSITION, SLOT, TABLE, TILE_ROWS
from forerun.models.layers import Attention

_PAGE = tl.constexpr(base.PAGE_SLOTS)
_BLOCK_KEYS = tl.constexpr(64)  # keys in an attention block
# Attention blocks go round-robin to this many programs, so one sequence uses more multiprocessors.
_SPLITS = tl.constexpr(8)
_PROGRAM_HEADS = tl.constexpr(4)  # attention heads that one program prepares or combines
_NO_SCORE = tl.constexpr(-1e30)  # the running maximum before any key is seen
_MIN_QUERIES = 16  # the height of a matrix instruction


class AttentionWeights(NamedTuple):
    spec: Attention
    rotation: Tensor  # [position, 2, pairs]: cosines and sines
    query_norm: Tensor | None
    key_norm: Tensor | None
    epsilon: float


@triton.jit(do_not_specialize=["rows"])
def prepare_kernel(
    parts: tl.tensor,
    layout: tl.tensor,
    rotation: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: int,
    epsilon: float,
    SPLITS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums the QKV splits, applies Q/K norms and RoPE, and stores the queries and the KV.

    In `parts`, the query heads come first, then the key heads, then the value heads.
    """
    row = tl.program_id(0)
    position = tl.load(layout + POSITION * rows + row)
    slot = tl.load(layout + SLOT * rows + row).to(tl.int64)
    if position < 0:
        return
    head = (tl.program_id(1) * _PROGRAM_HEADS + tl.arange(0, _PROGRAM_HEADS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (column < SIZE)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    rotated = column < 2 * PAIRS
    partner = tl.where(column < PAIRS, column + PAIRS, column - PAIRS)
    own = tl.zeros((_PROGRAM_HEADS, BLOCK), tl.float32)
    other = tl.zeros((_PROGRAM_HEADS, BLOCK), tl.float32)
    for split in tl.static_range(SPLITS):
        start = parts + ((split * rows + row) * (HEADS + 2 * KV_HEADS) + head) * SIZE
        own += tl.load(start + column, inside, 0.0)
        other += tl.load(start + partner, inside & rotated, 0.0)
    finished = own
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1) / SIZE + epsilon)[:, None]
        finished = own * scale * _load_either(is_query, query_norm, key_norm, column, column < SIZE)
        other = other * scale * _load_either(is_query, query_norm, key_norm, partner, rotated)
    if PAIRS:
        angle = rotation + position * 2 * PAIRS + tl.minimum(column, partner)
        cos, sin = tl.load(angle, rotated, 1.0), tl.load(angle + PAIRS, rotated, 0.0)
        finished = finished * cos + other * tl.where(column < PAIRS, -sin, sin)
    tl.store(queries + (row * HEADS + head) * SIZE + column, finished, inside & is_query)
    offsets = (slot * KV_HEADS + head - HEADS) * SIZE + column
    tl.store(keys + offsets, finished, inside & ~is_query & ~is_value)
    tl.store(values + offsets - KV_HEADS * SIZE, own, inside & is_value)


@triton.jit
def _load_either(
    use_left: tl.tensor, left: tl.tensor, right: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    found = tl.where(
        use_left, tl.load(left + column, inside, 0.0), tl.load(right + column, inside, 0.0)
    )
    return found.to(tl.float32)


@triton.jit(do_not_specialize=["rows", "window"])
def attend_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    layout: tl.tensor,
    sums: tl.tensor,
    weights: tl.tensor,
    rows: int,
    window: int,
    scale: float,
    QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Attends one tile's queries to one KV head, over one split's blocks, by online softmax."""
    first, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = tl.load(layout + TILE_ROWS * rows + first)
    start = tl.load(layout + POSITION * rows + first)
    table = layout + tl.load(layout + TABLE * rows + first)
    in_line = tl.load(layout + IN_LINE * rows + first)
    branch = layout + tl.load(layout + BRANCH * rows + first)
    end = start + count
    if (count == 0) | (split * _BLOCK_KEYS >= end):
        return
    query, column = tl.arange(0, QUERIES), tl.arange(0, BLOCK)[None, :]
    depth = query // (HEADS // KV_HEADS)
    head = (first + depth) * HEADS + kv_head * (HEADS // KV_HEADS) + query % (HEADS // KV_HEADS)
    real = (depth < count)[:, None] & (column < SIZE)
    tile_queries = tl.load(queries + head[:, None] * SIZE + column, real, 0.0)

    best = tl.full((QUERIES,), _NO_SCORE, tl.float32)
    weight = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, BLOCK), tl.float32)
    block = tl.maximum(start + 1 - window, 0) // (_BLOCK_KEYS * _SPLITS) * (_BLOCK_KEYS * _SPLITS)
    block += split * _BLOCK_KEYS
    while block < end:
        position = block + tl.arange(0, _BLOCK_KEYS)
        page = tl.load(table + position // _PAGE, position < in_line, 0)
        listed = tl.load(branch + position - in_line, (position >= in_line) & (position < end), 0)
        slot = tl.where(position < in_line, page * _PAGE + position % _PAGE, listed).to(tl.int64)
        offsets = (slot[:, None] * KV_HEADS + kv_head) * SIZE + column
        in_range = (position < end)[:, None] & (column < SIZE)
        block_keys, block_values = (
            tl.load(keys + offsets, in_range, 0.0),
            tl.load(values + offsets, in_range, 0.0),
        )
        scores = tl.dot(tile_queries, tl.trans(block_keys), input_precision="ieee") * scale
        distance = (start + depth)[:, None] - position[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        shares, rescale = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        weight = weight * rescale + tl.sum(shares, 1)
        shares = shares.to(block_values.dtype)
        total = tl.dot(shares, block_values, total * rescale[:, None], input_precision="ieee")
        best = new_best
        block += _BLOCK_KEYS * _SPLITS
    part = head.to(tl.int64) * _SPLITS + split
    tl.store(sums + part[:, None] * SIZE + column, total, real)
    tl.store(weights + 2 * part, best, depth < count)
    tl.store(weights + 2 * part + 1, weight, depth < count)


@triton.jit(do_not_specialize=["rows"])
def combine_kernel(
    sums: tl.tensor,
    weights: tl.tensor,
    layout: tl.tensor,
    out: tl.tensor,
    rows: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Merges the splits' partial softmaxes into each row's attention output."""
    row, split = tl.program_id(0), tl.arange(0, _SPLITS)[None, :]
    head = tl.program_id(1) * _PROGRAM_HEADS + tl.arange(0, _PROGRAM_HEADS)
    position = tl.load(layout + POSITION * rows + row)
    used = (split * _BLOCK_KEYS <= position) & (head < HEADS)[:, None]
    part = (row * HEADS + head[:, None]).to(tl.int64) * _SPLITS + split
    column = tl.arange(0, BLOCK)
    best = tl.load(weights + 2 * part, used, _NO_SCORE)
    weight = tl.load(weights + 2 * part + 1, used, 0.0)
    offsets = part[:, :, None] * SIZE + column[None, None, :]
    totals = tl.load(sums + offsets, used[:, :, None] & (column < SIZE)[None, None, :], 0.0)
    shares = tl.exp(best - tl.max(best, 1)[:, None])
    # The best key's share is 1, so only a padding row needs this floor.
    whole = tl.maximum(tl.sum(shares * weight, 1), 1e-9)
    mixed = tl.sum(shares[:, :, None] * totals, 1) / whole[:, None]
    inside = (head < HEADS)[:, None] & (column < SIZE)[None, :]
    tl.store(out + (row * HEADS + head[:, None]) * SIZE + column[None, :], mixed, inside)


def tile_rows(spec: Attention) -> int:
    """The most rows of a pass that one attention tile holds."""
    return _queries(spec) // (spec.heads // spec.kv_heads)


def attend(parts: Tensor, layout: Tensor, cache: Tensor, layer: AttentionWeights) -> Tensor:
    """Computes attention, as [rows, heads * size], from the partial products of Q, K and V.

    `cache` is [2, slots, KV heads * size], and receives the rows' keys and values.
    """
    spec, (splits, rows, _), (keys, values) = layer.spec, parts.shape, cache
    size, block = spec.head_dim, max(triton.next_power_of_2(spec.head_dim), _MIN_QUERIES)
    shape = spec.heads, spec.kv_heads, size, block
    queries, out = (cache.new_empty((rows, spec.heads * size)) for _ in range(2))
    prepare_kernel[rows, -(-(spec.heads + 2 * spec.kv_heads) // _PROGRAM_HEADS.value)](
        *(parts, layout, layer.rotation, layer.query_norm, layer.key_norm, queries, keys, values),
        *(rows, layer.epsilon, splits, layer.rotation.shape[2], *shape),
    )
    sums, weights = (
        torch.empty(
            (rows, spec.heads, _SPLITS.value, width), dtype=torch.float32, device=out.device
        )
        for width in (size, 2)
    )
    blocks = -(-len(layer.rotation) // _BLOCK_KEYS.value)  # in the whole context
    attend_kernel[rows, spec.kv_heads, min(blocks, _SPLITS.value)](
        *(queries, keys, values, layout, sums, weights, rows, spec.window or 1 << 30),
        *(spec.score_scale, _queries(spec), *shape),
    )
    combine_kernel[rows, -(-spec.heads // _PROGRAM_HEADS.value)](
        sums, weights, layout, out, rows, spec.heads, size, block
    )
    return out


def _queries(spec: Attention) -> int:
    return max(int(triton.next_power_of_2(spec.heads // spec.kv_heads)), _MIN_QUERIES)
