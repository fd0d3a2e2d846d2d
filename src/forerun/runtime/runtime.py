"""Loads a target and its drafters, and makes engines out of them."""

import gc
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from forerun import _native
from forerun.backends.base import Backend
from forerun.backends.native.native_backend import NativeBackend, chosen_kernels
from forerun.chat.processor import ChatProcessor
from forerun.config import DrafterSpecs, EngineConfig
from forerun.engine.blocking_driver import BlockingDriver
from forerun.engine.engine import Engine
from forerun.errors import InputError, ModelError, ResourceError
from forerun.kv.pages import PagePool
from forerun.runtime import disk_cache
from forerun.runtime.drafters.drafter_set import DrafterSet
from forerun.runtime.drafters.measurements import Measurements
from forerun.runtime.loaders.base import MemoryPlan, ModelLoader, TargetLoader
from forerun.runtime.memory_plan import (
    MakeRoom,
    batch_size,
    demand,
    plan_beside,
    plan_memory,
    shortage,
    within_pages,
)
from forerun.runtime.placement import is_optional, native_instead, place_target
from forerun.runtime.speculators import SpeculatorFactory, warm_up
from forerun.speculation.draft import TARGET
from forerun.speculation.proposers.base import Clock
from forerun.speculation.speculator import Speculator
from forerun.speculation.verifiers import VERIFIERS
from forerun.system.cores import ask_for_fast_cores

_log = logging.getLogger("forerun")


def load_runtime(
    config: EngineConfig,
    target: TargetLoader | None = None,
    all_offers: bool = False,
    make_room: MakeRoom | None = None,
) -> "Runtime":
    """Loads a target and its drafters. If `auto` chose a GPU and that fails, the CPU is used."""
    target = target or place_target(config)
    try:
        return Runtime(target, config, all_offers=all_offers, make_room=make_room)
    except Exception as error:  # a driver may fail in any way
        if isinstance(error, InputError) or not is_optional(target, config):
            raise
        target = native_instead(target.model, config, error)
    gc.collect()  # frees what the GPU had loaded
    return Runtime(target, config, all_offers=all_offers, make_room=make_room)


class Runtime:
    """A loaded target, its drafters and its chat layer. Speculation is timed by `clock`.

    With `all_offers`, it loads every drafter that `auto` could take, so that they can be compared.
    """

    def __init__(
        self,
        loader: TargetLoader,
        config: EngineConfig,
        clock: Clock = time.perf_counter,
        all_offers: bool = False,
        make_room: MakeRoom | None = None,
        max_pages: int | None = None,
    ) -> None:
        chosen_kernels()
        self.loader, self.model, self.config = loader, loader.model, config
        ask_for_fast_cores()
        self._pool, self._clock = _native.Pool(config.threads), clock
        self._measurements = None if all_offers else Measurements(loader)
        self.drafters = DrafterSet(config.drafters, loader, config, self._measurements)

        def planner(drafters: Sequence[ModelLoader]) -> MemoryPlan:
            if make_room:
                self.config = replace(
                    config, memory=make_room(loader, demand(loader, drafters, config))
                )
            plan = plan_memory(loader, drafters, self.config)
            return plan if max_pages is None else within_pages(plan, max_pages, loader)

        self._plan = self.drafters.plan_memory(planner, self._pool)
        self.chat = ChatProcessor(
            self.model.encoder,
            vocabulary=loader.vocabulary,
            context=self._plan.context,
            max_context=loader.context,
            end_tokens=self.model.end_tokens(),
            defaults=self.model.sampling_defaults(),
            suppressed=self.model.suppressed_tokens(),
            pooling=self.model.pooling,
            width=loader.hidden,
        )
        self.target = loader.load(self._plan, self._pool)
        if self.model.pooling:
            self.target.kv.hidden.subscribe([loader.layers])
        self.drafters.load(self._plan, self._pool, self.target)
        self._store = disk_cache.open_store(config.disk_cache, self.target)
        if not self._store and isinstance(config.disk_cache, int):
            _log.warning("only the native backend has a disk cache, so prompts are not kept")
        self._attach_caches({loader.identity: self.target}, self._plan)
        self._attach_caches(self.drafters.backends_by_identity(), self._plan)
        self._speculators = SpeculatorFactory(self.target, config, clock)
        if self.target.context < (wanted := config.context or loader.usual_context):
            _log.warning(
                "memory allows a context of %d tokens, not %d", self.target.context, wanted
            )

    @property
    def survives_fork(self) -> bool:
        drafters = (one.weights for one in self.drafters.loaders() if one.weights)
        return all(one.survives_fork for one in (self.loader, *drafters))

    def engine(self, specs: DrafterSpecs | None = None, **options: Any) -> Engine:
        """Makes an engine with the loaded drafters, or some of them. `options` go to `Engine`.

        Engines share the models' KV pages, and take no account of each other's needs.
        """
        speculator = self.speculator(specs, self.config.draft_tokens)
        options.setdefault("max_running", batch_size(self.loader, self.config))
        return Engine(self.target, speculator, VERIFIERS[self.config.verify], **options)

    def driver(self) -> BlockingDriver:
        """Makes an engine and its driver, which replace `auto`'s choice if that fails its trial."""
        engine = self.engine()
        engine.after_step = self._replace_if_poor
        return BlockingDriver(engine, self.survives_fork)

    def speculator(
        self,
        specs: DrafterSpecs | None = None,
        length: int | None = None,
        clock: Clock | None = None,
    ) -> Speculator:
        """Builds a speculator with fresh statistics. A `length` fixes the draft tokens a round."""
        chosen = self.drafters.specs if specs is None else specs
        return self._speculators.build(self.drafters, chosen, length, clock or self._clock)

    def load_drafters(self, specs: DrafterSpecs) -> DrafterSet:
        """Loads drafters for a later `swap`. An engine may run meanwhile, on another thread."""
        drafters = DrafterSet(specs, self.loader, self.config, self._measurements)
        planner = partial(plan_beside, self.loader, self._plan, config=self.config)
        drafters.load(plan := drafters.plan_memory(planner, self._pool), self._pool, self.target)
        self._attach_caches(drafters.backends_by_identity(), plan)
        for backend in drafters.backends().values():
            if backend.kv is not self.target.kv:
                warm_up(backend, self._clock)  # its time is not kept, as it waited for the engine
        return drafters

    def swap(self, drafters: DrafterSet, engine: Engine) -> None:
        """Replaces an engine's drafters. Call this only between its rounds."""
        old = engine.speculator
        new = self._speculators.build(drafters, drafters.specs, old.length, old.clock)
        if old.proposers:  # what it has learnt of the target's costs still holds
            new.controller = old.controller
        self.drafters = drafters
        engine.replace_speculator(new)

    def warm_up(self) -> None:
        """Runs each model once, so that the first request does not pay for first use."""
        for backend in (self.target, *self.drafters.backends().values()):
            self._speculators.costs(backend)

    def pools(self) -> dict[str, PagePool]:
        """The KV pages of each model that has its own."""
        backends = self.drafters.backends().items()
        own = {name: one.kv.pool for name, one in backends if one.kv is not self.target.kv}
        return own | {TARGET: self.target.kv.pool}

    def finish_writing(self) -> None:
        if self._store:
            self._store.writer.finish()

    def _replace_if_poor(self, engine: Engine) -> None:
        if self.drafters.fails_trial(engine.speculator):
            try:
                self.swap(self.load_drafters(self.drafters.specs), engine)
            except (ModelError, ResourceError) as error:
                _log.warning("the drafter is not replaced until the next start: %s", error)

    def _attach_caches(self, backends: Mapping[str, Backend], plan: MemoryPlan) -> None:
        for name, backend in backends.items():
            disk_cache.attach(self._store, name, backend)
            if isinstance(backend, NativeBackend):  # the others' pages are resident anyway
                page = len(backend.memory.bytes) // backend.kv.pool.total
                backend.kv.pool.shortage = partial(shortage, plan.min_idle, page)

    def forget_prefixes(self) -> None:
        """Empties every prefix cache, so that a measurement starts cold."""
        for backend in (self.target, *self.drafters.backends().values()):
            backend.kv.forget_prefixes()
