"""One request as speculation sees it, and one round's guesses for it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from forerun.backends.pass_result import Draw, Lottery, Scorer
from forerun.backends.segments import TokenTree
from forerun.sampling.sampler import Sampler

ROOT = 0
TARGET = "target"
# A shorter prompt is read again too quickly to be worth the disk.
_SHORTEST_STORED = 1024


class PrivateScope:
    """The scope of a single request, of which no cache keeps anything once it has left."""


@dataclass(eq=False)
class TokenSequence:
    """One request's prompt and answer so far. The engine appends each committed token."""

    id: int
    tokens: list[int]
    prompt_length: int
    sampler: Sampler
    end_tokens: frozenset[int]
    prediction: Sequence[int] = ()
    escaped: Sequence[int] = ()  # the latest messages, as a JSON string would spell them
    draft_tokens: int | None = None  # a fixed length of its own
    cached: int = 0  # tokens of the prompt that the target did not have to read
    scope: Hashable = None  # drafters use what they know of a sequence only for those of the same
    uses_disk: bool = True  # if the engine has a disk cache

    @property
    def disk_scope(self) -> str | None:
        """Where its prefix may be loaded from, if anywhere."""
        is_shared = self.uses_disk and isinstance(self.scope, str | None)
        return ascii(self.scope) if is_shared else None

    @property
    def storing_scope(self) -> str | None:
        """Where its prefix is to be stored, if anywhere."""
        return self.disk_scope if self.prompt_length >= _SHORTEST_STORED else None

    @cached_property
    def last_message(self) -> int:
        """Where it begins in the prompt. In a chat, an end token closes it and the one before."""
        ends = [i for i, t in enumerate(self.tokens[: self.prompt_length]) if t in self.end_tokens]
        return ends[-2] + 1 if len(ends) > 1 else 0

    def isolate(self) -> None:
        """For measurements: drafters meet it as if they had seen no other text. Call it first."""
        self.scope = ("isolated", self.id)


class Draft:
    """A tree of guesses. The root is the last committed token, which the target has yet to read.

    Drafters add more guesses than the target should check; `keep` chooses those that it does.
    """

    def __init__(self, sequence: TokenSequence, max_depth: int, max_kept: int) -> None:
        self.sequence = sequence
        self.tokens_left = max_depth  # before the answer's limit
        self.max_depth = min(max_depth, max_kept)
        self.max_kept = max_kept
        self.tokens = [sequence.tokens[-1]]
        self.parents = [-1]
        self.depths = [0]
        self.chances = [1.0]  # of being accepted if the parent is
        self.origins = [TARGET]  # the drafter that guessed it first
        self.children: list[dict[int, int]] = [{}]  # by token
        self.rows = {ROOT: 0}  # where each kept node lies in the target's tree
        self.predicted: set[int] = set()  # nodes that were copied from the caller's prediction
        # Nodes that other requests' text had a part in. No reply may show one that was refused.
        self.foreign: set[int] = set()
        self.drawn: dict[int, Draw] = {}  # for rejection sampling: a node's drawn successor

    def can_extend(self, node: int) -> bool:
        return self.depths[node] < self.max_depth and (
            node == ROOT or self.tokens[node] not in self.sequence.end_tokens
        )

    def add(self, parent: int, token: int, origin: str, chance: float = 0.0) -> int:
        """Returns the node. One that was there already keeps the higher chance."""
        node = self.children[parent].setdefault(token, len(self.tokens))
        if node < len(self.tokens):
            self.chances[node] = max(self.chances[node], chance)
            return node
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        self.chances.append(chance)
        self.origins.append(origin)
        self.children.append({})
        return node

    def path(self, node: int) -> list[int]:
        """The guessed tokens from below the root down to a node."""
        tokens = []
        while node != ROOT:
            tokens.append(self.tokens[node])
            node = self.parents[node]
        return tokens[::-1]

    def chances_below(self, node: int) -> dict[int, float]:
        """Those of its children, by token."""
        return {token: self.chances[child] for token, child in self.children[node].items()}

    def scorer(self, node: int) -> Scorer:
        """For the logits after a node, as if the path to it had been accepted."""
        return lambda width: self.sequence.sampler.scoring(width, self.path(node))

    def lottery(self, node: int) -> Lottery:
        return Lottery(self.scorer(node), self.sequence.sampler.random.random)

    def values(self) -> list[float]:
        """Each node's chance of being reached and accepted, which is its worth in tokens."""
        values = [1.0]
        for parent, chance in zip(self.parents[1:], self.chances[1:], strict=True):
            values.append(values[parent] * chance)
        return values

    def drawn_nodes(self) -> list[int]:
        """They must be kept: dropping one after seeing its token would bias the output."""
        return [self.children[node][draw.token] for node, draw in self.drawn.items()]

    def follow(self, tokens: Iterable[int]) -> dict[int, int]:
        """The token that came after each node on the true path, whether it was kept or not."""
        successors: dict[int, int] = {}
        node: int | None = ROOT
        for token in tokens:
            if node is None:
                break
            successors[node] = token
            node = self.children[node].get(token)
        return successors

    def keep(self, nodes: Iterable[int]) -> None:
        """Each must come after its parent."""
        self.rows = {node: row for row, node in enumerate([ROOT, *nodes])}

    def kept_tree(self) -> TokenTree:
        return TokenTree(
            [self.tokens[node] for node in self.rows],
            [self.rows.get(self.parents[node], -1) for node in self.rows],
        )

    def kept_child(self, node: int, token: int) -> int | None:
        child = self.children[node].get(token)
        return child if child in self.rows else None

    def best_branch(self, node: int) -> list[int]:
        """The likeliest run of kept tokens below a node that a reply may show.

        It never passes a foreign node, since a guess that follows one can give it away.
        """
        tokens, shown = [], self.rows.keys() - self.foreign
        while kept := [child for child in self.children[node].values() if child in shown]:
            node = max(kept, key=self.chances.__getitem__)
            tokens.append(self.tokens[node])
        return tokens


class Outcome(NamedTuple):
    """What became of a draft in the target's pass."""

    draft: Draft
    root_row: int  # in the pass's result; the other kept nodes follow it
    successors: Mapping[int, int]  # the token that came after each node of the true path
