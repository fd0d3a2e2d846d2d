"""Ranks rows of logits in two steps: each chunk of the vocabulary, and then the chunks' best."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.pass_result import Scoring

_CHUNK = tl.constexpr(2048)  # tokens of the vocabulary that one program ranks
_MAX_K = tl.constexpr(32)  # tokens in a ranking
_INT64_MIN = tl.constexpr(-(2**63))
_INT64_MAX = tl.constexpr(2**63 - 1)
_LOW_HALF = tl.constexpr(2**32 - 1)  # masks an entry's token bits


@triton.jit
def _flipped(bits: tl.tensor) -> tl.tensor:
    """Maps a float's bits to an integer that sorts as the float does, and back again."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _entries(scores: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Packs a score and its token into one integer. On a tie, the lower token sorts higher."""
    order = _flipped(scores.to(tl.int32, bitcast=True)).to(tl.int64)
    return (order << 32) | (_LOW_HALF - token.to(tl.int64))


@triton.jit
def _best_entries(entries: tl.tensor, count: int) -> tl.tensor:
    ranks, found = tl.arange(0, _MAX_K), tl.full((_MAX_K,), _INT64_MIN, tl.int64)
    ceiling, rank = tl.full((), _INT64_MAX, tl.int64), 0
    while rank < count:
        ceiling = tl.max(tl.where(entries < ceiling, entries, _INT64_MIN))
        found = tl.where(ranks == rank, ceiling, found)
        rank += 1
    return found


@triton.jit
def _noise(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The Gumbel noise of native/ranking.cpp, to the precision of float32."""
    bits = (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15 + key.to(tl.uint64, bitcast=True)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    # Working with 1 - u keeps the precision where the noise is largest.
    gap = ((((bits ^ (bits >> 31)) >> 12) ^ (2**52 - 1)).to(tl.float32) + 0.5) * 2.0**-52
    series = gap * (1 + gap * (0.5 + gap / 3))
    return -tl.log(tl.where(gap < 2.0**-6, series, -tl.log(tl.maximum(1 - gap, 2.0**-24))))


# No kernel may have a parameter named "options", which Triton's launcher has itself.
@triton.jit(do_not_specialize=["count", "raw_count"])
def chunk_kernel(
    logits: tl.tensor,
    adjusted: tl.tensor,
    settings: tl.tensor,
    entries: tl.tensor,
    totals: tl.tensor,
    stride: int,
    width: int,
    count: int,
    raw_count: int,
) -> None:
    index, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = chunk * _CHUNK + tl.arange(0, _CHUNK)
    raw = tl.load(
        logits + tl.load(settings + 3 * index) * stride + token, token < width, -float("inf")
    )
    scores = raw
    if adjusted is not None:
        scores = tl.load(adjusted + index * width + token, token < width, -float("inf"))
    temperature = tl.load(settings + 3 * index + 1).to(tl.float64, bitcast=True).to(tl.float32)
    if temperature > 0:
        scores = scores / temperature + _noise(tl.load(settings + 3 * index + 2), token)
    part, ranks = index * tl.num_programs(1) + chunk, tl.arange(0, _MAX_K)
    tl.store(entries + 2 * part * _MAX_K + ranks, _best_entries(_entries(scores, token), count))
    tl.store(
        entries + (2 * part + 1) * _MAX_K + ranks, _best_entries(_entries(raw, token), raw_count)
    )
    best = tl.maximum(tl.max(raw), -1e30)
    tl.store(totals + 2 * part, best)
    tl.store(totals + 2 * part + 1, tl.sum(tl.exp(raw - best)))


@triton.jit
def _store_ranking(out: tl.tensor, entries: tl.tensor, count: int) -> tl.tensor:
    """Stores tokens and then their scores, and returns the first token."""
    found, ranks = _best_entries(entries, count), tl.arange(0, _MAX_K)
    token = _LOW_HALF - (found & _LOW_HALF)
    scores = _flipped((found >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
    tl.store(out + ranks, token.to(tl.float32), ranks < count)
    tl.store(out + count + ranks, scores, ranks < count)
    return _LOW_HALF - (tl.max(found) & _LOW_HALF)


@triton.jit(do_not_specialize=["count", "raw_count"])
def merge_kernel(
    logits: tl.tensor,
    settings: tl.tensor,
    entries: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    stride: int,
    width: int,
    count: int,
    raw_count: int,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    part, real = index * CHUNKS + chunk, chunk < CHUNKS
    out += index * (2 + 2 * count + 2 * raw_count)
    bests, weights = (
        tl.load(totals + 2 * part, real, -1e30),
        tl.load(totals + 2 * part + 1, real, 0.0),
    )
    best = tl.max(bests)
    tl.store(out, best + tl.log(tl.sum(weights * tl.exp(bests - best))))
    lists = entries + 2 * part[:, None] * _MAX_K + tl.arange(0, _MAX_K)[None, :]
    pick = _store_ranking(out + 2, tl.load(lists, real[:, None], _INT64_MIN), count)
    _store_ranking(
        out + 2 + 2 * count, tl.load(lists + _MAX_K, real[:, None], _INT64_MIN), raw_count
    )
    row = logits + tl.load(settings + 3 * index) * stride
    tl.store(out + 1, tl.load(row + tl.minimum(pick, width - 1)))


def summarise(
    logits: Tensor,
    rows: Sequence[int],
    adjusted: Tensor | None,
    scorings: Sequence[Scoring],
    count: int,
    raw_count: int,
) -> Tensor:
    """A `Summariser`, in two launches."""
    assert max(count, raw_count) <= _MAX_K.value
    settings = np.empty((len(rows), 3), np.uint64)
    settings[:, 0], settings[:, 2] = rows, [scoring.noise_key or 0 for scoring in scorings]
    settings.view(np.float64)[:, 1] = [scoring.temperature for scoring in scorings]
    given = torch.from_numpy(settings.view(np.int64)).to(logits.device, non_blocking=True)
    width, chunks = logits.shape[1], -(-logits.shape[1] // _CHUNK.value)
    entries = given.new_empty((len(rows), chunks, 2, _MAX_K.value))
    totals = logits.new_empty((len(rows), chunks, 2))
    out = logits.new_empty((len(rows), 2 + 2 * count + 2 * raw_count))
    sizes = logits.stride(0), width, count, raw_count
    chunk_kernel[len(rows), chunks](logits, adjusted, given, entries, totals, *sizes)
    merge_kernel[(len(rows),)](
        logits, given, entries, totals, out, *sizes, chunks, triton.next_power_of_2(chunks)
    )
    return out
