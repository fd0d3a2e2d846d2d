"""How one request scores logits, shared by plain decoding, verifiers and drafters."""

import secrets
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from forerun import _native
from forerun.backends.pass_result import Amounts, Scoring
from forerun.sampling.params import SamplingParams

if TYPE_CHECKING:  # llguidance is slow to import
    from forerun.sampling.grammar import GrammarState

# Below this, dividing by the temperature only risks overflow.
_GREEDY_BELOW = 1e-6
# The lowest bias is a ban, which not even a grammar overrules.
_BAN = -100


class Sampler:
    """One request's sampling options and history, which say how each row of logits is scored.

    Sampling is argmax(scores + noise), with Gumbel noise fixed by the seed, position and token.
    So a pick depends only on the tokens before it, and a drafter can rank by the very same noise.
    `path` is the guessed tokens between the committed ones and the position in question.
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
        self._alternatives = params.logprobs or 0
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

    def scoring(self, width: int, path: Sequence[int] = ()) -> Scoring:
        """For a row of `width` logits."""
        forbidden = None
        if self.grammar:
            forbidden = self.grammar.after(path).forbidden(width)
            forbidden[self._banned] = True
        repeats = self._repetition != 1
        position = self._position + len(path)
        return Scoring(
            (self._biased, self._bias) if len(self._biased) else None,
            np.fromiter(self._seen.union(path), np.intp) if repeats else None,
            self._repetition,
            self._penalties(path) if self._frequency or self._presence else None,
            forbidden,
            0 if self.greedy else self._temperature,
            *self._filters,
            None if self.greedy else _native.noise_key(self._seed, position),
            self._alternatives,
        )

    def _penalties(self, path: Sequence[int]) -> Amounts:
        counts = self._generated + Counter(path) if path else self._generated
        times = np.fromiter(counts.values(), np.float32)
        return np.fromiter(counts, np.intp), times * self._frequency + self._presence
