"""Where each tensor of a model lies in its one block of packed weights."""

from dataclasses import dataclass

from forerun import _native
from forerun._native import Format
from forerun.models.dflash import BlockSpec
from forerun.models.eagle3 import HeadSpec
from forerun.models.layers import Layer
from forerun.models.spec import ModelSpec

_ALIGNMENT = 64


@dataclass(frozen=True)
class Precision:
    """The format of each matrix of a model."""

    name: str
    layers: Format
    tables: Format  # the embedding and the output matrix
    exceptions: tuple[tuple[str, Format], ...] = ()  # by role


PRECISIONS = {
    "q8": Precision("q8", Format.q8, Format.q8),
    "q4": Precision("q4", Format.q4, Format.q8),
    "bf16": Precision("bf16", Format.bf16, Format.bf16),
}


@dataclass(frozen=True)
class Tensor:
    """One tensor's place. Its repr, names included, is part of the key of stored packed weights."""

    role: str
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
        self._exceptions = dict(precision.exceptions)

        for number, layer in enumerate(spec.layers):
            self._add_layer(number, layer)
        self._add("final_norm", (spec.hidden,))
        self._add_tables()

    @property
    def distinct_tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(self.tensors.values()))

    def _add_tables(self) -> None:
        spec, precision = self.spec, self.precision
        table = (spec.vocabulary, spec.hidden)
        self._add("embedding" if spec.tied_embedding else "head", table, precision.tables)
        self.bytes_per_pass = self.size
        if spec.tied_embedding:
            self.tensors["head"] = self.tensors["embedding"]
        else:
            self._add("embedding", table, precision.tables)

    def _add_layer(self, number: int, layer: Layer) -> None:
        for role in dict.fromkeys([*self.spec.family.norms, *layer.norms]):
            self._add(f"{number}.{role}", (layer.norms[role],))
        for role, shape in layer.matrices.items():
            self._add(f"{number}.{role}", shape, self.precision.layers)
            if role in layer.biased:
                self._add(f"{number}.{role}.bias", shape[:1])

    def _add(self, role: str, shape: tuple[int, ...], format: Format | None = None) -> None:
        format = self._exceptions.get(role, format)
        size = 4 * shape[0] if format is None else _native.packed_bytes(format, *shape)
        self.tensors[role] = Tensor(role, shape, format, self.size, self.size + size)
        self.size += size + -size % _ALIGNMENT


class HeadLayout(Layout):
    spec: HeadSpec

    def __init__(self, spec: HeadSpec, precision: Precision) -> None:
        super().__init__(spec, precision)

    def _add_tables(self) -> None:
        spec = self.spec
        width = len(spec.taps) * spec.target_hidden
        for role in spec.tap_norms:
            self._add(role, (width // len(spec.tap_norms),))
        self._add("fuse", (spec.hidden, width), self.precision.tables)
        self._add("head", (spec.outputs, spec.hidden), self.precision.tables)
        self.bytes_per_pass = self.size
        self._add("embedding", (spec.vocabulary, spec.hidden), self.precision.tables)


class BlockLayout(Layout):
    """Without the tables that the drafter borrows from its target."""

    spec: BlockSpec

    def __init__(self, spec: BlockSpec, precision: Precision) -> None:
        super().__init__(spec, precision)

    def _add_tables(self) -> None:
        spec, tables = self.spec, self.precision.tables
        if "head" not in spec.borrowed:
            self._add("head", (spec.outputs, spec.hidden), tables)
        self.bytes_per_pass = self.size
        self._add("fuse", (spec.hidden, len(spec.taps) * spec.target_hidden), tables)
        self._add("context_norm", (spec.hidden,))
        if spec.markov_rank:
            self._add("markov_in", (spec.vocabulary, spec.markov_rank), tables)
            self._add("markov_out", (spec.outputs, spec.markov_rank), tables)
        if spec.confidence_inputs:
            self._add("confidence", (1, spec.confidence_inputs), Format.f32)
            self._add("confidence.bias", (1,))
        if "embedding" not in spec.borrowed:
            self._add("embedding", (spec.vocabulary, spec.hidden), tables)
