"""Shares one memory budget among a target and its drafters, before any of them is loaded."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from forerun.backends.base import PAGE_SLOTS
from forerun.config import EngineConfig
from forerun.engine.scheduler import MAX_RUNNING, MAX_RUNNING_ON_GPU
from forerun.errors import InputError, ResourceError
from forerun.runtime.loaders.base import MemoryPlan, ModelLoader, TargetLoader
from forerun.runtime.loaders.native_loaders import NativeDraftModelLoader, NativeLoader
from forerun.system.memory import available_memory
from forerun.utils.sizes import format_size
from forerun.weights.packed.packed_file import MIN_MAPPED_BYTES

# The interpreter, tokenizers and a pass's working memory, when the budget is all that is free.
_HEADROOM = 256 << 20
# A server also holds bodies, replies and its workers. They get this out of KV beyond one context.
_SERVER_HEADROOM = 1536 << 20
# A context that memory cuts below this is of no use, so it is an error instead.
_MIN_CONTEXT = 256
# Snapshots of its recurrent state that one chat needs.
_MIN_SNAPSHOTS = 3
# Beyond one context, the prefix cache leaves this much to other programs, whenever they come.
_LEFT_TO_OTHERS = 2 << 30
# A model is worth loading beside others only if it has room for a context of this length.
_USEFUL_CONTEXT = 8192
TRAINING_BYTES_PER_WEIGHT = 16  # the weight, its gradient and two moments
_PYTORCH_BYTES = 512 << 20  # once it is imported
_ACTIVATION_BYTES_PER_WEIGHT = 12  # in a training step on the longest answer that a server keeps
LEARNING_KV_TOKENS = 4096  # for each model, in the process that trains


class NoRoomToLearn(ResourceError):
    """The plan does not fit with `--learn`'s share. `auto` must not drop its drafter for that."""


class Demand(NamedTuple):
    """The bytes that a target and its drafters ask for: their weights, and KV for a context."""

    mapped: int  # the weights that stay in their files
    least: int  # with the shortest context that is of use
    usual: int
    whole: int  # with the whole context


# Frees memory that other models hold, and returns the limit on this one's, if there is one.
MakeRoom: TypeAlias = Callable[[TargetLoader, Demand], int | None]


def demand(target: TargetLoader, drafters: Sequence[ModelLoader], config: EngineConfig) -> Demand:
    loaders, context = [target, *drafters], config.context or target.usual_context
    weights = sum(loader.weight_bytes for loader in loaders)
    weights += learning_bytes(target, drafters, config)
    page = sum(loader.page_bytes for loader in loaders)
    state = max(loader.recurrent_state_pages for loader in loaders)
    lengths = (config.context or min(context, n) for n in (_MIN_CONTEXT, _USEFUL_CONTEXT, context))
    mapped = sum(size for one in loaders if (size := one.weight_bytes) >= MIN_MAPPED_BYTES)
    return Demand(mapped, *(weights + (-(-n // PAGE_SLOTS) + state) * page for n in lengths))


def student_among(target: TargetLoader, drafters: Sequence[ModelLoader]) -> NativeLoader | None:
    """The one draft model that runs beside a native target, if `--learn` can train it."""
    match drafters:
        case [NativeDraftModelLoader(model=model) as student] if isinstance(target, NativeLoader):
            return None if model.is_gguf or model.is_quantised else student
    return None


def learning_bytes(
    target: TargetLoader, drafters: Sequence[ModelLoader], config: EngineConfig
) -> int:
    """The peak of `--learn`'s process, which first trains, and then loads the models to race."""
    if not (student := config.learns and student_among(target, drafters)):
        return 0
    training = (TRAINING_BYTES_PER_WEIGHT + _ACTIVATION_BYTES_PER_WEIGHT) * student.parameters
    racers = [target, *[student] * 3]  # the original, the one that serves, and the new one
    own = sum(size for one in racers if (size := one.weight_bytes) < MIN_MAPPED_BYTES)
    kv = sum(one.page_bytes for one in racers) * LEARNING_KV_TOKENS // PAGE_SLOTS
    return _PYTORCH_BYTES + max(training, own + kv)


def batch_size(target: TargetLoader, config: EngineConfig) -> int:
    return config.max_running or (MAX_RUNNING_ON_GPU if target.on_gpu else MAX_RUNNING)


def plan_memory(
    target: TargetLoader, drafters: Sequence[ModelLoader], config: EngineConfig
) -> MemoryPlan:
    """Shares what the weights leave among equally many KV pages for each model."""
    loaders, context, memory = [target, *drafters], config.context, config.memory
    if context and context > target.context:
        raise InputError(
            f"context must be at most {target.context} for {target.name}, not {context}"
        )
    free = max(target.free_memory() - _HEADROOM, 0)
    budget, learning = min(memory or free, free), learning_bytes(target, drafters, config)
    weights = sum(loader.weight_bytes for loader in loaders) + learning
    page = sum(loader.page_bytes for loader in loaders)
    state = max(loader.recurrent_state_pages for loader in loaders)

    def pages_for(tokens: int) -> int:
        return -(-tokens // PAGE_SLOTS) + state

    shortest = context or min(target.usual_context, _MIN_CONTEXT)
    if (needed := weights + pages_for(shortest) * page) > budget:
        limit = "the memory limit is" if budget == memory else "the free memory is"
        share = f", of which {format_size(learning)} is for --learn" * bool(learning)
        last = "no --learn" if learning else "--draft none"
        raise (NoRoomToLearn if learning else ResourceError)(
            f"{' with '.join(loader.name for loader in loaders)} needs {format_size(needed)} for "
            f"weights and {shortest} tokens of context{share}, but {limit} {format_size(budget)}; "
            f"allow more, or try --precision q4, a shorter --context or {last}"
        )
    context = context or target.usual_context
    each = pages_for(context) + _MIN_SNAPSHOTS * state
    idle = None if config.prefix_cache is None else config.prefix_cache // page
    pages = (budget - weights) // page
    # Native pages take memory only once they are used. A limit leaves room for a later drafter.
    if memory or not isinstance(target, NativeLoader):
        pages = min(pages, batch_size(target, config) * each + (idle or 0))
    if config.max_running and not target.on_gpu:
        spare = (free - _SERVER_HEADROOM - weights) // page
        pages = min(pages, max(spare, pages_for(context)))
    return MemoryPlan(min(context, (pages - state) * PAGE_SLOTS), pages, idle, context, each)


def within_pages(plan: MemoryPlan, pages: int, target: TargetLoader) -> MemoryPlan:
    """Cuts a plan to so many pages of tokens. The context that decides RoPE stays as it was."""
    states = MAX_RUNNING * target.recurrent_state_pages
    context = min(plan.context, pages * PAGE_SLOTS)
    return replace(plan, context=context, pages=min(plan.pages, pages + states))


def shortage(fewest: int, page_bytes: int, idle: int) -> int:
    """How many of the prefix cache's `idle` pages should go back to the system now."""
    if idle <= fewest:
        return 0
    return min(max(_LEFT_TO_OTHERS - available_memory(), 0) // page_bytes, idle - fewest)


def plan_beside(
    target: ModelLoader, plan: MemoryPlan, loaders: Sequence[ModelLoader], config: EngineConfig
) -> MemoryPlan:
    """Plans memory for drafters that join a loaded target."""
    if not loaders:
        return plan
    room = min(loader.free_memory() for loader in loaders) - _HEADROOM
    if config.memory:
        room = min(room, config.memory - target.weight_bytes - plan.pages * target.page_bytes)
    weights = sum(loader.weight_bytes for loader in loaders)
    pages = min(
        (room - weights) // max(sum(loader.page_bytes for loader in loaders), 1), plan.pages
    )
    state = max(loader.recurrent_state_pages for loader in loaders)
    if (pages - state) * PAGE_SLOTS < min(plan.context, _MIN_CONTEXT):
        raise ResourceError(
            f"{' with '.join(loader.name for loader in loaders)} needs {format_size(weights)} and "
            f"room for KV, but {format_size(max(room, 0))} is left beside the model; free some "
            "memory, or start the server with this drafter or a higher --memory"
        )
    return replace(plan, pages=pages)
