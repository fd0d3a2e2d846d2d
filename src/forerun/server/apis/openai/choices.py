"""Writes one answer as OpenAI's API has it: a piece for each token, and the whole at the end."""

from collections.abc import Callable
from typing import ClassVar, Protocol, TypeAlias

from forerun.engine.request import Request
from forerun.engine.results import Chunk
from forerun.server.apis.exchange import Json

Spelling: TypeAlias = Callable[[int], bytes]

LOWEST_LOGPROB = -9999.0


class ChoiceWriter(Protocol):
    """Turns one answer's chunks into a choice of the reply."""

    request: Request
    completion_tokens: int
    nothing: ClassVar[Json]  # a piece that adds nothing

    def pieces(self, chunk: Chunk) -> list[Json]:
        """What a stream sends for this token."""

    def whole(self) -> Json: ...


def shown(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
