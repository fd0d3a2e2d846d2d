"""The result of a pass that ran on a GPU. Only a few numbers of each row leave it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.backends.pass_result import (
    ByRow,
    Logprobs,
    Ranking,
    Scorer,
    Scoring,
    check_allowed,
    check_finite,
    softmax,
)
from forerun.errors import GenerationError
from forerun.utils.arrays import Array, Floats


class DeviceResult:
    """A `PassResult` in torch. It answers for all rows at once, with one copy to the host."""

    def __init__(self, logits: Tensor, states: Array = None) -> None:
        self.logits, self.states = logits, states

    def resized(self, width: int) -> "DeviceResult":
        missing = width - self.logits.shape[1]
        if missing <= 0:
            return DeviceResult(self.logits[:, :width], self.states)
        padded = torch.nn.functional.pad(self.logits, (0, missing), value=-math.inf)
        return DeviceResult(padded, self.states)

    def top_k(self, rows: Sequence[int], count: int) -> list[Ranking]:
        if not rows:
            return []
        return list(map(_ranking, _best(self.logits[list(rows)], count).tolist()))

    def rank(self, scorers: Mapping[int, Scorer], count: int) -> ByRow[Ranking]:
        def best(scores: Tensor, scorings: Sequence[Scoring]) -> Tensor:
            keys = {i: one.noise_key for i, one in enumerate(scorings) if one.noise_key is not None}
            if keys:
                scores[list(keys)] += _noise(list(keys.values()), scores)
            return _best(scores, count)

        found = self._from_scores(scorers, best)
        return lambda row: _ranking(found(row).tolist())

    def distributions(self, scorers: Mapping[int, Scorer]) -> ByRow[NDArray[np.float64]]:
        found = self._from_scores(scorers, lambda scores, _: scores)
        return lambda row: softmax(found(row))

    def logprobs(self, tokens: Mapping[int, int], count: int) -> ByRow[Logprobs]:
        found: dict[int, list[float]] = {}
        if tokens:
            logits = self.logits[list(tokens)]
            chosen = logits.gather(1, _column(tokens.values(), logits, torch.int64))
            columns = logits.amax(1, True), logits.logsumexp(1, True), chosen, _best(logits, count)
            found = dict(zip(tokens, torch.cat(columns, 1).tolist(), strict=True))

        def of_row(row: int) -> Logprobs:
            best, total, logit, *top = found[row]
            check_finite(best)
            return Logprobs(logit - total, [(token, one - total) for token, one in _ranking(top)])

        return of_row

    def _from_scores(
        self, scorers: Mapping[int, Scorer], reduce: Callable[[Tensor, Sequence[Scoring]], Tensor]
    ) -> ByRow[Floats]:
        scorings: dict[int, Scoring] = {}
        errors: dict[int, GenerationError] = {}
        for row, scorer in scorers.items():
            try:
                scorings[row] = scorer(self.logits.shape[1])
            except GenerationError as error:
                errors[row] = error
        found: dict[int, Floats] = {}
        if each := list(scorings.values()):
            scores, best, allowed = _scores(self.logits[list(scorings)], each)
            columns = torch.cat([best, allowed, reduce(scores, each)], 1)
            found = dict(zip(scorings, columns.cpu().numpy(), strict=True))

        def of_row(row: int) -> Floats:
            if row in errors:
                raise errors[row]
            check_finite(found[row][0])
            check_allowed(found[row][1])
            return found[row][2:]

        return of_row


def _column(values: Iterable[float], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.tensor(list(values), dtype=dtype or like.dtype, device=like.device)[:, None]


def _best(scores: Tensor, count: int) -> Tensor:
    """Each row's best tokens, and then their scores. Any id is exact in float32."""
    values, tokens = scores.topk(min(count, scores.shape[1]))
    return torch.cat([tokens.float(), values], 1)


def _ranking(best: Sequence[float]) -> Ranking:
    pairs = zip(best[: len(best) // 2], best[len(best) // 2 :], strict=True)
    return [(int(token), score) for token, score in pairs if score > -math.inf]


def _scores(scores: Tensor, scorings: Sequence[Scoring]) -> tuple[Tensor, Tensor, Tensor]:
    """Changes its argument. Also returns each row's best before and after the grammar's mask."""
    here = partial(torch.as_tensor, device=scores.device)
    for row, one in zip(scores, scorings, strict=True):
        if one.bias:
            row[here(one.bias[0])] += here(one.bias[1])
        if one.repeated is not None:
            ids, factor = here(one.repeated), one.repetition_penalty
            row[ids] = torch.where(row[ids] > 0, row[ids] / factor, row[ids] * factor)
        if one.penalties:
            row[here(one.penalties[0])] -= here(one.penalties[1])
    best = scores.amax(1, True)
    for row, one in zip(scores, scorings, strict=True):
        if one.forbidden is not None:
            row.masked_fill_(here(one.forbidden), -math.inf)
    allowed = scores.amax(1, True)
    if any(one.temperature for one in scorings):
        heat = _column((one.temperature for one in scorings), scores)
        scores = torch.where(heat > 0, (scores - allowed) / heat, scores)
        scores.masked_fill_((scores < _floors(scores, scorings)) & (heat > 0), -math.inf)
    return scores, best, allowed


def _floors(scores: Tensor, scorings: Sequence[Scoring]) -> Tensor:
    """The lowest score of each row that survives top-k, top-p and min-p."""
    floors, width = _column((one.min_p for one in scorings), scores).log(), scores.shape[1]
    if not any(one.top_k or one.top_p < 1 for one in scorings):
        return floors
    ranked = scores.sort(descending=True).values
    lasts = (min(one.top_k or width, width) - 1 for one in scorings)
    kth = ranked.gather(1, _column(lasts, scores, torch.int64))
    reached = (ranked.exp() * (ranked >= kth)).cumsum(1)
    top_p = _column((one.top_p for one in scorings), scores)
    nucleus = ranked.gather(1, (reached < top_p * reached[:, -1:]).sum(1, True))
    return torch.where(top_p < 1, nucleus, kth).maximum(floors)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _shifted(bits: Tensor, places: int) -> Tensor:
    return bits >> places & (1 << 64 - places) - 1


def _noise(keys: Sequence[int], like: Tensor) -> Tensor:
    """That of native/ranking.cpp, to the precision of float32."""
    bits = torch.arange(1, like.shape[1] + 1, device=like.device) * _signed(0x9E3779B97F4A7C15)
    bits = bits + _column(map(_signed, keys), like, torch.int64)
    bits = (bits ^ _shifted(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shifted(bits, 27)) * _signed(0x94D049BB133111EB)
    # The distance from one keeps its precision where the noise is largest.
    below_one = (_shifted(~(bits ^ _shifted(bits, 31)), 12).float() + 0.5) * 2.0**-52
    return -torch.log(-torch.log1p(-below_one.clamp(max=1 - 2.0**-24)))
