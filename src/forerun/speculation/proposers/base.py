"""What a speculator needs from each of its drafters."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from forerun.backends.pass_result import PassResult
from forerun.speculation.draft import Draft, Outcome, TokenSequence
from forerun.speculation.policy.acceptance_monitor import AcceptanceMonitor
from forerun.speculation.policy.calibration import PendingEstimates
from forerun.speculation.policy.controller import Controller

Clock: TypeAlias = Callable[[], float]

# A run is followed no further once it is this unlikely to be reached.
NEGLIGIBLE = 0.02


class Proposer:
    """A drafter as the engine runs it.

    It may first meet a sequence at any point, and may be skipped for rounds.
    """

    hears_every_round = False  # even of drafts that it was not offered

    def __init__(self, name: str, estimates: PendingEstimates) -> None:
        self.name = name
        self.estimates = estimates
        self.monitor: AcceptanceMonitor | None = None  # of one that has logits

    @property
    def metered_seconds(self) -> float:
        """All its time so far that it has itself weighed against its gain, such as a model's."""
        return 0.0

    def chain(self, drafts: Sequence[Draft]) -> None:
        """Adds its one best run to each empty draft, as deep as it can, whatever that costs."""

    def extend(self, drafts: Sequence[Draft], controller: Controller) -> None:
        """Adds guesses with their chances, for as long as that is expected to pay."""
        raise NotImplementedError

    def commit(self, outcomes: Sequence[Outcome], result: PassResult) -> None:
        """Hears what became of a round's drafts, and may ask the target's result about them."""
        for outcome in outcomes:
            self.estimates.grade(outcome.draft, outcome.successors)

    def release(self, sequence: TokenSequence) -> None:
        """Frees whatever it holds for a sequence that has ended or been preempted."""

    def close(self) -> None:
        """Hears that another speculator takes over."""
