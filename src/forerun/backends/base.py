"""What the engine and the drafters need from whatever runs a model."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from forerun import _native
from forerun.backends.pass_result import PassResult
from forerun.backends.segments import Segment
from forerun.kv.manager import KvManager
from forerun.models.dflash import BlockSpec
from forerun.models.eagle3 import HeadSpec
from forerun.utils.arrays import Array, Floats

# Prompt tokens in one pass. Far past the point where a pass is compute-bound, while a chunk's
# activations still fit in the processor's cache.
CHUNK_TOKENS = 64
PAGE_SLOTS = _native.PAGE_SLOTS


class Backend(Protocol):
    """A loaded model. It runs passes, and its `kv` is told what to keep of them."""

    description: str  # for users
    vocabulary: int
    context: int
    kv: KvManager
    chunk_tokens: int  # of prompts, in one pass
    bytes_per_pass: int  # of weights
    kv_share: float  # one cached token's bytes over those
    exact: bool  # whether a row's logits are the same, bit for bit, in any pass
    padded_sizes: Sequence[int]  # if a pass's rows are padded to one of these

    def forward(self, segments: Sequence[Segment]) -> PassResult:
        """Needs room reserved for every node. On a GPU, it may return before the pass has run."""


class TargetBackend(Backend, Protocol):
    """A backend whose passes also keep the hidden states that `kv.hidden` has subscribers for."""

    def table(self, role: str) -> Floats:
        """A copy of the "embedding" or of the output matrix, the "head"."""


class HeadBackend(Backend, Protocol):
    """A loaded EAGLE-3 head. Its logits are over the target's vocabulary."""

    @property
    def spec(self) -> HeadSpec: ...

    def fuse(self, taps: Array) -> Array:
        """Makes a state of each row of the target's taps."""

    def forward(
        self, segments: Sequence[Segment], states: Sequence[Array] = (), nearby: Iterable[int] = ()
    ) -> PassResult:
        """Each new node is read with the next row of `states`. Leaving them out is only for timing.

        It may pass over tokens that are rare, unless they are among the `nearby` ones.
        """


class BlockBackend(HeadBackend, Protocol):
    """A loaded block drafter.

    With `states`, `forward` only writes the KV of those, as context. Without, each segment is a
    block, and the result is for `after`.
    """

    context_share: float  # of a block's time, what a row of context takes

    @property
    def spec(self) -> BlockSpec: ...

    def after(
        self, blocks: PassResult, rows: Sequence[int], previous: Sequence[int]
    ) -> tuple[PassResult, list[float]]:
        """Some rows of a pass, each given the token before the one that it guesses.

        Returns their logits over the target's vocabulary, and the log-odds of acceptance by the
        confidence head, which are 0 if there is none.
        """
