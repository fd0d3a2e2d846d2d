"""Makes speculators out of a target and its loaded drafters."""

import time
from collections.abc import Sequence
from typing import cast
from weakref import WeakKeyDictionary

from forerun.backends.base import Backend, HeadBackend, TargetBackend
from forerun.backends.segments import Segment, TokenTree
from forerun.config import DraftChoice
from forerun.drafter import Drafter
from forerun.runtime.drafter_set import Drafters
from forerun.speculation.policy.controller import Controller
from forerun.speculation.policy.costs import CostCurve
from forerun.speculation.proposers.base import Clock, Proposer
from forerun.speculation.proposers.draft_model import DraftModelProposer
from forerun.speculation.proposers.forced_tokens import GrammarProposer
from forerun.speculation.proposers.lookup import LookupProposer
from forerun.speculation.proposers.plugin import PluginProposer
from forerun.speculation.proposers.recycling import RecyclingProposer
from forerun.speculation.runners.draft_runner import DraftRunner, SelfRunner
from forerun.speculation.runners.head_runner import HeadRunner
from forerun.speculation.speculator import Speculator

_WARM_UP_SECONDS = 0.15


def warm_up(backend: Backend) -> float:
    """Pays for first use before any request does, and returns the seconds for a pass of one row."""
    times: list[float] = []
    with backend.kv.scratch(1) as sequence:
        # The first pass is slow by a few milliseconds, which matters only to a small model.
        while len(times) < 3 and sum(times) < _WARM_UP_SECONDS:
            started = time.perf_counter()
            backend.forward([Segment(sequence, TokenTree.chain([0]), 1)])
            times.append(time.perf_counter() - started)
    return min(times)


class Lineup:
    """With `draws`, models draw their guesses, as rejection sampling needs."""

    def __init__(self, target: TargetBackend, draws: bool) -> None:
        self._target, self._draws = target, draws
        self._one_row_seconds: WeakKeyDictionary[Backend, float] = WeakKeyDictionary()

    def speculator(
        self, drafters: Drafters, choices: Sequence[DraftChoice], length: int | None, clock: Clock
    ) -> Speculator:
        choices = [choice for choice in choices if choice != "none"]
        names = [choice for choice in choices if not isinstance(choice, Drafter)]
        looks_up = "auto" in names or "lookup" in names
        # A model that was chosen under two names runs once.
        loaded = {drafters.backends[name]: name for name in names if name in drafters.backends}
        models = [self._model_drafter(drafters, name, clock, looks_up) for name in loaded.values()]
        plugins = [
            PluginProposer(choice, self._target.vocabulary, clock)
            for choice in choices
            if isinstance(choice, Drafter)
        ]
        proposers: list[Proposer] = (
            [GrammarProposer(), LookupProposer(everywhere=looks_up)] if choices else []
        )
        # Beside a whole model it adds nothing.
        if looks_up and all(drafters.placed[name].taps for name in loaded.values()):
            proposers.append(RecyclingProposer())
        # Nothing is chosen without a source, so plain decoding need not wait for a measurement.
        costs = self.costs(self._target) if proposers else CostCurve(1.0)
        return Speculator([*proposers, *plugins, *models], Controller(costs), length, clock)

    def costs(self, backend: Backend) -> CostCurve:
        """A new curve. Only the first for a backend takes any time."""
        if backend not in self._one_row_seconds:
            self._one_row_seconds[backend] = warm_up(backend)
        return CostCurve(self._one_row_seconds[backend], backend.kv_share)

    def _model_drafter(
        self, drafters: Drafters, choice: DraftChoice, clock: Clock, looks_up: bool
    ) -> DraftModelProposer:
        placed, backend = drafters.placed[choice], drafters.backends[choice]
        costs = self.costs(backend)
        model: DraftRunner
        if placed.taps:
            head = cast(HeadBackend, backend)
            model = HeadRunner(head, self._target.kv.hidden, costs, clock, looks_up)
        else:
            kind = SelfRunner if choice == "self" else DraftRunner
            model = kind(backend, self._target.vocabulary, costs, clock)
        trained = placed.provenance.acceptance if placed.provenance else None
        return DraftModelProposer(drafters.name(choice), model, self._draws, trained)
