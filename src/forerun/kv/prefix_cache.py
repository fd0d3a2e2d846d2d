"""The prefix cache: maps tokens to the pages with their KV, so a prefix is computed only once."""

import bisect
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeAlias

from forerun.kv.pages import PagePool, SlotPairs

_Key: TypeAlias = tuple[int, ...]  # the tokens in a page


class _Node:
    """A page, and the pages that may follow it. No branch's key is a prefix of another's."""

    def __init__(self, page: int) -> None:
        self.page = page
        self.branches: dict[_Key, _Node] = {}
        self._sorted: list[_Key] = []

    def add(self, key: _Key, page: int) -> None:
        self.branches[key] = _Node(page)
        bisect.insort(self._sorted, key)

    def remove(self, key: _Key) -> None:
        del self.branches[key], self._sorted[bisect.bisect_left(self._sorted, key)]

    def nearest(self, key: _Key) -> tuple[int, _Key]:
        """Finds the branch with the longest prefix in common with `key`: (that length, its key)."""
        at = bisect.bisect_left(self._sorted, key)
        neighbours = self._sorted[max(at - 1, 0) : at + 1]
        return max(((common_length(key, other), other) for other in neighbours), default=(0, ()))


def common_length(ours: Sequence[object], theirs: Sequence[object]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(differing, min(len(ours), len(theirs)))


def _forget_root(trees: dict[Hashable, _Node], scope: Hashable, key: _Key) -> None:
    trees[scope].remove(key)
    if not trees[scope].branches:
        del trees[scope]


class PrefixCache:
    """A tree of cached pages for each scope. A tree is removed with its last page.

    Pages that match in full are shared; a page that matches in part is copied.
    """

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._size = pool.slots_per_page
        self._trees: dict[Hashable, _Node] = {}  # each root has no page

    def known(self, scope: Hashable, tokens: Sequence[int]) -> int:
        """How many leading tokens are cached."""
        return self._match(scope, tokens)[1]

    def whole_pages(self, scope: Hashable, tokens: Sequence[int]) -> list[int]:
        """The cached pages that match the leading tokens in full."""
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
        """Puts the cached KV of the leading tokens into `pages`. Returns the tokens now covered."""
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
        """Caches `pages`, which hold the final KV of `tokens`.

        A page that duplicates a cached one is replaced by it in `pages`.
        """
        node = self._trees.get(scope) or _Node(-1)
        for index, start in enumerate(range(0, len(tokens), self._size)):
            key = tuple(tokens[start : start + self._size])
            if len(key) == self._size and key in node.branches:
                self._share(pages, index, node.branches[key].page)
            else:
                shared, other = node.nearest(key)
                if shared == len(key):
                    return
                if shared and shared == len(other):
                    self._pool.forget(node.branches[other].page)
                node.add(key, pages[index])
                if index:
                    self._pool.keep(pages[index], partial(node.remove, key))
                else:
                    self._trees[scope] = node
                    self._pool.keep(pages[0], partial(_forget_root, self._trees, scope, key))
            node = node.branches[key]

    def forget(self, scope: Hashable) -> None:
        nodes = [self._trees[scope]] if scope in self._trees else []
        for node in nodes:
            nodes += node.branches.values()
        for node in reversed(nodes[1:]):
            self._pool.forget(node.page)

    def _match(self, scope: Hashable, tokens: Sequence[int]) -> tuple[list[int], int]:
        pages: list[int] = []
        node = self._trees.get(scope) or _Node(-1)
        for start in range(0, len(tokens), self._size):
            key = tuple(tokens[start : start + self._size])
            if len(key) < self._size or key not in node.branches:
                shared, other = node.nearest(key)
                return [*pages, node.branches[other].page] if shared else pages, start + shared
            node = node.branches[key]
            pages.append(node.page)
        return pages, len(tokens)

    def _share(self, pages: list[int], index: int, page: int) -> None:
        replaced = pages[index : index + 1]
        pages[index : index + 1] = [self._pool.hold(page)]
        self._pool.shrink(replaced)
