"""Tensors from GGUF files, a few rows at a time."""

import logging
import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.errors import ModelError
from forerun.models.own_drafters import MtpSpec
from forerun.models.spec import ModelSpec
from forerun.utils.arrays import Floats
from forerun.utils.sizes import format_size
from forerun.weights.checkpoint import read_bytes
from forerun.weights.gguf.gguf_names import gguf_names
from forerun.weights.gguf.header import Stored
from forerun.weights.packed.layout import PRECISIONS, Layout, Precision, Tensor, layout_of
from forerun.weights.places import Locator

# These store each head's queries and keys with the two values that turn together side by side.
_INTERLEAVED = ("llama", "mistral", "ministral3", "mixtral", "smollm3", "granite", "granitemoe")
_OF_OWN_KV = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")

_log = logging.getLogger("forerun")


def _read_rows(stored: Stored, start: int, end: int) -> NDArray[np.uint8]:
    size = stored.row_bytes
    return read_bytes(stored.path, stored.offset + start * size, (end - start) * size).reshape(
        -1, size
    )


def _to_floats(stored: Stored, data: NDArray[np.uint8]) -> Floats:
    if stored.kind.converted:
        import gguf  # slow to import

        with np.errstate(all="ignore"):  # packing refuses what is not finite
            values: Floats = gguf.dequantize(data, gguf.GGMLQuantizationType[stored.kind.name])
        return values
    if stored.kind.block_weights > 1:
        return _native.dequantise(stored.kind.format, data)
    if stored.kind.name == "BF16":
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return data.view(f"<f{stored.kind.block_bytes}").astype(np.float32)


def read_floats(stored: Stored) -> Floats:
    return _to_floats(stored, _read_rows(stored, 0, math.prod(stored.shape[:-1]))).ravel()


class GgufReader:
    def __init__(self, name: str, tensors: Mapping[str, Stored], spec: ModelSpec) -> None:
        self._name, self._tensors, self._spec = name, tensors, spec
        self._locator = Locator(spec, gguf_names(spec), tensors)

    def precision(self) -> Precision:
        """Each matrix in the format that it has. It is named after the commonest."""
        layout = layout_of(self._spec, PRECISIONS["q8"])
        self.check(layout)
        matrices = [tensor for tensor in layout.distinct_tensors if tensor.format is not None]
        kinds = {tensor.role: self._stored(tensor).kind for tensor in matrices}
        [(usual, _)] = Counter(kinds[t.role] for t in matrices for _ in range(t.count)).most_common(
            1
        )
        formats = tuple((role, kind.format) for role, kind in kinds.items())
        return Precision(usual.name, usual.format, usual.format, formats)

    def holds(self, tensor: Tensor) -> bool:
        return self._locator.place(tensor).name in self._tensors

    def check(self, layout: Layout) -> None:
        places = {k: v for t in layout.distinct_tensors for k, v in self._locator.places(t).items()}
        for name, place in places.items():
            if name not in self._tensors:
                raise self._fault(name, "is missing")
            if not place.fits(found := self._tensors[name].shape) or (
                len(found) > 1 and found[-1] != place.shape[-1]
            ):
                raise self._fault(
                    name, f"has the shape {found}, where the header implies {place.shape}"
                )
        for name in () if isinstance(self._spec, MtpSpec) else self._tensors:
            if name not in places and not self._is_unread(name):
                raise self._fault(name, f"has no place in a {self._spec.family.name} model")

    def announce_conversions(self, layout: Layout) -> None:
        tensors = [t for t in layout.distinct_tensors if self._stored(t).kind.converted]
        if tensors:
            before = sum(one.end - one.offset for one in set(map(self._stored, tensors)))
            _log.warning(
                "%s: no kernel reads %s, so those tensors are rounded anew to %s, and take %s in "
                "place of %s",
                self._name,
                ", ".join(sorted({self._stored(tensor).kind.name for tensor in tensors})),
                " and ".join(sorted({self._stored(t).kind.format.name for t in tensors})),
                *map(format_size, (sum(t.end - t.start for t in tensors), before)),
            )

    def rows(self, tensor: Tensor, start: int, end: int) -> Floats:
        if tensor.format is not None:
            return _to_floats(*self._matrix_rows(tensor, start, end))
        values = self._locator.vector(tensor, lambda name: read_floats(self._tensors[name]))
        return values[self._stored_order(tensor, 0, len(values))]

    def blocks(self, tensor: Tensor, start: int, end: int) -> NDArray[np.uint8] | None:
        kind = self._stored(tensor, start // tensor.shape[-2]).kind
        as_it_is = kind.block_weights > 1 and kind.format == tensor.format and not kind.converted
        return self._matrix_rows(tensor, start, end)[1] if as_it_is else None

    def fault(self, tensor: Tensor, problem: str) -> ModelError:
        return self._fault(self._locator.place(tensor).name, problem)

    def _fault(self, name: str, problem: str) -> ModelError:
        return ModelError(
            f"{self._name}: the tensor {name} {problem}; download the file again, or use another"
        )

    def _is_unread(self, name: str) -> bool:
        """RoPE's divisors, the model's own drafter, and what a layer that shares KV leaves idle."""
        spec = self._spec
        sharing = (n for n, one in enumerate(spec.attentions) if one.kv_layer is not None)
        last = f"blk.{len(spec.layers)}."
        return (
            name.startswith("rope_")
            or (name.startswith(last) and f"{last}nextn.eh_proj.weight" in self._tensors)
            or any(name == f"blk.{layer}.{one}" for layer in sharing for one in _OF_OWN_KV)
        )

    def _stored(self, tensor: Tensor, expert: int = 0) -> Stored:
        return self._tensors[self._locator.place(tensor, expert).name]

    def _matrix_rows(
        self, tensor: Tensor, start: int, end: int
    ) -> tuple[Stored, NDArray[np.uint8]]:
        expert, first = divmod(start, tensor.shape[-2])
        place = self._locator.place(tensor, expert)
        stored = self._tensors[place.name]
        order = place.rows(self._stored_order(tensor, first, first + end - start))
        lowest = int(order.min())
        return stored, _read_rows(stored, lowest, int(order.max()) + 1)[order - lowest]

    def _stored_order(self, tensor: Tensor, start: int, end: int) -> NDArray[np.int64]:
        rows, size = np.arange(start, end), self._spec.head_dim
        turns = {"query", "key"} & set(tensor.role.split("."))
        if not turns or self._spec.family.name not in _INTERLEAVED:
            return rows
        return rows - rows % size + rows % (size // 2) * 2 + rows % size // (size // 2)
