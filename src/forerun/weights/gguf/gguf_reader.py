"""Tensors from GGUF files, a few rows at a time."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.errors import ModelError
from forerun.models.spec import ModelSpec
from forerun.utils.arrays import Floats
from forerun.weights.checkpoint import damaged
from forerun.weights.gguf.header import Stored
from forerun.weights.layout import PRECISIONS, Layout, Precision, Tensor
from forerun.weights.tensor_reader import Place, locate

_IN_A_LAYER = {
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "output": "attn_output",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "attention_norm": "attn_norm",
    "mlp_norm": "ffn_norm",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "attention_out_norm": "post_attention_norm",
    "mlp_out_norm": "post_ffw_norm",
}
_FUSED = dict.fromkeys(("query", "key", "value"), "attn_qkv") | {"gate": "ffn_up"}
_WHOLE = {"embedding": "token_embd", "final_norm": "output_norm", "head": "output"}
# These store each head's queries and keys with the two values that turn together side by side.
_INTERLEAVED = ("llama", "smollm3")


def read_bytes(stored: Stored, start: int, end: int) -> NDArray[np.uint8]:
    size = (end - start) * stored.row_bytes
    offset = stored.offset + start * stored.row_bytes
    try:
        data = np.fromfile(stored.path, np.uint8, size, offset=offset)
    except OSError as error:
        raise ModelError(f"cannot read {stored.path}: {error.strerror}") from None
    if len(data) < size:
        raise damaged(stored.path, "it has shrunk since it was opened")
    return data.reshape(end - start, -1)


def to_floats(stored: Stored, data: NDArray[np.uint8]) -> Floats:
    if stored.kind.block_weights > 1:
        return _native.dequantise(stored.kind.format, data)
    if stored.kind.name == "BF16":
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return data.view(f"<f{stored.kind.block_bytes}").astype(np.float32)


class GgufReader:
    def __init__(self, name: str, tensors: Mapping[str, Stored], spec: ModelSpec) -> None:
        self._name, self._tensors, self._spec = name, tensors, spec
        in_a_layer = _IN_A_LAYER | (_FUSED if "blk.0.attn_qkv.weight" in tensors else {})
        if "blk.0.ffn_gate.weight" in tensors:
            in_a_layer["gate"] = _IN_A_LAYER["gate"]
        self._names = _WHOLE | {role: f"blk.{{}}.{name}" for role, name in in_a_layer.items()}

    def precision(self) -> Precision:
        """Each matrix in the format that it has. It is named after the commonest."""
        layout = Layout(self._spec, PRECISIONS["q8"])
        self.check(layout)
        matrices = [tensor for tensor in layout.distinct_tensors if tensor.format is not None]
        kinds = {tensor.role: self._tensors[self._place(tensor).name].kind for tensor in matrices}
        [(usual, _)] = Counter(kinds.values()).most_common(1)
        formats = tuple((role, kind.format) for role, kind in kinds.items())
        return Precision(usual.name, usual.format, usual.format, formats)

    def check(self, layout: Layout) -> None:
        shapes = {name: shape for name, shape, _ in map(self._place, layout.distinct_tensors)}
        for name, shape in shapes.items():
            if name not in self._tensors:
                raise self._fault(name, "is missing")
            if (found := self._tensors[name].shape) != shape:
                raise self._fault(name, f"has the shape {found}, where the header implies {shape}")
        for name in self._tensors:
            if name not in shapes and not name.startswith("rope_"):
                raise self._fault(name, f"has no place in a {self._spec.family.name} model")

    def rows(self, tensor: Tensor, start: int, end: int) -> Floats:
        name, _, first = self._place(tensor)
        stored = self._tensors[name]
        if tensor.format is not None:
            return to_floats(stored, self._matrix_rows(tensor, start, end))
        vector = to_floats(stored, read_bytes(stored, 0, 1))[0]
        values: Floats = vector[first + self._stored_order(tensor, start, end)]
        return values

    def blocks(self, tensor: Tensor, start: int, end: int) -> NDArray[np.uint8] | None:
        kind = self._tensors[self._place(tensor).name].kind
        as_it_is = kind.block_weights > 1 and kind.format == tensor.format
        return self._matrix_rows(tensor, start, end) if as_it_is else None

    def fault(self, tensor: Tensor, problem: str) -> ModelError:
        return self._fault(self._place(tensor).name, problem)

    def _fault(self, name: str, problem: str) -> ModelError:
        return ModelError(
            f"{self._name}: the tensor {name} {problem}; download the file again, or use another"
        )

    def _place(self, tensor: Tensor) -> Place:
        return locate(tensor, self._spec, self._names)

    def _matrix_rows(self, tensor: Tensor, start: int, end: int) -> NDArray[np.uint8]:
        name, _, first = self._place(tensor)
        order = first + self._stored_order(tensor, start, end)
        lowest = int(order.min())
        return read_bytes(self._tensors[name], lowest, int(order.max()) + 1)[order - lowest]

    def _stored_order(self, tensor: Tensor, start: int, end: int) -> NDArray[np.int64]:
        rows, size = np.arange(start, end), self._spec.head_dim
        turns = {"query", "key"} & set(tensor.role.split("."))
        if not turns or self._spec.family.name not in _INTERLEAVED:
            return rows
        return rows - rows % size + rows % (size // 2) * 2 + rows % size // (size // 2)
