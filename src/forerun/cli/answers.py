"""`forerun generate --input`: many prompts, to a file of answers that a later run can continue."""

import contextlib
import dataclasses
import fcntl
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from forerun.assembly import Assembly
from forerun.engine.driver import Driver
from forerun.engine.results import Completion
from forerun.errors import GenerationError, InputError
from forerun.model import Model
from forerun.placement import place_target
from forerun.progress import progress_bar, say
from forerun.prompts import Entry
from forerun.sampling.params import SamplingParams
from forerun.settings import Settings

FORMAT_VERSION = 1
_OPENING = b'{"format_version": '
_PROGRESS_SECONDS = 30


def as_json(completion: Completion) -> dict[str, Any]:
    return {k: v for k, v in dataclasses.asdict(completion).items() if v is not None}


def answer_all(
    entries: Sequence[Entry],
    output: Path | None,
    model: Model,
    settings: Settings,
    params: SamplingParams,
    raw: bool,
) -> None:
    recipe = _recipe(model, settings, params, raw)
    marks = [_fingerprint([recipe, entry.prompt]) for entry in entries]
    with _appending(output) as stream:
        done = _resume(stream, output, marks) if output and output.is_file() else 0
        if done:
            say(f"{output} holds {done} of {len(entries)} answers already")
        if done == len(entries):
            return
        assembly = Assembly(model, settings)
        for entry in entries[done:]:  # now, rather than after an hour
            entry.request(assembly.intake, params, raw)
        requests = (entry.request(assembly.intake, params, raw) for entry in entries[done:])
        failures, tokens, started = 0, 0, time.perf_counter()
        with _progress(len(entries), bar=output is not None) as show_progress:
            show_progress(done)
            for index, outcome in enumerate(Driver(assembly.engine()).outcomes(requests), done):
                stream.write(_line(index, entries[index], marks[index], outcome))
                stream.flush()
                failures += isinstance(outcome, Exception)
                tokens += 0 if isinstance(outcome, Exception) else len(outcome.token_ids)
                show_progress(index + 1)
    speed = tokens / (time.perf_counter() - started)
    say(
        f"{len(entries) - done - failures} answers, {tokens} tokens, {speed:.1f} tokens/s, "
        f"{assembly.target.description}"
    )
    if failures:
        raise GenerationError(f'{failures} prompts failed; see "error" in their lines')


def _recipe(model: Model, settings: Settings, params: SamplingParams, raw: bool) -> list[object]:
    """What decides an answer besides its prompt. Drafters and threads do not."""
    given = {k: v for k, v in vars(params).items() if v != getattr(SamplingParams(), k)}
    given.pop("prediction", None)
    return [
        Path(model.source.identity).name,
        place_target(model, settings).precision_name,
        raw,
        given,
    ]


def _fingerprint(value: object) -> str:
    return xxhash.xxh64_hexdigest(json.dumps(value, sort_keys=True).encode())


def _line(index: int, entry: Entry, mark: str, outcome: Completion | Exception) -> bytes:
    record: dict[str, Any] = {"format_version": FORMAT_VERSION, "index": index}
    record |= {} if entry.id is None else {"id": entry.id}
    record["prompt"] = entry.prompt
    record |= {"error": str(outcome)} if isinstance(outcome, Exception) else as_json(outcome)
    return json.dumps(record | {"fingerprint": mark}).encode() + b"\n"


@contextlib.contextmanager
def _appending(path: Path | None) -> Iterator[BinaryIO]:
    if path is None:
        yield sys.stdout.buffer
        return
    try:
        stream = path.open("ab")
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from None
    with stream:
        try:
            if path.is_file():
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing to {path}; let it finish first") from None
        yield stream


def _resume(stream: BinaryIO, path: Path, marks: Sequence[str]) -> int:
    """Counts the answers that are there, and cuts off one that a kill left unfinished."""
    done = kept = 0
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            whole = line.endswith(b"\n")
            if not whole and _OPENING.startswith(line[: len(_OPENING)]):
                os.truncate(stream.fileno(), kept)
                break
            if line.strip():
                _check_answer(line, marks[done : done + 1], f"{path}, line {number}")
                done += 1
            kept += len(line)
            if not whole:
                stream.write(b"\n")
                break
    return done


def _check_answer(line: bytes, expected: Sequence[str], place: str) -> None:
    try:
        record = json.loads(line)
        version, mark = record["format_version"], record["fingerprint"]
    except (ValueError, TypeError, KeyError, RecursionError):
        problem = "is not an answer as Forerun writes them"
    else:
        if version == FORMAT_VERSION and mark in expected:
            return
        same_format = version == FORMAT_VERSION
        problem = (
            "answers another prompt, or was made with another model or other options"
            if same_format
            else "was written by a newer Forerun"
        )
    raise InputError(f"{place} {problem}; choose another --output, or remove the file")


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
