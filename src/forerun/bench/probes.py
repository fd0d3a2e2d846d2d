"""Measures this machine's memory bandwidth, and the time of a backend's passes."""

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.base import CHUNK_TOKENS, Backend
from forerun.backends.segments import Segment, TokenTree

# (streams per thread, software prefetch). The fastest pattern differs between processors.
_READ_PATTERNS = [(1, True), (2, False), (4, False), (4, True), (8, False), (8, True)]


def seconds_for(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def read_bandwidth(memory: NDArray[np.uint8], pool: _native.Pool, repeats: int = 3) -> float:
    """The read bandwidth in bytes a second: the median for the fastest pattern."""
    rounds = [
        [seconds_for(_native.read_memory, memory, *pattern, pool) for pattern in _READ_PATTERNS]
        for _ in range(repeats)
    ]
    return len(memory) / float(np.median(rounds, axis=0).min())


def _dummy_tokens(backend: Backend, count: int) -> TokenTree:
    return TokenTree.chain([(97 * index + 31) % backend.vocabulary for index in range(count)])


def pass_seconds(
    backend: Backend, sizes: Sequence[int], context: int, repeats: int
) -> dict[int, float]:
    """The median time of a pass of each size, measured in turn, after `context` tokens."""
    times: dict[int, list[float]] = {rows: [] for rows in sizes}
    with backend.kv.scratch(context + max(sizes)) as sequence:
        for start in range(0, context, CHUNK_TOKENS):
            count = min(CHUNK_TOKENS, context - start)
            backend.forward([Segment(sequence, _dummy_tokens(backend, count), 0)]).wait()
            backend.kv.commit(sequence, range(count))
        for _ in range(repeats):
            for rows in sizes:
                segment = Segment(sequence, _dummy_tokens(backend, rows), rows)
                times[rows].append(
                    seconds_for(lambda timed: backend.forward([timed]).wait(), segment)
                )
    return {rows: statistics.median(values) for rows, values in times.items()}
