"""A file of answers, one a line, that a later run can continue."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from forerun.chat.prompt_files import PromptEntry
from forerun.cli.model_fingerprint import model_fingerprint
from forerun.engine.results import Completion
from forerun.errors import InputError
from forerun.runtime.loaders.base import TargetLoader
from forerun.runtime.loaders.native_loaders import NativeLoader
from forerun.sampling.params import SamplingParams
from forerun.utils.progress import say

FORMAT_VERSION = 1
_OPENING = b'{"format_version": %d, "index": ' % FORMAT_VERSION


def as_json(completion: Completion) -> dict[str, Any]:
    record = {k: v for k, v in dataclasses.asdict(completion).items() if v is not None}
    unsplit = () if completion.content != completion.text else ("reasoning", "content")
    return {k: v for k, v in record.items() if k not in (*unsplit, "tool_calls", "others")}


class Recipe:
    """What decides an answer besides its prompt. Drafters and threads do not."""

    def __init__(self, target: TargetLoader, params: SamplingParams, raw: bool) -> None:
        given = {k: v for k, v in vars(params).items() if v != getattr(SamplingParams(), k)}
        for name in ("prediction", "cache_salt"):  # they change only the speed
            given.pop(name, None)
        if schema := given.get("json_schema"):  # the order of its keys is that of the answer's
            given["json_schema"] = json.dumps(schema)
        self._target, self._options = target, [target.precision_name, raw, given]
        if isinstance(target, NativeLoader) and target.quantises_kv:
            self._options.append("q8 KV")
        self.model_name = Path(target.identity).name
        self.backend = "native" if isinstance(target, NativeLoader) else "torch"

    @cached_property
    def model_fingerprint(self) -> str:
        return model_fingerprint(self._target.model)

    def fingerprint(self, entry: PromptEntry, model_name: str) -> str:
        """A model that has been renamed is asked for under the name that a line has for it."""
        value = [[model_name, *self._options], entry.prompt]
        return xxhash.xxh64_hexdigest(json.dumps(value, sort_keys=True).encode())


def answer_line(
    index: int, entry: PromptEntry, recipe: Recipe, outcome: Completion | Exception
) -> bytes:
    record: dict[str, Any] = {"format_version": FORMAT_VERSION, "index": index}
    record |= {} if entry.id is None else {"id": entry.id}
    record["prompt"] = entry.prompt
    record |= {"error": str(outcome)} if isinstance(outcome, Exception) else as_json(outcome)
    record |= {"model": recipe.model_name, "model_fingerprint": recipe.model_fingerprint}
    record["backend"] = recipe.backend
    record["fingerprint"] = recipe.fingerprint(entry, recipe.model_name)
    return json.dumps(record).encode() + b"\n"


@contextlib.contextmanager
def appending(path: Path | None) -> Iterator[BinaryIO]:
    if path is None:
        yield sys.stdout.buffer
        return
    from filelock import lock_descriptor  # slow to import

    try:
        stream = path.open("ab")
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from None
    with stream:
        if path.is_file() and not lock_descriptor(stream.fileno(), blocking=False):
            raise InputError(f"another run is writing to {path}; let it finish first")
        yield stream


def resume(stream: BinaryIO, path: Path, entries: Sequence[PromptEntry], recipe: Recipe) -> int:
    """Counts the answers that are there, and cuts off one that a kill left unfinished."""
    done = kept = by_name = 0
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            whole = line.endswith(b"\n")
            if not whole and _OPENING.startswith(line[: len(_OPENING)]):
                os.truncate(stream.fileno(), kept)
                break
            if line.strip():
                record = _parsed(line)
                if problem := _problem(record, entries[done : done + 1], recipe):
                    raise InputError(
                        f"{path}, line {number} {problem}; choose another --output, or remove the "
                        "file"
                    )
                done += 1
                by_name += "model" not in record
            kept += len(line)
            if not whole:
                stream.write(b"\n")
                break
    if by_name:
        say(f"{path} knows the model of {by_name} answers only by its name, {recipe.model_name}")
    return done


def first_record(path: Path) -> dict[str, Any]:
    """Empty if there is none that can be read."""
    with contextlib.suppress(OSError), path.open("rb") as lines:
        return _parsed(next(filter(bytes.strip, lines), b""))
    return {}


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def _problem(record: dict[str, Any], expected: Sequence[PromptEntry], recipe: Recipe) -> str | None:
    # Lines of release 0.1.0 have neither "model" nor "model_fingerprint".
    name = record.get("model", recipe.model_name)
    if not {"format_version", "fingerprint"} <= record.keys() or not isinstance(name, str):
        return "is not an answer as Forerun writes them"
    if record["format_version"] != FORMAT_VERSION:
        return "was written by a newer Forerun"
    if "model" in record and record.get("model_fingerprint") != recipe.model_fingerprint:
        return "was made with another model, or with this one before its files changed"
    if record["fingerprint"] not in [recipe.fingerprint(entry, name) for entry in expected]:
        return "answers another prompt, or was made with another model or other options"
    return None
