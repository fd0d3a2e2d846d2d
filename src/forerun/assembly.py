"""Chooses drafters for a model, loads what they need, and makes speculators out of them."""

import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path

from forerun import _native
from forerun.backends.base import Backend
from forerun.backends.native import chosen_kernels
from forerun.backends.pages import PagePool
from forerun.engine.loop import Engine
from forerun.errors import ModelError, ResourceError
from forerun.intake import Intake
from forerun.loading import NativePart, Part, plan_memory, warm_up
from forerun.model import Model
from forerun.placement import place_drafter, place_self_drafter, place_target
from forerun.settings import DraftChoice, Settings
from forerun.siblings import sibling_of
from forerun.speculation.controller import Controller
from forerun.speculation.costs import CostCurve
from forerun.speculation.draft import TARGET
from forerun.speculation.draft_model import BorrowingModel, DraftModel
from forerun.speculation.drafter import Drafter
from forerun.speculation.forced import Forced
from forerun.speculation.lookup import Lookup
from forerun.speculation.model_drafter import ModelDrafter
from forerun.speculation.plugin import Plugin
from forerun.speculation.recycling import Recycling
from forerun.speculation.source import Clock, Source
from forerun.speculation.speculator import Speculator
from forerun.speculation.verifiers import VERIFIERS

_log = logging.getLogger("forerun")


class Assembly:
    """A loaded target, and the loaded model behind each draft choice that has one."""

    def __init__(self, model: Model, settings: Settings) -> None:
        chosen_kernels()
        self.model = model
        self.settings = settings
        self.drafts: dict[DraftChoice, Backend] = {}
        self._pool = _native.Pool(settings.threads)
        self.target_part = place_target(model, settings)
        drafts = [] if settings.draft_tokens == 0 else settings.drafts
        self.choices = [choice for choice in drafts if choice != "none"]

        self._parts: dict[DraftChoice, Part] = {
            choice: self._draft_part(choice)
            for choice in self.choices
            if not isinstance(choice, Drafter) and choice not in ("auto", "none", "lookup")
        }
        self._budget = plan_memory(self._all_parts(), settings.context, settings.memory)
        if "auto" in self.choices:
            self._add_sibling()
        self.intake = Intake(self.target_part, self._budget.context)
        self.target = self.target_part.load(self._budget, self._pool)
        for choice in self._parts.keys() - self.drafts.keys():
            shared = self.target if self._parts[choice].model is model else None
            self.drafts[choice] = self._parts[choice].load(self._budget, self._pool, shared)
        if self.target.context < (settings.context or self.target_part.context):
            _log.warning(
                "memory allows a context of %d tokens, not %d",
                self.target.context,
                self.target_part.context,
            )
        self._one_row_seconds: dict[Backend, float] = {}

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
        choices = [c for c in (self.choices if choices is None else choices) if c != "none"]
        names = [choice for choice in choices if not isinstance(choice, Drafter)]
        models = [self._model_drafter(name, clock) for name in names if name in self.drafts]
        plugins = [
            Plugin(choice, self.target.vocabulary, clock)
            for choice in choices
            if isinstance(choice, Drafter)
        ]
        looks_up = "auto" in names or "lookup" in names
        sources: list[Source] = [Forced(), Lookup(everywhere=looks_up)] if choices else []
        if looks_up and not models:  # beside a model it adds nothing
            sources.append(Recycling())
        # Nothing is chosen without a source, so plain decoding need not wait for a measurement.
        costs = self._costs(self.target) if sources else CostCurve(1.0)
        return Speculator([*sources, *plugins, *models], Controller(costs), length, clock)

    def warm_up(self) -> None:
        """Pays now for all that the first request would."""
        for backend in (self.target, *self.drafts.values()):
            self._costs(backend)
        self.model.tokenizer.warm_up()

    def pools(self) -> dict[str, PagePool]:
        """The KV pages of each model that has its own."""
        own = [choice for choice in self.drafts if choice != "self"]
        drafters = {self._model_name(choice): self.drafts[choice].pages for choice in own}
        return drafters | {TARGET: self.target.pages}

    def forget_prefixes(self) -> None:
        """Empties every prefix cache, so that a measurement starts cold."""
        for pool in self.pools().values():
            pool.trim()

    def label(self, choice: DraftChoice) -> str:
        """A short name for what a choice came to."""
        if isinstance(choice, Drafter):
            return type(choice).__name__
        if choice == "auto":
            return f"lookup + {self._model_name(choice)}" if choice in self.drafts else "lookup"
        return self._model_name(choice) if choice in self.drafts else str(choice)

    def _model_name(self, choice: DraftChoice) -> str:
        return "self" if choice == "self" else Path(self._parts[choice].model.source.identity).name

    def _model_drafter(self, choice: DraftChoice, clock: Clock) -> ModelDrafter:
        backend = self.drafts[choice]
        kind = BorrowingModel if choice == "self" else DraftModel
        model = kind(backend, self.target.vocabulary, self._costs(backend), clock)
        return ModelDrafter(self._model_name(choice), model, self.settings.verify == "rejection")

    def _costs(self, backend: Backend) -> CostCurve:
        if backend not in self._one_row_seconds:
            self._one_row_seconds[backend] = warm_up(backend)
        return CostCurve(self._one_row_seconds[backend], backend.kv_share)

    def _all_parts(self) -> list[Part]:
        return [self.target_part, *self._parts.values()]

    def _add_sibling(self) -> None:
        name = sibling_of(self.model)
        if name is None:
            return
        try:
            part = self._draft_part(name)
            parts = [*self._all_parts(), part]
            budget = plan_memory(parts, self.settings.context, self.settings.memory)
            self.drafts["auto"] = part.load(budget, self._pool)
        except (ModelError, ResourceError) as error:
            _log.warning("going on without a draft model: %s", error)
        else:
            self._parts["auto"], self._budget = part, budget

    def _draft_part(self, name: str | os.PathLike[str]) -> Part:
        if name == "self":
            return place_self_drafter(self.target_part)
        model = Model(name)
        same = model.source.identity == self.model.source.identity
        if same and isinstance(self.target_part, NativePart):
            return self.target_part
        model.check_can_draft_for(self.model)
        return place_drafter(model, self.target_part, self.settings)
