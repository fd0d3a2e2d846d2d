"""From model names to backends that are loaded, within one memory budget."""

import os
import time
from dataclasses import dataclass
from functools import cached_property

from forerun import _native
from forerun.backends.base import Segment
from forerun.backends.native import KvMemory, NativeBackend, page_bytes
from forerun.checks import is_integer
from forerun.engine.scheduler import MAX_RUNNING
from forerun.errors import InputError, ModelError, ResourceError
from forerun.machine import available_memory, format_size
from forerun.models.cache import load_packed
from forerun.models.layout import Layout, Precision
from forerun.models.source import CONFIG, GENERATION_CONFIG, TOKENIZER, Source
from forerun.models.spec import read_spec
from forerun.sampling.params import SamplingParams, model_defaults
from forerun.text.tokenizer import Tokenizer
from forerun.tree import TokenTree

# The interpreter, tokenizers and a pass's working memory, when the budget is all that is free.
_HEADROOM = 256 << 20
# A context that memory cuts below this is of no use, so it is an error instead.
_SHORTEST_CONTEXT = 256
_WARM_UP_SECONDS = 0.15
# Without a memory limit, the prefix cache stops at whichever of these it reaches first.
_CACHED_TOKENS, _CACHED_BYTES = 16384, 2 << 30


class Model:
    """Everything about a model but its weights."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.source = Source(name)
        self.name = self.source.name
        self.spec = read_spec(self.source)
        self._generation = self.source.json(GENERATION_CONFIG)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.source)

    def sampling_defaults(self) -> SamplingParams:
        try:
            return model_defaults(self._generation)
        except InputError as error:
            raise ModelError(f"{self.name}, {GENERATION_CONFIG}: {error}") from None

    def end_tokens(self) -> frozenset[int]:
        ends = [self.tokenizer.end_token]
        for config in (self.source.json(CONFIG), self._generation):
            given = config.get("eos_token_id")
            ends += given if isinstance(given, list) else [given]
        return frozenset(token for token in ends if token is not None and is_integer(token))

    def check_can_draft_for(self, target: "Model") -> None:
        if self.source.text(TOKENIZER, required=True) == target.source.text(TOKENIZER):
            return
        ours, theirs = self.tokenizer.vocabulary, target.tokenizer.vocabulary
        if ours != theirs:
            token, _ = min(ours.items() ^ theirs.items(), key=lambda entry: entry[::-1])
            raise ModelError(
                f"{self.name} has another tokenizer than {target.name} ({token!r} is "
                f"{ours.get(token, 'missing')} in one and {theirs.get(token, 'missing')} in the "
                "other); draft with a model of the same family, or use --draft none"
            )


@dataclass(frozen=True)
class Part:
    """A model at a precision. One that borrows KV works in the target's pages."""

    model: Model
    precision: Precision
    borrows_kv: bool = False

    def layout(self) -> Layout:
        return Layout(self.model.spec, self.precision)


@dataclass(frozen=True)
class Budget:
    context: int
    pages: int  # of each model
    idle_pages: int | None = None  # how many of them the prefix cache may keep, if not all


def plan_memory(parts: list[Part], context: int | None, memory: int | None) -> Budget:
    """Shares what the weights leave among equally many KV pages for each part."""
    target = parts[0].model
    if context and context > target.spec.context:
        raise InputError(
            f"context must be at most {target.spec.context} for {target.name}, not {context}"
        )
    free = max(available_memory() - _HEADROOM, 0)
    budget = min(memory or free, free)
    weights = sum(part.layout().size for part in set(parts))
    page = sum(page_bytes(part.model.spec) for part in parts if not part.borrows_kv)

    def pages_for(tokens: int) -> int:
        return -(-tokens // _native.PAGE_SLOTS)

    least = context or min(target.spec.context, _SHORTEST_CONTEXT)
    if (needed := weights + pages_for(least) * page) > budget:
        limit = "the memory limit is" if budget == memory else "the free memory is"
        raise ResourceError(
            f"{' with '.join(part.model.name for part in parts)} needs {format_size(needed)} for "
            f"weights and {least} tokens of context, but {limit} {format_size(budget)}; allow "
            "more, or try --precision q4, a shorter --context or --draft none"
        )
    context = context or target.spec.context
    pages = min((budget - weights) // page, MAX_RUNNING * pages_for(context))
    idle = None if memory else min(pages_for(_CACHED_TOKENS), _CACHED_BYTES // page)
    return Budget(min(context, pages * _native.PAGE_SLOTS), pages, idle)


def load_backend(
    part: Part, budget: Budget, pool: _native.Pool, twin: NativeBackend | None = None
) -> NativeBackend:
    """`twin` is the same model, already loaded. It lends its KV if asked, or else its weights."""
    layout = part.layout()
    if twin and not part.borrows_kv:
        weights = twin.weights
    else:
        weights = load_packed(part.model.source, layout, pool)
    if twin and part.borrows_kv:
        kv = twin.kv
    else:
        kv = KvMemory(layout.spec, budget.pages, budget.idle_pages)
    return NativeBackend(layout, weights, pool, min(budget.context, layout.spec.context), kv)


def warm_up(backend: NativeBackend) -> float:
    """Pays for first use before any request does, and returns the seconds for a pass of one row."""
    pages: list[int] = []
    backend.pages.grow(pages, 1)
    times: list[float] = []
    # The first pass is slow by a few milliseconds, which matters only to a small model.
    while len(times) < 3 and sum(times) < _WARM_UP_SECONDS:
        started = time.perf_counter()
        backend.forward([Segment(TokenTree.chain([0]), pages, 0, 1)])
        times.append(time.perf_counter() - started)
    backend.pages.shrink(pages)
    return min(times)
