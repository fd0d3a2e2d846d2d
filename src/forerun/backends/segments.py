"""What goes into a pass: a tree of tokens for each sequence."""

from collections.abc import Sequence
from typing import NamedTuple


class TokenTree(NamedTuple):
    """Tokens that continue a sequence: a prompt's chunk, one token, or a tree of guesses.

    A parent is an earlier index, or -1 for the sequence itself.
    """

    tokens: Sequence[int]
    parents: Sequence[int]

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "TokenTree":
        return cls(tokens, range(-1, len(tokens) - 1))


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
