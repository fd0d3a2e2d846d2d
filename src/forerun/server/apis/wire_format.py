"""The interface between the server and an API's wire format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from forerun.chat.processor import ChatProcessor
from forerun.chat.query import CheckedQuery, Choice
from forerun.engine.request import PromptProgress
from forerun.engine.results import Chunk
from forerun.server.apis.api_errors import ApiError
from forerun.server.apis.response_store import StoredResponse
from forerun.server.http.event_stream import EVENTS, KEEP_ALIVE_COMMENT

Json: TypeAlias = dict[str, Any]
Task: TypeAlias = Literal["text", "infill", "embedding"]


class ServedModel(NamedTuple):
    """What a wire format may know about the server and the caller."""

    name: str
    capacity: int  # the limit on answers running or queued at once
    has_drafter: bool
    caller: str = ""  # `Caller.digest`
    uses_disk: bool = False  # the caller's text may go to the disk cache
    recalled: Mapping[str, StoredResponse] | None = None  # responses that the body refers to


class ReplyWriter(Protocol):
    """Writes the answers to one HTTP request in an API's format, streamed or whole."""

    has_ended: bool = False  # set if the format's rules end the reply before the engine does

    def stream_start(self) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE_COMMENT

    def progress(self, index: int, progress: PromptProgress) -> bytes:
        """Returns the stream event that reports a choice's prefill progress."""
        return b""

    def push(self, index: int, chunk: Chunk) -> bytes:
        """Takes the next chunk of a choice, and returns what a stream sends for it."""

    def stream_end(self) -> bytes:
        return b""

    def stream_error(self, error: ApiError) -> bytes:
        return b""

    def whole(self) -> Iterator[bytes]:
        """Yields the non-streamed reply, in parts that are each quick to build."""

    def to_store(self) -> StoredResponse | None:
        """Returns the finished response, if later requests may refer to it."""
        return None


class ParsedBody(NamedTuple):
    """A worker's result for a request body. It is pickled, so it holds little of that body."""

    query: CheckedQuery
    streams: bool
    ignored: Sequence[str]  # fields that ask for something unsupported
    fields: Mapping[str, str]  # for errors: the field behind each part of the query
    make_writer: Callable[[ChatProcessor, Sequence[Choice]], ReplyWriter]
    shows_progress: bool = False


class RecallNeeded(NamedTuple):
    """A worker's request to parse the body again, with these stored responses supplied."""

    ids: frozenset[str]
    with_history: str | None  # the one id whose history is needed as well as its output


# A route that generates nothing returns its whole JSON reply, as bytes.
Parsed: TypeAlias = ParsedBody | RecallNeeded | bytes


class Endpoint(NamedTuple):
    """A route that takes a body."""

    # `parse` runs in a worker, and may raise an ApiError.
    parse: Callable[[ChatProcessor, bytes, ServedModel], Parsed]
    stream_error: Callable[[ApiError], bytes]  # ends a stream that has no `ReplyWriter`
    error_body: Callable[[ApiError], Json] = attrgetter("body")
    stream_type: bytes = EVENTS
    task: Task = "text"  # picks the model for a request that names none that is served
