"""What the server needs from a wire format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from forerun.chat.processor import ChatProcessor
from forerun.chat.query import CheckedQuery, Choice
from forerun.engine.results import Chunk
from forerun.server.api_errors import ApiError

Json: TypeAlias = dict[str, Any]


class ServedModel(NamedTuple):
    """What a wire format may know of the server."""

    name: str
    capacity: int  # the most answers that it takes at once
    has_drafter: bool


class Exchange(Protocol):
    """The writer of one HTTP request's answers."""

    def push(self, index: int, chunk: Chunk) -> bytes:
        """Takes the next chunk of a choice, and returns what a stream sends for it."""

    def stream_end(self) -> bytes: ...

    def whole(self) -> Iterator[bytes]:
        """The reply, if it is not streamed, in parts that are each quick to make."""


class ParsedBody(NamedTuple):
    """What a worker makes of a body. It is pickled, so it holds little of that body."""

    query: CheckedQuery
    streams: bool
    ignored: Sequence[str]  # the fields that ask for something in vain
    fields: Mapping[str, str]  # for errors: the field behind each part of the query
    exchange: Callable[[ChatProcessor, Sequence[Choice]], Exchange]


class Endpoint(NamedTuple):
    """A route that generates."""

    # It runs in a worker, and may raise an ApiError.
    parse: Callable[[ChatProcessor, bytes, ServedModel], ParsedBody]
    stream_error: Callable[[ApiError], bytes]  # ends a stream that has begun
