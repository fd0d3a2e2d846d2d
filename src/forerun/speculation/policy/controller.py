"""Decides what is worth drafting and verifying. The controller sees no model and no clock.

Time has a price in tokens: the recent rate of generation. The long-run rate is highest if each
round maximises its expected tokens minus the price of its time.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from forerun.speculation.policy.costs import CostModel

# The rate's moving average follows about the last ten rounds. No other step won in replays (Zen 3).
_RATE_STEP = 0.1
# A round this far below the average rate, as after a copied passage, takes the larger step.
# Otherwise time would stay too expensive for any drafting.
_FALLING_BELOW = 0.5
_FALLING_STEP = 0.4
# A jump in the cost, such as a tile's edge, is spread over this many further rows. No other
# number won in replays (Zen 3).
_LOOKAHEAD_ROWS = 3
# Once a row costs this share of a plain token, even looking for guesses loses more than it gains.
_SATURATION = 0.85


class Plan(NamedTuple):
    """The controller's choice among the guesses on offer."""

    guesses: int  # how many of them to verify
    profit: float  # their expected tokens, minus the price of their rows
    threshold: float  # the value that one more guess would need to be selected


class Controller:
    """Prices rows and drafting in tokens, and so sizes each round."""

    def __init__(self, costs: CostModel) -> None:
        self.costs = costs
        self.plain_seconds = self.price = 0.0  # a plain round's time, and tokens per second
        self.requests = 1
        self._row_prices = [0.0]
        # In units of plain rounds, so that they outlive changes of load and of machine speed.
        self._recent_tokens = self._recent_time = 1.0
        self._recent_drafting = 0.0

    @property
    def speedup(self) -> float:
        return max(self._recent_tokens / self._recent_time, 1.0)

    @property
    def tokens_per_round(self) -> float:
        """The moving average of a round's expected tokens, for one request."""
        return self._recent_tokens

    @property
    def saturated(self) -> bool:
        """Whether the batch makes rows so expensive that no drafter should run."""
        return self.requests > 1 and self.row_price(0) > _SATURATION * self.speedup

    def begin(self, requests: int, rows: int, kv_tokens: int, max_guesses: int) -> None:
        """Starts a round for `requests` running requests, with `rows` rows before any guesses."""
        self.requests = requests
        self.plain_seconds = self.costs.seconds(requests, kv_tokens)
        self.price = self.speedup * requests / self.plain_seconds
        seconds = self.costs.table(rows, max_guesses + _LOOKAHEAD_ROWS + 1, kv_tokens)
        self._row_prices = [(pass_seconds - seconds[0]) * self.price for pass_seconds in seconds]

    def row_price(self, guesses: int) -> float:
        """The lowest mean price of a row, among the next few rows after `guesses`."""
        prices = self._row_prices[guesses : guesses + _LOOKAHEAD_ROWS + 1]
        return min((price - prices[0]) / rows for rows, price in enumerate(prices) if rows)

    def plan(self, values: Sequence[float], forced: int = 0) -> Plan:
        """Chooses how many of the descending `values` to verify, on top of `forced` others."""
        prices = self._row_prices[forced : forced + len(values) + 1]
        totals = list(itertools.accumulate(values, initial=0.0))
        # In an easy passage the recent rate lags. Guesses left for the next round would be had at
        # this round's better rate, so that rate is the price of time.
        overhead = self.price * self.plain_seconds * (1 + self._recent_drafting)
        rates = ((self.requests + t) / (overhead + p) for t, p in zip(totals, prices, strict=True))
        scale = max(1, *rates)
        profits = [total - scale * (p - prices[0]) for total, p in zip(totals, prices, strict=True)]
        best = profits.index(max(profits))
        # A further guess either pays for a new row or replaces the weakest selected one.
        weakest = values[best - 1] if best else 1.0
        threshold = min(scale * self.row_price(forced + best), weakest)
        return Plan(best, totals[best] - (prices[best] - prices[0]), threshold)

    def end(self, values: Sequence[float], draft_seconds: float) -> None:
        """Updates the recent rate from the selected guesses' values and the time spent drafting."""
        rows_seconds = self._row_prices[len(values)] / self.price
        tokens = 1 + sum(values) / self.requests
        drafting = draft_seconds / self.plain_seconds
        time = 1 + rows_seconds / self.plain_seconds + drafting
        step = _FALLING_STEP if tokens / time < _FALLING_BELOW * self.speedup else _RATE_STEP
        self._recent_tokens += step * (tokens - self._recent_tokens)
        self._recent_time += step * (time - self._recent_time)
        self._recent_drafting += _RATE_STEP * (drafting - self._recent_drafting)


class GainEstimator:
    """Predicts what a drafter's next step will gain, from the chances of its recent guesses."""

    _RECENT_STEPS = 24
    _GUESSES_PER_STEP = 3
    _PRIOR_CHANCES = (
        (0.98, 0.01),
        (0.92, 0.04),
        (0.75, 0.12),
        (0.55, 0.2),
        (0.4, 0.2),
        (0.25, 0.15),
    )

    def __init__(self) -> None:
        self._steps: deque[Sequence[float]] = deque(maxlen=self._RECENT_STEPS)
        self._steps += self._PRIOR_CHANCES * (self._RECENT_STEPS // len(self._PRIOR_CHANCES))

    @property
    def first_choice(self) -> float:
        """The mean chance of a step's best guess."""
        return sum(chances[0] for chances in self._steps if chances) / self._RECENT_STEPS

    def note(self, chances: Sequence[float]) -> None:
        self._steps.append(chances[: self._GUESSES_PER_STEP])

    def gains(self, values: Sequence[float], threshold: float) -> list[float]:
        """The expected profit from guessing below nodes of these values."""
        chances = sorted(itertools.chain(*self._steps))

        def gain(value: float) -> float:
            paying = chances[bisect.bisect(chances, threshold / value) :] if value > 0 else []
            return (value * sum(paying) - threshold * len(paying)) / self._RECENT_STEPS

        return [gain(value) for value in values]


class ProbeSchedule:
    """Says when to probe a paused drafter: to run it at a loss, in case it has begun to pay."""

    TIME_SHARE = 0.004  # of the elapsed time, which probes may take
    _MAX_STEPS = 4  # one miss proves little, so a probe has several steps
    _STEPS_SHARE = 0.25  # of a round, which those steps must fit in

    def __init__(self) -> None:
        self._saved = 0.0
        self._steps_left = 0
        self._just_paid = False

    def pays(self) -> None:
        """Records that the drafter pays in this round."""
        self._saved, self._steps_left, self._just_paid = 0.0, 0, True

    def allows(self, round_seconds: float, step_seconds: float, resume_seconds: float) -> bool:
        """Whether to probe. Call it once in each round in which the drafter does not pay."""
        steps = min(
            int(self._STEPS_SHARE * round_seconds / max(step_seconds, 1e-9)), self._MAX_STEPS
        )
        self._saved += self.TIME_SHARE * round_seconds
        if self._just_paid:  # the drafter is still caught up, so a probe is cheap
            self._steps_left, self._just_paid = steps, False
        elif self._saved >= resume_seconds + max(steps, 1) * step_seconds:
            self._steps_left, self._saved = max(steps, 1), 0.0
        self._steps_left = max(self._steps_left, 0) - 1
        return self._steps_left >= 0
