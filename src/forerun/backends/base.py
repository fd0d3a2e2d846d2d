"""What the engine and the drafters need from whatever runs a model."""

from collections.abc import Sequence
from typing import Protocol

from forerun import _native
from forerun.backends.pass_result import PassResult
from forerun.backends.segments import Segment
from forerun.kv.hidden_states import HiddenStates
from forerun.kv.pages import PagePool
from forerun.models.eagle3 import HeadSpec
from forerun.utils.arrays import Floats

# Prompt tokens in one pass. Far past the point where a pass is compute-bound, while a chunk's
# activations still fit in the processor's cache.
CHUNK_TOKENS = 64
PAGE_SLOTS = _native.PAGE_SLOTS


def in_line(sources: Sequence[int], first: int) -> bool:
    """Whether a move would change nothing."""
    return not sources or sources[-1] == first + len(sources) - 1


def keep_states(hidden: HiddenStates, segments: Sequence[Segment], states: Floats) -> None:
    """`states` is [rows of the pass, taps, width]."""
    for tree, pages, start, _, cached in segments:
        rows = len(tree.tokens) - cached
        hidden.write(pages, start + cached, states[:rows])
        states = states[rows:]


class Backend(Protocol):
    description: str  # for users
    vocabulary: int
    context: int
    pages: PagePool
    chunk_tokens: int  # of prompts, in one pass
    bytes_per_pass: int  # of weights
    kv_share: float  # one cached token's bytes over those

    def forward(self, segments: Sequence[Segment]) -> PassResult:
        """Writes each new node's KV. A row's logits depend only on its own ancestors."""

    def move(self, pages: Sequence[int], sources: Sequence[int], first: int) -> None:
        """Copies the KV in slots `sources`, which ascend, to slots `first` onward."""


class Target(Backend, Protocol):
    hidden: HiddenStates  # passes write its taps, and moves move them

    def table(self, role: str) -> Floats:
        """A copy of the "embedding" or of the output matrix, the "head"."""


class HeadBackend(Backend, Protocol):
    """Its logits are over the target's vocabulary."""

    @property
    def spec(self) -> HeadSpec: ...

    def fuse(self, taps: Floats) -> Floats:
        """Makes a state of each row of the target's taps."""

    def forward(
        self, segments: Sequence[Segment], states: Floats | None = None, nearby: Sequence[int] = ()
    ) -> PassResult:
        """Each new node is read with a state. Leaving them out is good only for timing.

        It may pass over tokens that are rare, unless they are among the `nearby` ones.
        """
