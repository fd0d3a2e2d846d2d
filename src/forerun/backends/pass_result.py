"""What can be asked of a pass once it has run."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from forerun.errors import DeadEnd, GenerationError
from forerun.utils.arrays import Array, Floats

_Answer = TypeVar("_Answer")
# Gives a row's answer, or raises the GenerationError that is that row's alone.
ByRow: TypeAlias = Callable[[int], _Answer]
# Tokens and their scores, best first, without any of minus infinity.
Ranking: TypeAlias = list[tuple[int, float]]
Amounts: TypeAlias = tuple[NDArray[np.intp], Floats]  # token ids, and a number for each


class Scoring(NamedTuple):
    """How one row's logits become scores, in the order of these fields."""

    bias: Amounts | None = None  # added
    repeated: NDArray[np.intp] | None = None  # their logits move away from being picked...
    repetition_penalty: float = 1.0  # ...by this factor
    penalties: Amounts | None = None  # subtracted
    forbidden: NDArray[np.bool_] | None = None  # one for each token
    temperature: float = 0.0  # with 0, the rest is left out
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    noise_key: int | None = None  # of the Gumbel noise that ranking adds
    alternatives: int = 0  # how many logprobs of the row will be asked for later


# Makes a row's scoring, given the row's width. That may take a grammar's mask, so it is put off.
Scorer: TypeAlias = Callable[[int], Scoring]


class Lottery(NamedTuple):
    """A row to draw from, with randomness that is independent of the shared noise."""

    scorer: Scorer
    uniform: Callable[[], float]


class Draw(NamedTuple):
    """A token that was drawn from the distribution `q`, which stays where it was made."""

    token: int
    chance: float
    q: Array


class Logprobs(NamedTuple):
    """A row's log-probabilities: of the token that was asked about, and of the likeliest."""

    chosen: float
    top: Ranking


class PassResult(Protocol):
    """The output rows of a pass, numbered through all its segments, on the device that made them.

    Each question is about many rows. A GPU answers all that have been asked with one copy to the
    host, when the first answer is read. That copy also holds what `top_k` and `logprobs` will need
    of those rows. The host works an answer out only if it is read, so read it before its scorer's
    state changes.
    """

    @property
    def logits(self) -> Array:
        """[rows, vocabulary] of float32. The caller must not change them."""

    @property
    def states(self) -> Array:
        """Of a head: the hidden state that each row hands to its children."""

    def wait(self) -> None:
        """Returns when the pass has run, so that it can be timed."""

    def resized(self, width: int) -> "PassResult":
        """With the vocabulary cut, or padded with tokens that are never picked."""

    def top_k(self, rows: Sequence[int], count: int) -> list[Ranking]:
        """By the logits as they are."""

    def rank(self, scorers: Mapping[int, Scorer], count: int) -> ByRow[Ranking]:
        """By scores with their noise. The first is the row's pick."""

    def draw(self, lotteries: Mapping[int, Lottery]) -> ByRow[Draw]:
        """From the softmax of the scores."""

    def judge(self, guesses: Mapping[int, tuple[Lottery, Draw]]) -> ByRow[int]:
        """Keeps x, drawn from q, with chance min(1, p(x) / q(x)), or else draws from max(p - q, 0).

        The first case gives t with chance min(p(t), q(t)), and the second adds the rest of p(t).
        """

    def logprobs(self, tokens: Mapping[int, int], count: int) -> ByRow[Logprobs]:
        """Of one token in each row and of the `count` likeliest, by the logits as they are."""


def softmax(ranking: Ranking) -> dict[int, float]:
    """The chances of its tokens, as if there were no others. None at all unless they are finite."""
    weights = {token: math.exp(score - ranking[0][1]) for token, score in ranking}
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()} if total < math.inf else {}


def check_finite(best_logit: float) -> float:
    if not math.isfinite(best_logit):
        raise GenerationError(
            "no token can be sampled, because the model's logits are not finite; "
            "check the checkpoint, or try another precision"
        )
    return best_logit


def check_allowed(best_score: float) -> float:
    if best_score == -math.inf:
        raise DeadEnd(
            "no token can be sampled, because logit_bias bans, or allowed_token_ids or min_tokens "
            "rule out, all that may come next; loosen them or the grammar"
        )
    return best_score
