"""Tensors from safetensors files, a few rows at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from forerun.errors import ModelError
from forerun.models.layout import Layout
from forerun.models.source import SHARD_INDEX, WEIGHTS, Source
from forerun.tree import Floats

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


def weight_files(source: Source) -> list[Path]:
    """Downloads them if need be."""
    source.fetch_small_files()
    if single := source.find(WEIGHTS):
        return [single]
    if not source.find(SHARD_INDEX):
        raise ModelError(
            f"{source.name} has no {WEIGHTS} or {SHARD_INDEX}; "
            "pickled weights are never loaded, so convert them to safetensors"
        )
    shards = source.json(SHARD_INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and name.isprintable() and len(name) < 200 and Path(name).name == name
        for name in shards.values()
    ):
        raise source.damaged(SHARD_INDEX, "weight_map must name files in the same folder")
    return [source.require(name) for name in sorted(set(shards.values()))]


class Checkpoint:
    def __init__(self, source: Source, files: list[Path]) -> None:
        self._source = source
        self._file_of: dict[str, Path] = {}
        for path in files:
            with self._open(path) as tensors:
                self._file_of.update(dict.fromkeys(tensors.keys(), path))

    def check(self, layout: Layout) -> None:
        for tensor in layout.distinct_tensors:
            self._check_tensor(tensor.name, tensor.shape)
        for name in self._file_of:
            if name.startswith(f"model.layers.{layout.spec.layers}."):
                raise self.fault(name, "lies beyond the config's last layer")

    def _check_tensor(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._file_of:
            raise self.fault(name, "is missing")
        with self._open(self._file_of[name]) as tensors:
            tensor = tensors.get_slice(name)
            found, dtype = tuple(tensor.get_shape()), tensor.get_dtype()
        if found != shape:
            raise self.fault(name, f"has the shape {found}, where the config implies {shape}")
        if dtype not in _FLOAT_TYPES:
            raise self.fault(name, f"holds {dtype}, not one of {', '.join(_FLOAT_TYPES)}")

    def rows(self, name: str, start: int, end: int) -> Floats:
        # It teaches numpy, and so safetensors, bfloat16. Importing it takes a second.
        import ml_dtypes  # noqa: F401

        # The file is mapped anew each time, or all that was read would stay resident.
        with self._open(self._file_of[name]) as tensors:
            return np.ascontiguousarray(tensors.get_slice(name)[start:end], np.float32)

    def fault(self, name: str, problem: str) -> ModelError:
        return ModelError(
            f"{self._source.name}: the tensor {name} {problem}; use a complete, unquantised "
            "checkpoint with its own config"
        )

    @contextlib.contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        try:
            with safe_open(path, "numpy") as tensors:
                yield tensors
        except SafetensorError as error:
            raise self._source.damaged(path.name, error) from None
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error}") from None
