"""`forerun generate --input`: many prompts, answered in batches."""

import contextlib
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from forerun.chat.prompt_files import PromptEntry
from forerun.cli.answer_file import Recipe, answer_line, appending, first_record, resume
from forerun.config import EngineConfig
from forerun.engine.blocking_driver import BlockingDriver
from forerun.errors import GenerationError
from forerun.runtime.loaders.base import TargetLoader
from forerun.runtime.loaders.native_loaders import NativeLoader
from forerun.runtime.placement import on_torch, place_target
from forerun.runtime.runtime import Runtime
from forerun.sampling.params import SamplingParams
from forerun.utils.progress import progress_bar, say

_PROGRESS_SECONDS = 30
_FIRST_NATIVE = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3", "smollm3")


def answer_all(
    entries: Sequence[PromptEntry],
    output: Path | None,
    config: EngineConfig,
    params: SamplingParams,
    raw: bool,
) -> None:
    target = _place(config, output)
    recipe = Recipe(target, params, raw)
    with appending(output) as stream:
        done = resume(stream, output, entries, recipe) if output and output.is_file() else 0
        if done:
            say(f"{output} holds {done} of {len(entries)} answers already")
        if done == len(entries):
            return
        runtime = Runtime(target, config)
        _ = recipe.model_fingerprint  # of the files as they were loaded
        # Now, rather than after an hour. One is kept, and with it a grammar that they all share.
        _kept = deque((entry.request(runtime.chat, params, raw) for entry in entries[done:]), 1)
        requests = (entry.request(runtime.chat, params, raw) for entry in entries[done:])
        failures, tokens, started = 0, 0, time.perf_counter()
        with _progress(len(entries), bar=output is not None) as show_progress:
            show_progress(done)
            for index, outcome in enumerate(
                BlockingDriver(runtime.engine()).outcomes(requests), done
            ):
                stream.write(answer_line(index, entries[index], recipe, outcome))
                stream.flush()
                failures += isinstance(outcome, Exception)
                tokens += 0 if isinstance(outcome, Exception) else len(outcome.token_ids)
                show_progress(index + 1)
    speed = tokens / (time.perf_counter() - started)
    say(
        f"{len(entries) - done - failures} answers, {tokens} tokens, {speed:.1f} tokens/s, "
        f"{runtime.target.description}"
    )
    if failures:
        raise GenerationError(f'{failures} prompts failed; see "error" in their lines')


def _place(config: EngineConfig, output: Path | None) -> TargetLoader:
    """A file that was begun on PyTorch goes on there, though its model may now be native."""
    target = place_target(config)
    first = first_record(output) if output and output.is_file() else {}
    model, is_native = target.model, isinstance(target, NativeLoader)
    may_have = config.backend == "auto" and not (model.is_gguf or model.is_quantised)
    if not (first and is_native and may_have):
        return target
    # A line that does not name its backend is from before the later families were native.
    unnamed = "native" if model.spec.family.name in _FIRST_NATIVE else "torch"
    if first.get("backend", unnamed) != "torch" or config.precision in ("q8", "q4"):
        return target
    return on_torch(model, config.precision, config.device, config, f"going on with {output}")


@contextlib.contextmanager
def _progress(total: int, bar: bool) -> Iterator[Any]:
    """A bar on a terminal, and now and then a line in a log."""
    if bar and sys.stderr.isatty():
        with progress_bar(f"{total} prompts", total) as show:
            yield show
        return
    last = time.monotonic()

    def log(done: float) -> None:
        nonlocal last
        if time.monotonic() > last + _PROGRESS_SECONDS:
            last = time.monotonic()
            say(f"{done} of {total} answers")

    yield log
