"""From `--draft` values to the drafters that a target runs with."""

import logging
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import TypeAlias

from forerun import _native
from forerun.backends.base import Backend
from forerun.config import (
    AUTO,
    LOOKUP,
    MTP,
    NO_DRAFTER,
    SELF,
    DrafterKind,
    DrafterSpec,
    DrafterSpecs,
    EngineConfig,
)
from forerun.errors import ModelError, ResourceError
from forerun.runtime.drafters.base import Candidate, DrafterLoader
from forerun.runtime.drafters.kinds import KINDS
from forerun.runtime.drafters.measurements import Measurements
from forerun.runtime.drafters.offers import Offer, announcement, offers_for
from forerun.runtime.loaders.base import MemoryPlan, ModelLoader, TargetLoader
from forerun.runtime.memory_plan import NoRoomToLearn
from forerun.runtime.model import open_checkpoint
from forerun.speculation.draft import TARGET
from forerun.speculation.speculator import Speculator

_Planner: TypeAlias = Callable[[Sequence[ModelLoader]], MemoryPlan]

_TALLY_EVERY = 4  # guesses: a paused drafter makes few in a run

_log = logging.getLogger("forerun")


def resolve(spec: DrafterSpec, target: TargetLoader, config: EngineConfig) -> DrafterLoader:
    """Finds a drafter's loader, or raises if it cannot serve the target. `auto` gives lookup."""
    spec = LOOKUP if spec == AUTO else spec
    checkpoint = open_checkpoint(spec.name) if spec.kind is DrafterKind.CHECKPOINT else None
    candidate = Candidate(spec, checkpoint, target, config)
    return next(kind for kind in KINDS if kind.accepts(candidate))(candidate)


def can_draft(target: TargetLoader, config: EngineConfig) -> bool:
    return config.draft_tokens != 0 and not target.model.pooling


def check_drafters(target: TargetLoader, config: EngineConfig) -> None:
    """Raises at once for a drafter that loading would refuse much later."""
    for spec in config.drafters if can_draft(target, config) else ():
        resolve(spec, target, config)


class DrafterSet:
    """The drafters of one target. Making it resolves those that were named, and reads no weights.

    What `auto` adds to lookup is optional: if an offer fails at any step, the next one is taken.
    Without `measurements` the others are loaded too, and `contestants` names each.
    """

    def __init__(
        self,
        specs: DrafterSpecs,
        target: TargetLoader,
        config: EngineConfig,
        measurements: Measurements | None,
    ) -> None:
        self.specs = self.contestants = specs if can_draft(target, config) else ()
        self._target, self._config, self._measurements = target, config, measurements
        self._chosen: tuple[Offer, DrafterLoader] | None = None  # by `auto`
        self._tallied = 0, 0  # its right guesses, and all its guesses
        self._distinct: dict[Hashable, DrafterLoader] = {}
        self._of_spec = {
            spec: [self._deduplicated(resolve(spec, target, config))] for spec in self.specs
        }

    def plan_memory(self, planner: _Planner, pool: _native.Pool) -> MemoryPlan:
        """Plans for all drafters. `auto`'s choice is loaded now, as a failure changes the plan."""
        plan = planner(self._weight_loaders())
        if AUTO not in self.specs:
            return plan
        offers, [lookup] = offers_for(self._target), self._of_spec[AUTO]
        offers = self._measurements.applied_to(offers) if self._measurements else offers
        taken: dict[DrafterSpec, list[DrafterLoader]] = {}
        for rank, offer in enumerate(offers, 1):
            try:
                drafter, plan = self._take(offer, offers[rank:], planner, pool)
            except NoRoomToLearn:
                raise
            except (ModelError, ResourceError) as error:
                _log.warning("going on without %s: %s", offer.name, error)
                continue
            if not taken:
                self._of_spec[AUTO].append(drafter)
                self._chosen = offer, drafter
            taken[DrafterSpec(DrafterKind.AUTO, offer.name)] = [lookup, drafter]
            self._of_spec |= taken
            if self._measurements:
                break
        if taken and not self._measurements:
            self._of_spec[LOOKUP] = [lookup]
            others = (spec for spec in self.specs if spec not in (AUTO, LOOKUP))
            self.contestants = (*taken, LOOKUP, *others)
        return plan

    def load(self, plan: MemoryPlan, pool: _native.Pool, target: Backend) -> None:
        for one in self.loaders():
            if one.weights and not one.backend:
                one.backend = one.weights.load(plan, pool, target)
            if one.provenance:
                one.provenance.warn_if_stale(self._target.model, one.spec.name)

    def fails_trial(self, speculator: Speculator) -> bool:
        """Tallies the guesses of `auto`'s choice. True, once, if it is far worse than expected."""
        measurements = self._measurements
        if not (measurements and self._chosen and measurements.is_on_trial(self._chosen[0])):
            return False
        (offer, drafter), (hits, guesses) = self._chosen, self._tallied
        monitor = speculator.monitors().get(self.name(drafter))
        if not monitor or monitor.checks < guesses + _TALLY_EVERY:
            return False
        measurements.add_to_tally(offer, monitor.hits - hits, monitor.checks - guesses)
        self._tallied = monitor.hits, monitor.checks
        if not measurements.is_poor(offer):
            return False
        _log.warning(
            "%s has guessed right %d times in %d, where %.0f%% was expected, so the next candidate "
            "takes its place; forerun check tries it again",
            *(offer.name, *measurements.tally(offer), 100 * offer.acceptance),
        )
        self._chosen = None
        return True

    def loaders(self, specs: DrafterSpecs | None = None) -> list[DrafterLoader]:
        """The loaders of all specs, or of some. A drafter that was named twice comes once."""
        chosen = self._of_spec if specs is None else specs
        return list(dict.fromkeys(one for spec in chosen for one in self._of_spec.get(spec, ())))

    def backends(self) -> dict[str, Backend]:
        return {self.name(one): one.backend for one in self.loaders() if one.backend}

    def backends_by_identity(self) -> dict[str, Backend]:
        loaders = self.loaders()
        return {one.weights.identity: one.backend for one in loaders if one.weights and one.backend}

    def name(self, drafter: DrafterLoader) -> str:
        """A drafter's name in statistics: the last part of its path, unless that is ambiguous."""
        if drafter.spec.kind is not DrafterKind.CHECKPOINT or not drafter.weights:
            return drafter.spec.name
        identity = drafter.weights.identity
        others = {one.weights.identity for one in self.loaders() if one.weights} - {identity}
        taken = {TARGET, LOOKUP.name, SELF.name, MTP.name, *(Path(other).name for other in others)}
        return identity if Path(identity).name in taken else Path(identity).name

    def labels(self, specs: DrafterSpecs) -> list[str]:
        """What each spec came to, such as "lookup + SmolLM2-135M-Instruct"."""
        found = (" + ".join(map(self.name, self.loaders((spec,)))) for spec in specs)
        unresolved = ((LOOKUP if spec == AUTO else spec).name for spec in specs)
        return [one or other for one, other in zip(found, unresolved, strict=True)] or [NO_DRAFTER]

    def _weight_loaders(self) -> list[ModelLoader]:
        return [one.weights for one in self.loaders() if one.weights]

    def _take(
        self, offer: Offer, others: list[Offer], planner: _Planner, pool: _native.Pool
    ) -> tuple[DrafterLoader, MemoryPlan]:
        """Plans memory for an offer, announces it and loads it, unless it is in the set."""
        spec = DrafterSpec(offer.kind, offer.name)
        # Opening a drafter may fetch it. A program that uses the library sees only warnings.
        if downloads := offer.download():
            _log.warning("%s", announcement(offer, others))
        drafter = resolve(spec, self._target, self._config)
        if named := self._distinct.get(_key(drafter)):
            return named, planner(self._weight_loaders())
        assert drafter.weights
        plan = planner([*self._weight_loaders(), drafter.weights])
        if not downloads:
            _log.info("%s", announcement(offer, others))
        drafter.prepare(plan, pool)
        return self._deduplicated(drafter), plan

    def _deduplicated(self, drafter: DrafterLoader) -> DrafterLoader:
        return self._distinct.setdefault(_key(drafter), drafter)


def _key(drafter: DrafterLoader) -> Hashable:
    return type(drafter), drafter.weights.identity if drafter.weights else drafter.spec
