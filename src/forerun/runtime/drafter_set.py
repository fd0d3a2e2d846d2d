"""The drafters that a target runs with: which ones, where they run, and their loaded models."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from forerun.backends.base import Backend
from forerun.config import DraftChoice, EngineConfig
from forerun.drafter import Drafter
from forerun.errors import ModelError, ResourceError
from forerun.runtime.head_checkpoint import HeadCheckpoint, names_head
from forerun.runtime.loaders.native_loaders import ModelLoader, NativeLoader, TargetLoader
from forerun.runtime.model import Model
from forerun.runtime.placement import place_drafter, place_head, place_self_drafter
from forerun.runtime.provenance import Provenance, read_provenance
from forerun.runtime.siblings import sibling_of
from forerun.speculation.draft import TARGET
from forerun.utils.checks import check_text

_log = logging.getLogger("forerun")


@dataclass(frozen=True)
class Placed:
    """A draft model or a head that is known to fit its target."""

    part: ModelLoader
    taps: tuple[int, ...] = ()  # of the target, if it is a head
    provenance: Provenance | None = None


def place(choice: str | os.PathLike[str], target: TargetLoader, config: EngineConfig) -> Placed:
    if choice == "self":
        return Placed(place_self_drafter(target))
    name = check_text("the drafter", os.fspath(choice))
    taps: tuple[int, ...] = ()
    if names_head(name):
        head = HeadCheckpoint(name, target.model, target.layers, target.hidden, target.vocabulary)
        part, taps = place_head(head, target, config), head.spec.taps
    else:
        model = Model(name)
        if model.checkpoint.identity == target.model.checkpoint.identity and isinstance(
            target, NativeLoader
        ):
            return Placed(target)
        model.check_can_draft_for(target.model)
        part = place_drafter(model, target, config)
    if record := read_provenance(part.model.checkpoint):
        record.check_fits(target.model, name)
    return Placed(part, taps, record)


class Drafters:
    """Making it checks the choices, and reads no weights."""

    def __init__(
        self, choices: Sequence[DraftChoice], target: TargetLoader, config: EngineConfig
    ) -> None:
        self._target, self._config = target, config
        wanted = [] if config.draft_tokens == 0 else choices
        self.choices = [choice for choice in wanted if choice != "none"]
        self.placed: dict[DraftChoice, Placed] = {
            choice: place(choice, target, config)
            for choice in self.choices
            if not isinstance(choice, Drafter) and choice not in ("auto", "lookup")
        }
        self.backends: dict[DraftChoice, Backend] = {}

    @property
    def parts(self) -> list[ModelLoader]:
        return list({id(placed): placed.part for placed in self.placed.values()}.values())

    def add_sibling(self, load: Callable[[ModelLoader], Backend]) -> None:
        """`auto` takes the family's small model if it can be had."""
        name = sibling_of(self._target.model) if "auto" in self.choices else None
        if name is None:
            return
        try:
            placed = place(name, self._target, self._config)
            if named := self._like(placed):
                placed = named
            else:
                self.backends["auto"] = load(placed.part)
        except (ModelError, ResourceError) as error:
            _log.warning("going on without a draft model: %s", error)
        else:
            self.placed["auto"] = placed

    def load(self, load: Callable[[ModelLoader], Backend]) -> None:
        for choice, placed in self.placed.items():
            if choice not in self.backends:
                same = (one for c, one in self.backends.items() if self.placed[c] is placed)
                self.backends[choice] = next(same, None) or load(placed.part)
            if placed.provenance:
                placed.provenance.warn_if_stale(self._target.model, placed.part.model.name)

    def name(self, choice: DraftChoice) -> str:
        """Short, unless that could be taken for another."""
        if choice == "self":
            return "self"
        identity = self.placed[choice].part.model.checkpoint.identity
        others = {part.model.checkpoint.identity for part in self.parts} - {identity}
        taken = {TARGET, "lookup", "self", *(Path(other).name for other in others)}
        return identity if Path(identity).name in taken else Path(identity).name

    def label(self, choice: DraftChoice) -> str:
        """What a choice came to."""
        if isinstance(choice, Drafter):
            return type(choice).__name__
        if choice == "auto":
            return f"lookup + {self.name(choice)}" if choice in self.placed else "lookup"
        return self.name(choice) if choice in self.placed else str(choice)

    def _like(self, placed: Placed) -> Placed | None:
        identity = placed.part.model.checkpoint.identity
        return next(
            (p for p in self.placed.values() if p.part.model.checkpoint.identity == identity), None
        )
