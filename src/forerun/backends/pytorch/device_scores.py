"""From rows of logits to scores and rankings, in torch, without waiting for the device."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from forerun.backends.pass_result import Scoring
from forerun.backends.pytorch.devices import upload

# Given logits, some of their rows, those rows as `adjusted` leaves them if it changes any, their
# scorings, a count and a raw count. Returns for each row, in float32: its logsumexp,
# its pick's logit, its best `count` by scores with noise, and its best by logits. Each ranking
# is the tokens and then their scores.
Summariser: TypeAlias = Callable[
    [Tensor, Sequence[int], Tensor | None, Sequence[Scoring], int, int], Tensor
]

# Chances are added as integers, whose sum is the same in any order, and so in any batch.
_UNIT = 2.0**40


def summarise(
    logits: Tensor,
    rows: Sequence[int],
    adjusted: Tensor | None,
    scorings: Sequence[Scoring],
    count: int,
    raw_count: int,
) -> Tensor:
    raw = logits.index_select(0, upload(rows, logits.device))
    scores = raw if adjusted is None else adjusted
    if any(one.temperature for one in scorings):
        heat = column((one.temperature for one in scorings), raw)
        noise = _noise([one.noise_key or 0 for one in scorings], raw)
        scores = torch.where(heat > 0, scores / heat + noise, scores)
    best, top = scores.topk(count), raw.topk(raw_count)
    picked = raw.gather(1, best.indices[:, :1])
    rankings = best.indices.float(), best.values, top.indices.float(), top.values
    return torch.cat([raw.logsumexp(1, True), picked, *rankings], 1)


def adjusted(logits: Tensor, rows: Sequence[int], scorings: Sequence[Scoring]) -> Tensor | None:
    """The rows with their biases and penalties, and minus infinity for what cannot be picked.

    None if that changes nothing. The temperature is left to the caller.
    """
    filters = any(one.temperature and (one.top_k or one.top_p < 1 or one.min_p) for one in scorings)
    edited = {index: one for index, one in enumerate(scorings) if _edits(one)}
    if not filters and not edited:
        return None
    here = partial(upload, device=logits.device)
    scores = logits.index_select(0, here(rows))
    for index, one in edited.items():
        row = scores[index]
        if one.bias:
            row.index_add_(0, here(one.bias[0]), here(one.bias[1]))
        if one.repeated is not None:
            ids, factor = here(one.repeated), one.repetition_penalty
            values = row.index_select(0, ids)
            row.index_copy_(0, ids, torch.where(values > 0, values / factor, values * factor))
        if one.penalties:
            row.index_add_(0, here(one.penalties[0]), here(one.penalties[1]), alpha=-1)
        if one.forbidden is not None:
            row.masked_fill_(here(one.forbidden), -math.inf)
    if filters:
        cooled = _cooled(scores, scorings)
        scores.masked_fill_(cooled < _floors(cooled, scorings), -math.inf)
    return scores


def distributions(scores: Tensor, scorings: Sequence[Scoring]) -> Tensor:
    return _cooled(scores, scorings).softmax(1)


def drawn(weights: Tensor, uniforms: Tensor) -> Tensor:
    """A token from each row, in proportion to weights of at most 1."""
    reached = (weights * _UNIT).long().cumsum(1)
    total = reached[:, -1:]
    mark = (uniforms * total).long().minimum(total - 1)
    return (reached <= mark).sum(1, True).clamp(max=weights.shape[1] - 1)


def column(values: Iterable[float], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return upload(list(values), like.device, dtype or like.dtype)[:, None]


def _edits(one: Scoring) -> bool:
    return any(part is not None for part in (one.bias, one.repeated, one.penalties, one.forbidden))


def _cooled(scores: Tensor, scorings: Sequence[Scoring]) -> Tensor:
    heat = column((one.temperature or 1 for one in scorings), scores)
    return (scores - scores.amax(1, True)) / heat


def _floors(scores: Tensor, scorings: Sequence[Scoring]) -> Tensor:
    """The lowest score of each row that survives top-k, top-p and min-p."""
    scorings = [one if one.temperature else Scoring() for one in scorings]
    floors, width = column((one.min_p for one in scorings), scores).log(), scores.shape[1]
    if not any(one.top_k or one.top_p < 1 for one in scorings):
        return floors
    ranked = scores.sort(descending=True).values
    lasts = (min(one.top_k or width, width) - 1 for one in scorings)
    kth = ranked.gather(1, column(lasts, scores, torch.int64))
    reached = (ranked.exp() * (ranked >= kth) * _UNIT).long().cumsum(1)
    top_p = column((one.top_p for one in scorings), scores)
    short = (reached < (top_p * reached[:, -1:]).long()).sum(1, True)
    nucleus = ranked.gather(1, short.clamp(max=width - 1))
    return torch.where(top_p < 1, nucleus, kth).maximum(floors)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _shifted(bits: Tensor, places: int) -> Tensor:
    return bits >> places & (1 << 64 - places) - 1


def _noise(keys: Sequence[int], like: Tensor) -> Tensor:
    """That of native/ranking.cpp, to the precision of float32."""
    bits = torch.arange(1, like.shape[1] + 1, device=like.device) * _signed(0x9E3779B97F4A7C15)
    bits = bits + column(map(_signed, keys), like, torch.int64)
    bits = (bits ^ _shifted(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shifted(bits, 27)) * _signed(0x94D049BB133111EB)
    # The distance from one keeps its precision where the noise is largest.
    below_one = (_shifted(~(bits ^ _shifted(bits, 31)), 12).float() + 0.5) * 2.0**-52
    return -torch.log(-torch.log1p(-below_one.clamp(max=1 - 2.0**-24)))
