"""What a speculator needs from each of its drafters."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from forerun.backends.pass_result import PassResult
from forerun.speculation.draft import Draft, Outcome, TokenSequence
from forerun.speculation.policy.acceptance_monitor import AcceptanceMonitor
from forerun.speculation.policy.calibration import PendingEstimates
from forerun.speculation.policy.controller import Controller

Clock: TypeAlias = Callable[[], float]

# A branch is extended no further once its chance of being accepted falls below this.
MIN_NODE_VALUE = 0.02


class Proposer:
    """A drafter as the engine runs it.

    A proposer may first see a sequence at any point in the answer, and may be skipped for rounds.
    """

    commits_every_round = False  # whether `commit` also gets drafts that it was not offered

    def __init__(self, name: str, estimates: PendingEstimates) -> None:
        self.name = name
        self.estimates = estimates
        self.monitor: AcceptanceMonitor | None = None  # if the drafter has logits

    @property
    def metered_seconds(self) -> float:
        """Total time that the proposer itself weighs against its gain, such as a model's passes."""
        return 0.0

    def chain(self, drafts: Sequence[Draft]) -> None:
        """Adds the single best chain to each empty draft, as deep as allowed, at any cost."""

    def extend(self, drafts: Sequence[Draft], controller: Controller) -> None:
        """Adds guesses with their chances, for as long as that is expected to pay."""
        raise NotImplementedError

    def commit(self, outcomes: Sequence[Outcome], result: PassResult) -> None:
        """Learns from the outcomes of a round's drafts, and may query the target's result."""
        for outcome in outcomes:
            self.estimates.grade(outcome.draft, outcome.successors)

    def release(self, sequence: TokenSequence) -> None:
        """Frees whatever the proposer holds for a sequence that has ended or been preempted."""

    def close(self) -> None:
        """Releases what the proposer holds of the target, when another speculator takes over."""
