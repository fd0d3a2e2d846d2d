"""One request's path from logits to tokens, shared by plain decoding, verifiers and drafters."""

import math
import secrets
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.errors import DeadEnd, GenerationError
from forerun.sampling.params import SamplingParams
from forerun.sampling.rows import operations
from forerun.utils.arrays import Logits

if TYPE_CHECKING:  # llguidance is slow to import
    from forerun.sampling.grammar import GrammarState

# Below this, dividing by the temperature only risks overflow.
_GREEDY_BELOW = 1e-6
# The lowest bias is a ban, which not even a grammar overrules.
_BAN = -100


class Sampler:
    """Sampling is argmax(scores + noise), with Gumbel noise fixed by the seed, position and token.

    So a pick depends only on the text before it, and a drafter can rank by the very same noise.
    `path` is always the guessed tokens between the committed text and the position in question.
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        choice: int = 0,
        grammar: "GrammarState | None" = None,
    ) -> None:
        self.grammar = grammar.fork() if grammar else None
        self._temperature = params.temperature or 0
        self.greedy = self._temperature < _GREEDY_BELOW
        self._seed = (secrets.randbits(64) if params.seed is None else params.seed) % 2**64
        if choice:  # no position is this high, so the key is unrelated to any noise of the seed's
            self._seed = _native.noise_key(self._seed, 2**63 + choice)
        self._filters = (params.top_k or 0, params.top_p or 1, params.min_p or 0)
        self._repetition = params.repetition_penalty or 1
        self._frequency = params.frequency_penalty or 0
        self._presence = params.presence_penalty or 0
        self._biased = np.array(list(params.logit_bias), np.intp)
        self._bias = np.array(list(params.logit_bias.values()), np.float32)
        self._banned = self._biased[self._bias <= _BAN]
        self._adjusts = bool(
            params.logit_bias or self._repetition != 1 or self._frequency or self._presence
        )
        self._seen = set(prompt)
        self._generated: Counter[int] = Counter()
        self._position = len(prompt)

    @cached_property
    def random(self) -> np.random.Generator:
        """Randomness that is independent of the shared noise."""
        return np.random.default_rng(self._seed)

    def commit(self, token: int) -> None:
        self._seen.add(token)
        self._generated[token] += 1
        self._position += 1
        if self.grammar:
            self.grammar = self.grammar.after([token])

    def pick(self, logits: Logits) -> int:
        return self.rank(logits, 1)[0][0]

    def rank(self, logits: Logits, count: int, path: Sequence[int] = ()) -> list[tuple[int, float]]:
        """The likeliest picks, best first, with their noisy scores."""
        key = None if self.greedy else _native.noise_key(self._seed, self._position + len(path))
        return operations(logits).top_k(self._scores(logits, path), count, key)

    def distribution(self, logits: Logits, path: Sequence[int] = ()) -> NDArray[np.float64]:
        """The chance that `pick` gives each token, over all seeds. Not for greedy requests."""
        scores = operations(logits).fetched(self._scores(logits, path))
        weights: NDArray[np.float64] = np.exp(scores, dtype=np.float64)
        weights /= weights.sum()
        return weights

    def draw(self, weights: NDArray[np.float64]) -> int:
        cumulative = weights.cumsum()
        return int(cumulative.searchsorted(self.random.random() * cumulative[-1], side="right"))

    def _scores(self, logits: Logits, path: Sequence[int]) -> Logits:
        rows = operations(logits)
        scores = self._adjusted(logits, path) if self._adjusts else logits
        best = _finite_maximum(scores)
        if self.grammar:
            forbidden = self.grammar.after(path).forbidden(len(scores))
            forbidden[self._banned] = True
            scores = rows.where(rows.beside(scores, forbidden), -math.inf, scores)
            if (best := float(scores.max())) == -math.inf:
                raise DeadEnd(
                    "no token can be sampled, because logit_bias bans all that the grammar allows "
                    "next; loosen one of them"
                )
        if self.greedy:
            return scores
        scores = scores - best
        scores /= self._temperature
        floor = rows.floor(scores, *self._filters)
        if floor > -math.inf:
            scores[scores < floor] = -math.inf
        return scores

    def _adjusted(self, logits: Logits, path: Sequence[int]) -> Logits:
        rows = operations(logits)
        scores, beside = rows.copy(logits), partial(rows.beside, logits)
        scores[beside(self._biased)] += beside(self._bias)
        if self._repetition != 1:
            seen = beside(np.fromiter(self._seen.union(path), np.intp))
            values = scores[seen]
            scores[seen] = rows.where(
                values > 0, values / self._repetition, values * self._repetition
            )
        if self._frequency or self._presence:
            counts = self._generated + Counter(path) if path else self._generated
            times = np.fromiter(counts.values(), np.float32)
            amounts = times * self._frequency + self._presence
            scores[beside(np.fromiter(counts, np.intp))] -= beside(amounts)
        return scores


def _finite_maximum(logits: Logits) -> float:
    best = float(logits.max())
    if not math.isfinite(best):
        raise GenerationError(
            "no token can be sampled, because the model's logits are not finite; "
            "check the checkpoint, or try another precision"
        )
    return best


def log_probabilities(
    logits: Logits, token: int, alternatives: int
) -> tuple[float, list[tuple[int, float]]]:
    """Those of `token` and of the likeliest tokens, before any processor."""
    rows = operations(logits)
    total = rows.log_total(logits, _finite_maximum(logits))
    top = rows.top_k(logits, alternatives) if alternatives else []
    return float(logits[token]) - total, [(other, logit - total) for other, logit in top]
