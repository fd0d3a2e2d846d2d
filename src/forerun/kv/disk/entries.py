"""One file of the disk cache: a header, a label that says what it holds, and the bytes."""

import contextlib
import hashlib
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.system.file_access import is_own, open_private
from forerun.utils.files import when_closed

FORMAT_VERSION = 1
PARTIAL = ".part"

Pieces: TypeAlias = Sequence[NDArray[Any]]  # the arrays that make up a file's payload

_MAGIC = b"foreruKV"
_HEADER = struct.Struct("<8sI16s")  # magic, format version, checksum of the pieces


class Entry(NamedTuple):
    """A cache file's key, in a hash chain. The label is the parent's digest plus what is new."""

    label: bytes
    digest: bytes

    @classmethod
    def of(cls, label: bytes) -> "Entry":
        return cls(label, hashlib.sha256(label).digest())

    def child(self, kind: str, numbers: Sequence[int] = ()) -> "Entry":
        return Entry.of(self.digest + kind.encode() + np.array(numbers, "<i4").tobytes())

    @property
    def name(self) -> str:
        return self.digest[:20].hex()

    def file_size(self, pieces: Pieces) -> int:
        return _HEADER.size + len(self.label) + sum(piece.nbytes for piece in pieces)


def exists(folder: Path, entry: Entry) -> bool:
    return os.path.isfile(f"{folder}/{entry.name}")


def read(folder: Path, entry: Entry, pieces: Pieces) -> bool:
    """Reads the entry into `pieces`. A file that fails a check is removed, and they are zeroed."""
    path = folder / entry.name
    with contextlib.suppress(OSError):
        with path.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            if size == entry.file_size(pieces) and is_own(stream.fileno()):
                header = stream.read(_HEADER.size + len(entry.label))
                for piece in pieces:
                    stream.readinto(piece.data)
                if header == _header_and_label(entry, pieces):
                    return True
        path.unlink()
    for piece in pieces:  # attention multiplies a page's unused slots by 0, so none may be NaN
        piece.fill(0)
    return False


def write(folder: Path, entry: Entry, pieces: Pieces) -> None:
    """Writes the entry without fsync, since a file torn by a power cut fails its checksum.

    The partial file has a fixed name, so the index accounts for one that a killed process leaves.
    Processes that write it at the same time write the same bytes.
    """
    partial = folder / (entry.name + PARTIAL)
    try:
        with open(open_private(partial), "wb") as stream:
            stream.writelines([_header_and_label(entry, pieces), *(piece.data for piece in pieces)])
        with contextlib.suppress(FileNotFoundError):  # another process has finished first
            when_closed(partial.replace, folder / entry.name)
    finally:
        when_closed(partial.unlink, True)


def _header_and_label(entry: Entry, pieces: Pieces) -> bytes:
    checksum = xxhash.xxh3_128()
    for piece in pieces:
        checksum.update(piece.data)
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, checksum.digest()) + entry.label
