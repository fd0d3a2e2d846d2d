"""What the runtime needs from each kind of drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from forerun import _native
from forerun.backends.base import Backend, TargetBackend
from forerun.config import DrafterSpec, EngineConfig
from forerun.runtime.loaders.base import MemoryPlan, ModelLoader, TargetLoader
from forerun.runtime.provenance import Provenance
from forerun.speculation.policy.costs import CostModel
from forerun.speculation.proposers.base import Clock, Proposer
from forerun.weights.checkpoint import Checkpoint


class Candidate(NamedTuple):
    """A drafter that was asked for, with its files opened if it has any."""

    spec: DrafterSpec
    checkpoint: Checkpoint | None
    target: TargetLoader
    config: EngineConfig


class ProposerSetup(NamedTuple):
    """What the proposers of one speculator are made from."""

    target: TargetBackend
    costs: Callable[[Backend], CostModel]
    clock: Clock
    draws: bool  # guesses are sampled, as rejection sampling needs
    has_lookup: bool  # among this speculator's drafters
    shared_lookup: bool  # lookup also searches earlier answers


class DrafterLoader(ABC):
    """Loads one drafter. The constructor checks that it fits the target, and reads no weights."""

    is_lookup: ClassVar[bool] = False
    reads_hidden_states: ClassVar[bool] = False

    weights: ModelLoader | None = None  # if it has any
    backend: Backend | None = None  # once those are loaded
    provenance: Provenance | None = None  # if Forerun has trained it

    def __init__(self, candidate: Candidate) -> None:
        self.spec = candidate.spec

    @staticmethod
    @abstractmethod
    def accepts(candidate: Candidate) -> bool:
        """Whether the candidate is of this kind."""

    def prepare(self, plan: MemoryPlan, pool: _native.Pool) -> None:
        """Does the part of loading that can fail, before the target is loaded."""
        if self.weights:
            self.backend = self.weights.load(plan, pool)

    @abstractmethod
    def proposers(self, name: str, setup: ProposerSetup) -> list[Proposer]:
        """Makes proposers with fresh statistics."""

    @property
    def trained_acceptance(self) -> float | None:
        return self.provenance.acceptance if self.provenance else None
