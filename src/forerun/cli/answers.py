"""`forerun generate --input`: many prompts, answered in batches."""

import contextlib
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from forerun.cli.answer_file import AnswerFile, appending, first_record
from forerun.cli.answer_table import AnswerTable
from forerun.cli.recipe import Recipe
from forerun.config import EngineConfig
from forerun.engine.request import Request
from forerun.errors import GenerationError
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.runtime.loaders.base import TargetLoader
from forerun.runtime.loaders.native_loaders import NativeLoader
from forerun.runtime.placement import is_optional, on_native, on_torch, place_target
from forerun.runtime.runtime import Runtime, load_runtime
from forerun.sampling.params import SamplingParams
from forerun.utils.progress import progress_bar, say

_PROGRESS_SECONDS = 30  # between two lines of progress in a log
# The families that ran natively in releases whose lines do not name their backend.
_ORIGINAL_NATIVE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3", "smollm3")


def answer_all(
    entries: Sequence[PromptEntry],
    output: Path | None,
    config: EngineConfig,
    params: SamplingParams,
    raw: bool,
    table: AnswerTable | None = None,
) -> None:
    output = table.journal if table else output
    target = _place_for_output(config, output)
    recipe = Recipe(target, config, params, raw)
    with appending(output) as stream:
        answers = AnswerFile(stream, output, entries, recipe)
        if done := len(entries) - len(answers.to_do):
            say(f"{output} holds {done} of {len(entries)} answers already")
        try:
            if answers.to_do:
                runtime = load_runtime(config, target)
                if runtime.loader is not target:  # the GPU has failed, so the precision differs
                    recipe = Recipe(runtime.loader, config, params, raw)
                    answers = AnswerFile(stream, output, entries, recipe)
                _ = recipe.model_fingerprint  # cache it while the files are those just loaded
                _answer(runtime, entries, answers, params, raw, shows_bar=output is not None)
        finally:
            if table:
                table.write(entries, answers.records())
            answers.compact()
    notice = (
        f"{answers.truncated} answers were cut off; a larger --max-tokens or --context redoes only "
        "those"
    )
    if answers.truncated and (answers.to_do or params.json_schema is None):
        say(notice)
    if failed := len(answers.to_do):
        raise GenerationError(f'{failed} prompts failed; see "error" in their lines, or run again')
    if answers.truncated and params.json_schema is not None:
        raise GenerationError(f"not all JSON is whole: {notice}")


def _answer(
    runtime: Runtime,
    entries: Sequence[PromptEntry],
    answers: AnswerFile,
    params: SamplingParams,
    raw: bool,
    shows_bar: bool,
) -> None:
    def request(number: int) -> Request:
        return entries[to_do[number]].request(runtime.chat, params, raw)

    to_do = answers.to_do
    # Build every request first, so that a bad prompt fails at once and not after an hour. Holding
    # the last request keeps alive the grammar that they all share.
    _kept = deque(map(request, range(len(to_do))), 1)
    outcomes = runtime.driver().outcomes(map(request, range(len(to_do))), request)
    tokens, started, done = 0, time.perf_counter(), len(entries) - len(to_do)
    with _progress(len(entries), shows_bar) as show_progress:
        show_progress(done)
        for number, outcome in enumerate(outcomes):
            answers.add(to_do[number], outcome)
            tokens += 0 if isinstance(outcome, Exception) else len(outcome.token_ids)
            show_progress(done + number + 1)
    speed = tokens / (time.perf_counter() - started)
    say(
        f"{len(to_do) - len(answers.to_do)} answers, {tokens} tokens, {speed:.1f} tokens/s, "
        f"{runtime.target.description}"
    )


def _place_for_output(config: EngineConfig, output: Path | None) -> TargetLoader:
    """Places the target on the backend that began `output`, even if `auto` prefers the other."""
    target = place_target(config)
    first = first_record(output) if output and output.is_file() else {}
    model, is_native = target.model, isinstance(target, NativeLoader)
    if first.get("backend") == "native" and is_optional(target, config):
        return on_native(model, config)
    may_have_used_torch = config.backend == "auto" and not (model.is_gguf or model.is_quantised)
    if not (first and is_native and may_have_used_torch):
        return target
    # A line that does not name its backend is from before the later families were native.
    implied = "native" if model.spec.family.name in _ORIGINAL_NATIVE_FAMILIES else "torch"
    if first.get("backend", implied) != "torch" or config.precision in ("q8", "q4"):
        return target
    return on_torch(model, config.precision, config.device, config, f"going on with {output}")


@contextlib.contextmanager
def _progress(total: int, bar: bool) -> Iterator[Any]:
    """Shows progress: as a bar on a terminal, and otherwise as an occasional line."""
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
