"""A GGUF file's metadata and its table of tensors. Nothing that the file says is trusted.

The `gguf` package's reader takes many seconds on a large vocabulary, hence this one.
"""

import itertools
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from forerun._native import Format
from forerun.errors import ModelError
from forerun.system.memory import MappedFile, map_file
from forerun.weights.checkpoint import damaged

MAGIC = b"GGUF"
# The largest vocabularies take about 16 MB, and have 450,000 merges.
_MAX_HEADER_BYTES = 256 << 20
_MAX_ITEMS = 1 << 22  # in all arrays together
_MAX_ENTRIES = 1 << 16  # metadata keys, or tensors
_MAX_NESTING = 4  # levels of arrays

# struct codes, by GGUF value type.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# The tensors of a vision tower and of its projector, which Ollama keeps in the same file.
_VISION_PREFIXES = ("v.", "mm.")


class GgmlType(NamedTuple):
    """One of GGML's tensor types."""

    name: str
    format: Format
    block_weights: int  # in one quantisation block
    block_bytes: int
    converted: bool = False  # no kernel reads this type, so it is requantised to `format`


GGML_TYPES = {
    0: GgmlType("F32", Format.f32, 1, 4),
    1: GgmlType("F16", Format.f16, 1, 2),
    30: GgmlType("BF16", Format.bf16, 1, 2),
    8: GgmlType("Q8_0", Format.q8_0, 32, 34),
    2: GgmlType("Q4_0", Format.q4_0, 32, 18),
    3: GgmlType("Q4_1", Format.q4_1, 32, 20),
    6: GgmlType("Q5_0", Format.q5, 32, 22),
    7: GgmlType("Q5_1", Format.q5_1, 32, 24),
    12: GgmlType("Q4_K", Format.q4_k, 256, 144),
    13: GgmlType("Q5_K", Format.q5_k, 256, 176),
    14: GgmlType("Q6_K", Format.q6_k, 256, 210),
    20: GgmlType("IQ4_NL", Format.iq4_nl, 32, 18),
    23: GgmlType("IQ4_XS", Format.iq4_xs, 256, 136),
    39: GgmlType("MXFP4", Format.mxfp4, 32, 17),
    # Requantising to five bits adds far less error than these types already have.
    10: GgmlType("Q2_K", Format.q5, 256, 84, True),
    11: GgmlType("Q3_K", Format.q5, 256, 110, True),
    16: GgmlType("IQ2_XXS", Format.q5, 256, 66, True),
    17: GgmlType("IQ2_XS", Format.q5, 256, 74, True),
    18: GgmlType("IQ3_XXS", Format.q5, 256, 98, True),
    19: GgmlType("IQ1_S", Format.q5, 256, 50, True),
    21: GgmlType("IQ3_S", Format.q5, 256, 110, True),
    22: GgmlType("IQ2_S", Format.q5, 256, 82, True),
    29: GgmlType("IQ1_M", Format.q5, 256, 56, True),
    34: GgmlType("TQ1_0", Format.q8_0, 256, 54, True),
    35: GgmlType("TQ2_0", Format.q8_0, 256, 66, True),
    40: GgmlType("NVFP4", Format.q8_0, 64, 36, True),
}


@dataclass(frozen=True)
class StoredTensor:
    """Where one tensor lies in a file."""

    path: Path
    offset: int
    shape: tuple[int, ...]  # in numpy's order
    kind: GgmlType

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.kind.block_weights * self.kind.block_bytes

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * self.row_bytes


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as stream:
            if stream.read(len(MAGIC)) != MAGIC:
                raise ModelError(
                    f"{path} is not a GGUF file; name one, or a folder with safetensors weights"
                )
            with map_file(stream.fileno()) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


class _Parser:
    def __init__(self, path: Path, data: MappedFile) -> None:
        self._path, self._data = path, data
        self._offset, self._limit = len(MAGIC), min(len(data), _MAX_HEADER_BYTES)
        self._items = 0

    def header(self) -> Header:
        version, tensor_count, entry_count = self._unpack("IQQ")
        if version not in (2, 3):
            which = "big-endian" if version >> 24 in (2, 3) else f"of version {version}"
            raise ModelError(f"{self._path} is GGUF {which}; use a little-endian file of version 3")
        self._require(max(tensor_count, entry_count) <= _MAX_ENTRIES, "it has too many entries")
        metadata = {self._string(): self._value(*self._unpack("I")) for _ in range(entry_count)}
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        listed = [entry for entry in entries if not entry[0].startswith(_VISION_PREFIXES)]
        alignment = metadata.get("general.alignment", 32)
        self._require(isinstance(alignment, int) and alignment > 0, "its alignment is wrong")
        start = self._offset + -self._offset % alignment
        tensors = {name: self._stored(name, start + at, *rest) for name, at, *rest in listed}
        self._require(len(tensors) == len(listed), "two tensors have the same name")
        in_order = sorted(tensors.values(), key=lambda tensor: tensor.offset)
        overlap = any(a.end > b.offset for a, b in itertools.pairwise(in_order))
        self._require(not overlap, "two tensors overlap")
        return Header(metadata, tensors)

    def _require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise damaged(self._path, problem)

    def _take(self, size: int) -> int:
        self._offset += size
        if self._offset > self._limit:
            raise damaged(self._path, "its header has no end")
        return self._offset - size

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{codes}", self._data, self._take(struct.calcsize(f"<{codes}")))

    def _string(self) -> str:
        [length] = _LENGTH.unpack_from(self._data, self._take(_LENGTH.size))
        return self._data[self._take(length) : self._offset].decode(errors="replace")

    def _value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            self._require(kind in _SCALARS, f"it has a value of the unknown type {kind}")
            return self._unpack(_SCALARS[kind])[0]
        kind, count = self._unpack("IQ")
        self._items += count
        self._require(self._items <= _MAX_ITEMS and depth < _MAX_NESTING, "its lists are too large")
        if kind in _SCALARS:
            return list(self._unpack(f"{count}{_SCALARS[kind]}"))
        return [self._value(kind, depth + 1) for _ in range(count)]

    def _tensor_entry(self) -> tuple[str, int, tuple[int, ...], int]:
        name, [rank] = self._string()[:200], self._unpack("I")
        self._require(1 <= rank <= 4, f"the tensor {name} has {rank} dimensions")
        *sizes, kind, offset = self._unpack(f"{rank}QIQ")
        return name, offset, tuple(sizes[::-1]), kind

    def _stored(self, name: str, offset: int, shape: Any, number: Any) -> StoredTensor:
        if number not in GGML_TYPES:
            raise ModelError(
                f"{self._path}: the tensor {name} is of the type {number}, "
                "which is not supported; use a file such as Q4_K_M, Q5_K_M, Q6_K or Q8_0"
            )
        tensor = StoredTensor(self._path, offset, shape, GGML_TYPES[number])
        whole = all(shape) and shape[-1] % tensor.kind.block_weights == 0
        self._require(whole, f"the tensor {name} is not made of whole blocks")
        self._require(tensor.end <= len(self._data), f"the tensor {name} runs past its end")
        return tensor
