"""When a server trains, what it tells the process of a run, and what that answers."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from forerun.config import EngineConfig

if TYPE_CHECKING:
    from forerun.learning.learnt_folder import LearntState


class Budget(NamedTuple):
    """The limits of one run. Seconds count only while the server rests."""

    tokens: int  # of new answers
    general_seconds: float  # for having the target write general text
    training_seconds: float
    race_seconds: float


class Schedule(NamedTuple):
    """A run begins after so many new tokens, and computes only after so long a rest."""

    new_tokens: int = 20_000
    rest_seconds: float = 60
    # With loading, rounding and the check on general text, this is under ten minutes on two cores.
    first_run: Budget = Budget(25_000, 100, 240, 60)
    later_runs: Budget = Budget(200_000, 120, 1500, 120)


class RunPlan(NamedTuple):
    config: EngineConfig
    folder: Path
    state: "LearntState"
    budget: Budget


class RunReport(NamedTuple):
    """A run's measurements. Speeds are over the original drafter's, on held-out answers."""

    learnt_ids: list[int]
    tokens: int
    speedup: float
    serving_speedup: float  # of the drafter that serves now
    general_acceptance: float
    original_general_acceptance: float
