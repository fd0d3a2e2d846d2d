"""Reads tensors from GGUF files, a few rows at a time."""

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
from forerun.weights.gguf.header import StoredTensor
from forerun.weights.locator import Locator, interleaved_rows
from forerun.weights.packed.layout import PRECISIONS, Layout, Precision, Tensor, layout_of

# llama.cpp permutes these families' query and key rows, so that each RoPE pair is adjacent.
_INTERLEAVED = ("llama", "mistral", "ministral3", "mixtral", "smollm3", "granite", "granitemoe")
_KV_TENSORS = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")

_log = logging.getLogger("forerun")


def _read_rows(stored: StoredTensor, start: int, end: int) -> NDArray[np.uint8]:
    size = stored.row_bytes
    return read_bytes(stored.path, stored.offset + start * size, (end - start) * size).reshape(
        -1, size
    )


def _to_floats(stored: StoredTensor, data: NDArray[np.uint8]) -> Floats:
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


def read_floats(stored: StoredTensor) -> Floats:
    return _to_floats(stored, _read_rows(stored, 0, math.prod(stored.shape[:-1]))).ravel()


class GgufReader:
    def __init__(self, name: str, tensors: Mapping[str, StoredTensor], spec: ModelSpec) -> None:
        self._name, self._tensors, self._spec = name, tensors, spec
        self._locator = Locator(spec, gguf_names(spec), tensors)

    def precision(self) -> Precision:
        """The precision that keeps each matrix in the file's format, named after the commonest."""
        layout = layout_of(self._spec, PRECISIONS["q8"])
        self.check(layout)
        matrices = [tensor for tensor in layout.distinct_tensors if tensor.format is not None]
        kinds = {tensor.role: self._stored(tensor).kind for tensor in matrices}
        [(commonest, _)] = Counter(
            kinds[t.role] for t in matrices for _ in range(t.count)
        ).most_common(1)
        formats = tuple((role, kind.format) for role, kind in kinds.items())
        return Precision(commonest.name, commonest.format, commonest.format, formats)

    def holds(self, tensor: Tensor) -> bool:
        return self._locator.slice_of(tensor).name in self._tensors

    def check(self, layout: Layout) -> None:
        locations = {
            k: v for t in layout.distinct_tensors for k, v in self._locator.slices_of(t).items()
        }
        for name, location in locations.items():
            if name not in self._tensors:
                raise self._error(name, "is missing")
            if not location.fits(found := self._tensors[name].shape) or (
                len(found) > 1 and found[-1] != location.shape[-1]
            ):
                raise self._error(
                    name, f"has the shape {found}, where the header implies {location.shape}"
                )
        for name in () if isinstance(self._spec, MtpSpec) else self._tensors:
            if name not in locations and not self._is_ignored(name):
                raise self._error(name, f"has no place in a {self._spec.family.name} model")

    def announce_conversions(self, layout: Layout) -> None:
        tensors = [t for t in layout.distinct_tensors if self._stored(t).kind.converted]
        if tensors:
            before = sum(stored.end - stored.offset for stored in set(map(self._stored, tensors)))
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

    def quantised_blocks(self, tensor: Tensor, start: int, end: int) -> NDArray[np.uint8] | None:
        kind = self._stored(tensor, start // tensor.shape[-2]).kind
        same_format = kind.block_weights > 1 and kind.format == tensor.format and not kind.converted
        return self._matrix_rows(tensor, start, end)[1] if same_format else None

    def tensor_error(self, tensor: Tensor, problem: str) -> ModelError:
        return self._error(self._locator.slice_of(tensor).name, problem)

    def _error(self, name: str, problem: str) -> ModelError:
        return ModelError(
            f"{self._name}: the tensor {name} {problem}; download the file again, or use another"
        )

    def _is_ignored(self, name: str) -> bool:
        """Whether a tensor may go unread: RoPE divisors, MTP, or a KV-sharing layer's K and V."""
        spec = self._spec
        sharing = (n for n, mixer in enumerate(spec.attentions) if mixer.kv_layer is not None)
        last = f"blk.{len(spec.layers)}."
        return (
            name.startswith("rope_")
            or (name.startswith(last) and f"{last}nextn.eh_proj.weight" in self._tensors)
            or any(name == f"blk.{layer}.{part}" for layer in sharing for part in _KV_TENSORS)
        )

    def _stored(self, tensor: Tensor, expert: int = 0) -> StoredTensor:
        return self._tensors[self._locator.slice_of(tensor, expert).name]

    def _matrix_rows(
        self, tensor: Tensor, start: int, end: int
    ) -> tuple[StoredTensor, NDArray[np.uint8]]:
        expert, first = divmod(start, tensor.shape[-2])
        location = self._locator.slice_of(tensor, expert)
        stored = self._tensors[location.name]
        order = location.rows(self._stored_order(tensor, first, first + end - start))
        lowest = int(order.min())
        return stored, _read_rows(stored, lowest, int(order.max()) + 1)[order - lowest]

    def _stored_order(self, tensor: Tensor, start: int, end: int) -> NDArray[np.int64]:
        """The file's row numbers for `start` to `end`, undoing llama.cpp's RoPE permutation."""
        rows = np.arange(start, end)
        rotated = {"query", "key"} & set(tensor.role.split("."))
        if not rotated or self._spec.family.name not in _INTERLEAVED:
            return rows
        return interleaved_rows(rows, self._spec.head_dim)
