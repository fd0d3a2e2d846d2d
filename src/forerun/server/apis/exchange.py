"""What the server needs from a wire format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, TypeAlias

from forerun.chat.processor import ChatProcessor
from forerun.chat.query import CheckedQuery, Choice
from forerun.engine.request import PromptProgress
from forerun.engine.results import Chunk
from forerun.server.apis.api_errors import ApiError
from forerun.server.apis.response_store import Stored
from forerun.server.http.event_stream import COMMENT

Json: TypeAlias = dict[str, Any]


class ServedModel(NamedTuple):
    """What a wire format may know of the server, and of who is asking it."""

    name: str
    capacity: int  # the most answers that it takes at once
    has_drafter: bool
    caller: str = ""
    uses_disk: bool = False  # the caller's text may go there
    recalled: Mapping[str, Stored] | None = None  # what the store has of those that were asked for


class Exchange(Protocol):
    """The writer of one HTTP request's answers."""

    def stream_start(self) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return COMMENT

    def progress(self, index: int, progress: PromptProgress) -> bytes:
        """What a stream sends to say how far a choice's prompt has been read."""

    def push(self, index: int, chunk: Chunk) -> bytes:
        """Takes the next chunk of a choice, and returns what a stream sends for it."""

    def stream_end(self) -> bytes: ...

    def stream_error(self, error: ApiError) -> bytes: ...

    def whole(self) -> Iterator[bytes]:
        """The reply, if it is not streamed, in parts that are each quick to make."""

    def to_store(self) -> Stored | None:
        """What later requests may refer to, once it has ended."""
        return None


class ParsedBody(NamedTuple):
    """What a worker makes of a body. It is pickled, so it holds little of that body."""

    query: CheckedQuery
    streams: bool
    ignored: Sequence[str]  # the fields that ask for something in vain
    fields: Mapping[str, str]  # for errors: the field behind each part of the query
    exchange: Callable[[ChatProcessor, Sequence[Choice]], Exchange]
    shows_progress: bool = False


class Recall(NamedTuple):
    """A body that has to be parsed again, with these stored responses at hand."""

    ids: frozenset[str]
    with_history: str | None  # of the others, only the output is wanted


# Bytes are the whole reply, in JSON, of a route that generates nothing.
Parsed: TypeAlias = ParsedBody | Recall | bytes


class Endpoint(NamedTuple):
    """A route that takes a body."""

    # It runs in a worker, and may raise an ApiError.
    parse: Callable[[ChatProcessor, bytes, ServedModel], Parsed]
    stream_error: Callable[[ApiError], bytes]  # ends a stream that has no `Exchange` at hand
    error_body: Callable[[ApiError], Json] = attrgetter("body")
