"""Packed weights on disk: a header and a layout's bytes. A file that fails a check is rebuilt."""

import contextlib
import errno
import glob
import hashlib
import logging
import mmap
import os
import re
import shutil
import struct
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun import _native
from forerun.utils.files import cache_folder, replacing
from forerun.utils.machine import Memory, format_size
from forerun.utils.progress import late_progress_bar
from forerun.weights.checkpoint import Packable
from forerun.weights.packed.layout import Layout
from forerun.weights.packed.packing import pack

FORMAT_VERSION = _native.LAYOUT_VERSION

_MAGIC = b"forerun\0"
# Magic, format version, fingerprint of what was packed, checksum of the bytes that follow, and for
# a file that is mapped, the time in seconds that it bears as long as nobody has changed it.
_HEADER = struct.Struct("<8sI32s16sQ4028x")
# To copy and checksum more than this takes several seconds at each start, and twice the memory.
_MAPPED_FROM = 8 << 30
# Small enough to be checksummed while still in the processor's cache.
_PIECE = 4 << 20
# Smaller models pack before anyone wonders what is going on.
_SLOW_TO_PACK = 64 << 20

_log = logging.getLogger("forerun")


class Packed(NamedTuple):
    """A model's packed bytes."""

    data: NDArray[np.uint8]
    checksum: bytes


def load_packed(checkpoint: Packable, layout: Layout, pool: _native.Pool) -> Packed:
    files = checkpoint.weight_files()
    fingerprint = _fingerprint(checkpoint, files, layout)
    path, maps = _cache_path(checkpoint, layout), layout.size >= _MAPPED_FROM

    def stored() -> Packed | None:
        with late_progress_bar(f"loading {checkpoint.name}", layout.size) as show:
            return _open(path, fingerprint, layout.size, maps, pool.threads, show)

    if (weights := stored()) is not None:
        return weights
    reader = checkpoint.weights(layout.spec)
    reader.check(layout)
    label = f"packing {checkpoint.name} to {layout.precision.name}"

    def packed() -> Packed:
        memory = Memory(layout.size).bytes
        pack(reader, layout, memory, pool, label)
        return Packed(memory, _checksum(memory, pool.threads))

    try:
        with exclusive(path):
            # Another process may have packed it while this one waited.
            if (weights := stored()) is not None:
                return weights
            _make_room(path, layout.size)
            if layout.size > _SLOW_TO_PACK:
                _log.info("%s, once (%s in %s)", label, format_size(layout.size), path.parent)
            weights = packed()
            _write(path, fingerprint, weights, maps)
    except OSError as error:
        _log.warning(
            "%s in memory, at every start, since %s cannot be written (%s); free some disk, or "
            "set FORERUN_CACHE to another folder",
            *(label, path.parent, error.strerror or error),
        )
    return packed() if weights is None else weights


def file_label(identity: str) -> str:
    return re.sub(r"[^A-Za-z0-9.-]+", "_", Path(identity).name)[:80]


def _cache_path(checkpoint: Packable, layout: Layout) -> Path:
    digest = hashlib.sha256(os.fsencode(checkpoint.identity)).hexdigest()[:12]
    return (
        cache_folder()
        / f"{file_label(checkpoint.identity)}-{digest}-{layout.precision.name}.packed"
    )


def _fingerprint(checkpoint: Packable, files: list[Path], layout: Layout) -> bytes:
    facts: list[object] = [
        layout.spec.family.name,
        layout.spec.head_dim,
        layout.distinct_tensors,
    ]
    for path in files:
        status = path.stat()
        # A copy of a hub snapshot keeps its commit and its files' times. Mending changes one.
        version = status.st_mtime_ns, checkpoint.revision or status.st_ctime_ns
        facts.append((path.name, status.st_size, version))
    return hashlib.sha256(ascii(facts).encode()).digest()


def _each_piece(
    work: Callable[[int], bytes], size: int, threads: int, show: Callable[[float], None]
) -> bytes:
    """Calls `work` with each piece's start, and joins what it returns."""
    starts, results = range(0, size, _PIECE), bytearray()
    with ThreadPoolExecutor(threads) as readers:
        for start, result in zip(starts, readers.map(work, starts), strict=True):
            results += result
            show(start)
    return bytes(results)


def _checksum(
    weights: NDArray[np.uint8],
    threads: int,
    show: Callable[[float], None] = lambda _done: None,
    fill_from: int | None = None,
) -> bytes:
    """With a file's descriptor, each piece is first read from there."""

    def digest(start: int) -> bytes:
        piece = weights[start : start + _PIECE].data
        if fill_from is not None:
            os.preadv(fill_from, [piece], _HEADER.size + start)
        return xxhash.xxh3_128_digest(piece)

    return xxhash.xxh3_128_digest(_each_piece(digest, len(weights), threads, show))


def _open(
    path: Path,
    fingerprint: bytes,
    size: int,
    maps: bool,
    threads: int,
    show: Callable[[float], None],
) -> Packed | None:
    """A small file is read, not mapped: only anonymous memory reliably gets huge pages."""
    try:
        with path.open("rb") as stream:
            status, header = os.fstat(stream.fileno()), stream.read(_HEADER.size)
            if status.st_size != _HEADER.size + size:
                return None
            *identity, checksum, stamp = _HEADER.unpack(header)
            if identity != [_MAGIC, FORMAT_VERSION, fingerprint]:
                return None
            if not maps:
                weights = Memory(size).bytes
                is_whole = _checksum(weights, threads, show, stream.fileno()) == checksum
                return Packed(weights, checksum) if is_whole else None
            mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:
        return None
    weights = np.frombuffer(mapping, np.uint8, offset=_HEADER.size)

    def touch(start: int) -> bytes:
        """Reads a piece from the disk now, rather than in the first pass."""
        return bytes(weights[start : start + _PIECE : mmap.PAGESIZE].max(keepdims=True))

    if status.st_mtime_ns == stamp * 10**9:
        _each_piece(touch, size, threads, show)
    elif _checksum(weights, threads, show) != checksum:
        return None
    return Packed(weights, checksum)


def _write(path: Path, fingerprint: bytes, packed: Packed, maps: bool) -> None:
    # An even second, which any file system can store, and so long past that a write will change it.
    stamp = (int(time.time()) // 2 * 2 - 2) * maps
    with replacing(path) as stream:
        stream.write(_HEADER.pack(_MAGIC, FORMAT_VERSION, fingerprint, packed.checksum, stamp))
        for start in range(0, len(packed.data), _PIECE):
            stream.write(packed.data[start : start + _PIECE].data)
        # Otherwise no fsync: what a power cut tears fails its checksum and is packed again.
        if maps:
            stream.flush()
            os.fsync(stream.fileno())
            os.utime(stream.fileno(), (stamp, stamp))


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_suffix(".lock"))
    try:
        held = lock.acquire(timeout=2)
    except Timeout:
        _log.info("waiting for another process to pack %s", path.name)
        held = lock.acquire()
    with held:
        yield


def _make_room(path: Path, size: int) -> None:
    """Removes the stale file, what a killed process left of a new one, and all outdated ones."""
    for leftover in (path, *path.parent.glob(f"{glob.escape(path.name)}.*.part")):
        leftover.unlink(missing_ok=True)
    for other in path.parent.glob("*.packed"):
        with contextlib.suppress(OSError, struct.error):
            with other.open("rb") as stream:
                magic, version, *_ = _HEADER.unpack(stream.read(_HEADER.size))
            if magic == _MAGIC and version < FORMAT_VERSION:
                other.unlink()
    free = shutil.disk_usage(path.parent).free
    if free < size + _HEADER.size:
        raise OSError(errno.ENOSPC, f"{format_size(size)} is needed, {format_size(free)} is free")
