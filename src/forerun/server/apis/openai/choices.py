"""The interface for writing one choice of a completion, token by token or whole."""

from collections.abc import Callable
from typing import ClassVar, Protocol, TypeAlias

from forerun.engine.request import Request
from forerun.engine.results import Chunk
from forerun.server.apis.wire_format import Json

Spelling: TypeAlias = Callable[[int], bytes]

MIN_LOGPROB = -9999.0  # reported logprobs are clamped, since JSON has no -inf


class ChoiceWriter(Protocol):
    """Turns one answer's chunks into a choice of the reply."""

    request: Request
    completion_tokens: int
    empty_piece: ClassVar[Json]  # a piece that adds no text, for progress events

    def pieces(self, chunk: Chunk) -> list[Json]:
        """Takes the next token, and returns the pieces that a stream sends for it."""

    def whole(self) -> Json: ...


def token_text(spelling: bytes) -> str:
    """Returns a token's bytes as text, or as escapes if they are not valid UTF-8."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
