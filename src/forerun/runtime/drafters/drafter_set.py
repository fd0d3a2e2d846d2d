"""From `--draft` values to the drafters that a target runs with."""

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path

from forerun import _native
from forerun.backends.base import Backend
from forerun.config import (
    AUTO,
    LOOKUP,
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
from forerun.runtime.drafters.siblings import sibling_of
from forerun.runtime.loaders.base import MemoryPlan, ModelLoader, TargetLoader
from forerun.runtime.model import open_checkpoint
from forerun.speculation.draft import TARGET

_log = logging.getLogger("forerun")


def resolve(spec: DrafterSpec, target: TargetLoader, config: EngineConfig) -> DrafterLoader:
    """Raises if the drafter cannot be found, or does not fit. Of `auto`, this is the lookup."""
    spec = LOOKUP if spec == AUTO else spec
    checkpoint = open_checkpoint(spec.name) if spec.kind is DrafterKind.CHECKPOINT else None
    candidate = Candidate(spec, checkpoint, target, config)
    return next(kind for kind in KINDS if kind.accepts(candidate))(candidate)


def check_drafters(target: TargetLoader, config: EngineConfig) -> None:
    """Refuses now what loading would refuse much later."""
    for spec in () if config.draft_tokens == 0 else config.drafters:
        resolve(spec, target, config)


class DrafterSet:
    """The drafters of one target. Making it resolves them, and reads no weights.

    The sibling that `auto` adds is optional: if it fails at any step, the rest go on without it.
    """

    def __init__(self, specs: DrafterSpecs, target: TargetLoader, config: EngineConfig) -> None:
        self.specs = () if config.draft_tokens == 0 else specs
        self._target = target
        self._distinct: dict[Hashable, DrafterLoader] = {}
        self._of_spec = {spec: [self._once(resolve(spec, target, config))] for spec in self.specs}
        self._optional: DrafterLoader | None = None
        if AUTO in self.specs and (name := sibling_of(target.model)):
            with _going_on_without():
                sibling = resolve(DrafterSpec(DrafterKind.CHECKPOINT, name), target, config)
                if named := self._distinct.get(_key(sibling)):
                    self._of_spec[AUTO].append(named)
                else:
                    self._optional = sibling

    def plan_memory(
        self, planner: Callable[[Sequence[ModelLoader]], MemoryPlan], pool: _native.Pool
    ) -> MemoryPlan:
        """For all at once. The optional one is loaded now, as it gets no share if that fails."""
        required = [one.weights for one in self.loaders() if one.weights]
        plan = planner(required)
        if (sibling := self._optional) and sibling.weights:
            with _going_on_without():
                shared = planner([*required, sibling.weights])
                sibling.backend, plan = sibling.weights.load(shared, pool), shared
                self._of_spec[AUTO].append(self._once(sibling))
        return plan

    def load(self, plan: MemoryPlan, pool: _native.Pool, target: Backend) -> None:
        for one in self.loaders():
            if one.weights and not one.backend:
                one.backend = one.weights.load(plan, pool, target)
            if one.provenance:
                one.provenance.warn_if_stale(self._target.model, one.spec.name)

    def loaders(self, specs: DrafterSpecs | None = None) -> list[DrafterLoader]:
        """Of all its specs, or of some. One that goes by two names comes once."""
        chosen = self.specs if specs is None else specs
        return list(dict.fromkeys(one for spec in chosen for one in self._of_spec.get(spec, ())))

    def backends(self) -> dict[str, Backend]:
        return {self.name(one): one.backend for one in self.loaders() if one.backend}

    def name(self, drafter: DrafterLoader) -> str:
        """For statistics. A checkpoint's is short, unless that could be taken for another."""
        if drafter.spec.kind is not DrafterKind.CHECKPOINT or not drafter.weights:
            return drafter.spec.name
        identity = drafter.weights.identity
        others = {one.weights.identity for one in self.loaders() if one.weights} - {identity}
        taken = {TARGET, LOOKUP.name, SELF.name, *(Path(other).name for other in others)}
        return identity if Path(identity).name in taken else Path(identity).name

    def labels(self, specs: DrafterSpecs) -> list[str]:
        """What each spec came to, such as "lookup + SmolLM2-135M-Instruct"."""
        found = (" + ".join(map(self.name, self.loaders((spec,)))) for spec in specs)
        unresolved = ((LOOKUP if spec == AUTO else spec).name for spec in specs)
        return [one or other for one, other in zip(found, unresolved, strict=True)] or [NO_DRAFTER]

    def _once(self, drafter: DrafterLoader) -> DrafterLoader:
        return self._distinct.setdefault(_key(drafter), drafter)


def _key(drafter: DrafterLoader) -> Hashable:
    return type(drafter), drafter.weights.identity if drafter.weights else drafter.spec


@contextlib.contextmanager
def _going_on_without() -> Iterator[None]:
    try:
        yield
    except (ModelError, ResourceError) as error:
        _log.warning("going on without a draft model: %s", error)
