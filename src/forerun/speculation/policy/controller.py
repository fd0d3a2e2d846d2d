"""Decides what is worth drafting and checking. It sees only numbers: no model, and no clock.

Time has a price in tokens: the rate at which they have lately been made. The long-run rate is
highest if each round maximises its expected tokens less the price of its time.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from forerun.speculation.policy.costs import CostModel

# The rate follows about the last ten rounds.
_RATE_STEP = 0.1
# After a copied passage it has to fall sooner, or time would stay too dear for any drafting.
_FALLEN, _FALLING_STEP = 0.5, 0.4
# A step in the cost, such as a tile's edge, is spread over this many further rows.
_LOOKAHEAD = 3
# Once a row costs this share of a plain token, even looking for guesses loses more than it finds.
_SATURATION = 0.85


class Plan(NamedTuple):
    """The controller's choice among the guesses on offer."""

    guesses: int  # how many of the offered ones to check
    profit: float  # their expected tokens, less the price of their rows
    threshold: float  # what one more guess would have to be worth to get in


class Controller:
    """Prices rows and drafting in tokens, and so sizes each round."""

    def __init__(self, costs: CostModel) -> None:
        self.costs = costs
        self.plain_seconds = self.price = 0.0
        self.requests = 1
        self._row_prices = [0.0]
        # In units of plain rounds, so that they outlive changes of load and of machine speed.
        self._recent_tokens = self._recent_time = 1.0
        self._recent_drafting = 0.0

    @property
    def speedup(self) -> float:
        return max(self._recent_tokens / self._recent_time, 1.0)

    @property
    def tokens_a_round(self) -> float:
        return self._recent_tokens

    @property
    def saturated(self) -> bool:
        return self.requests > 1 and self.row_price(0) > _SATURATION * self.speedup

    def begin(self, requests: int, rows: int, kv_tokens: int, most_guesses: int) -> None:
        """Starts a round whose pass has `rows` rows anyway, with so many requests running."""
        self.requests = requests
        self.plain_seconds = self.costs.seconds(requests, kv_tokens)
        self.price = self.speedup * requests / self.plain_seconds
        seconds = self.costs.table(rows, most_guesses + _LOOKAHEAD + 1, kv_tokens)
        self._row_prices = [(one - seconds[0]) * self.price for one in seconds]

    def row_price(self, guesses: int) -> float:
        """The price of one more row, beyond this many guesses."""
        prices = self._row_prices[guesses : guesses + _LOOKAHEAD + 1]
        return min((price - prices[0]) / rows for rows, price in enumerate(prices) if rows)

    def plan(self, values: Sequence[float], forced: int = 0) -> Plan:
        """`values` descend. `forced` other guesses are checked in any case."""
        prices = self._row_prices[forced : forced + len(values) + 1]
        worths = list(itertools.accumulate(values, initial=0.0))
        # In an easy passage the recent rate lags. Guesses left for the next round would be had at
        # this round's better rate, so that is what time costs now.
        overhead = self.price * self.plain_seconds * (1 + self._recent_drafting)
        rates = ((self.requests + w) / (overhead + p) for w, p in zip(worths, prices, strict=True))
        scale = max(1, *rates)
        profits = [worth - scale * (p - prices[0]) for worth, p in zip(worths, prices, strict=True)]
        best = profits.index(max(profits))
        # A newcomer either pays for a new row or takes the place of the weakest guess.
        weakest = values[best - 1] if best else 1.0
        threshold = min(scale * self.row_price(forced + best), weakest)
        return Plan(best, worths[best] - (prices[best] - prices[0]), threshold)

    def end(self, values: Sequence[float], draft_seconds: float) -> None:
        """Notes the guesses that were chosen, and what drafting them took."""
        rows_seconds = self._row_prices[len(values)] / self.price
        tokens = 1 + sum(values) / self.requests
        drafting = draft_seconds / self.plain_seconds
        time = 1 + rows_seconds / self.plain_seconds + drafting
        step = _FALLING_STEP if tokens / time < _FALLEN * self.speedup else _RATE_STEP
        self._recent_tokens += step * (tokens - self._recent_tokens)
        self._recent_time += step * (time - self._recent_time)
        self._recent_drafting += _RATE_STEP * (drafting - self._recent_drafting)


class GainEstimator:
    """Predicts what a drafter's next step will bring, from the chances of its last guesses."""

    _STEPS, _GUESSES = 24, 3
    _TYPICAL = ((0.98, 0.01), (0.92, 0.04), (0.75, 0.12), (0.55, 0.2), (0.4, 0.2), (0.25, 0.15))

    def __init__(self) -> None:
        self._steps: deque[Sequence[float]] = deque(maxlen=self._STEPS)
        self._steps += self._TYPICAL * (self._STEPS // len(self._TYPICAL))

    @property
    def first_choice(self) -> float:
        return sum(chances[0] for chances in self._steps if chances) / self._STEPS

    def note(self, chances: Sequence[float]) -> None:
        self._steps.append(chances[: self._GUESSES])

    def gains(self, values: Sequence[float], threshold: float) -> list[float]:
        """The expected profit from guessing below nodes of these values."""
        chances = sorted(itertools.chain(*self._steps))

        def gain(value: float) -> float:
            paying = chances[bisect.bisect(chances, threshold / value) :] if value > 0 else []
            return (value * sum(paying) - threshold * len(paying)) / self._STEPS

        return [gain(value) for value in values]


class ProbeSchedule:
    """Says when a drafter that does not pay may run all the same, so that a change is noticed."""

    # Of the time that passes.
    SHARE = 0.004
    # One miss proves little, so a probe has several steps if they fit in a quarter of a round.
    _MOST_STEPS, _STEPS_SHARE = 4, 0.25

    def __init__(self) -> None:
        self._saved = 0.0
        self._steps_left = 0
        self._just_paid = False

    def pays(self) -> None:
        self._saved, self._steps_left, self._just_paid = 0.0, 0, True

    def allows(self, round_seconds: float, step_seconds: float, resume_seconds: float) -> bool:
        """Ask once in each round in which the drafter does not pay."""
        steps = min(
            int(self._STEPS_SHARE * round_seconds / max(step_seconds, 1e-9)), self._MOST_STEPS
        )
        self._saved += self.SHARE * round_seconds
        if self._just_paid:  # it is still caught up, so making sure is cheap now
            self._steps_left, self._just_paid = steps, False
        elif self._saved >= resume_seconds + max(steps, 1) * step_seconds:
            self._steps_left, self._saved = max(steps, 1), 0.0
        self._steps_left = max(self._steps_left, 0) - 1
        return self._steps_left >= 0
