"""What a block is expected to bring, before its pass is paid for."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from forerun.speculation.draft import Draft
from forerun.speculation.policy.controller import Controller

GUESSES = 3  # below each node
# Until blocks have been seen. Hopeful, since a drafter that is never tried is never found to pay.
_TYPICAL = (0.78, 0.08, 0.03)
# The chances follow about the last 24 rounds. One probe stands for many, but is only one sample.
_STEP, _LARGEST_STEP = 1 / 24, 0.3


class BlockGains:
    """The recent chances of a block drafter's guesses, by depth and rank, if it works at all."""

    def __init__(self, depth: int) -> None:
        self._chances = np.tile(_TYPICAL, (depth, 1))
        self._step = 0.0

    def begin_round(self) -> None:
        self._step = min(self._step + _STEP, _LARGEST_STEP)

    def note(self, chances: Sequence[Sequence[float]]) -> None:
        """Of the guesses at each depth of one block, along its first choices."""
        for recent, some in zip(self._chances, chances, strict=False):
            recent += max(self._step, _STEP) * ([*some, *[0] * GUESSES][:GUESSES] - recent)
        self._step = 0.0

    def worthwhile(
        self,
        drafts: Sequence[Draft],
        values: Mapping[Draft, Sequence[float]],
        reliability: float,
        controller: Controller,
        seconds: Callable[[Sequence[Draft]], float],
    ) -> tuple[list[Draft], float]:
        """Those of the drafts whose blocks pay, and the profit of each in tokens.

        `values` are of the nodes that all of the round's drafts already have.
        """
        reach = np.cumprod([reliability, *self._chances[:-1, 0]])[:, None] * self._chances
        offers = {draft: _additions(reach, draft, values[draft]) for draft in drafts}
        worths = {draft: sum(some) for draft, some in offers.items()}

        def profit(chosen: Sequence[Draft]) -> float:
            merged = []
            for draft, own in values.items():
                more = offers[draft] if draft in chosen else ()
                merged += sorted([*own[1:], *more], reverse=True)[: draft.max_kept]
            return controller.plan(sorted(merged, reverse=True)).profit

        ranked = sorted(drafts, key=worths.__getitem__, reverse=True)
        best: list[Draft] = []
        most = 0.0
        while ranked:
            price = controller.price * seconds(ranked)
            # While the drafter is paused, this first test is all that a round pays for.
            if sum(worths[draft] for draft in ranked) - price > most:
                gain = profit(ranked) - profit([]) - price
                best, most = (ranked, gain) if gain > most else (best, most)
            ranked = ranked[: len(ranked) // 2]
        return best, most / max(len(best), 1)


def _additions(reach: np.ndarray, draft: Draft, values: Sequence[float]) -> list[float]:
    """A guess adds nothing at a depth that other drafters' guesses reach anyway."""
    reach = reach[: draft.max_depth]
    covered = np.bincount(draft.depths, values, len(reach) + 1)[1 : len(reach) + 1]
    additions: list[float] = (reach * np.maximum(1 - covered, 0)[:, None]).ravel().tolist()
    return additions
