"""Packed weights on disk: a header and a layout's bytes. A file that fails a check is rebuilt."""

import contextlib
import errno
import glob
import hashlib
import logging
import os
import re
import shutil
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import platformdirs
import xxhash
from numpy.typing import NDArray

from forerun import _native
from forerun.utils.files import replacing
from forerun.utils.machine import Memory, format_size
from forerun.weights.checkpoint import Packable
from forerun.weights.layout import Layout
from forerun.weights.packing import pack

FORMAT_VERSION = 1

_MAGIC = b"forerun\0"
# Magic, format version, fingerprint of what was packed, checksum of the bytes that follow.
_HEADER = struct.Struct("<8sI32s16s4036x")
# Small enough to be checksummed while still in the processor's cache.
_PIECE = 4 << 20
# Smaller models pack before anyone wonders what is going on.
_SLOW_TO_PACK = 64 << 20

_log = logging.getLogger("forerun")


def cache_folder() -> Path:
    return Path(os.environ.get("FORERUN_CACHE") or platformdirs.user_cache_dir("forerun"))


def load_packed(checkpoint: Packable, layout: Layout, pool: _native.Pool) -> NDArray[np.uint8]:
    """The weights are read, not mapped: only anonymous memory reliably gets huge pages."""
    files = checkpoint.weight_files()
    fingerprint = _fingerprint(checkpoint, files, layout)
    path = _cache_path(checkpoint, layout)
    weights = Memory(layout.size).bytes
    if _read(path, fingerprint, weights, pool.threads):
        return weights

    reader = checkpoint.weights(layout.spec)
    reader.check(layout)
    label, packed = f"packing {checkpoint.name} to {layout.precision.name}", False
    try:
        with exclusive(path):
            # Another process may have packed it while this one waited.
            if _read(path, fingerprint, weights, pool.threads):
                return weights
            _make_room(path, layout.size)
            if layout.size > _SLOW_TO_PACK:
                _log.info("%s, once (%s in %s)", label, format_size(layout.size), path.parent)
            pack(reader, layout, weights, pool, label)
            packed = True
            _write(path, fingerprint, weights)
    except OSError as error:
        _log.warning(
            "%s in memory, at every start, since %s cannot be written (%s); free some disk, or "
            "set FORERUN_CACHE to another folder",
            *(label, path.parent, error.strerror or error),
        )
    if not packed:
        pack(reader, layout, weights, pool, label)
    return weights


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
        _native.LAYOUT_VERSION,
        layout.spec.family.name,
        layout.spec.head_dim,
        layout.distinct_tensors,
    ]
    for path in files:
        status = path.stat()
        # A hub snapshot is named by its commit, and keeps that name when it is copied elsewhere.
        version = checkpoint.revision or (status.st_mtime_ns, status.st_ctime_ns)
        facts.append((path.name, status.st_size, version))
    return hashlib.sha256(ascii(facts).encode()).digest()


def _header(fingerprint: bytes, piece_digests: list[bytes]) -> bytes:
    checksum = xxhash.xxh3_128_digest(b"".join(piece_digests))
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, fingerprint, checksum)


def _read(path: Path, fingerprint: bytes, weights: NDArray[np.uint8], threads: int) -> bool:
    try:
        with path.open("rb") as stream:
            header = stream.read(_HEADER.size)
            if os.fstat(stream.fileno()).st_size != _HEADER.size + len(weights):
                return False
            if _HEADER.unpack(header)[:3] != (_MAGIC, FORMAT_VERSION, fingerprint):
                return False

            def read_piece(start: int) -> bytes:
                piece = weights[start : start + _PIECE].data
                os.preadv(stream.fileno(), [piece], _HEADER.size + start)
                return xxhash.xxh3_128_digest(piece)

            with ThreadPoolExecutor(threads) as readers:
                digests = list(readers.map(read_piece, range(0, len(weights), _PIECE)))
    except OSError:
        return False
    return header == _header(fingerprint, digests)


def _write(path: Path, fingerprint: bytes, weights: NDArray[np.uint8]) -> None:
    # No fsync: what a power cut tears fails its checksum and is packed again.
    with replacing(path) as stream:
        stream.seek(_HEADER.size)
        digests = []
        for start in range(0, len(weights), _PIECE):
            piece = weights[start : start + _PIECE].data
            digests.append(xxhash.xxh3_128_digest(piece))
            stream.write(piece)
        stream.seek(0)
        stream.write(_header(fingerprint, digests))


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
    """Removes the stale file and whatever a killed process left of a new one."""
    for leftover in (path, *path.parent.glob(f"{glob.escape(path.name)}.*.part")):
        leftover.unlink(missing_ok=True)
    free = shutil.disk_usage(path.parent).free
    if free < size + _HEADER.size:
        raise OSError(errno.ENOSPC, f"{format_size(size)} is needed, {format_size(free)} is free")
