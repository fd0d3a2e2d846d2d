"""Reads text files in any Unicode encoding, and writes files atomically."""

import contextlib
import io
import itertools
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

import platformdirs

from forerun.errors import InputError
from forerun.utils.sizes import format_size

# The largest tokenizer files are about 35 MB.
MAX_TEXT_BYTES = 256 << 20
_READ_BYTES = 1 << 20  # in one read
_CONTROLS = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")
# The first bytes of .xlsx and .ods files, and of the older .xls.
_OFFICE_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# Windows' errors for a file that is open or mapped: access denied, and a sharing violation.
_IN_USE = (5, 32)
_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.3, 0.5, 1)  # seconds


def read_stream(stream: BinaryIO, name: str, limit: int = MAX_TEXT_BYTES) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with any kind of line ending."""
    pieces = iter(lambda: stream.read(_READ_BYTES), b"")  # one read would allocate the whole limit
    data = b"".join(itertools.islice(pieces, limit // _READ_BYTES + 1))
    if len(data) > limit:
        raise InputError(f"{name} is larger than the limit of {format_size(limit)}")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if data.startswith(_OFFICE_MAGICS):
            raise InputError(
                f"{name} is a workbook or an archive, not text; save it as CSV or text in UTF-8"
            ) from None
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: not UTF-8 text; save it as UTF-8") from None
    _check_is_text(text, name)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(stream: BinaryIO, name: str, limit: int = MAX_TEXT_BYTES) -> Iterator[str]:
    """Like `read_stream`, but yields each line as soon as it arrives."""
    text = io.TextIOWrapper(stream, json.detect_encoding(cast(io.BufferedReader, stream).peek(4)))
    try:
        while line := text.readline(limit):
            _check_is_text(line, name)
            yield line.removesuffix("\n")
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from None


def _check_is_text(text: str, name: str) -> None:
    """Rejects binary data, and UTF-16 that was decoded as UTF-8.

    In most alphabets UTF-16 is valid UTF-8, with a control as every other character.
    """
    prefix = text[:_READ_BYTES]
    if "\0" in text or len(_CONTROLS.findall(prefix)) > max(len(prefix) // 4, 1):
        line = text.count("\n", 0, max(text.find("\0"), 0)) + 1
        raise InputError(
            f"{name}, line {line}: NUL or other control characters, as in UTF-16 without a byte "
            "order mark, or in a file that is no text; save it as UTF-8"
        )


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            return read_stream(stream, str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(
            f"{name}, line {line}: not valid JSON at column {error.colno} ({error.msg})"
        ) from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{name}, line {first_line}: the JSON nests too deeply or has too long a number"
        ) from None


def cache_folder() -> Path:
    return Path(os.environ.get("FORERUN_CACHE") or platformdirs.user_cache_dir("forerun", False))


def when_closed(change: Callable[..., object], *arguments: object) -> None:
    """Replaces or removes a file. Windows refuses while it is open, as in a virus scanner."""
    for pause in (*_PAUSES, None):
        try:
            change(*arguments)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE:
                raise
            if pause is None:
                raise PermissionError(
                    error.errno,
                    "it is read-only, or open in another program, which must close it first",
                    error.filename2 or error.filename,
                ) from None
            time.sleep(pause)


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the `with` body ends normally."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        yield partial
        when_closed(partial.replace, path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    with atomic_path(path) as partial, partial.open("wb") as stream:
        yield stream
