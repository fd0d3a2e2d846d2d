"""A file of answers, one a line, that a later run can continue."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from forerun.chat.prompt_files import PromptEntry
from forerun.engine.results import Completion
from forerun.errors import InputError

FORMAT_VERSION = 1
_OPENING = b'{"format_version": '


def as_json(completion: Completion) -> dict[str, Any]:
    return {k: v for k, v in dataclasses.asdict(completion).items() if v is not None}


def fingerprint(value: object) -> str:
    return xxhash.xxh64_hexdigest(json.dumps(value, sort_keys=True).encode())


def answer_line(
    index: int, entry: PromptEntry, mark: str, outcome: Completion | Exception
) -> bytes:
    record: dict[str, Any] = {"format_version": FORMAT_VERSION, "index": index}
    record |= {} if entry.id is None else {"id": entry.id}
    record["prompt"] = entry.prompt
    record |= {"error": str(outcome)} if isinstance(outcome, Exception) else as_json(outcome)
    return json.dumps(record | {"fingerprint": mark}).encode() + b"\n"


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


def resume(stream: BinaryIO, path: Path, marks: Sequence[str]) -> int:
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
