"""The one interface through which targets, draft models and heads are loaded."""

from dataclasses import dataclass
from typing import Protocol

from forerun import _native
from forerun.backends.base import PAGE_SLOTS, Backend, TargetBackend
from forerun.models.eagle3 import HeadSpec
from forerun.runtime.model import Model


@dataclass(frozen=True)
class MemoryPlan:
    """The KV that each model gets."""

    context: int
    pages: int  # of each model
    idle_pages: int | None = None  # how many of them the prefix cache may keep, if not all
    # Before any cut for want of memory, which must not change a model's RoPE.
    asked_context: int | None = None
    fewest_idle: int = 0  # so many of the cache's pages stay even if the system runs short


class ModelLoader(Protocol):
    """A model or a head whose backend and precision are chosen. Only `load` reads its weights."""

    name: str  # as the user gave it
    identity: str  # the same however it was named
    context: int
    weight_bytes: int  # nothing for one that uses the target's
    page_bytes: int  # likewise
    state_pages: int  # what a sequence takes besides those of its tokens
    survives_fork: bool  # a GPU does not

    def free_memory(self) -> int:
        """On its device."""

    def load(self, plan: MemoryPlan, pool: _native.Pool, target: Backend | None = None) -> Backend:
        """A drafter may borrow weights or KV from the `target`."""


class TargetLoader(ModelLoader, Protocol):
    """The loader of a whole model."""

    model: Model
    precision_name: str
    # By default. A longer one would change the RoPE of Phi-3 and its like, for short texts too.
    usual_context: int
    parameters: int
    vocabulary: int
    layers: int
    hidden: int
    on_gpu: bool

    def load(
        self, plan: MemoryPlan, pool: _native.Pool, target: Backend | None = None
    ) -> TargetBackend: ...


def tapped_page_bytes(spec: HeadSpec) -> int:
    """What a head makes each of the target's pages cost."""
    return PAGE_SLOTS * len(spec.taps) * spec.target_hidden * 4
