"""What goes into a pass: a tree of tokens for each sequence."""

from collections.abc import Sequence
from typing import NamedTuple

from forerun.kv.hidden_states import Span
from forerun.kv.manager import KvManager
from forerun.kv.pages import SequenceId
from forerun.utils.arrays import Array


class TokenTree(NamedTuple):
    """Tokens that continue a sequence: a prefill chunk, one token, or a tree of draft tokens.

    A parent is an earlier index, or -1 for the sequence itself.
    """

    tokens: Sequence[int]
    parents: Sequence[int]

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "TokenTree":
        return cls(tokens, range(-1, len(tokens) - 1))


class Segment(NamedTuple):
    """One sequence's share of a pass: a tree that continues its committed tokens."""

    sequence: SequenceId
    tree: TokenTree
    outputs: int  # logits are wanted for this many of the last nodes
    cached: int = 0  # leading nodes that an earlier pass has written, with no commit since

    @property
    def rows(self) -> int:
        return len(self.tree.tokens) - self.cached


class PagedSegment(NamedTuple):
    """A segment as attention needs it. Node i of the tree is written to KV slot start + i."""

    tree: TokenTree
    pages: Sequence[int]
    start: int
    outputs: int
    cached: int = 0


def paged(kv: KvManager, segments: Sequence[Segment]) -> list[PagedSegment]:
    return [
        PagedSegment(tree, kv.pages(sequence), kv.length(sequence), outputs, cached)
        for sequence, tree, outputs, cached in segments
    ]


def pass_size(kv: KvManager, segments: Sequence[Segment]) -> tuple[int, int]:
    """Returns the number of rows that a pass computes, and of cached tokens that it reads."""
    rows = sum(segment.rows for segment in segments)
    return rows, sum(kv.length(segment.sequence) for segment in segments)


def mark_hidden_states(kv: KvManager, segments: Sequence[Segment]) -> list[Span]:
    """Records that a pass has stored its rows' hidden states, and returns their spans."""
    spans = []
    for sequence, (tokens, _), _, cached in segments:
        start = kv.length(sequence)
        spans.append(Span(sequence, range(start + cached, start + len(tokens))))
        kv.hidden.written(*spans[-1])
    return spans


def store_hidden_states(kv: KvManager, segments: Sequence[Segment], states: Array) -> None:
    """Stores a pass's hidden states, of shape [rows, taps, width]."""
    spans = mark_hidden_states(kv, segments)
    by_span = (kv.pool.slots(kv.pages(sequence), positions) for sequence, positions in spans)
    kv.hidden.store.write([slot for slots in by_span for slot in slots], states)
