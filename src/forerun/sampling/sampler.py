"""How one request scores logits, shared by plain decoding, verifiers and drafters."""

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.pass_result import Amounts, Scoring
from forerun.sampling.params import RANDOM_SEED, SamplingParams

if TYPE_CHECKING:  # llguidance is slow to import
    from forerun.sampling.grammar import Grammar

# Below this, dividing by the temperature only risks overflow.
_GREEDY_BELOW = 1e-6
# The lowest bias is a ban, which not even a grammar overrules.
_BAN = -100


class Forcing(Protocol):
    """Tracks an answer token by token, and says when a certain token has to come next."""

    @property
    def forced(self) -> int | None: ...

    def after(self, token: int) -> "Forcing | None":
        """The tracker after one more token, or None once nothing will ever be forced."""


@dataclass(frozen=True, eq=False)
class Restrictions:
    """The rules that exclude tokens, whatever their scores."""

    grammar: "Grammar | None" = None
    allowed: frozenset[int] | None = None  # the only tokens that may be sampled
    min_tokens: int = 0  # before any of `ends`
    ends: frozenset[int] = frozenset()
    forcing: Forcing | None = None  # postponed while the other rules exclude its token
    suppressed: frozenset[int] = frozenset()


_UNRESTRICTED = Restrictions()


class Sampler:
    """One request's sampling options and history, which say how each row of logits is scored.

    Sampling is argmax(scores + noise), with Gumbel noise fixed by the seed, position and token.
    So a sample depends only on the tokens before it, and a drafter can rank by the same noise.
    `path` is the guessed tokens between the committed ones and the position in question.
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        choice: int = 0,
        restrictions: Restrictions = _UNRESTRICTED,
    ) -> None:
        self._restrictions = restrictions
        self.grammar = restrictions.grammar.start() if restrictions.grammar else None
        self._forcing = restrictions.forcing
        self._temperature = params.temperature or 0
        self.greedy = self._temperature < _GREEDY_BELOW
        seed = secrets.randbits(64) if params.seed in (None, RANDOM_SEED) else params.seed
        self._seed = (seed or 0) % 2**64
        if choice:  # no position is this high, so the key is unrelated to any noise of the seed's
            self._seed = _native.noise_key(self._seed, 2**63 + choice)
        self._filters = (params.top_k or 0, params.top_p or 1, params.min_p or 0)
        self._repetition = params.repetition_penalty or 1
        self._frequency = params.frequency_penalty or 0
        self._presence = params.presence_penalty or 0
        self._logit_bias = params.logit_bias
        self._alternatives = params.logprobs or 0
        self._seen = set(prompt if self._repetition != 1 else ())
        self._generated: Counter[int] = Counter()
        self._start = self._position = len(prompt)

    @cached_property
    def random(self) -> np.random.Generator:
        """The generator for rejection sampling, which is independent of the shared noise."""
        return np.random.default_rng(self._seed)

    def commit(self, token: int) -> None:
        self._seen.add(token)
        self._generated[token] += 1
        self._position += 1
        self._forcing = self._forcing and self._forcing.after(token)
        if self.grammar:
            self.grammar = self.grammar.after([token])

    def scoring(self, width: int, path: Sequence[int] = ()) -> Scoring:
        """How to score a row of `width` logits that follows the committed tokens and `path`."""
        repeats = self._repetition != 1
        position = self._position + len(path)
        return Scoring(
            self._bias if self._logit_bias or self._restrictions.suppressed else None,
            np.fromiter(self._seen.union(path), np.intp) if repeats else None,
            self._repetition,
            self._penalties(path) if self._frequency or self._presence else None,
            self._forbidden(width, path),
            0 if self.greedy else self._temperature,
            *self._filters,
            None if self.greedy else _native.noise_key(self._seed, position),
            self._alternatives,
        )

    @cached_property
    def _bias(self) -> Amounts:
        """The logit bias as arrays, made lazily: hundreds of queued answers may have a long one."""
        bias = {**self._logit_bias, **dict.fromkeys(self._restrictions.suppressed, -np.inf)}
        return np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)

    @cached_property
    def _allowed(self) -> NDArray[np.intp]:
        return np.fromiter(self._restrictions.allowed or (), np.intp)

    def _forbidden(self, width: int, path: Sequence[int]) -> NDArray[np.bool_] | None:
        rules = self._restrictions
        too_early = self._position + len(path) - self._start < rules.min_tokens
        forcing = self._forcing
        for token in path if forcing else ():
            forcing = forcing and forcing.after(token)
        forced = forcing.forced if forcing else None
        if not (self.grammar or too_early or rules.allowed is not None or forced is not None):
            return None
        grammar = self.grammar
        forbidden = grammar.after(path).forbidden(width) if grammar else np.zeros(width, np.bool_)
        if rules.allowed is not None:
            outside = np.ones(width, np.bool_)
            outside[self._allowed] = False
            forbidden |= outside
        if too_early:
            forbidden[[token for token in rules.ends if token < width]] = True
        tokens, bias = self._bias
        forbidden[tokens[bias <= _BAN]] = True
        if forced is not None and forced < width and not forbidden[forced]:
            forbidden[:], forbidden[forced] = True, False
        return forbidden

    def _penalties(self, path: Sequence[int]) -> Amounts:
        counts = self._generated + Counter(path) if path else self._generated
        times = np.fromiter(counts.values(), np.float32)
        return np.fromiter(counts, np.intp), times * self._frequency + self._presence
