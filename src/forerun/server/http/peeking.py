"""Reads the few fields that route a request, before a worker parses its whole body."""

import asyncio
import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

_FIELD = re.compile(
    rb'(?<!\\)"(model|keep_alive)"\s*+:\s*+("(?:[^"\\]|\\.){0,1024}+"|[-+.\deE]{1,32}+)'
)
_MAX_INLINE_BYTES = 256 << 10  # a larger body would hold up the event loop


_large_bodies = ThreadPoolExecutor(1)  # more would take the cores from the engine


async def routing_fields(body: bytes) -> dict[str, Any]:
    """The top-level `model` and `keep_alive`. Of a malformed body, they may be anything."""
    if len(body) <= _MAX_INLINE_BYTES:
        return _read(body)
    return await asyncio.wrap_future(_large_bodies.submit(_read, body))


def _read(body: bytes) -> dict[str, Any]:
    # A JSON parser would hold the GIL for a second on some bodies, and take 30 times their size.
    body = body.decode(json.detect_encoding(body), "replace").encode()
    unescaped = np.frombuffer(body.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    outside_strings = ~np.logical_xor.accumulate(unescaped == ord('"'))
    braces = unescaped | 0x20  # turns brackets into braces
    steps = (braces == ord("{")).view(np.int8) - (braces == ord("}")).view(np.int8)
    depths = np.cumsum(steps * outside_strings, dtype=np.int16)
    top_level, fields = np.frombuffer(body, np.uint8)[depths == 1].tobytes(), {}
    for name, value in dict(_FIELD.findall(top_level)).items():
        with contextlib.suppress(ValueError):
            fields[name.decode()] = json.loads(value)
    return fields
