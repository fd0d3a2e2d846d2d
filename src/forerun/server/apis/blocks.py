"""An answer as a row of blocks, which is how the Responses and Messages APIs both have it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from forerun.chat.answers.events import CallDelta, End, ReasoningDelta, TextDelta, ToolCall
from forerun.chat.query import Choice
from forerun.engine.results import Chunk, FinishReason


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str = ""  # of the function
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = False  # of a call. One that is streamed may be cut off, or come to nothing

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Step(NamedTuple):
    action: Literal["open", "add", "close"]
    block: Block
    piece: str = ""


class Blocks:
    """Gathers one answer's events. One block is open at a time."""

    def __init__(self, choice: Choice) -> None:
        self.request, self._parser = choice
        self.blocks: list[Block] = []
        self.tokens = self.reasoning_tokens = 0
        self.reason: FinishReason | None = None
        self._open: Block | None = None
        self._held = ""  # white space, which around calls would make blocks of its own

    def push(self, chunk: Chunk) -> Iterator[Step]:
        self.tokens += 1
        for event in self._parser.push(chunk):
            match event:
                case ReasoningDelta(text):
                    self.reasoning_tokens = self.tokens
                    yield from self._add("reasoning", text)
                case TextDelta(text):
                    self._held += text
                    if text.strip() or (self._open and self._open.kind == "text"):
                        yield from self._add_held()
                case CallDelta(name, text, is_first):
                    yield from self._add_call(name, text, is_first, is_last=False)
                case ToolCall(name, arguments, sent):
                    yield from self._add_call(name, arguments[sent:], not sent, is_last=True)
                    yield from self._close()
                case End(reason):
                    self.reason = reason
                    if reason != "tool_calls" and self._held:
                        yield from self._add_held()
                    yield from self._close()

    def _add_held(self) -> Iterator[Step]:
        text, self._held = self._held, ""
        return self._add("text", text)

    def _add_call(self, name: str, piece: str, is_first: bool, is_last: bool) -> Iterator[Step]:
        self._held = ""
        if is_first:
            yield from self._close()
        yield from self._add("call", piece, name, is_last)

    def _add(
        self,
        kind: Literal["reasoning", "text", "call"],
        piece: str,
        name: str = "",
        is_last: bool = False,
    ) -> Iterator[Step]:
        if not self._open or self._open.kind != kind:
            yield from self._close()
            self._open = Block(len(self.blocks), kind, name)
            self.blocks.append(self._open)
            yield Step("open", self._open)
        self._open.pieces.append(piece)
        self._open.is_whole = is_last
        yield Step("add", self._open, piece)

    def _close(self) -> Iterator[Step]:
        if self._open:
            yield Step("close", self._open)
            self._open = None
