"""What the engine and the drafters need from whatever runs a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from forerun import _native
from forerun.backends.pages import PagePool
from forerun.tree import Logits, TokenTree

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


class PassResult(Protocol):
    """The rows that a pass was asked for, numbered through all its segments."""

    def logits(self, row: int) -> Logits:
        """The caller must not change them."""


class LogitsTable(NamedTuple):
    table: Logits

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
