"""Where each tensor of a model lies in the one buffer of its packed weights."""

import math
from dataclasses import dataclass

from forerun import _native
from forerun._native import Format
from forerun.models.dflash import BlockDrafterSpec
from forerun.models.eagle3 import DraftHeadSpec
from forerun.models.layers import Experts, Layer
from forerun.models.own_drafters import AssistantSpec, MtpSpec
from forerun.models.spec import ModelSpec

_ALIGNMENT = 64  # bytes
# These matrices are not quantised: they are small, and errors in them have a large effect.
_BF16_ROLES = (
    "router",
    "shared_gate",
    "delta_rate",
    "delta_decay",
    "attention_mix_inject",
    "mlp_mix_inject",
)


@dataclass(frozen=True)
class Precision:
    """The format of each matrix of a model."""

    name: str
    layers: Format
    tables: Format  # the embedding and the LM head
    exceptions: tuple[tuple[str, Format], ...] = ()  # roles that have another format


PRECISIONS = {
    "q8": Precision("q8", Format.q8, Format.q8),
    "q4": Precision("q4", Format.q4, Format.q8),
    "bf16": Precision("bf16", Format.bf16, Format.bf16),
}


@dataclass(frozen=True)
class Tensor:
    """A tensor's location. Its repr, names included, is in the key of stored packed weights."""

    role: str
    shape: tuple[int, ...]
    format: Format | None  # None: plain float32
    start: int
    end: int

    @property
    def count(self) -> int:
        """The number of matrices in the tensor: more than one for a stack of experts."""
        return math.prod(self.shape[:-2])


class Layout:
    """Tensors by role, such as "head" or "3.up", in the order in which a pass reads them."""

    def __init__(self, spec: ModelSpec, precision: Precision) -> None:
        self.spec = spec
        self.precision = precision
        self.tensors: dict[str, Tensor] = {}
        self.size = 0
        self.expert_bytes = 0
        self._exceptions = dict(precision.exceptions)

        for number, layer in enumerate(spec.layers):
            self._add_layer(number, layer)
        gate = spec.final_gate
        for role, shape in (gate.vectors if gate else {"final_norm": (spec.hidden,)}).items():
            self._add(role, shape)
        for role, shape in (gate.matrices if gate else {}).items():
            self._add(role, shape, precision.tables)
        self._add_tables()

    @property
    def distinct_tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(self.tensors.values()))

    def _record_bytes_per_pass(self) -> None:
        """Sets `bytes_per_pass`. Tensors added later are not streamed in every pass."""
        experts = self.spec.experts
        unread = (
            self.expert_bytes * (experts.count - experts.chosen) // experts.count if experts else 0
        )
        self.bytes_per_pass = self.size - unread  # for one row

    def _add_tables(self) -> None:
        spec, precision = self.spec, self.precision
        table = (spec.vocabulary, spec.hidden)
        self._add("embedding" if spec.tied_embedding else "head", table, precision.tables)
        if layer_embedding := spec.layers[0].embedding:
            width = len(spec.layers) * layer_embedding.size
            self._add("layer_table_norm", (layer_embedding.size,))
            self._add("layer_table_projection", (width, spec.hidden), precision.tables)
        self._record_bytes_per_pass()
        if layer_embedding:
            self._add("layer_table", (spec.vocabulary, width), precision.tables)
        for number, layer in enumerate(spec.layers):
            if layer.ngrams:
                self._add(f"{number}.ngram_table", layer.ngrams.table, precision.layers)
        if spec.tied_embedding:
            self.tensors["head"] = self.tensors["embedding"]
        else:
            self._add("embedding", table, precision.tables)

    def _add_layer(self, number: int, layer: Layer) -> None:
        for role in dict.fromkeys([*self.spec.family.norms, *layer.vectors]):
            if role in layer.vectors:
                self._add(f"{number}.{role}", layer.vectors[role])
        four_bit = isinstance(layer.feed_forward, Experts) and layer.feed_forward.four_bit
        for role, shape in layer.matrices.items():
            format = Format.bf16 if role in _BF16_ROLES else self.precision.layers
            start, stacked = self.size, len(shape) > 2
            self._add(f"{number}.{role}", shape, Format.mxfp4 if stacked and four_bit else format)
            self.expert_bytes += (self.size - start) * stacked
            if role in layer.biased:
                self._add(f"{number}.{role}.bias", shape[:-1])

    def _add(self, role: str, shape: tuple[int, ...], format: Format | None = None) -> None:
        format = self._exceptions.get(role, format)
        size = 4 * math.prod(shape)
        if format is not None:
            size = math.prod(shape[:-2]) * _native.packed_bytes(format, *shape[-2:])
        self.tensors[role] = Tensor(role, shape, format, self.size, self.size + size)
        self.size += size + -size % _ALIGNMENT


class DraftHeadLayout(Layout):
    spec: DraftHeadSpec

    def __init__(self, spec: DraftHeadSpec, precision: Precision) -> None:
        super().__init__(spec, precision)

    def _add_tables(self) -> None:
        spec = self.spec
        width = len(spec.taps) * spec.target_hidden
        for role in spec.tap_norms:
            self._add(role, (width // len(spec.tap_norms),))
        self._add("fuse", (spec.hidden, width), self.precision.tables)
        self._add("head", (spec.outputs, spec.hidden), self.precision.tables)
        self._record_bytes_per_pass()
        self._add("embedding", (spec.vocabulary, spec.hidden), self.precision.tables)


class BlockDrafterLayout(Layout):
    """A block drafter's layout, without any embedding or LM head borrowed from the target."""

    spec: BlockDrafterSpec

    def __init__(self, spec: BlockDrafterSpec, precision: Precision) -> None:
        super().__init__(spec, precision)

    def _add_tables(self) -> None:
        spec, tables = self.spec, self.precision.tables
        if "head" not in spec.borrowed:
            self._add("head", (spec.outputs, spec.hidden), tables)
        self._record_bytes_per_pass()
        self._add("fuse", (spec.hidden, len(spec.taps) * spec.target_hidden), tables)
        self._add("context_norm", (spec.hidden,))
        if spec.markov_rank:
            self._add("markov_in", (spec.vocabulary, spec.markov_rank), tables)
            self._add("markov_out", (spec.outputs, spec.markov_rank), tables)
        if spec.selector_rank:
            self._add("selector_hidden", (spec.selector_rank, spec.hidden), tables)
            for role in ("selector_previous", "selector_next"):
                self._add(role, (spec.vocabulary, spec.selector_rank), tables)
        if spec.confidence_inputs:
            self._add("confidence", (1, spec.confidence_inputs), Format.f32)
            self._add("confidence.bias", (1,))
        if "embedding" not in spec.borrowed:
            self._add("embedding", (spec.vocabulary, spec.hidden), tables)


class OwnDrafterLayout(Layout):
    """An MTP layer's or assistant's layout, without the tables borrowed from the target."""

    spec: MtpSpec | AssistantSpec

    def __init__(self, spec: MtpSpec | AssistantSpec, precision: Precision) -> None:
        super().__init__(spec, precision)

    def _add_tables(self) -> None:
        spec, precision = self.spec, self.precision
        self._add("intake", (spec.hidden, 2 * spec.target_hidden), precision.layers)
        if isinstance(spec, MtpSpec):
            self._add("intake_embedding_norm", (spec.hidden,))
            self._add("intake_state_norm", (spec.hidden,))
        else:
            self._add("next_state", (spec.target_hidden, spec.hidden), precision.layers)
            self._add("head", (spec.outputs, spec.hidden), precision.tables)
        self._record_bytes_per_pass()


def layout_of(spec: ModelSpec, precision: Precision) -> Layout:
    """The layout of a whole model, of a block drafter, or of a model's own drafter."""
    if isinstance(spec, BlockDrafterSpec):
        return BlockDrafterLayout(spec, precision)
    if isinstance(spec, MtpSpec | AssistantSpec):
        return OwnDrafterLayout(spec, precision)
    return Layout(spec, precision)
