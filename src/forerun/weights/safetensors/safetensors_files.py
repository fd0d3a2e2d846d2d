"""The tensors in safetensors files, read a few rows at a time."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from forerun.errors import ModelError
from forerun.weights.checkpoint import damaged, read_bytes

_SHARD = re.compile(r"(.*)\.shard_(\d{1,6})(\.weight)")
_TYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "U8": "uint8",
}


class StoredTensor(NamedTuple):
    """Where one tensor lies in a file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    type: str
    shards: tuple["StoredTensor", ...] = ()  # the parts, if its rows are split over several tensors

    def read(self, start: int, end: int, width: int) -> NDArray[Any]:
        """Reads rows `start` to `end`, viewing the tensor as rows of `width` values."""
        # ml_dtypes adds bfloat16 and FP8 to numpy. It is imported late, as that takes a second.
        import ml_dtypes  # noqa: F401

        if self.shards:
            return np.concatenate(list(self._parts(start, end, width)))
        dtype = np.dtype(_TYPES[self.type])
        size = width * dtype.itemsize
        data = read_bytes(self.path, self.offset + start * size, (end - start) * size)
        return data.view(dtype).reshape(-1, width)

    def whole(self) -> NDArray[Any]:
        return self.read(0, 1, math.prod(self.shape)).reshape(self.shape)

    def _parts(self, start: int, end: int, width: int) -> Iterator[NDArray[Any]]:
        for shard in self.shards:
            if start < shard.shape[0] and end > 0:
                yield shard.read(max(start, 0), min(end, shard.shape[0]), width)
            start, end = start - shard.shape[0], end - shard.shape[0]


def join_shards(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Adds each matrix that is stored as `shard_0`, `shard_1` and so on, if those fit together."""
    found: dict[str, dict[int, StoredTensor]] = {}
    for name, stored in tensors.items():
        if match := _SHARD.fullmatch(name):
            found.setdefault(match[1] + match[3], {})[int(match[2])] = stored
    for name, by_number in found.items():
        shards = tuple(by_number[number] for number in sorted(by_number))
        if (
            len({(shard.type, shard.shape[1:]) for shard in shards}) == 1
            and len(shards[0].shape) == 2
        ):
            shape = sum(shard.shape[0] for shard in shards), shards[0].shape[1]
            tensors = tensors | {name: shards[0]._replace(shape=shape, shards=shards)}
    return tensors


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """Lists a file's tensors.

    The library only checks the header: it would reparse it for each read, and lacks FP8.
    """
    with open_tensors(path), path.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        entries = json.loads(stream.read(size))
    entries.pop("__metadata__", None)
    return {
        name: StoredTensor(
            path, 8 + size + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"]
        )
        for name, entry in entries.items()
    }


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as tensors:
            yield tensors
    except SafetensorError as error:
        raise damaged(path, error) from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error}") from None
