"""Keeps recent Responses API replies in memory, for requests that continue from them."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple, Protocol

MAX_RESPONSES = 10_000
MAX_BYTES = 128 << 20  # of all stored responses together
NOT_STORED = (
    "no such response is stored, as only the latest are, and none from before a restart; "
    "send the whole conversation"
)


class StoredResponse(NamedTuple):
    """A response with its whole conversation, so that it outlives the responses before it."""

    id: str
    history: bytes  # the items before its output, as JSON
    response: bytes  # the JSON that the client received
    salt: str | None = None  # its `cache_salt`, which a request that continues it inherits

    @property
    def size(self) -> int:
        return len(self.history) + len(self.response)


class Responses(Protocol):
    """A `ResponseStore`, as a reply uses it. It may lie in another process."""

    def add(self, stored: StoredResponse) -> None: ...

    async def fetch(self, ids: Iterable[str]) -> dict[str, StoredResponse]: ...


class ResponseStore:
    """An LRU cache of responses. Only the event loop uses it, so it has no lock."""

    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._max_responses, self._free_bytes = max_responses, max_bytes
        self._entries = OrderedDict[str, StoredResponse]()

    def add(self, stored: StoredResponse) -> None:
        self._entries[stored.id] = stored
        self._free_bytes -= stored.size
        while self._free_bytes < 0 or len(self._entries) > self._max_responses:
            self.remove(next(iter(self._entries)))

    def recall(self, ids: Iterable[str]) -> dict[str, StoredResponse]:
        found = {id: self._entries[id] for id in ids if id in self._entries}
        for id in found:
            self._entries.move_to_end(id)
        return found

    async def fetch(self, ids: Iterable[str]) -> dict[str, StoredResponse]:
        return self.recall(ids)

    def response(self, id: str, delete: bool) -> bytes | None:
        found = self.recall([id]).get(id)
        if delete:
            self.remove(id)
        return found.response if found else None

    def remove(self, id: str) -> None:
        if stored := self._entries.pop(id, None):
            self._free_bytes += stored.size
