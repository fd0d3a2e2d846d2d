"""The file of a model's packed weights: a header with a checksum, and then the bytes."""

import contextlib
import os
import struct
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun import _native
from forerun.system.memory import SYSTEM_PAGE, Memory, map_file
from forerun.utils.files import atomic_path

FORMAT_VERSION = _native.LAYOUT_VERSION

_MAGIC = b"forerun\0"
# Magic, format version, fingerprint of what was packed, checksum of the bytes that follow, and for
# a file that is mapped, its mtime in seconds when it was written.
HEADER = struct.Struct("<8sI32s16sQ4028x")
# Larger files are mapped: a copy and checksum takes seconds at each start, and twice the memory.
MIN_MAPPED_BYTES = 8 << 30
# Small enough to be checksummed while still in the processor's cache.
_PIECE_BYTES = 4 << 20


class Packed(NamedTuple):
    """A model's packed bytes."""

    data: NDArray[np.uint8]
    checksum: bytes


def _map_pieces(
    work: Callable[[int], bytes], size: int, threads: int, show: Callable[[float], None]
) -> bytes:
    """Calls `work` with each piece's start, on several threads, and joins the results in order."""
    starts, results = range(0, size, _PIECE_BYTES), bytearray()
    with ThreadPoolExecutor(threads) as readers:
        for start, result in zip(starts, readers.map(work, starts), strict=True):
            results += result
            show(start)
    return bytes(results)


def checksum_of(
    weights: NDArray[np.uint8],
    threads: int,
    show: Callable[[float], None] = lambda _done: None,
    fill_from: Path | None = None,
) -> bytes:
    """Hashes the weights. With `fill_from`, each piece is first read from that file."""

    def digest(start: int) -> bytes:
        piece = weights[start : start + _PIECE_BYTES].data
        if fill_from is not None:
            with fill_from.open("rb", buffering=0) as stream:  # each thread needs its own position
                stream.seek(HEADER.size + start)
                stream.readinto(piece)
        return xxhash.xxh3_128_digest(piece)

    return xxhash.xxh3_128_digest(_map_pieces(digest, len(weights), threads, show))


def read_packed(
    path: Path,
    fingerprint: bytes,
    size: int,
    threads: int,
    show: Callable[[float], None],
) -> Packed | None:
    """Returns None for a file that is missing, stale or damaged.

    A small file is read, not mapped: only anonymous memory reliably gets huge pages.
    """
    try:
        with path.open("rb") as stream:
            status, header = os.fstat(stream.fileno()), stream.read(HEADER.size)
            if status.st_size != HEADER.size + size:
                return None
            *identity, checksum, stamp = HEADER.unpack(header)
            if identity != [_MAGIC, FORMAT_VERSION, fingerprint]:
                return None
            if size < MIN_MAPPED_BYTES:
                weights = Memory(size).bytes
                is_intact = checksum_of(weights, threads, show, path) == checksum
                return Packed(weights, checksum) if is_intact else None
            mapping = map_file(stream.fileno())
    except OSError:
        return None
    weights = np.frombuffer(mapping, np.uint8, offset=HEADER.size)

    def touch(start: int) -> bytes:
        """Reads a piece from the disk now, rather than in the first pass."""
        return bytes(weights[start : start + _PIECE_BYTES : SYSTEM_PAGE].max(keepdims=True))

    if status.st_mtime_ns == stamp * 10**9:
        _map_pieces(touch, size, threads, show)
    elif checksum_of(weights, threads, show) != checksum:
        return None
    return Packed(weights, checksum)


def write_packed(path: Path, fingerprint: bytes, packed: Packed) -> None:
    will_be_mapped = len(packed.data) >= MIN_MAPPED_BYTES
    # A file that will be mapped is backdated, and the header records that time. If the two still
    # match at load, the checksum is skipped. The time is even because FAT counts in twos.
    stamp = (int(time.time()) // 2 * 2 - 2) * will_be_mapped
    with atomic_path(path) as partial, partial.open("wb") as stream:
        stream.write(HEADER.pack(_MAGIC, FORMAT_VERSION, fingerprint, packed.checksum, stamp))
        for start in range(0, len(packed.data), _PIECE_BYTES):
            stream.write(packed.data[start : start + _PIECE_BYTES].data)
        # A small file needs no fsync: torn by a power cut, it fails its checksum and is repacked.
        if will_be_mapped:
            stream.flush()
            os.fsync(stream.fileno())
            stream.close()  # later, this would set the time again on Windows
            os.utime(partial, (stamp, stamp))


def is_outdated(path: Path) -> bool:
    """Whether `path` is a packed file of an earlier format version."""
    with contextlib.suppress(OSError, struct.error), path.open("rb") as stream:
        magic, version, *_ = HEADER.unpack(stream.read(HEADER.size))
        return bool(magic == _MAGIC and version < FORMAT_VERSION)
    return False
