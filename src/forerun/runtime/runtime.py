"""Loads a model and its drafters, and makes engines out of them."""

import logging
import time
from collections.abc import Sequence

from forerun import _native
from forerun.backends.base import Backend
from forerun.backends.native.native_backend import chosen_kernels
from forerun.chat.processor import Intake
from forerun.config import DraftChoice, Settings
from forerun.engine.engine import Engine
from forerun.kv.pages import PagePool
from forerun.runtime.drafter_set import Drafters
from forerun.runtime.loaders.native_loaders import Budget, Part, budget_beside, plan_memory
from forerun.runtime.model import Model
from forerun.runtime.placement import place_target
from forerun.runtime.speculators import Lineup, warm_up
from forerun.speculation.draft import TARGET
from forerun.speculation.proposers.base import Clock
from forerun.speculation.speculator import Speculator
from forerun.speculation.verifiers import VERIFIERS

_log = logging.getLogger("forerun")


class Assembly:
    def __init__(self, model: Model, settings: Settings) -> None:
        chosen_kernels()
        self.model = model
        self.settings = settings
        self._pool = _native.Pool(settings.threads)
        self.target_part = place_target(model, settings)
        drafters = Drafters(settings.drafts, self.target_part, settings)

        def plan(*others: Part) -> Budget:
            parts = [self.target_part, *drafters.parts, *others]
            return plan_memory(parts, settings.context, settings.memory)

        def load_sibling(part: Part) -> Backend:
            budget = plan(part)
            backend, self._budget = part.load(budget, self._pool), budget
            return backend

        self._budget = plan()
        drafters.add_sibling(load_sibling)
        self.intake = Intake(self.target_part, self._budget.context)
        self.target = self.target_part.load(self._budget, self._pool)
        drafters.load(lambda part: self._load(part, self._budget))
        self.drafters = drafters
        self._lineup = Lineup(self.target, draws=settings.verify == "rejection")
        self.target.hidden.tap(drafters.taps)
        if self.target.context < (settings.context or self.target_part.context):
            _log.warning(
                "memory allows a context of %d tokens, not %d",
                self.target.context,
                self.target_part.context,
            )

    def engine(self, choices: Sequence[DraftChoice] | None = None) -> Engine:
        """Engines share the models' KV pages, and take no account of each other's needs."""
        speculator = self.speculator(choices, self.settings.draft_tokens)
        return Engine(self.target, speculator, VERIFIERS[self.settings.verify])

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
        drafters = Drafters(choices, self.target_part, self.settings)

        def budget(*others: Part) -> Budget:
            parts = [*drafters.parts, *others]
            return budget_beside(self.target_part, self._budget, parts, self.settings.memory)

        drafters.add_sibling(lambda part: part.load(budget(part), self._pool))
        drafters.load(lambda part: self._load(part, budget()))
        for backend in drafters.backends.values():
            if backend.pages is not self.target.pages:
                warm_up(backend)  # its time is not kept, since it had to wait for the engine
        return drafters

    def swap(self, drafters: Drafters, engine: Engine) -> None:
        """Call it between the engine's rounds."""
        old = engine.speculator
        new = self._lineup.speculator(drafters, drafters.choices, old.length, old.clock)
        if old.sources:  # what it has learnt of the target's costs still holds
            new.controller = old.controller
        self.target.hidden.tap(drafters.taps)
        self.drafters, engine.speculator = drafters, new

    def warm_up(self) -> None:
        """Pays now for all that the first request would."""
        for backend in (self.target, *self.drafters.backends.values()):
            self._lineup.costs(backend)
        self.model.tokenizer.warm_up()

    def pools(self) -> dict[str, PagePool]:
        """The KV pages of each model that has its own."""
        drafters = self.drafters
        own = {drafters.name(c): one.pages for c, one in drafters.backends.items() if c != "self"}
        return own | {TARGET: self.target.pages}

    def forget_prefixes(self) -> None:
        """Empties every prefix cache, so that a measurement starts cold."""
        for pool in self.pools().values():
            pool.trim()

    def _load(self, part: Part, budget: Budget) -> Backend:
        return part.load(budget, self._pool, self.target if part.model is self.model else None)
