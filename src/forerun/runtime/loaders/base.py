"""The interface through which targets and drafters with weights are loaded."""

from dataclasses import dataclass
from typing import Protocol

from forerun import _native
from forerun.backends.base import PAGE_SLOTS, Backend, TargetBackend
from forerun.models.eagle3 import DraftHeadSpec
from forerun.runtime.model import Model


@dataclass(frozen=True)
class MemoryPlan:
    """The KV that each model gets."""

    context: int
    pages: int  # KV pages for each model
    idle_pages: int | None = None  # the most that the prefix cache may keep; None for all
    # The context before any cut to fit memory, since such a cut must not change a model's RoPE.
    asked_context: int | None = None
    min_idle: int = 0  # pages that the prefix cache keeps even when memory is short


class ModelLoader(Protocol):
    """A model or drafter with its backend and precision chosen. Only `load` reads its weights."""

    name: str  # as the user gave it
    identity: str  # the same however it was named
    context: int
    weight_bytes: int  # 0 for a drafter that shares the target's weights
    page_bytes: int  # of one KV page; 0 for a drafter that shares the target's KV
    recurrent_state_pages: int  # pages that each sequence takes besides those of its tokens
    survives_fork: bool  # False on a GPU

    def free_memory(self) -> int:
        """The free bytes on the model's device."""

    def load(self, plan: MemoryPlan, pool: _native.Pool, target: Backend | None = None) -> Backend:
        """Loads the backend. A drafter may borrow weights or KV from the `target`."""


class TargetLoader(ModelLoader, Protocol):
    """The loader of a whole model."""

    model: Model
    precision_name: str
    # The default context. A longer one changes the RoPE of models like Phi-3, even for short texts.
    usual_context: int
    parameters: int
    vocabulary: int
    layers: int
    hidden: int
    on_gpu: bool

    def load(
        self, plan: MemoryPlan, pool: _native.Pool, target: Backend | None = None
    ) -> TargetBackend: ...


def tapped_page_bytes(spec: DraftHeadSpec) -> int:
    """The bytes of hidden states that a drafter's taps add to each of the target's pages."""
    return PAGE_SLOTS * len(spec.taps) * spec.target_hidden * 4
