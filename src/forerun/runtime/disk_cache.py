"""Gives native models a disk cache, each under a key that covers all that decides its bits."""

import functools
import hashlib
import importlib.metadata
import platform
import weakref
from dataclasses import replace
from pathlib import Path

import xxhash

from forerun import _native
from forerun.backends.base import Backend
from forerun.backends.native.native_backend import NativeBackend
from forerun.config import DiskCache
from forerun.kv.disk.disk_prefixes import DiskPrefixes
from forerun.kv.disk.disk_store import DiskStore


def open_store(wanted: DiskCache, target: Backend) -> DiskStore | None:
    if wanted == "off" or not isinstance(target, NativeBackend):
        return None
    pages = weakref.ref(target.kv.pool)  # weakly, so that a dropped model is freed at once

    def engine_works() -> bool:
        return bool((pool := pages()) and pool.free < pool.total)

    return DiskStore(None if wanted == "auto" else wanted, engine_works)


def attach(store: DiskStore | None, name: str, backend: Backend) -> None:
    """Gives a model a disk cache. Draft heads need none: they use the target's hidden states."""
    if not store or not isinstance(backend, NativeBackend):
        return
    if backend.weights.checksum and not backend.kv.disk:
        memory, hidden = backend.memory, backend.weights.layout.spec.hidden
        backend.kv.disk = DiskPrefixes(
            store, name, key_of(backend), memory.pages, memory.bytes, hidden
        )


def key_of(backend: NativeBackend) -> bytes:
    """A hash of all that decides the bits of a model's KV. The spec covers its precision."""
    layout = backend.weights.layout
    spec = layout.spec
    facts = (
        _arithmetic(),
        backend.kernels,
        backend.weights.checksum,
        layout.precision,
        replace(spec, family=spec.family.name),  # type: ignore[arg-type]  # only printed
        [one.rope.for_context(backend.rope_context) for one in spec.attentions],
    )
    return hashlib.sha256(ascii(facts).encode()).digest()


@functools.cache
def _arithmetic() -> tuple[object, ...]:
    """Identifies the compiled kernels, and the C library whose sines and cosines they use."""
    module = xxhash.xxh3_128_digest(Path(_native.__file__).read_bytes())
    return importlib.metadata.version("forerun"), module, platform.libc_ver()
