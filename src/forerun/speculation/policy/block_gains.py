"""Estimates what a draft block will gain, before its pass is paid for."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from forerun.speculation.draft import Draft
from forerun.speculation.policy.controller import Controller

GUESSES_PER_NODE = 3
# By rank. They are optimistic, since a drafter that is never tried is never found to pay.
_PRIOR_CHANCES = (0.78, 0.08, 0.03)
_STEP = 1 / 24  # of the moving average, which follows about the last 24 rounds
_MAX_STEP = 0.3  # a probe stands for many rounds, but is only one sample


class BlockGains:
    """Recent chances of a block drafter's guesses by depth and rank, assuming that it works."""

    def __init__(self, depth: int) -> None:
        self._chances = np.tile(_PRIOR_CHANCES, (depth, 1))
        self._step = 0.0

    def begin_round(self) -> None:
        self._step = min(self._step + _STEP, _MAX_STEP)

    def note(self, chances: Sequence[Sequence[float]]) -> None:
        """Records one draft block's chances by depth and rank, along its first choices."""
        for recent, observed in zip(self._chances, chances, strict=False):
            recent += max(self._step, _STEP) * (
                [*observed, *[0] * GUESSES_PER_NODE][:GUESSES_PER_NODE] - recent
            )
        self._step = 0.0

    def worthwhile(
        self,
        drafts: Sequence[Draft],
        values: Mapping[Draft, Sequence[float]],
        reliability: float,
        controller: Controller,
        seconds: Callable[[Sequence[Draft]], float],
    ) -> tuple[list[Draft], float]:
        """Returns the drafts for which a draft block pays, and their mean profit in tokens.

        `values` holds the values of the existing nodes, for all of the round's drafts.
        """
        reach = np.cumprod([reliability, *self._chances[:-1, 0]])[:, None] * self._chances
        offers = {draft: _additions(reach, draft, values[draft]) for draft in drafts}
        totals = {draft: sum(additions) for draft, additions in offers.items()}

        def profit(chosen: Sequence[Draft]) -> float:
            merged = []
            for draft, existing in values.items():
                added = offers[draft] if draft in chosen else ()
                merged += sorted([*existing[1:], *added], reverse=True)[: draft.max_selected]
            return controller.plan(sorted(merged, reverse=True)).profit

        ranked = sorted(drafts, key=totals.__getitem__, reverse=True)
        best: list[Draft] = []
        best_gain = 0.0
        while ranked:
            price = controller.price * seconds(ranked)
            # While the drafter is paused, a round pays only for this cheap upper bound.
            if sum(totals[draft] for draft in ranked) - price > best_gain:
                gain = profit(ranked) - profit([]) - price
                best, best_gain = (ranked, gain) if gain > best_gain else (best, best_gain)
            ranked = ranked[: len(ranked) // 2]
        return best, best_gain / max(len(best), 1)


def _additions(reach: np.ndarray, draft: Draft, values: Sequence[float]) -> list[float]:
    """The values that a draft block would add, less each depth's cover by other drafters."""
    reach = reach[: draft.max_depth]
    covered = np.bincount(draft.depths, values, len(reach) + 1)[1 : len(reach) + 1]
    additions: list[float] = (reach * np.maximum(1 - covered, 0)[:, None]).ravel().tolist()
    return additions
