"""The latest replies of the Responses API, in memory, for requests that go on from them."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

MOST_RESPONSES, MOST_BYTES = 10_000, 128 << 20
NOT_STORED = (
    "no such response is stored, as only the latest are, and none from before a restart; "
    "send the whole conversation"
)


class Stored(NamedTuple):
    """It has the whole conversation, so that it outlives the responses that led to it."""

    id: str
    history: bytes  # the items before its output, as JSON
    response: bytes  # as its client got it

    @property
    def size(self) -> int:
        return len(self.history) + len(self.response)


class ResponseStore:
    """The one that has gone longest without use makes way. Only the event loop uses it."""

    def __init__(self, most_responses: int = MOST_RESPONSES, most_bytes: int = MOST_BYTES) -> None:
        self._most_responses, self._room = most_responses, most_bytes
        self._entries = OrderedDict[str, Stored]()

    def add(self, stored: Stored) -> None:
        self._entries[stored.id] = stored
        self._room -= stored.size
        while self._room < 0 or len(self._entries) > self._most_responses:
            self.remove(next(iter(self._entries)))

    def recall(self, ids: Iterable[str]) -> dict[str, Stored]:
        found = {id: self._entries[id] for id in ids if id in self._entries}
        for id in found:
            self._entries.move_to_end(id)
        return found

    def remove(self, id: str) -> None:
        if stored := self._entries.pop(id, None):
            self._room += stored.size
