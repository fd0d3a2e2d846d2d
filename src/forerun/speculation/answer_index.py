"""An n-gram index of recent answers, with fixed memory and fixed work per token."""

import secrets
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

NGRAM_SIZES = (6, 3, 2)  # lengths of the indexed n-grams, in tokens
MAX_OCCURRENCES = 4  # only the latest occurrences of an n-gram are tried
MAX_MATCH_TOKENS = 48  # tokens
# In tokens. At 108 bytes each that is 14 MB, or some hundreds of an agent's answers.
CAPACITY = 1 << 17
# Prompt tokens stored before each answer, which are matched but never guessed. This many reach
# past a chat template's markers, to where a question differs from a tool's result.
LEAD_IN_TOKENS = 24
_BOUNDARY = -1  # separates answers


def _zeros(count: int, kind: type[np.integer] = np.int64) -> "memoryview[int]":
    """A zeroed buffer. Unwritten pages take no memory, and a view indexes faster than an array."""
    return np.zeros(count, kind).data


class _Chains:
    """A hash table from a key to its positions, latest first. Old ones expire without deletion.

    A bucket links the latest position of each of its keys, so a common key does not hide a rare
    one, and the result for a key never depends on other keys.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._buckets, self._keys = _zeros(capacity), _zeros(capacity)
        self._next_key, self._earlier = _zeros(capacity), _zeros(capacity)

    def add(self, key: int, position: int, oldest: int) -> None:
        size, next_key = self._capacity, self._next_key
        before, latest = self._find(key, oldest)
        first = self._buckets[key % size]
        if latest and before:
            next_key[before % size] = next_key[latest % size]
        elif latest:
            first = next_key[latest % size]
        slot = position % size
        self._keys[slot], self._earlier[slot], next_key[slot] = key, latest, first
        self._buckets[key % size] = position

    def positions(self, key: int, oldest: int) -> Iterator[int]:
        _, position = self._find(key, oldest)
        for _ in range(MAX_OCCURRENCES):
            if position < oldest:
                return
            yield position
            position = self._earlier[position % self._capacity]

    def _find(self, key: int, oldest: int) -> tuple[int, int]:
        """Returns the key's predecessor in its bucket, and its latest position. 0 means none."""
        size = self._capacity
        before, position = 0, self._buckets[key % size]
        while position >= oldest:
            if self._keys[position % size] == key:
                return before, position
            before, position = position, self._next_key[position % size]
        return 0, 0


class AnswerIndex:
    """A ring buffer of the last `capacity` tokens of all scopes. A search sees only one scope.

    A *position* counts tokens from 1 and is never reused. Scopes are identified by their hashes.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._tokens = _zeros(capacity, np.int32)
        self._scopes = _zeros(capacity)  # 0 where there is nothing to guess
        self._chains = {size: _Chains(capacity) for size in NGRAM_SIZES}
        self._oldest = self._indexed = self._end = 1
        # Salts the hashes, so that a client cannot write answers that all fall into one bucket.
        self._secret = secrets.randbits(60)

    def add(self, scope: Hashable, tokens: list[int], start: int) -> None:
        """Copies in the tokens from `start` on. Only `index_pending` makes them searchable."""
        start = max(start, len(tokens) - (self._capacity - LEAD_IN_TOKENS - 2))
        lead_in = tokens[max(start - LEAD_IN_TOKENS, 0) : start]
        entry = [_BOUNDARY, *lead_in, *tokens[start:], _BOUNDARY]
        slots = np.arange(self._end, self._end + len(entry)) % self._capacity
        scopes = np.asarray(self._scopes)
        scopes[slots] = 0  # first, or an interrupt could expose these tokens to another scope
        np.asarray(self._tokens)[slots] = entry
        scopes[slots[1 + len(lead_in) : -1]] = self._tag(scope)
        self._end += len(entry)
        self._oldest = max(self._end - self._capacity, 1)

    def index_pending(self, limit: int) -> None:
        """Indexes up to `limit` more of the added tokens."""
        first = max(self._indexed, self._oldest)
        self._indexed = min(first + limit, self._end)
        if first == self._indexed:
            return
        start = max(first - max(NGRAM_SIZES), self._oldest)
        tokens = self._slice(start, self._indexed)
        for index, position in enumerate(range(first, self._indexed), first - start):
            if tag := self._scopes[position % self._capacity]:
                for size, chains in self._chains.items():
                    if size <= index:
                        chains.add(
                            hash((tag, *tokens[index - size : index])), position, self._oldest
                        )

    def matches(self, scope: Hashable, tokens: Sequence[int]) -> dict[int, int]:
        """Maps each position that follows a suffix of `tokens` to the length of its match."""
        tag, lengths = self._tag(scope), {}
        for size, chains in self._chains.items():
            for position in chains.positions(hash((tag, *tokens[-size:])), self._oldest + size):
                if position not in lengths and self._scopes[position % self._capacity] == tag:
                    lengths[position] = self._match_length(position, tokens)
        return lengths

    def holds(self, scope: Hashable, position: int) -> bool:
        """Whether the position is still in the ring, within one of the scope's answers."""
        inside = self._oldest <= position < self._end
        return inside and self._scopes[position % self._capacity] == self._tag(scope)

    def token(self, position: int) -> int:
        return self._tokens[position % self._capacity]

    def continuation(self, position: int, length: int) -> list[int]:
        """Up to `length` tokens from a position on, stopping at the end of that answer."""
        tokens = self._slice(position, min(position + length, self._end))
        return tokens[: tokens.index(_BOUNDARY)] if _BOUNDARY in tokens else tokens

    def _tag(self, scope: Hashable) -> int:
        return hash((self._secret, scope)) or 1

    def _slice(self, start: int, stop: int) -> list[int]:
        first = start % self._capacity
        tokens = self._tokens[first : first + stop - start].tolist()
        return tokens + self._tokens[: stop - start - len(tokens)].tolist()

    def _match_length(self, position: int, tokens: Sequence[int]) -> int:
        before = self._slice(max(position - MAX_MATCH_TOKENS, self._oldest), position)
        length = 0
        for theirs, ours in zip(reversed(before), reversed(tokens), strict=False):
            if theirs != ours:
                break
            length += 1
        return length
