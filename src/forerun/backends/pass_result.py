"""The interface to a pass's output: picks, rankings, draws and logprobs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from forerun.errors import DeadEnd, GenerationError
from forerun.utils.arrays import Array, Floats

_Answer = TypeVar("_Answer")
# Returns the answer for a row, or raises a GenerationError that concerns only that row.
ByRow: TypeAlias = Callable[[int], _Answer]
# Tokens and their scores, best first, leaving out scores of minus infinity.
Ranking: TypeAlias = list[tuple[int, float]]
Amounts: TypeAlias = tuple[NDArray[np.intp], Floats]  # token ids, and a number for each


class Scoring(NamedTuple):
    """How one row's logits become scores, in the order of these fields."""

    bias: Amounts | None = None  # added to the logits
    repeated: NDArray[np.intp] | None = None  # tokens whose logits get the repetition penalty
    repetition_penalty: float = 1.0  # divides positive logits, and multiplies negative ones
    penalties: Amounts | None = None  # subtracted from the logits
    forbidden: NDArray[np.bool_] | None = None  # a mask over the vocabulary
    temperature: float = 0.0  # 0 is greedy, without filters or noise
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    noise_key: int | None = None  # seeds the Gumbel noise that `rank` adds
    alternatives: int = 0  # how many logprobs of the row will be asked for later


# Makes a row's scoring, given the row's width. It is lazy because it may need a grammar's mask.
Scorer: TypeAlias = Callable[[int], Scoring]


class RowSampler(NamedTuple):
    """How to sample one row: its scorer, and an RNG independent of the shared Gumbel noise."""

    scorer: Scorer
    uniform: Callable[[], float]


class Draw(NamedTuple):
    """A sampled token, its probability, and its distribution `q`, which stays on its device."""

    token: int
    chance: float
    q: Array


class Logprobs(NamedTuple):
    """A row's log-probabilities: of the token that was asked about, and of the top tokens."""

    chosen: float
    top: Ranking


class PassResult(Protocol):
    """The output rows of a pass, numbered through all its segments, on the device that made them.

    Each method asks about many rows. A GPU answers all pending requests with one copy to the host,
    when the first answer is read. That copy also holds what `top_k` and `logprobs` will need of
    those rows. The CPU computes an answer only when it is read, so read it before anything that its
    scorer depends on changes.
    """

    @property
    def logits(self) -> Array:
        """[rows, vocabulary] of float32. The caller must not change them."""

    @property
    def hidden_states(self) -> Array:
        """For a draft head: the hidden state that each row passes to its children."""

    def wait(self) -> None:
        """Blocks until the pass has run, so that it can be timed."""

    def resized(self, width: int) -> "PassResult":
        """This result with its vocabulary cut to `width`, or padded with tokens never picked."""

    def top_k(self, rows: Sequence[int], count: int) -> list[Ranking]:
        """Each row's `count` best tokens by raw logits."""

    def rank(self, scorers: Mapping[int, Scorer], count: int) -> ByRow[Ranking]:
        """Each row's `count` best tokens by score plus noise. The first is the sampled token."""

    def draw(self, samplers: Mapping[int, RowSampler]) -> ByRow[Draw]:
        """Samples a token for each row from the softmax of its scores."""

    def judge(self, guesses: Mapping[int, tuple[RowSampler, Draw]]) -> ByRow[int]:
        """Verifies each row's draft token x, drawn from q, by rejection sampling.

        Gives x with probability min(1, p(x) / q(x)), or else a draw from max(p - q, 0). The first
        case gives a token t with probability min(p(t), q(t)), and the second adds the rest of p(t).
        """

    def logprobs(self, tokens: Mapping[int, int], count: int) -> ByRow[Logprobs]:
        """Logprobs, from raw logits, of one given token in each row and of its `count` best."""


def softmax(ranking: Ranking) -> dict[int, float]:
    """Probabilities normalised over the ranking's tokens alone. Empty if they are not finite."""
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
