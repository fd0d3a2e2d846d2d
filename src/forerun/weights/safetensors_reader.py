"""Tensors from safetensors files, a few rows at a time."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from forerun.errors import ModelError
from forerun.models.eagle3 import HeadSpec
from forerun.models.spec import ModelSpec
from forerun.utils.arrays import Floats
from forerun.weights.checkpoint import damaged
from forerun.weights.layout import Layout, Tensor
from forerun.weights.tensor_reader import Place, locate

SPECULATORS_PREFIX, SPECFORGE_PREFIX = "layers.0", "midlayer"

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
# Where a checkpoint that also sees images keeps its text model.
_TEXT_PREFIX = re.compile(r"^(model\.)?language_model\.")


def layer_modules(spec: ModelSpec) -> dict[str, str]:
    modules = {role: f"self_attn.{role[0]}_proj" for role in ("query", "key", "value", "output")}
    modules |= {role: f"mlp.{role}_proj" for role in ("gate", "up", "down")}
    if spec.family.fused:
        modules |= dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj")
        modules |= dict.fromkeys(("gate", "up"), "mlp.gate_up_proj")
    return {**modules, **spec.family.norms}


def model_tensor_names(spec: ModelSpec) -> dict[str, str]:
    modules = layer_modules(spec)
    whole = {"embedding": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"}
    return whole | {role: f"model.layers.{{}}.{module}" for role, module in modules.items()}


def head_tensor_names(spec: HeadSpec, prefix: str) -> dict[str, str]:
    whole = {"embedding": "embed_tokens", "final_norm": "norm", "head": "lm_head", "fuse": "fc"}
    modules = layer_modules(spec) | {"state_norm": "hidden_norm"}
    layer = {role: f"{prefix}.{module}" for role, module in modules.items()}
    return whole | {role: role for role in spec.tap_norms} | layer


def block_tensor_names(spec: ModelSpec) -> dict[str, str]:
    whole = {
        "embedding": "embed_tokens",
        "final_norm": "norm",
        "head": "lm_head",
        "fuse": "fc",
        "context_norm": "hidden_norm",
        "markov_in": "markov_head.markov_w1",
        "markov_out": "markov_head.markov_w2",
        "confidence": "confidence_head.proj",
    }
    return whole | {role: f"layers.{{}}.{module}" for role, module in layer_modules(spec).items()}


class SafetensorsReader:
    def __init__(
        self, name: str, files: list[Path], spec: ModelSpec, names: dict[str, str] | None = None
    ) -> None:
        self._name, self._spec, self._names = name, spec, names or model_tensor_names(spec)
        self._stored: dict[str, tuple[Path, str]] = {}
        for path in files:
            with open_tensors(path) as tensors:
                for key in tensors.keys():  # noqa: SIM118  (it is no mapping)
                    self._stored[_TEXT_PREFIX.sub(r"\1", key)] = path, key

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def place(self, tensor: Tensor) -> Place:
        return locate(tensor, self._spec, self._names)

    def check(self, layout: Layout) -> None:
        self.check_tensors(layout.distinct_tensors)
        for name in self._stored:
            if name.startswith(f"model.layers.{len(layout.spec.layers)}."):
                raise self._fault(name, "lies beyond the config's last layer")

    def check_tensors(self, tensors: Iterable[Tensor]) -> None:
        for name, shape, _ in map(self.place, tensors):
            self._check(name, shape, _FLOAT_TYPES)

    def integers(self, name: str, count: int) -> NDArray[np.int64]:
        self._check(name, (count,), ("I64", "I32"))
        with self._slice(name) as stored:
            return np.array(stored[:], np.int64)

    def rows(self, tensor: Tensor, start: int, end: int) -> Floats:
        # It teaches numpy, and so safetensors, bfloat16. Importing it takes a second.
        import ml_dtypes  # noqa: F401

        name, _, first = self.place(tensor)
        with self._slice(name) as stored:
            rows = np.ascontiguousarray(stored[first + start : first + end], np.float32)
        return rows + np.float32(self._spec.family.norm_offset) if "norm" in tensor.role else rows

    def blocks(self, tensor: Tensor, start: int, end: int) -> None:
        return None

    def fault(self, tensor: Tensor, problem: str) -> ModelError:
        return self._fault(self.place(tensor).name, problem)

    def _check(self, name: str, shape: tuple[int, ...], types: tuple[str, ...]) -> None:
        if name not in self._stored:
            raise self._fault(name, "is missing")
        with self._slice(name) as tensor:
            found, dtype = tuple(tensor.get_shape()), tensor.get_dtype()
        if found != shape:
            raise self._fault(name, f"has the shape {found}, where the config implies {shape}")
        if dtype not in types:
            raise self._fault(name, f"holds {dtype}, not one of {', '.join(types)}")

    def _fault(self, name: str, problem: str) -> ModelError:
        return ModelError(
            f"{self._name}: the tensor {name} {problem}; use a complete, unquantised "
            "checkpoint with its own config"
        )

    @contextlib.contextmanager
    def _slice(self, name: str) -> Iterator[Any]:
        # The file is mapped anew each time, or all that was read would stay resident.
        path, key = self._stored[name]
        with open_tensors(path) as tensors:
            yield tensors.get_slice(key)


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as tensors:
            yield tensors
    except SafetensorError as error:
        raise damaged(path, error) from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error}") from None
