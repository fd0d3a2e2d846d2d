"""An n-gram index of the latest answers, whose memory and work for a token are both fixed."""

import secrets
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

# The endings that are indexed, and how many of the latest places of each are tried.
ENDINGS, PLACES = (6, 3, 2), 4
LONGEST_MATCH = 48
# With 108 bytes for each, 14 MB: some hundreds of an agent's answers.
CAPACITY = 1 << 17
# So many tokens of a prompt are kept before its answer. They are matched, and never guessed.
# That reaches past a template's markers, to where a question differs from a tool's result.
LEAD_IN = 24
_BOUNDARY = -1


def _zeros(count: int, kind: type[np.integer] = np.int64) -> "memoryview[int]":
    """Pages that are never written take no memory. A view is quicker to index than an array."""
    return np.zeros(count, kind).data


class _Chains:
    """For each key its places, the latest first. Nothing is ever deleted: old places expire.

    A bucket links the latest places of its different keys, so a common key does not hide a rare
    one, and what is found for a key never depends on the others.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._buckets, self._keys = _zeros(capacity), _zeros(capacity)
        self._next_key, self._earlier = _zeros(capacity), _zeros(capacity)

    def add(self, key: int, place: int, oldest: int) -> None:
        size, next_key = self._capacity, self._next_key
        before, latest = self._find(key, oldest)
        first = self._buckets[key % size]
        if latest and before:
            next_key[before % size] = next_key[latest % size]
        elif latest:
            first = next_key[latest % size]
        slot = place % size
        self._keys[slot], self._earlier[slot], next_key[slot] = key, latest, first
        self._buckets[key % size] = place

    def places(self, key: int, oldest: int) -> Iterator[int]:
        _, place = self._find(key, oldest)
        for _ in range(PLACES):
            if place < oldest:
                return
            yield place
            place = self._earlier[place % self._capacity]

    def _find(self, key: int, oldest: int) -> tuple[int, int]:
        """The place before the key's latest in its bucket, and that place. 0 is none."""
        size = self._capacity
        before, place = 0, self._buckets[key % size]
        while place >= oldest:
            if self._keys[place % size] == key:
                return before, place
            before, place = place, self._next_key[place % size]
        return 0, 0


class AnswerIndex:
    """A ring of the last `capacity` tokens of all scopes. A search sees only its own scope's.

    A *place* counts tokens from 1, and never comes round again. A scope is known by its hash.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._tokens = _zeros(capacity, np.int32)
        self._scopes = _zeros(capacity)  # 0 where there is nothing to guess
        self._chains = {size: _Chains(capacity) for size in ENDINGS}
        self._oldest = self._read = self._end = 1
        # Or a client could write answers whose keys all fall into one bucket.
        self._secret = secrets.randbits(60)

    def add(self, scope: Hashable, tokens: list[int], start: int) -> None:
        """Takes the tokens from `start` on. It only copies them: `read` makes them searchable."""
        start = max(start, len(tokens) - (self._capacity - LEAD_IN - 2))
        lead_in = tokens[max(start - LEAD_IN, 0) : start]
        entry = [_BOUNDARY, *lead_in, *tokens[start:], _BOUNDARY]
        slots = np.arange(self._end, self._end + len(entry)) % self._capacity
        scopes = np.asarray(self._scopes)
        scopes[slots] = 0  # first, or an interrupt could leave these tokens to another scope
        np.asarray(self._tokens)[slots] = entry
        scopes[slots[1 + len(lead_in) : -1]] = self._tag(scope)
        self._end += len(entry)
        self._oldest = max(self._end - self._capacity, 1)

    def read(self, most: int) -> None:
        """Indexes up to so many more places."""
        first = max(self._read, self._oldest)
        self._read = min(first + most, self._end)
        if first == self._read:
            return
        start = max(first - max(ENDINGS), self._oldest)
        tokens = self._slice(start, self._read)
        for index, place in enumerate(range(first, self._read), first - start):
            if tag := self._scopes[place % self._capacity]:
                for size, chains in self._chains.items():
                    if size <= index:
                        chains.add(hash((tag, *tokens[index - size : index])), place, self._oldest)

    def matches(self, scope: Hashable, tokens: Sequence[int]) -> dict[int, int]:
        """Places that follow an ending of the tokens, each with the length of its match."""
        tag, lengths = self._tag(scope), {}
        for size, chains in self._chains.items():
            for place in chains.places(hash((tag, *tokens[-size:])), self._oldest + size):
                if place not in lengths and self._scopes[place % self._capacity] == tag:
                    lengths[place] = self._match_length(place, tokens)
        return lengths

    def holds(self, scope: Hashable, place: int) -> bool:
        """Whether one of the scope's answers is still at that place."""
        inside = self._oldest <= place < self._end
        return inside and self._scopes[place % self._capacity] == self._tag(scope)

    def token(self, place: int) -> int:
        return self._tokens[place % self._capacity]

    def run(self, place: int, length: int) -> list[int]:
        """What an answer says from a place on."""
        tokens = self._slice(place, min(place + length, self._end))
        return tokens[: tokens.index(_BOUNDARY)] if _BOUNDARY in tokens else tokens

    def _tag(self, scope: Hashable) -> int:
        return hash((self._secret, scope)) or 1

    def _slice(self, start: int, stop: int) -> list[int]:
        first = start % self._capacity
        tokens = self._tokens[first : first + stop - start].tolist()
        return tokens + self._tokens[: stop - start - len(tokens)].tolist()

    def _match_length(self, place: int, tokens: Sequence[int]) -> int:
        before = self._slice(max(place - LONGEST_MATCH, self._oldest), place)
        length = 0
        for theirs, ours in zip(reversed(before), reversed(tokens), strict=False):
            if theirs != ours:
                break
            length += 1
        return length
