"""What the engine and the drafters need from whatever runs a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from forerun import _native
from forerun.kv.hidden_states import HiddenStates
from forerun.kv.pages import PagePool
from forerun.models.eagle3 import HeadSpec
from forerun.utils.arrays import Floats, Logits, TokenTree

# Prompt tokens in one pass. Far past the point where a pass is compute-bound, while a chunk's
# activations still fit in the processor's cache.
CHUNK_TOKENS = 64
PAGE_SLOTS = _native.PAGE_SLOTS


class Segment(NamedTuple):
    """One sequence's share of a pass. Node i of the tree is written to KV slot start + i."""

    tree: TokenTree
    pages: Sequence[int]
    start: int  # tokens of the sequence already in slots 0 to start - 1
    outputs: int  # logits are wanted for this many of the last nodes
    cached: int = 0  # leading nodes that an earlier pass has written already


def pass_size(segments: Sequence[Segment]) -> tuple[int, int]:
    """The rows that a pass computes, and the cached tokens that it reads."""
    rows = sum(len(segment.tree.tokens) - segment.cached for segment in segments)
    return rows, sum(segment.start for segment in segments)


def in_line(sources: Sequence[int], first: int) -> bool:
    """Whether a move would change nothing."""
    return not sources or sources[-1] == first + len(sources) - 1


def keep_states(hidden: HiddenStates, segments: Sequence[Segment], states: Floats) -> None:
    """`states` is [rows of the pass, taps, width]."""
    for tree, pages, start, _, cached in segments:
        rows = len(tree.tokens) - cached
        hidden.write(pages, start + cached, states[:rows])
        states = states[rows:]


class PassResult(Protocol):
    """The rows that a pass was asked for, numbered through all its segments."""

    def logits(self, row: int) -> Logits:
        """The caller must not change them."""


class LogitsTable(NamedTuple):
    table: Logits

    def logits(self, row: int) -> Logits:
        return self.table[row]


class HeadResult(NamedTuple):
    table: Logits
    states: Floats  # for the same rows: what their children are read with

    def logits(self, row: int) -> Logits:
        return self.table[row]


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
    ) -> HeadResult:
        """Each new node is read with a state. Leaving them out is good only for timing.

        It may pass over tokens that are rare, unless they are among the `nearby` ones.
        """
