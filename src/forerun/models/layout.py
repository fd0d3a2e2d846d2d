"""Where each tensor of a model lies in its one block of packed weights."""

from dataclasses import dataclass

from forerun import _native
from forerun._native import Format
from forerun.models.spec import ModelSpec

_ALIGNMENT = 64


@dataclass(frozen=True)
class Precision:
    name: str
    layers: Format
    tables: Format  # the embedding and the output matrix


PRECISIONS = {
    "q8": Precision("q8", Format.q8, Format.q8),
    "q4": Precision("q4", Format.q4, Format.q8),
    "bf16": Precision("bf16", Format.bf16, Format.bf16),
}


@dataclass(frozen=True)
class Tensor:
    name: str  # in the checkpoint
    shape: tuple[int, ...]
    format: Format | None  # None: a vector of float32
    start: int
    end: int


class Layout:
    """Tensors by role, such as "head" or "3.up", in the order in which a pass reads them."""

    def __init__(self, spec: ModelSpec, precision: Precision) -> None:
        self.spec = spec
        self.precision = precision
        self.tensors: dict[str, Tensor] = {}
        self.size = 0

        table, embedding = (spec.vocabulary, spec.hidden), "model.embed_tokens.weight"
        for layer in range(spec.layers):
            self._add_layer(layer)
        self._add("final_norm", "model.norm.weight", (spec.hidden,))
        head = embedding if spec.tied_embedding else "lm_head.weight"
        self._add("head", head, table, precision.tables)
        self.bytes_per_pass = self.size
        if spec.tied_embedding:
            self.tensors["embedding"] = self.tensors["head"]
        else:
            self._add("embedding", embedding, table, precision.tables)

    @property
    def distinct_tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(self.tensors.values()))

    def _add_layer(self, layer: int) -> None:
        spec, prefix = self.spec, f"model.layers.{layer}"
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        for role, name in (
            ("attention_norm", "input_layernorm"),
            ("mlp_norm", "post_attention_layernorm"),
        ):
            self._add(f"{layer}.{role}", f"{prefix}.{name}.weight", (spec.hidden,))
        for role, name, shape, biased in (
            ("query", "self_attn.q_proj", (queries, spec.hidden), spec.attention_bias),
            ("key", "self_attn.k_proj", (keys, spec.hidden), spec.attention_bias),
            ("value", "self_attn.v_proj", (keys, spec.hidden), spec.attention_bias),
            ("output", "self_attn.o_proj", (spec.hidden, queries), spec.attention_bias),
            ("gate", "mlp.gate_proj", (spec.intermediate, spec.hidden), spec.mlp_bias),
            ("up", "mlp.up_proj", (spec.intermediate, spec.hidden), spec.mlp_bias),
            ("down", "mlp.down_proj", (spec.hidden, spec.intermediate), spec.mlp_bias),
        ):
            self._add(f"{layer}.{role}", f"{prefix}.{name}.weight", shape, self.precision.layers)
            if biased:
                self._add(f"{layer}.{role}.bias", f"{prefix}.{name}.bias", shape[:1])

    def _add(
        self, role: str, name: str, shape: tuple[int, ...], format: Format | None = None
    ) -> None:
        size = 4 * shape[0] if format is None else _native.packed_bytes(format, *shape)
        self.tensors[role] = Tensor(name, shape, format, self.size, self.size + size)
        self.size += size + -size % _ALIGNMENT
