import enum
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Bytes: TypeAlias = NDArray[np.uint8]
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
    q4_1 = 5
    q5 = 6
    q5_1 = 7
    q4_k = 8
    q5_k = 9
    q6_k = 10

class Pool:
    def __init__(self, threads: int, /) -> None: ...
    @property
    def threads(self) -> int: ...

class Matrix:
    def __init__(
        self, format: Format, outputs: int, inputs: int, packed: _Bytes, bias: _Floats | None = None
    ) -> None: ...
    def unpack(self) -> _Floats: ...
    def rows(self, outputs: _Ints, /) -> _Floats: ...
    def multiply(self, rows: _Floats, kernels: str, pool: Pool | None = None) -> _Floats: ...

class Mixer: ...
class FeedForward: ...

def attention(
    matrices: Mapping[str, Matrix],
    norms: Mapping[str, _Floats],
    head_dim: int,
    score_scale: float,
    rope_frequencies: Sequence[float],
    rope_magnitude: float,
    window: int,
    norm_before_residual: bool = False,
    bidirectional: bool = False,
    shared_window: bool = False,
) -> Mixer: ...
def gated_mlp(
    matrices: Mapping[str, Matrix], norms: Mapping[str, _Floats], gelu: bool
) -> FeedForward: ...

class Model:
    def __init__(
        self,
        embedding: Matrix,
        layers: Sequence[tuple[Mixer, FeedForward]],
        final_norm: _Floats,
        head: Matrix,
        epsilon: float,
        embedding_scale: float,
        context: int,
        kv_memory: _Bytes,
        kernels: str,
        pool: Pool,
        taps_final_norm: bool = True,
    ) -> None: ...
    def forward(
        self,
        segments: _Segments,
        taps: _Ints = (),
        states: _Floats | None = None,
        scored: _Ints = (),
    ) -> tuple[_Floats, _Floats]: ...
    def store_context(self, segments: _Segments, states: _Floats, /) -> None: ...
    def move(self, pages: _Ints, sources: _Ints, first: int, /) -> None: ...

def supported_kernels() -> list[str]: ...
def packed_bytes(format: Format, outputs: int, inputs: int, /) -> int: ...
def kv_page_bytes(kv_heads: int, head_dim: int, /) -> int: ...
def pack(
    format: Format, outputs: int, first: int, rows: _Floats, packed: _Bytes, pool: Pool
) -> bool: ...
def pack_ggml(
    format: Format, outputs: int, first: int, rows: _Bytes, packed: _Bytes, pool: Pool
) -> bool: ...
def dequantise(format: Format, rows: _Bytes) -> _Floats: ...
def read_memory(memory: _Bytes, streams: int, prefetch: bool, pool: Pool, /) -> int: ...
def noise_key(seed: int, position: int, /) -> int: ...
def top_k(scores: _Floats, k: int, key: int | None = None) -> list[tuple[int, float]]: ...
