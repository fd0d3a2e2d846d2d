"""Loads a model and its drafters, and makes engines out of them."""

import logging
import time
from collections.abc import Sequence

from forerun import _native
from forerun.backends.base import Backend
from forerun.backends.native.native_backend import chosen_kernels
from forerun.chat.processor import ChatProcessor
from forerun.config import DraftChoice, EngineConfig
from forerun.engine.engine import Engine
from forerun.engine.scheduler import MAX_RUNNING
from forerun.kv.pages import PagePool
from forerun.runtime.drafter_set import Drafters
from forerun.runtime.loaders.native_loaders import (
    MemoryPlan,
    ModelLoader,
    budget_beside,
    plan_memory,
)
from forerun.runtime.model import Model
from forerun.runtime.placement import place_target
from forerun.runtime.speculators import Lineup, warm_up
from forerun.speculation.draft import TARGET
from forerun.speculation.proposers.base import Clock
from forerun.speculation.speculator import Speculator
from forerun.speculation.verifiers import VERIFIERS

_log = logging.getLogger("forerun")


class Runtime:
    def __init__(self, model: Model, config: EngineConfig) -> None:
        chosen_kernels()
        self.model = model
        self.config = config
        self._pool = _native.Pool(config.threads)
        self.loader = place_target(model, config)
        drafters = Drafters(config.drafts, self.loader, config)

        def plan(*others: ModelLoader) -> MemoryPlan:
            parts = [self.loader, *drafters.parts, *others]
            return plan_memory(parts, config.context, config.memory)

        def load_sibling(part: ModelLoader) -> Backend:
            budget = plan(part)
            backend, self._budget = part.load(budget, self._pool), budget
            return backend

        self._budget = plan()
        drafters.add_sibling(load_sibling)
        self.chat = ChatProcessor(
            model.encoder,
            vocabulary=self.loader.vocabulary,
            context=self._budget.context,
            longest_context=self.loader.context,
            end_tokens=model.end_tokens(),
            defaults=model.sampling_defaults(),
        )
        self.target = self.loader.load(self._budget, self._pool)
        drafters.load(lambda part: self._load(part, self._budget))
        self.drafters = drafters
        self._lineup = Lineup(self.target, draws=config.verify == "rejection")
        if self.target.context < (config.context or self.loader.context):
            _log.warning(
                "memory allows a context of %d tokens, not %d",
                self.target.context,
                self.loader.context,
            )

    def engine(
        self, choices: Sequence[DraftChoice] | None = None, max_running: int = MAX_RUNNING
    ) -> Engine:
        """Engines share the models' KV pages, and take no account of each other's needs."""
        speculator = self.speculator(choices, self.config.draft_tokens)
        return Engine(
            self.target, speculator, VERIFIERS[self.config.verify], max_running=max_running
        )

    def speculator(
        self,
        choices: Sequence[DraftChoice] | None = None,
        length: int | None = None,
        clock: Clock = time.perf_counter,
    ) -> Speculator:
        """A new one, which has learnt nothing yet, from some or all of the loaded choices."""
        chosen = self.drafters.choices if choices is None else choices
        return self._lineup.speculator(self.drafters, chosen, length, clock)

    def load_drafters(self, choices: Sequence[DraftChoice]) -> Drafters:
        """Others than the present ones. An engine may run meanwhile, on another thread."""
        drafters = Drafters(choices, self.loader, self.config)

        def budget(*others: ModelLoader) -> MemoryPlan:
            parts = [*drafters.parts, *others]
            return budget_beside(self.loader, self._budget, parts, self.config.memory)

        drafters.add_sibling(lambda part: part.load(budget(part), self._pool))
        drafters.load(lambda part: self._load(part, budget()))
        for backend in drafters.backends.values():
            if backend.kv is not self.target.kv:
                warm_up(backend)  # its time is not kept, since it had to wait for the engine
        return drafters

    def swap(self, drafters: Drafters, engine: Engine) -> None:
        """Call it between the engine's rounds."""
        old = engine.speculator
        new = self._lineup.speculator(drafters, drafters.choices, old.length, old.clock)
        if old.proposers:  # what it has learnt of the target's costs still holds
            new.controller = old.controller
        self.drafters = drafters
        engine.replace_speculator(new)

    def warm_up(self) -> None:
        """Pays now for all that the first request would."""
        for backend in (self.target, *self.drafters.backends.values()):
            self._lineup.costs(backend)
        self.chat.warm_up()

    def pools(self) -> dict[str, PagePool]:
        """The KV pages of each model that has its own."""
        drafters = self.drafters
        own = {drafters.name(c): one.kv.pool for c, one in drafters.backends.items() if c != "self"}
        return own | {TARGET: self.target.kv.pool}

    def forget_prefixes(self) -> None:
        """Empties every prefix cache, so that a measurement starts cold."""
        for pool in self.pools().values():
            pool.trim()

    def _load(self, part: ModelLoader, budget: MemoryPlan) -> Backend:
        return part.load(budget, self._pool, self.target if part.model is self.model else None)
