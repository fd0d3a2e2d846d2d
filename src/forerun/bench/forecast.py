"""`forerun check`: measures the machine and the drafters, and predicts what speculation brings."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from forerun.backends.native.native_backend import NativeBackend
from forerun.bench.comparison import total
from forerun.bench.probes import pass_seconds, read_bandwidth
from forerun.bench.replay import ALTERNATIVES, Agreement, PassCost, Recording, agreement, replay
from forerun.config import DrafterSpec
from forerun.engine.blocking_driver import BlockingDriver
from forerun.errors import InputError
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.runtime.runtime import Runtime
from forerun.sampling.params import SamplingParams

_PASS_SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)  # rows
CHAIN_LENGTHS = (1, 2, 3, 4, 5, 6, 8)  # draft tokens
# With loading and the replays, these two budgets come to about a minute.
_TIMING_SECONDS = 10
_ANSWERING_SECONDS = 35
_MAX_REPEATS = 15  # timings of each pass size
_MAX_ANSWERS = 24
_PROBE_CONTEXT = 32  # cached tokens before a timed pass
# A pass is called compute-bound once it takes this many times a pass of one row.
_COMPUTE_BOUND_RATIO = 1.35


def forecast(
    runtime: Runtime,
    entries: Sequence[PromptEntry],
    params: SamplingParams,
    show_progress: Callable[[float], None],
) -> dict[str, Any]:
    """Times passes, records answers, and replays them with each drafter. Progress is 0 to 1."""
    target = runtime.target
    if target.context < _PROBE_CONTEXT + _PASS_SIZES[-1]:
        raise InputError(
            f"check needs a context of {_PROBE_CONTEXT + _PASS_SIZES[-1]} tokens or more"
        )
    first = pass_seconds(target, _PASS_SIZES, _PROBE_CONTEXT, repeats=1)
    row_seconds = first[_PASS_SIZES[-1]] / _PASS_SIZES[-1]
    repeats = min(max(int(_TIMING_SECONDS / sum(first.values())), 1), _MAX_REPEATS)
    recordings = _record_answers(
        runtime, entries, params, row_seconds, lambda x: show_progress(0.6 * x)
    )
    table = pass_seconds(target, _PASS_SIZES, _PROBE_CONTEXT, repeats)
    native = isinstance(target, NativeBackend) and target
    bandwidth = read_bandwidth(native.weights.data, native.pool) if native else None

    cost = _cost_function(table, target.kv_share)
    drafters = []
    for done, spec in enumerate(runtime.drafters.contestants):
        show_progress(0.8 + 0.2 * done / len(runtime.drafters.contestants))
        drafters.append(_evaluate_drafter(runtime, spec, recordings, cost))
    drafters.sort(key=lambda drafter: drafter["speedup"], reverse=True)
    return {
        "bandwidth_bytes_per_second": bandwidth,
        "streamed_bytes_per_second": target.bytes_per_pass / table[1],
        "pass_seconds": {str(rows): seconds for rows, seconds in table.items()},
        "compute_bound_from_rows": next(
            (rows for rows in _PASS_SIZES if table[rows] > _COMPUTE_BOUND_RATIO * table[1]), None
        ),
        "prompts": len(recordings),
        "tokens": sum(len(recording.answer.token_ids) for recording in recordings),
        "drafters": drafters,
    }


def _record_answers(
    runtime: Runtime,
    entries: Sequence[PromptEntry],
    params: SamplingParams,
    row_seconds: float,
    show_progress: Callable[[float], None],
) -> list[Recording]:
    """Answers as many prompts as time allows. Replays rely on the coupled verifier being used."""
    driver, started = BlockingDriver(runtime.engine()), time.monotonic()
    # For each draft head the target has to go through the answers twice more.
    heads = sum(loader.reads_hidden_states for loader in runtime.drafters.loaders())
    seconds = _ANSWERING_SECONDS / (1 + 1.5 * heads)
    recordings: list[Recording] = []
    for entry in entries:
        request = entry.request(runtime.chat, replace(params, logprobs=ALTERNATIVES))
        elapsed = time.monotonic() - started
        show_progress(min(elapsed / seconds, 1))
        late = elapsed + request.stats.prompt_tokens * row_seconds > seconds
        if recordings and (late or len(recordings) == _MAX_ANSWERS):
            break
        *_, last = driver.run([request])
        if last.completion and len(last.completion.token_ids) > 2:
            recordings.append(Recording(entry, params, last.completion))
    if not recordings:
        raise InputError("every answer ended within two tokens; give prompts with longer answers")
    return recordings


def _cost_function(table: Mapping[int, float], kv_share: float) -> PassCost:
    """Interpolates the timed passes, and adds the time for reading a longer context's KV."""
    sizes, seconds = list(table), list(table.values())

    def cost(rows: int, kv_tokens: int) -> float:
        weights = float(np.interp(rows, sizes, seconds)) * max(rows / sizes[-1], 1)
        return weights + seconds[0] * kv_share * (kv_tokens - _PROBE_CONTEXT)

    return cost


def _evaluate_drafter(
    runtime: Runtime, spec: DrafterSpec, recordings: Sequence[Recording], cost: PassCost
) -> dict[str, Any]:
    agreements = [agreement(runtime, spec, recording) for recording in recordings]
    step = statistics.median(seconds for answer in agreements for seconds in answer.seconds)
    plain = sum(chain_seconds(answer, 0, 0, cost) for answer in agreements)
    prefill = sum(max(answer.seconds[0] - step, 0) for answer in agreements)
    # Lookup finds a whole chain in one step; a model needs a step for each token.
    has_model = any(loader.backend for loader in runtime.drafters.loaders((spec,)))
    steps = (lambda length: length) if has_model else (lambda length: 1)
    by_length = {
        str(length): plain
        / (prefill + sum(chain_seconds(a, length, steps(length) * step, cost) for a in agreements))
        for length in CHAIN_LENGTHS
    }
    run = total(replay(runtime, (spec,), recordings, cost, runtime.config.draft_tokens))
    return {
        "draft": runtime.drafters.labels((spec,))[0],
        "step_seconds": step,
        "acceptance": statistics.mean(hit for answer in agreements for hit in answer.hits),
        "speedup_by_length": by_length,
        "speedup": plain / run.decode_seconds,
        "tokens_per_pass": (run.completion_tokens - 1) / (run.target_passes - 1),
    }


def chain_seconds(answer: Agreement, length: int, draft_seconds: float, cost: PassCost) -> float:
    """Predicts an answer's decoding time with chains of `length`, accepted up to the first miss."""
    seconds, position = 0.0, 0
    while position < answer.stats.completion_tokens - 1:
        seconds += draft_seconds + cost(length + 1, answer.stats.prompt_tokens + position)
        position += [*answer.hits[position : position + length], False].index(False) + 1
    return seconds
