"""From placed models to backends that are loaded, within one memory budget."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from forerun import _native
from forerun.backends.base import PAGE_SLOTS, Backend, TargetBackend
from forerun.backends.native.native_backend import KvMemory, NativeBackend
from forerun.backends.native.native_head import NativeHead
from forerun.backends.native.packed_model import PackedWeights, page_bytes
from forerun.engine.scheduler import MAX_RUNNING
from forerun.errors import InputError, ResourceError
from forerun.models.eagle3 import HeadSpec
from forerun.runtime.head_checkpoint import HeadCheckpoint
from forerun.runtime.model import Model
from forerun.utils.machine import available_memory, format_size
from forerun.weights.layout import HeadLayout, Layout, Precision
from forerun.weights.packed_cache import load_packed

# The interpreter, tokenizers and a pass's working memory, when the budget is all that is free.
_HEADROOM = 256 << 20
# A context that memory cuts below this is of no use, so it is an error instead.
_SHORTEST_CONTEXT = 256
# Without a memory limit, the prefix cache stops at whichever of these it reaches first.
_CACHED_TOKENS, _CACHED_BYTES = 16384, 2 << 30


@dataclass(frozen=True)
class MemoryPlan:
    context: int
    pages: int  # of each model
    idle_pages: int | None = None  # how many of them the prefix cache may keep, if not all
    # Before any cut for want of memory, which must not change a model's RoPE.
    asked_context: int | None = None


class ModelLoader(Protocol):
    """A model or a head on a backend, at a precision, before it is loaded."""

    @property
    def model(self) -> Model | HeadCheckpoint: ...
    @property
    def context(self) -> int: ...
    @property
    def weight_bytes(self) -> int: ...
    @property
    def page_bytes(self) -> int:
        """Nothing for one that works in the target's pages."""

    def free_memory(self) -> int: ...

    def load(self, budget: MemoryPlan, pool: _native.Pool, twin: Backend | None = None) -> Backend:
        """`twin` is the same model, already loaded, which may lend its weights or its KV."""


class TargetLoader(ModelLoader, Protocol):
    @property
    def model(self) -> Model: ...
    @property
    def precision_name(self) -> str: ...
    @property
    def vocabulary(self) -> int: ...
    @property
    def layers(self) -> int: ...
    @property
    def hidden(self) -> int: ...

    def load(
        self, budget: MemoryPlan, pool: _native.Pool, twin: Backend | None = None
    ) -> TargetBackend: ...


@dataclass(frozen=True)
class NativeLoader:
    model: Model
    precision: Precision
    borrows_kv: bool = False

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.model.spec, self.precision)

    @property
    def precision_name(self) -> str:
        return self.precision.name

    @property
    def vocabulary(self) -> int:
        return self.model.spec.vocabulary

    @property
    def layers(self) -> int:
        return len(self.model.spec.layers)

    @property
    def hidden(self) -> int:
        return self.model.spec.hidden

    @property
    def context(self) -> int:
        return self.model.spec.context

    @property
    def weight_bytes(self) -> int:
        return self.layout.size

    @property
    def page_bytes(self) -> int:
        return 0 if self.borrows_kv else page_bytes(self.model.spec)

    def free_memory(self) -> int:
        return available_memory()

    def load(
        self, budget: MemoryPlan, pool: _native.Pool, twin: Backend | None = None
    ) -> NativeBackend:
        assert twin is None or isinstance(twin, NativeBackend)
        if twin and self.borrows_kv:
            memory, borrowed = twin.memory, twin.kv
        else:
            memory, borrowed = KvMemory(self.model.spec, budget.pages, budget.idle_pages), None
        if twin and not self.borrows_kv:
            weights = twin.weights
        else:
            weights = PackedWeights(
                self.layout, load_packed(self.model.checkpoint, self.layout, pool)
            )
        asked = min(budget.asked_context or budget.context, self.context)
        return NativeBackend(weights, pool, min(budget.context, asked), memory, asked, borrowed)


class NativeHeadLoader:
    def __init__(self, head: HeadCheckpoint, precision: Precision) -> None:
        self.model, self.layout = head, HeadLayout(head.spec, precision)
        self.context, self.weight_bytes = head.spec.context, self.layout.size
        self.page_bytes = page_bytes(head.spec) + tapped_page_bytes(head.spec)

    def free_memory(self) -> int:
        return available_memory()

    def load(
        self, budget: MemoryPlan, pool: _native.Pool, twin: Backend | None = None
    ) -> NativeHead:
        head, context = self.model, min(budget.context, self.context)
        weights = PackedWeights(self.layout, load_packed(head, self.layout, pool))
        kv = KvMemory(head.spec, budget.pages, budget.idle_pages)
        return NativeHead(head.spec, weights, pool, context, kv, head.token_ids, head.frequent)


def tapped_page_bytes(spec: HeadSpec) -> int:
    """What a head makes each of the target's pages cost."""
    return PAGE_SLOTS * len(spec.taps) * spec.target_hidden * 4


def plan_memory(parts: list[ModelLoader], context: int | None, memory: int | None) -> MemoryPlan:
    """Shares what the weights leave among equally many KV pages for each part."""
    target = parts[0]
    if context and context > target.context:
        raise InputError(
            f"context must be at most {target.context} for {target.model.name}, not {context}"
        )
    free = max(target.free_memory() - _HEADROOM, 0)
    budget = min(memory or free, free)
    weights = sum(part.weight_bytes for part in set(parts))
    page = sum(part.page_bytes for part in parts)

    def pages_for(tokens: int) -> int:
        return -(-tokens // PAGE_SLOTS)

    least = context or min(target.context, _SHORTEST_CONTEXT)
    if (needed := weights + pages_for(least) * page) > budget:
        limit = "the memory limit is" if budget == memory else "the free memory is"
        raise ResourceError(
            f"{' with '.join(part.model.name for part in parts)} needs {format_size(needed)} for "
            f"weights and {least} tokens of context, but {limit} {format_size(budget)}; allow "
            "more, or try --precision q4, a shorter --context or --draft none"
        )
    context = context or target.context
    pages = min((budget - weights) // page, MAX_RUNNING * pages_for(context))
    idle = None if memory else min(pages_for(_CACHED_TOKENS), _CACHED_BYTES // page)
    return MemoryPlan(min(context, pages * PAGE_SLOTS), pages, idle, context)


def budget_beside(
    target: ModelLoader, its: MemoryPlan, parts: list[ModelLoader], memory: int | None
) -> MemoryPlan:
    """For drafters that join a target which is loaded, and has its budget."""
    room = min(part.free_memory() for part in parts) - _HEADROOM
    if memory:
        room = min(room, memory - target.weight_bytes - its.pages * target.page_bytes)
    weights = sum(part.weight_bytes for part in set(parts) - {target})
    pages = min((room - weights) // max(sum(part.page_bytes for part in parts), 1), its.pages)
    if pages * PAGE_SLOTS < min(its.context, _SHORTEST_CONTEXT):
        raise ResourceError(
            f"{' with '.join(part.model.name for part in parts)} needs {format_size(weights)} and "
            f"room for KV, but {format_size(max(room, 0))} is left beside the model; free some "
            "memory, or start the server with this drafter or a higher --memory"
        )
    return replace(its, pages=pages)
