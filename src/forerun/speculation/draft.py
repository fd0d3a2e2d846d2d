"""One request as speculation sees it, and one round's guesses for it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.sampling.sampler import Sampler

ROOT = 0


@dataclass(eq=False)
class Text:
    """Owned by the engine, which appends each committed token."""

    id: int
    tokens: list[int]
    prompt_length: int
    sampler: Sampler
    end_tokens: frozenset[int]


class Draft:
    """A tree of guesses. The root is the text's last token, which the target has yet to read."""

    def __init__(self, text: Text, max_depth: int, max_guesses: int) -> None:
        self.text = text
        self.max_depth = min(max_depth, max_guesses)
        self.max_guesses = max_guesses
        self.tokens = [text.tokens[-1]]
        self.parents = [-1]
        self.depths = [0]
        self._children: dict[tuple[int, int], int] = {}
        # For rejection sampling: a node's drawn successor, and the distribution it came from.
        self.drawn: dict[int, tuple[int, NDArray[np.float64]]] = {}

    @property
    def guesses(self) -> int:
        return len(self.tokens) - 1

    def child(self, node: int, token: int) -> int | None:
        return self._children.get((node, token))

    def can_extend(self, node: int) -> bool:
        return (
            self.depths[node] < self.max_depth
            and self.guesses < self.max_guesses
            and (node == ROOT or self.tokens[node] not in self.text.end_tokens)
        )

    def add(self, parent: int, token: int) -> int:
        """Returns the node, which may have been there already."""
        node = self._children.setdefault((parent, token), len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1)
        return node

    def path(self, node: int) -> list[int]:
        """The guessed tokens from below the root down to a node."""
        tokens = []
        while node != ROOT:
            tokens.append(self.tokens[node])
            node = self.parents[node]
        return tokens[::-1]
