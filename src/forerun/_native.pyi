"""The C++ extension in `native/`: weight packing, CPU kernels and the forward pass."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Bytes: TypeAlias = NDArray[np.uint8]
_Matrices: TypeAlias = Mapping[str, Matrix]
_Vectors: TypeAlias = Mapping[str, _Floats]
_Ints: TypeAlias = Sequence[int]
_Segments: TypeAlias = Sequence[tuple[_Ints, _Ints, _Ints, int, int, int]]

LAYOUT_VERSION: int
PAGE_SLOTS: int
GROUP: int

class Format(enum.Enum):
    q8 = 0
    q4 = 1
    bf16 = 2
    f16 = 3
    f32 = 4
    q8_0 = 5
    q4_0 = 6
    q4_1 = 7
    q5 = 8
    q5_1 = 9
    q4_k = 10
    q5_k = 11
    q6_k = 12
    iq4_nl = 13
    iq4_xs = 14
    mxfp4 = 15

class Pool:
    def __init__(self, threads: int, /) -> None: ...
    @property
    def threads(self) -> int: ...
    def count_tasks(self, action: Callable[[], object], /) -> list[int]: ...

class Matrix:
    def __init__(
        self,
        format: Format,
        outputs: int,
        inputs: int,
        packed: _Bytes,
        bias: _Floats | None = None,
        count: int = 1,
    ) -> None: ...
    def unpack(self) -> _Floats: ...
    def rows(self, outputs: _Ints, /) -> _Floats: ...
    def multiply(self, rows: _Floats, kernels: str, pool: Pool | None = None) -> _Floats: ...

class ActivationKind(enum.Enum):
    silu = 0
    gelu = 1
    clamped = 3

class Activation:
    def __init__(self, kind: ActivationKind, limit: float = 0, slope: float = 0) -> None: ...

class Mixer: ...
class FeedForward: ...

def attention(
    matrices: _Matrices,
    vectors: _Vectors,
    head_dim: int,
    score_scale: float,
    rope_frequencies: Sequence[float],
    rope_magnitude: float,
    window: int,
    norm_before_residual: bool = False,
    bidirectional: bool = False,
    shared_window: bool = False,
    branch_scale: float = 1,
    gated: bool = False,
    norms_values: bool = False,
    kv_layer: int = -1,
    keeps_only_window: bool = False,
    index_block: int = 0,
    index_chosen: int = 0,
    quantises_kv: bool = False,
    query_growth: float = 0,
    query_period: int = 1,
) -> Mixer: ...
def delta_net(
    matrices: _Matrices, vectors: _Vectors, key_heads: int, tiled: bool, sigmoid_gate: bool = False
) -> Mixer: ...
def short_convolution(matrices: _Matrices, vectors: _Vectors) -> Mixer: ...
def gated_mlp(
    matrices: _Matrices, vectors: _Vectors, activation: Activation, branch_scale: float = 1
) -> FeedForward: ...
def experts(
    matrices: _Matrices,
    vectors: _Vectors,
    activation: Activation,
    branch_scale: float,
    chosen: int,
    sigmoid: bool,
    normalised: bool,
    scale: float,
) -> FeedForward: ...
def layer_embedding(
    matrices: _Matrices, vectors: _Vectors, first: int, total: int
) -> FeedForward: ...

class StreamGate: ...
class NgramEmbedding: ...

def stream_gate(matrices: _Matrices, vectors: _Vectors) -> StreamGate: ...
def ngram_embedding(
    matrices: _Matrices, vectors: _Vectors, multipliers: _Ints, sizes: _Ints, boundary: int
) -> NgramEmbedding: ...

_Streams: TypeAlias = tuple[
    Sequence[tuple[Sequence[StreamGate], NgramEmbedding | None]], StreamGate
]

class Weights:
    def __init__(
        self,
        matrices: _Matrices,
        vectors: _Vectors,
        layers: Sequence[tuple[Mixer, Sequence[FeedForward], float]],
        epsilon: float,
        embedding_scale: float,
        taps_final_norm: bool = True,
        logit_cap: float = 0,
        streams: _Streams | None = None,
    ) -> None: ...

class RecurrentState:
    """What one sequence's recurrent and sliding-window layers keep outside the KV pages."""

    @property
    def length(self) -> int: ...
    @property
    def recent(self) -> int:
        """The number of tokens committed since the last pass, which can still be rewound."""
    def commit(self, path: _Ints, /) -> None: ...
    def pieces(self) -> list[_Bytes]:
        """Views of a settled state's bytes, valid until its next pass."""

class Model:
    @overload
    def __init__(
        self, weights: Weights, context: int, kv_memory: _Bytes, kernels: str, pool: Pool
    ) -> None: ...
    @overload
    def __init__(self, weights: Weights, lender: Model, kernels: str, pool: Pool) -> None: ...
    def new_state(self, length: int = 0) -> RecurrentState: ...
    def settle(self, state: RecurrentState, /) -> None:
        """Applies the committed tokens to the recurrent state now, as the next pass would."""
    def snapshot(self, state: RecurrentState, back: int, /) -> RecurrentState:
        """Returns a settled copy of the recurrent state, without its last `back` tokens."""
    def forward(
        self,
        segments: _Segments,
        taps: _Ints = (),
        states: _Floats | None = None,
        scored: _Ints = (),
        sequences: Sequence[RecurrentState] = (),
    ) -> tuple[_Floats, _Floats]:
        """Runs one pass, and returns the logits and the hidden states at the `taps`.

        `states` are a draft head's input hidden states, `scored` the groups of logits to compute
        (all if empty), and `sequences` the segments' recurrent states.
        """
    def store_context(self, segments: _Segments, states: _Floats, /) -> None: ...
    def move(self, pages: _Ints, sources: _Ints, first: int, /) -> None: ...

def supported_kernels() -> list[str]: ...
def packed_bytes(format: Format, outputs: int, inputs: int, /) -> int: ...
def kv_page_bytes(kv_heads: int, head_dim: int, quantised: bool = False) -> int: ...
def state_bytes(
    history_width: int = 0,
    history_rows: int = 0,
    matrix_floats: int = 0,
    kv_heads: int = 0,
    head_dim: int = 0,
    window: int = 0,
) -> int: ...
def pack(
    format: Format, outputs: int, first: int, rows: _Floats, packed: _Bytes, pool: Pool
) -> bool: ...
def pack_ggml(
    format: Format, outputs: int, first: int, rows: _Bytes, packed: _Bytes, pool: Pool
) -> bool: ...
def dequantise(format: Format, rows: _Bytes) -> _Floats: ...
def read_memory(memory: _Bytes, streams: int, prefetch: bool, pool: Pool, /) -> int: ...
def noise_key(seed: int, position: int, /) -> int: ...
def top_k(
    scores: _Floats, k: int, key: int | None = None, floor: float = ...
) -> list[tuple[int, float]]: ...
