"""The output of `generate --input`: a JSON line for each answer, which a later run can resume."""

import contextlib
import dataclasses
import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from forerun.cli.recipe import Recipe
from forerun.engine.results import Completion
from forerun.errors import InputError
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.system.file_access import OPEN_FILES_ARE_FIXED, try_to_lock
from forerun.utils.checks import is_integer
from forerun.utils.files import atomic_write
from forerun.utils.progress import say

FORMAT_VERSION = 1
_LINE_PREFIX = b'{"format_version": %d, "index": ' % FORMAT_VERSION


def as_json(completion: Completion) -> dict[str, Any]:
    record = {k: v for k, v in dataclasses.asdict(completion).items() if v is not None}
    unsplit = () if completion.content != completion.text else ("reasoning", "content")
    return {k: v for k, v in record.items() if k not in (*unsplit, "tool_calls", "others")}


class _Line(NamedTuple):
    """Where an answer lies in the file, and how it ended."""

    start: int  # in bytes
    size: int
    is_done: bool  # whether another run would give the same answer
    is_truncated: bool


class AnswerFile:
    """A file of answers. Lines are only appended, even for a retry, until `compact` is called."""

    def __init__(
        self, stream: BinaryIO, path: Path | None, entries: Sequence[PromptEntry], recipe: Recipe
    ) -> None:
        self._stream, self._entries, self._recipe = stream, entries, recipe
        self._path = path if path and path.is_file() else None
        self._lines: dict[int, _Line] = {}  # the latest for each prompt
        self._size, self._is_compact = 0, True
        if self._path:
            self._resume(self._path)

    @property
    def to_do(self) -> list[int]:
        """The indices of the prompts that still need an answer."""
        lines = self._lines
        return [at for at in range(len(self._entries)) if at not in lines or not lines[at].is_done]

    @property
    def truncated(self) -> int:
        """The number of answers that --max-tokens or --context cut off."""
        return sum(line.is_truncated for line in self._lines.values())

    def add(self, index: int, outcome: Completion | Exception) -> None:
        entry, recipe = self._entries[index], self._recipe
        record: dict[str, Any] = {"format_version": FORMAT_VERSION, "index": index}
        record |= {} if entry.id is None else {"id": entry.id}
        record |= {"columns": entry.columns} if entry.columns else {}
        record["prompt"] = entry.prompt
        record |= {"error": str(outcome)} if isinstance(outcome, Exception) else as_json(outcome)
        record |= {"model": recipe.model_name, "model_fingerprint": recipe.model_fingerprint}
        record |= {"backend": recipe.backend, "options": recipe.options}
        record["fingerprint"] = recipe.fingerprint(entry, recipe.model_name, recipe.max_tokens)
        self._stream.write(line := json.dumps(record).encode() + b"\n")
        self._stream.flush()
        self._index_line(record, len(line), is_done="error" not in record)

    def records(self) -> Iterator[dict[str, Any]]:
        """The latest record of each prompt that has one. Call this before `compact`."""
        assert self._path
        with self._path.open("rb") as lines:
            for line in self._lines.values():
                lines.seek(line.start)
                yield _parsed(lines.read(line.size))

    def compact(self) -> None:
        """Rewrites the file with only each prompt's latest line, in the prompts' order.

        Nothing can be added afterwards.
        """
        if self._is_compact or not self._path:
            return
        with atomic_write(self._path.resolve()) as new, self._path.open("rb") as old:
            shutil.copymode(self._path, new.name)
            for _, line in sorted(self._lines.items()):
                old.seek(line.start)
                new.write(old.read(line.size))
            new.flush()
            os.fsync(new.fileno())
            if OPEN_FILES_ARE_FIXED:
                self._stream.close()

    def _index_line(self, record: dict[str, Any], size: int, is_done: bool) -> None:
        index, is_truncated = record["index"], record.get("finish_reason") == "length"
        self._is_compact &= index == len(self._lines)
        self._lines[index] = _Line(self._size, size, is_done, is_truncated)
        self._size += size

    def _resume(self, path: Path) -> None:
        """Indexes the existing answers, and drops a last line that a kill left half-written."""
        by_name = 0
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                whole = line.endswith(b"\n")
                if not whole and _LINE_PREFIX.startswith(line[: len(_LINE_PREFIX)]):
                    os.truncate(self._stream.fileno(), self._size)
                    break
                if not line.strip():
                    self._size += len(line)
                    continue
                if problem := self._mismatch(record := _parsed(line)):
                    fix = "choose another --output, or remove the file"
                    raise InputError(f"{path}, line {number} {problem}; {fix}")
                self._index_line(record, len(line) + (not whole), self._is_done(record))
                by_name += "model" not in record
                if not whole:
                    self._stream.write(b"\n")
                    self._stream.flush()
                    break
        if by_name:
            name = self._recipe.model_name
            say(f"{path} knows the model of {by_name} answers only by its name, {name}")

    def _mismatch(self, record: dict[str, Any]) -> str | None:
        """Why this run cannot continue from the record, or None if it can."""
        # Lines of earlier releases have no "options", and those of 0.1.0 no "model" either.
        recipe, index, options = self._recipe, record.get("index"), record.get("options")
        name = record.get("model", recipe.model_name)
        is_ours = is_integer(index) and isinstance(name, str) and isinstance(options, dict | None)
        if not is_ours or not {"format_version", "fingerprint"} <= record.keys():
            return "is not an answer as Forerun writes them"
        if record["format_version"] != FORMAT_VERSION:
            return "was written by a newer Forerun"
        if "model" in record and record.get("model_fingerprint") != recipe.model_fingerprint:
            return "was made with another model, or with this one before its files changed"
        if not 0 <= record["index"] < len(self._entries):
            return f"answers another prompt: the input has only {len(self._entries)}"
        entry = self._entries[record["index"]]
        if options is not None and (differences := recipe.differences(options)):
            return f"answers another prompt or setting: {'; '.join(differences)}"
        limits = self._earlier_limits if options is None else [options.get("max_tokens")]
        if all(record["fingerprint"] != recipe.fingerprint(entry, name, limit) for limit in limits):
            others = ", or was made with another model or other options" * (options is None)
            return f"answers another prompt than {entry.location}{others}"
        if record.get("id", entry.id) != entry.id:
            return f"has the id {record['id']!r}, and {entry.location} has {entry.id!r}"
        prompt, answer = _lengths(record)
        if answer > (recipe.max_tokens or answer):
            return f"has an answer of {answer} tokens, which is more than --max-tokens now"
        if prompt + answer > recipe.context:
            return f"has {prompt + answer} tokens, which is more than --context now"
        return None

    def _is_done(self, record: dict[str, Any]) -> bool:
        recipe, (prompt, answer) = self._recipe, _lengths(record)
        has_room = answer != recipe.max_tokens and prompt + answer < recipe.context
        if "error" in record or (record.get("finish_reason") == "length" and has_room):
            return False
        return bool(record.get("id") == self._entries[record["index"]].id)

    @cached_property
    def _earlier_limits(self) -> list[int | None]:
        """The values that --max-tokens may have had, for lines that do not record it.

        They are the current value, none, and the length of the longest truncated answer.
        """
        assert self._path
        with self._path.open("rb") as lines:
            truncated = (
                record for record in map(_parsed, lines) if record.get("finish_reason") == "length"
            )
            return [
                self._recipe.max_tokens,
                None,
                max((_lengths(record)[1] for record in truncated), default=None),
            ]


@contextlib.contextmanager
def appending(path: Path | None) -> Iterator[BinaryIO]:
    """Opens and locks the file for appending. Without a path, yields standard output."""
    if path is None:
        yield sys.stdout.buffer
        return
    try:
        stream = path.open("ab")
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from None
    with stream:
        if path.is_file() and not try_to_lock(stream.fileno()):
            raise InputError(f"another run is writing to {path}; let it finish first")
        yield stream


def first_record(path: Path) -> dict[str, Any]:
    """The file's first record, or an empty one if it cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as lines:
        return _parsed(next(filter(bytes.strip, lines), b""))
    return {}


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def _lengths(record: dict[str, Any]) -> tuple[int, int]:
    """The lengths of a record's prompt and answer, in tokens."""
    match record:
        case {"stats": {"prompt_tokens": int(prompt)}, "token_ids": list(answer)}:
            return prompt, len(answer)
    return 0, 0
