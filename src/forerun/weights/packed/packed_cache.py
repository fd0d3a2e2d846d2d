"""The cache of packed weights. A model is packed once, and again if its file fails a check."""

import contextlib
import errno
import glob
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from forerun import _native
from forerun.system.memory import Memory
from forerun.utils.files import cache_folder
from forerun.utils.progress import delayed_progress_bar
from forerun.utils.sizes import format_size
from forerun.weights.checkpoint import Packable
from forerun.weights.packed.layout import Layout
from forerun.weights.packed.packed_file import (
    HEADER,
    Packed,
    checksum_of,
    is_outdated,
    read_packed,
    write_packed,
)
from forerun.weights.packed.packing import pack

# Smaller models pack too quickly to need a notice.
_MAX_SILENT_BYTES = 64 << 20

_log = logging.getLogger("forerun")


def load_packed(checkpoint: Packable, layout: Layout, pool: _native.Pool) -> Packed:
    files = checkpoint.weight_files()
    fingerprint = _fingerprint(checkpoint, files, layout)
    path = _cache_path(checkpoint, layout)

    def stored() -> Packed | None:
        with delayed_progress_bar(f"loading {checkpoint.name}", layout.size) as show:
            return read_packed(path, fingerprint, layout.size, pool.threads, show)

    if (weights := stored()) is not None:
        return weights
    reader = checkpoint.weights(layout.spec)
    reader.check(layout)
    label = f"packing {checkpoint.name} to {layout.precision.name}"

    def packed() -> Packed:
        memory = Memory(layout.size).bytes
        pack(reader, layout, memory, pool, label)
        return Packed(memory, checksum_of(memory, pool.threads))

    try:
        with packing_lock(path):
            # Another process may have packed it while this one waited.
            if (weights := stored()) is not None:
                return weights
            _free_disk_space(path, layout.size)
            if layout.size > _MAX_SILENT_BYTES:
                _log.info("%s, once (%s in %s)", label, format_size(layout.size), path.parent)
            weights = packed()
            write_packed(path, fingerprint, weights)
    except OSError as error:
        _log.warning(
            "%s in memory, at every start, since %s cannot be written (%s); free some disk, or "
            "set FORERUN_CACHE to another folder",
            *(label, path.parent, error.strerror or error),
        )
    return packed() if weights is None else weights


def file_label(identity: str) -> str:
    return re.sub(r"[^A-Za-z0-9.-]+", "_", Path(identity).name)[:80]


def file_id(identity: str) -> str:
    return hashlib.sha256(os.fsencode(identity)).hexdigest()[:12]


def _cache_path(checkpoint: Packable, layout: Layout) -> Path:
    name = f"{file_label(checkpoint.identity)}-{file_id(checkpoint.identity)}"
    return cache_folder() / f"{name}-{layout.precision.name}.packed"


def _fingerprint(checkpoint: Packable, files: list[Path], layout: Layout) -> bytes:
    facts: list[object] = [
        layout.spec.family.name,
        layout.spec.head_dim,
        layout.distinct_tensors,
    ]
    for path in files:
        status = path.stat()
        # For hub files the commit replaces ctime, so that a copied download still matches.
        # Repairing a file changes its mtime.
        version = status.st_mtime_ns, checkpoint.revision or status.st_ctime_ns
        facts.append((path.name, status.st_size, version))
    return hashlib.sha256(ascii(facts).encode()).digest()


@contextlib.contextmanager
def packing_lock(path: Path) -> Iterator[None]:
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


def _free_disk_space(path: Path, size: int) -> None:
    """Removes the stale file, its partial writes and all files of older format versions.

    Raises OSError if `size` bytes still do not fit.
    """
    for leftover in (path, *path.parent.glob(f"{glob.escape(path.name)}.*.part")):
        leftover.unlink(missing_ok=True)
    for other in path.parent.glob("*.packed"):
        if is_outdated(other):
            with contextlib.suppress(OSError):
                other.unlink()
    free = shutil.disk_usage(path.parent).free
    if free < size + HEADER.size:
        raise OSError(errno.ENOSPC, f"{format_size(size)} is needed, {format_size(free)} is free")
