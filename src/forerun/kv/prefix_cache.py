"""Remembers which tokens' KV lies in which pages, so that a shared opening is computed once."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from forerun.kv.pages import PagePool, SlotPairs

_Branches: TypeAlias = dict[tuple[int, ...], "_Node"]  # by the tokens in each one's page


@dataclass(eq=False)
class _Node:
    page: int
    branches: _Branches = field(default_factory=dict)


def common_length(ours: Sequence[object], theirs: Sequence[object]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(differing, min(len(ours), len(theirs)))


def _forget_root(trees: dict[Hashable, _Branches], scope: Hashable, key: tuple[int, ...]) -> None:
    del trees[scope][key]
    if not trees[scope]:
        del trees[scope]


class PrefixCache:
    """A tree of pages for each scope, which lasts as long as it has any.

    Pages that match in full are shared; one that matches in part is copied.
    """

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._size = pool.slots_per_page
        self._trees: dict[Hashable, _Branches] = {}

    def known(self, scope: Hashable, tokens: Sequence[int]) -> int:
        """How many of the leading tokens it has."""
        return self._match(scope, tokens)[1]

    def whole_pages(self, scope: Hashable, tokens: Sequence[int]) -> list[int]:
        """Those that hold the leading tokens, as far as they are full of them."""
        pages, length = self._match(scope, tokens)
        return pages[: length // self._size]

    def reuse(
        self,
        scope: Hashable,
        tokens: Sequence[int],
        pages: list[int],
        computed: int,
        copy: Callable[[SlotPairs], None],
    ) -> int:
        """Brings the KV of the leading tokens into `pages`, and returns how many they now have."""
        found, length = self._match(scope, tokens)
        if length <= computed:
            return computed
        whole, rest = divmod(length, self._size)
        for index, page in enumerate(found[:whole]):
            self._share(pages, index, page)
        if rest:
            source = self._pool.hold(found[-1])
            if self._pool.grow(pages, length) >= length:
                ends = (self._pool.slots([page], range(rest)) for page in (source, pages[whole]))
                copy(list(zip(*ends, strict=True)))
            else:
                length -= rest
            self._pool.drop(source)
        return length

    def keep(self, scope: Hashable, tokens: Sequence[int], pages: list[int]) -> None:
        """The tokens' KV lies in `pages` for good. A page that is known already is exchanged."""
        branches = self._trees.get(scope, {})
        for index, start in enumerate(range(0, len(tokens), self._size)):
            key = tuple(tokens[start : start + self._size])
            if len(key) == self._size and key in branches:
                self._share(pages, index, branches[key].page)
            elif any(other[: len(key)] == key for other in branches):
                return
            else:
                for shorter in [other for other in branches if key[: len(other)] == other]:
                    self._pool.forget(branches[shorter].page)
                branches[key] = _Node(pages[index])
                if index:
                    self._pool.keep(pages[index], partial(branches.pop, key))
                else:
                    self._trees[scope] = branches
                    self._pool.keep(pages[0], partial(_forget_root, self._trees, scope, key))
            branches = branches[key].branches

    def forget(self, scope: Hashable) -> None:
        nodes = list(self._trees.get(scope, {}).values())
        for node in nodes:
            nodes += node.branches.values()
        for node in reversed(nodes):
            self._pool.forget(node.page)

    def _match(self, scope: Hashable, tokens: Sequence[int]) -> tuple[list[int], int]:
        pages: list[int] = []
        branches = self._trees.get(scope, {})
        for start in range(0, len(tokens), self._size):
            key = tuple(tokens[start : start + self._size])
            if len(key) < self._size or key not in branches:
                near = ((common_length(key, other), node.page) for other, node in branches.items())
                length, page = max(near, default=(0, 0))
                return [*pages, page] if length else pages, start + length
            pages.append(branches[key].page)
            branches = branches[key].branches
        return pages, len(tokens)

    def _share(self, pages: list[int], index: int, page: int) -> None:
        replaced = pages[index : index + 1]
        pages[index : index + 1] = [self._pool.hold(page)]
        self._pool.shrink(replaced)
