"""An answer as a list of content blocks, as both the Responses and Messages APIs present it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from forerun.chat.answers.events import CallDelta, End, ReasoningDelta, TextDelta, ToolCall
from forerun.chat.query import Choice
from forerun.engine.results import Chunk, FinishReason


@dataclass
class AnswerBlock:
    """A content block: a run of reasoning or text, or one tool call."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str = ""  # the called function's name
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = False  # for a call: a streamed call may be cut off, or turn out invalid

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockChange(NamedTuple):
    """A change to a content block, from which an API writes its stream events."""

    action: Literal["open", "add", "close"]
    block: AnswerBlock
    piece: str = ""


class AnswerBlocks:
    """Groups one answer's events into content blocks, of which one is open at a time."""

    def __init__(self, choice: Choice) -> None:
        self.request, self._parser = choice
        self.blocks: list[AnswerBlock] = []
        self.tokens = self.reasoning_tokens = 0
        self.reason: FinishReason | None = None
        self._open: AnswerBlock | None = None
        self._held = ""  # whitespace, held back so that it makes no text blocks around calls

    def push(self, chunk: Chunk) -> Iterator[BlockChange]:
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

    def _add_held(self) -> Iterator[BlockChange]:
        text, self._held = self._held, ""
        return self._add("text", text)

    def _add_call(
        self, name: str, piece: str, is_first: bool, is_last: bool
    ) -> Iterator[BlockChange]:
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
    ) -> Iterator[BlockChange]:
        if not self._open or self._open.kind != kind:
            yield from self._close()
            self._open = AnswerBlock(len(self.blocks), kind, name)
            self.blocks.append(self._open)
            yield BlockChange("open", self._open)
        self._open.pieces.append(piece)
        self._open.is_whole = is_last
        yield BlockChange("add", self._open, piece)

    def _close(self) -> Iterator[BlockChange]:
        if self._open:
            yield BlockChange("close", self._open)
            self._open = None
