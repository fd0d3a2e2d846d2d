"""Turns an answer's tokens into events."""

from forerun.chat.answers.answer_format import AnswerFormat
from forerun.chat.answers.events import End, Event, ReasoningDelta, TextDelta, ToolCall
from forerun.chat.answers.reasoning import ReasoningParser
from forerun.chat.tools.call_reader import KnownTools
from forerun.chat.tools.tool_parser import Part, ReasoningCallParser, ToolCallParser
from forerun.engine.results import Chunk


class AnswerParser:
    """Splits one answer into reasoning, text and tool calls, as far as its format has them."""

    def __init__(self, format: AnswerFormat, tools: KnownTools) -> None:
        self._reasoning = ReasoningParser(format.thinking)
        self._calls = (
            ToolCallParser(tools, format.syntax, format.previews) if tools.offered else None
        )
        self._reasoning_calls = ReasoningCallParser(tools, format.syntax) if tools.offered else None
        self._parallel_calls = format.parallel_calls
        self._markers = {id: marker for marker, id in format.marker_ids.items()}
        self._called = False

    def push(self, chunk: Chunk) -> list[Event]:
        """Takes the next chunk, and returns the events that it makes certain."""
        # A marker that is a control token is left out of the engine's text.
        marker, last = self._markers.get(chunk.token_id, ""), chunk.completion is not None
        reasoning, text = self._reasoning.push(chunk.text.removesuffix(marker) + marker, last)
        cut = chunk.completion is not None and chunk.completion.finish_reason == "length"
        parts: list[Part] = [text] if text else []
        if self._calls:
            parts = self._calls.push(text) + (self._calls.finish(cut) if last else [])
        events = self._events(self._reasoning_parts(reasoning, last, cut), ReasoningDelta)
        events += self._events(parts, TextDelta)
        if chunk.completion:
            reason = chunk.completion.finish_reason
            events.append(End("tool_calls" if self._called and reason == "stop" else reason))
        return events

    def _reasoning_parts(self, reasoning: str, last: bool, cut: bool) -> list[Part]:
        if (calls := self._reasoning_calls) is None:
            return [reasoning] if reasoning else []
        parts = calls.push(reasoning)
        if self._reasoning.state == "no":
            self._reasoning_calls = None
            return parts + calls.close()
        return parts + calls.finish(cut) if last else parts

    def _events(self, parts: list[Part], delta: type[TextDelta | ReasoningDelta]) -> list[Event]:
        events: list[Event] = []
        for part in parts:
            if isinstance(part, str):
                events.append(delta(part))
            elif self._parallel_calls or not self._called:
                events.append(part)
                self._called |= isinstance(part, ToolCall)
        return events
