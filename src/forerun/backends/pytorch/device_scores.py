"""From rows of logits to scores and rankings, in torch, without waiting for the device."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from forerun.backends.pass_result import Scoring
from forerun.backends.pytorch.devices import upload

# (logits, rows, the result of `adjusted`, scorings, count, raw_count) -> a float32 summary of each
# row: its logsumexp, its sampled token's logit, its best `count` tokens by score plus noise, and
# its best `raw_count` by logits. Each ranking is the tokens, followed by their scores.
Summariser: TypeAlias = Callable[
    [Tensor, Sequence[int], Tensor | None, Sequence[Scoring], int, int], Tensor
]

# Probabilities are added as integers, whose sum is the same in any order, and so in any batch.
_FIXED_POINT_ONE = 2.0**40


def summarise(
    logits: Tensor,
    rows: Sequence[int],
    adjusted: Tensor | None,
    scorings: Sequence[Scoring],
    count: int,
    raw_count: int,
) -> Tensor:
    """A `Summariser` in plain torch."""
    raw = logits.index_select(0, upload(rows, logits.device))
    scores = raw if adjusted is None else adjusted
    if any(scoring.temperature for scoring in scorings):
        temperatures = column((scoring.temperature for scoring in scorings), raw)
        noise = _noise([scoring.noise_key or 0 for scoring in scorings], raw)
        scores = torch.where(temperatures > 0, scores / temperatures + noise, scores)
    best, top = scores.topk(count), raw.topk(raw_count)
    picked = raw.gather(1, best.indices[:, :1])
    rankings = best.indices.float(), best.values, top.indices.float(), top.values
    return torch.cat([raw.logsumexp(1, True), picked, *rankings], 1)


def adjusted(logits: Tensor, rows: Sequence[int], scorings: Sequence[Scoring]) -> Tensor | None:
    """The rows' logits with biases and penalties, and minus infinity for excluded tokens.

    Returns None if no row would change. The temperature is left to the caller.
    """
    filters = any(
        scoring.temperature and (scoring.top_k or scoring.top_p < 1 or scoring.min_p)
        for scoring in scorings
    )
    edited = {index: scoring for index, scoring in enumerate(scorings) if _edits(scoring)}
    if not filters and not edited:
        return None
    to_device = partial(upload, device=logits.device)
    scores = logits.index_select(0, to_device(rows))
    for index, scoring in edited.items():
        row = scores[index]
        if scoring.bias:
            row.index_add_(0, to_device(scoring.bias[0]), to_device(scoring.bias[1]))
        if scoring.repeated is not None:
            ids, factor = to_device(scoring.repeated), scoring.repetition_penalty
            values = row.index_select(0, ids)
            row.index_copy_(0, ids, torch.where(values > 0, values / factor, values * factor))
        if scoring.penalties:
            row.index_add_(
                0, to_device(scoring.penalties[0]), to_device(scoring.penalties[1]), alpha=-1
            )
        if scoring.forbidden is not None:
            row.masked_fill_(to_device(scoring.forbidden), -math.inf)
    if filters:
        tempered = _tempered(scores, scorings)
        scores.masked_fill_(tempered < _floors(tempered, scorings), -math.inf)
    return scores


def distributions(scores: Tensor, scorings: Sequence[Scoring]) -> Tensor:
    return _tempered(scores, scorings).softmax(1)


def drawn(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Samples a token from each row, in proportion to `weights`, which must be at most 1."""
    cumulative = (weights * _FIXED_POINT_ONE).long().cumsum(1)
    total = cumulative[:, -1:]
    threshold = (uniforms * total).long().minimum(total - 1)
    return (cumulative <= threshold).sum(1, True).clamp(max=weights.shape[1] - 1)


def column(values: Iterable[float], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Uploads the values as an [n, 1] tensor on the device of `like`."""
    return upload(list(values), like.device, dtype or like.dtype)[:, None]


def _edits(scoring: Scoring) -> bool:
    return any(
        part is not None
        for part in (scoring.bias, scoring.repeated, scoring.penalties, scoring.forbidden)
    )


def _tempered(scores: Tensor, scorings: Sequence[Scoring]) -> Tensor:
    temperatures = column((scoring.temperature or 1 for scoring in scorings), scores)
    return (scores - scores.amax(1, True)) / temperatures


def _floors(scores: Tensor, scorings: Sequence[Scoring]) -> Tensor:
    """The lowest score of each row that survives top-k, top-p and min-p."""
    scorings = [scoring if scoring.temperature else Scoring() for scoring in scorings]
    floors, width = column((scoring.min_p for scoring in scorings), scores).log(), scores.shape[1]
    if not any(scoring.top_k or scoring.top_p < 1 for scoring in scorings):
        return floors
    ranked = scores.sort(descending=True).values
    lasts = (min(scoring.top_k or width, width) - 1 for scoring in scorings)
    kth = ranked.gather(1, column(lasts, scores, torch.int64))
    cumulative = (ranked.exp() * (ranked >= kth) * _FIXED_POINT_ONE).long().cumsum(1)
    top_p = column((scoring.top_p for scoring in scorings), scores)
    short = (cumulative < (top_p * cumulative[:, -1:]).long()).sum(1, True)
    nucleus = ranked.gather(1, short.clamp(max=width - 1))
    return torch.where(top_p < 1, nucleus, kth).maximum(floors)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _shifted(bits: Tensor, count: int) -> Tensor:
    """A logical right shift. Torch's `>>` on int64 would extend the sign."""
    return bits >> count & (1 << 64 - count) - 1


def _noise(keys: Sequence[int], like: Tensor) -> Tensor:
    """The Gumbel noise of native/ranking.cpp, to the precision of float32."""
    bits = torch.arange(1, like.shape[1] + 1, device=like.device) * _signed(0x9E3779B97F4A7C15)
    bits = bits + column(map(_signed, keys), like, torch.int64)
    bits = (bits ^ _shifted(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shifted(bits, 27)) * _signed(0x94D049BB133111EB)
    # Working with 1 - u keeps the precision where the noise is largest.
    below_one = (_shifted(~(bits ^ _shifted(bits, 31)), 12).float() + 0.5) * 2.0**-52
    return -torch.log(-torch.log1p(-below_one.clamp(max=1 - 2.0**-24)))
