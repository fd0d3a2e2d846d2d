"""What the server needs from a wire format."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

from forerun.chat.processor import ChatProcessor
from forerun.engine.request import Request
from forerun.engine.results import Chunk
from forerun.server.api_errors import ApiError

Json: TypeAlias = dict[str, Any]


class ServedModel(NamedTuple):
    """What a wire format may know of the server."""

    name: str
    chat: ChatProcessor
    capacity: int  # the most answers that it takes at once
    has_drafter: bool


class Exchange(Protocol):
    """One HTTP request: the engine's requests for it, and the writer of their answers."""

    @property
    def requests(self) -> list[Request]: ...
    @property
    def streams(self) -> bool: ...

    def push(self, index: int, chunk: Chunk) -> bytes:
        """Takes the next chunk of `requests[index]`, and returns what a stream sends for it."""

    def stream_end(self) -> bytes: ...

    def whole(self) -> Json:
        """The reply, if it is not streamed."""


class Endpoint(NamedTuple):
    """A route that generates."""

    open: Callable[[bytes, ServedModel], Exchange]  # from a body; it may raise an ApiError
    stream_error: Callable[[ApiError], bytes]  # ends a stream that has begun
