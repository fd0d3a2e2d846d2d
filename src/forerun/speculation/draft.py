"""A request as speculation sees it, and its tree of draft tokens for one round."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from forerun.backends.pass_result import Draw, RowSampler, Scorer
from forerun.backends.segments import TokenTree
from forerun.sampling.sampler import Sampler

ROOT = 0
TARGET = "target"
# A shorter prompt is prefilled too quickly to be worth storing on disk.
_MIN_STORED_TOKENS = 1024


class PrivateScope:
    """The cache scope of a single request. Caches drop its entries when the request leaves."""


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
    draft_tokens: int | None = None  # the request's own fixed draft length
    cached: int = 0  # prompt tokens that the target found in the prefix cache
    scope: Hashable = None  # drafters share what they learn only among sequences of one scope
    uses_disk: bool = True  # if the engine has a disk cache

    @property
    def disk_scope(self) -> str | None:
        """The disk cache's scope to load this sequence's prefix from, or None."""
        is_shared = self.uses_disk and isinstance(self.scope, str | None)
        return ascii(self.scope) if is_shared else None

    @property
    def storing_scope(self) -> str | None:
        """The disk cache's scope to store this sequence's prefix in, or None."""
        return self.disk_scope if self.prompt_length >= _MIN_STORED_TOKENS else None

    @cached_property
    def last_message_start(self) -> int:
        """Where the prompt's last message begins: after the last end token but one, or else 0."""
        ends = [i for i, t in enumerate(self.tokens[: self.prompt_length]) if t in self.end_tokens]
        return ends[-2] + 1 if len(ends) > 1 else 0

    def isolate(self) -> None:
        """Hides all other text from drafters, for measurements. Call it before the first round."""
        self.scope = ("isolated", self.id)


class Draft:
    """A tree of draft tokens. The root is the last committed token, which the target has not read.

    Drafters add more nodes than the target should verify; `select` chooses the ones that it does.
    """

    def __init__(self, sequence: TokenSequence, max_depth: int, max_selected: int) -> None:
        self.sequence = sequence
        self.tokens_left = max_depth  # before the answer reaches its length limit
        self.max_depth = min(max_depth, max_selected)
        self.max_selected = max_selected
        self.tokens = [sequence.tokens[-1]]
        self.parents = [-1]
        self.depths = [0]
        self.chances = [1.0]  # of being accepted if the parent is
        self.origins = [TARGET]  # the drafter that guessed it first
        self.children: list[dict[int, int]] = [{}]  # by token
        self.rows = {ROOT: 0}  # each selected node's row in the target's tree
        self.predicted: set[int] = set()  # nodes that were copied from the caller's prediction
        # Nodes guessed from other requests' text. A reply must never show a rejected one.
        self.from_other_requests: set[int] = set()
        self.drawn: dict[int, Draw] = {}  # for rejection sampling: a node's drawn successor

    def can_extend(self, node: int) -> bool:
        return self.depths[node] < self.max_depth and (
            node == ROOT or self.tokens[node] not in self.sequence.end_tokens
        )

    def add(self, parent: int, token: int, origin: str, chance: float = 0.0) -> int:
        """Adds a child and returns its node. An existing child keeps the higher chance."""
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
        """The chances of a node's children, by token."""
        return {token: self.chances[child] for token, child in self.children[node].items()}

    def scorer(self, node: int) -> Scorer:
        """The scorer for the logits after a node, as if the path to it had been accepted."""
        return lambda width: self.sequence.sampler.scoring(width, self.path(node))

    def row_sampler(self, node: int) -> RowSampler:
        """The scorer and random numbers with which to draw the token after a node."""
        return RowSampler(self.scorer(node), self.sequence.sampler.random.random)

    def values(self) -> list[float]:
        """Each node's value: its chance of being accepted, and so the tokens that it should add."""
        values = [1.0]
        for parent, chance in zip(self.parents[1:], self.chances[1:], strict=True):
            values.append(values[parent] * chance)
        return values

    def drawn_nodes(self) -> list[int]:
        """Nodes drawn for rejection sampling. Leaving one unverified would bias the output."""
        return [self.children[node][draw.token] for node, draw in self.drawn.items()]

    def follow(self, tokens: Iterable[int]) -> dict[int, int]:
        """Maps each node on the path of `tokens`, selected or not, to the token after it."""
        successors: dict[int, int] = {}
        node: int | None = ROOT
        for token in tokens:
            if node is None:
                break
            successors[node] = token
            node = self.children[node].get(token)
        return successors

    def select(self, nodes: Iterable[int]) -> None:
        """Sets the nodes that the target will verify. Each must come after its parent."""
        self.rows = {node: row for row, node in enumerate([ROOT, *nodes])}

    def selected_tree(self) -> TokenTree:
        return TokenTree(
            [self.tokens[node] for node in self.rows],
            [self.rows.get(self.parents[node], -1) for node in self.rows],
        )

    def selected_child(self, node: int, token: int) -> int | None:
        child = self.children[node].get(token)
        return child if child in self.rows else None

    def best_branch(self, node: int) -> list[int]:
        """The likeliest chain of selected tokens below a node that a reply may show.

        The chain stops before any node from another request's text, since even a guess that follows
        such a node can give it away.
        """
        tokens, showable = [], self.rows.keys() - self.from_other_requests
        while children := [child for child in self.children[node].values() if child in showable]:
            node = max(children, key=self.chances.__getitem__)
            tokens.append(self.tokens[node])
        return tokens


class Outcome(NamedTuple):
    """What became of a draft in the target's pass."""

    draft: Draft
    root_row: int  # in the pass's result; the other selected nodes follow it
    successors: Mapping[int, int]  # the token that came after each node of the true path
