"""Makes speculators out of a target and its loaded drafters."""

from weakref import WeakKeyDictionary

from forerun.backends.base import Backend, TargetBackend
from forerun.backends.native.native_backend import NativeBackend
from forerun.backends.segments import Segment, TokenTree
from forerun.config import DrafterSpecs, EngineConfig
from forerun.runtime.drafters.base import ProposerSetup
from forerun.runtime.drafters.drafter_set import DrafterSet
from forerun.runtime.loaders.native_loaders import sparsity_of
from forerun.speculation.policy.controller import Controller
from forerun.speculation.policy.costs import CostCurve, CostModel, PaddedCosts
from forerun.speculation.proposers.base import Clock, Proposer
from forerun.speculation.proposers.forced_tokens import GrammarProposer
from forerun.speculation.proposers.lookup import LookupProposer
from forerun.speculation.speculator import Speculator

_WARM_UP_SECONDS = 0.15
# A drafter's first cost is at most so many times its share of the target's, going by their bytes.
_MAX_OVER_BYTES = 2


def warm_up(backend: Backend, clock: Clock) -> dict[int, float]:
    """Runs a few passes, so that no request pays for first use.

    Returns the seconds for a pass of one row, and of each size that passes are padded to.
    """
    seconds = {}
    for size in backend.padded_sizes or [1]:
        with backend.kv.scratch(0) as sequence:
            if backend.kv.reserve(sequence, size) < size:
                break
            segment = Segment(sequence, TokenTree([0] * size, [-1] * size), size)
            times: list[float] = []
            # The first pass is slow by a few milliseconds, which matters only to a small model.
            while len(times) < 3 and (sum(times) < _WARM_UP_SECONDS or backend.padded_sizes):
                started = clock()
                result = backend.forward([segment])
                if backend.padded_sizes:  # its ranking kernels are compiled now, too
                    result.top_k(range(size), 1)
                result.wait()
                times.append(clock() - started)
        seconds[size] = min(times)
    return seconds


class SpeculatorFactory:
    """Builds speculators, each with fresh statistics, from a target's loaded drafters."""

    def __init__(self, target: TargetBackend, config: EngineConfig, clock: Clock) -> None:
        self._target, self._clock = target, clock
        self._draws, self._shared_lookup = config.verify == "rejection", config.shared_lookup
        self._seconds: WeakKeyDictionary[Backend, dict[int, float]] = WeakKeyDictionary()

    def build(
        self, drafters: DrafterSet, specs: DrafterSpecs, length: int | None, clock: Clock
    ) -> Speculator:
        if not specs:  # nothing is chosen, so plain decoding need not wait for a measurement
            return Speculator([], Controller(CostCurve(1.0)), length, clock)
        # Cheapest first.
        loaders = sorted(
            drafters.loaders(specs), key=lambda one: (not one.is_lookup, bool(one.weights))
        )
        setup = ProposerSetup(
            target=self._target,
            costs=self.costs,
            clock=clock,
            draws=self._draws,
            has_lookup=any(one.is_lookup for one in loaders),
            shared_lookup=self._shared_lookup,
        )
        # Any speculator uses what a request brings: its grammar, and its prediction.
        proposers: list[Proposer] = [GrammarProposer()]
        if not setup.has_lookup:
            proposers.append(LookupProposer(everywhere=False))
        for one in loaders:
            proposers += one.proposers(drafters.name(one), setup)
        return Speculator(proposers, Controller(self.costs(self._target)), length, clock)

    def costs(self, backend: Backend) -> CostModel:
        """A fresh cost model for a backend, which is measured on the first call."""
        if backend not in self._seconds:
            self._seconds[backend] = warm_up(backend, self._clock)
        if backend.padded_sizes:
            return PaddedCosts(self._seconds[backend], backend.kv_share)
        seconds, target = self._seconds[backend][1], self._target
        if not isinstance(backend, NativeBackend):
            return CostCurve(seconds, backend.kv_share)
        if backend is not target and isinstance(target, NativeBackend):
            # A drafter whose warm-up was stalled would never run, so nothing would correct that.
            share = backend.bytes_per_pass / target.bytes_per_pass
            seconds = min(seconds, _MAX_OVER_BYTES * share * self.costs(target).seconds(1))
        return CostCurve(seconds, backend.kv_share, sparsity_of(backend.weights.layout))
