"""The interfaces through which the engine and the drafters run a model."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from forerun import _native
from forerun.backends.pass_result import PassResult
from forerun.backends.segments import Segment
from forerun.kv.manager import KvManager
from forerun.models.dflash import BlockDrafterSpec
from forerun.models.eagle3 import DraftHeadSpec
from forerun.utils.arrays import Array, Floats

# Prompt tokens in one pass. Far past the point where a pass is compute-bound, while a chunk's
# activations still fit in the processor's cache.
CHUNK_TOKENS = 64
PAGE_SLOTS = _native.PAGE_SLOTS


class Backend(Protocol):
    """A loaded model. `forward` runs a pass, and `kv` is then told which tokens to commit."""

    description: str  # shown to users
    vocabulary: int
    context: int
    kv: KvManager
    chunk_tokens: int  # the most prompt tokens in one pass
    bytes_per_pass: int  # bytes of weights that a pass reads
    kv_share: float  # one token's KV bytes, divided by `bytes_per_pass`
    exact: bool  # whether a row's logits are the same, bit for bit, in any pass
    padded_sizes: Sequence[int]  # row counts that passes are padded to; empty for no padding

    def forward(self, segments: Sequence[Segment]) -> PassResult:
        """Runs a pass, for which every node needs a reserved KV slot.

        On a GPU, the call may return before the pass has run.
        """


class TargetBackend(Backend, Protocol):
    """A backend whose passes also store the hidden states that `kv.hidden` has subscribers for."""

    def table(self, role: str) -> Floats:
        """A float32 copy of the embedding table (role "embedding") or LM head (role "head")."""


class DraftHeadBackend(Backend, Protocol):
    """A loaded draft head, such as EAGLE-3. Its logits are over the target's vocabulary."""

    @property
    def spec(self) -> DraftHeadSpec: ...

    def fuse(self, taps: Array) -> Array:
        """Combines each row of the target's tapped hidden states into one input hidden state."""

    def forward(
        self, segments: Sequence[Segment], states: Sequence[Array] = (), nearby: Iterable[int] = ()
    ) -> PassResult:
        """Runs a pass, in which each new node takes the next row of hidden `states` as input.

        `states` may be left out only for timing. Rare tokens may go unscored, unless they are among
        the `nearby` tokens.
        """


class BlockDrafterBackend(DraftHeadBackend, Protocol):
    """A loaded block drafter.

    With hidden `states`, `forward` only writes their KV, as context. Without them, each segment is
    a draft block, and the result goes to `logits_after`.
    """

    context_share: float  # the time for one row of context, as a fraction of a draft block's

    @property
    def spec(self) -> BlockDrafterSpec: ...

    def logits_after(
        self, blocks: PassResult, rows: Sequence[int], previous: Sequence[int]
    ) -> tuple[PassResult, list[float]]:
        """Finishes `rows` of a draft block's pass, each given the token before the one it drafts.

        Returns their logits over the target's vocabulary, and the confidence head's log-odds of
        acceptance, which are 0 if the drafter has no confidence head.
        """
