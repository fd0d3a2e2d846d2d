"""Reads a layout's tensors from safetensors files, as floats, FP8 or MXFP4."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import GROUP, Format
from forerun.errors import ModelError
from forerun.models.eagle3 import DraftHeadSpec
from forerun.models.spec import ModelSpec
from forerun.models.streams import NgramEmbedding
from forerun.utils.arrays import Floats
from forerun.weights.locator import Locator, Names, TensorSlice
from forerun.weights.packed.layout import Layout, Tensor
from forerun.weights.safetensors.safetensors_files import StoredTensor, join_shards, list_tensors
from forerun.weights.safetensors.transformers_names import MXFP4_SUFFIX, model_tensor_names

_FLOAT_TYPES, _FP8_TYPES = ("BF16", "F16", "F32", "F64"), ("F8_E4M3", "F8_E5M2")
# The prefix of the text model's tensors in a multimodal checkpoint.
_TEXT_PREFIX = re.compile(r"^(model\.)?language_model\.|^model\.(?=mtp\.)")


class SafetensorsReader:
    def __init__(
        self, name: str, files: list[Path], spec: ModelSpec, names: Names | None = None
    ) -> None:
        self._name, self._spec = name, spec
        self._stored = join_shards(
            {
                _TEXT_PREFIX.sub(r"\1", key): stored
                for path in files
                for key, stored in list_tensors(path).items()
            }
        )
        if not names and "embed_tokens.weight" in self._stored:  # saved without an LM head
            self._stored = {f"model.{key}": stored for key, stored in self._stored.items()}
        self._locator = Locator(spec, names or model_tensor_names(spec), self._stored)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def locate(self, tensor: Tensor) -> TensorSlice:
        return self._locator.slice_of(tensor)

    def holds(self, tensor: Tensor) -> bool:
        return self.locate(tensor).name in self._stored

    def check(self, layout: Layout) -> None:
        self.check_tensors(layout.distinct_tensors)
        for name in () if isinstance(layout.spec, DraftHeadSpec) else self._stored:
            if name.startswith(f"model.layers.{len(layout.spec.layers)}."):
                raise self._error(name, "lies beyond the config's last layer")
        for number, layer in enumerate(layout.spec.layers):
            if layer.ngrams:
                self._check_hash(f"model.layers.{number}.ple.ple_embedding", layer.ngrams)

    def check_tensors(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            for name, location in self._locator.slices_of(tensor).items():
                if tensor.role.endswith("delta_taps") and name in self:
                    self._check_is_not_mlx(name)
                if name.endswith(MXFP4_SUFFIX):
                    shape = (*location.shape[:-1], location.shape[-1] // GROUP)
                    self._check(TensorSlice(name, (*shape, GROUP // 2)), ("U8",))
                    self._check(TensorSlice(_exponents_of(name), shape), ("U8",))
                elif tensor.format is None or location.transposed:
                    self._check(location, _FLOAT_TYPES)
                elif self._check(location, _FLOAT_TYPES + _FP8_TYPES).type in _FP8_TYPES:
                    self._fp8_scales(location)

    def integers(self, name: str, count: int) -> NDArray[np.int64]:
        return (
            self._check(TensorSlice(name, (count,)), ("I64", "I32"))
            .whole()
            .astype(np.int64)
            .ravel()
        )

    def rows(self, tensor: Tensor, start: int, end: int) -> Floats:
        if tensor.format is None:
            return self._vector(tensor)
        location, rows = self._stored_rows(tensor, start, end)
        if location.name.endswith(MXFP4_SUFFIX):
            return _native.dequantise(Format.mxfp4, self._mxfp4_rows(location, rows))
        stored = self._stored[location.name]
        if location.transposed:
            height, width = location.shape[-2:]
            first = int(rows[0]) // width * height
            values = stored.read(first, first + height, width).T[rows % width]
        else:
            values = _read_rows(stored, rows, location.shape[-1])
        floats = np.ascontiguousarray(values, np.float32)
        return self._scaled(floats, location, rows) if stored.type in _FP8_TYPES else floats

    def quantised_blocks(self, tensor: Tensor, start: int, end: int) -> NDArray[np.uint8] | None:
        if tensor.format != Format.mxfp4:
            return None
        return self._mxfp4_rows(*self._stored_rows(tensor, start, end))

    def tensor_error(self, tensor: Tensor, problem: str) -> ModelError:
        return self._error(self.locate(tensor).name, problem)

    def _check_is_not_mlx(self, convolution: str) -> None:
        """Rejects MLX weights, in which the norms have 1 added and the kernel's axis is moved."""
        match self._stored[convolution].shape:
            case [_, taps, 1] if taps > 1:
                raise ModelError(
                    f"{self._name} has been converted for MLX, which changes the meaning of its "
                    "norms; use the original weights, or a GGUF file"
                )

    def _check_hash(self, module: str, ngrams: NgramEmbedding) -> None:
        constants = {
            f"{module}.layer_multipliers": ngrams.multipliers,
            f"{module}.ngram_heads_vocab_sizes": ngrams.sizes,
            f"{module}.ngram_heads_offsets": (0, *itertools.accumulate(ngrams.sizes[:-1])),
        }
        for name, implied in constants.items():
            if name in self and tuple(self.integers(name, len(implied)).tolist()) != implied:
                raise self._error(name, "is not what the config implies")

    def _vector(self, tensor: Tensor) -> Floats:
        values = self._locator.vector(
            tensor, lambda name: self._stored[name].whole().astype(np.float32)
        )
        if tensor.role.endswith("decay_scale"):
            with np.errstate(over="ignore"):  # packing refuses what is not finite
                return -np.exp(values)
        return (
            values + np.float32(self._spec.family.norm_offset) if "norm" in tensor.role else values
        )

    def _stored_rows(
        self, tensor: Tensor, start: int, end: int
    ) -> tuple[TensorSlice, NDArray[np.int64]]:
        expert, first = divmod(start, tensor.shape[-2])
        location = self._locator.slice_of(tensor, expert)
        return location, location.rows(np.arange(first, first + end - start))

    def _mxfp4_rows(self, location: TensorSlice, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Repacks rows as GGUF's MXFP4 quantisation blocks.

        Each is an exponent and 16 bytes, whose low halves hold values 0 to 15.
        """
        groups = location.shape[-1] // GROUP
        pairs = _read_rows(self._stored[location.name], rows, groups * GROUP // 2).reshape(-1, 2, 8)
        low, high = pairs[:, 0], pairs[:, 1]
        blocks = np.empty((len(pairs), 1 + GROUP // 2), np.uint8)
        blocks[:, 0] = _read_rows(self._stored[_exponents_of(location.name)], rows, groups).ravel()
        blocks[:, 1::2], blocks[:, 2::2] = low & 15 | high << 4, low >> 4 | high & 0xF0
        return blocks.reshape(len(rows), -1)

    def _fp8_scales(self, location: TensorSlice) -> tuple[StoredTensor, tuple[int, ...]]:
        """An FP8 tensor's scales (one per matrix, row or tile), and their shape for one matrix."""
        names = [location.name + ending for ending in ("_scale_inv", "_scale")]
        name = next((candidate for candidate in names if candidate in self._stored), names[0])
        if name not in self._stored:
            raise self._error(name, "is missing")
        *stack, outputs, inputs = location.shape
        grid = (*self._stored[name].shape[len(stack) :], 1, 1)[:2]
        if not all(map(_tile_size, (outputs, inputs), grid)):
            raise self._error(name, f"does not divide a matrix of {outputs} by {inputs}")
        return self._check(TensorSlice(name, (*stack, *grid)), (*_FLOAT_TYPES, "F8_E8M0")), grid

    def _scaled(self, values: Floats, location: TensorSlice, rows: NDArray[np.int64]) -> Floats:
        outputs, inputs = location.shape[-2:]
        stored, (height, width) = self._fp8_scales(location)
        matrix, row = np.divmod(rows, outputs)
        scales = _read_rows(stored, matrix * height + row // _tile_size(outputs, height), width)
        with np.errstate(over="ignore", invalid="ignore"):
            values *= scales.astype(np.float32).repeat(_tile_size(inputs, width), 1)[:, :inputs]
        return values

    def _check(self, location: TensorSlice, types: tuple[str, ...]) -> StoredTensor:
        if (stored := self._stored.get(location.name)) is None:
            raise self._error(location.name, "is missing")
        if not location.fits(stored.shape):
            raise self._error(
                location.name,
                f"has the shape {stored.shape}, where the config implies {location.shape}",
            )
        if stored.type not in types:
            raise self._error(location.name, f"holds {stored.type}, not one of {', '.join(types)}")
        return stored

    def _error(self, name: str, problem: str) -> ModelError:
        return ModelError(
            f"{self._name}: the tensor {name} {problem}; use a complete checkpoint with its own "
            "config"
        )


def _exponents_of(name: str) -> str:
    return name.removesuffix(MXFP4_SUFFIX) + "_scales"


def _read_rows(stored: StoredTensor, rows: NDArray[np.int64], width: int) -> NDArray[np.uint8]:
    """Reads the given rows, which must be in ascending order."""
    lowest, highest = int(rows[0]), int(rows[-1])
    found = stored.read(lowest, highest + 1, width)
    return found if np.array_equal(rows, np.arange(lowest, highest + 1)) else found[rows - lowest]


def _tile_size(size: int, scales: int) -> int:
    """The power-of-two tile size that divides `size` among `scales` scales, or 0 if none does."""
    sizes = (1 << power for power in range(size.bit_length() + 1))
    return next((tile for tile in sizes if -(-size // tile) == scales), 0)
