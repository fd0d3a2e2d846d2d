"""Rewrites an answer that comes in channels (Gemma, Harmony) to use <think> and <tool_call> tags.

Stop strings, parsers and users then see the same format from every model.
"""

import json
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol, TypeAlias

OPEN, CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"

Style: TypeAlias = Literal["gemma", "harmony"]

GEMMA_OPEN, GEMMA_CLOSE = "<|channel>", "<channel|>"
START, CHANNEL, CONSTRAIN, MESSAGE, END = (
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end")
)
MARKERS: dict[Style, tuple[str, ...]] = {
    "gemma": (GEMMA_OPEN, GEMMA_CLOSE),
    "harmony": (START, CHANNEL, CONSTRAIN, MESSAGE, END, "<|call|>", "<|return|>"),
}

_RECIPIENT = re.compile(r"\bto=(?:functions\.)?(\S+)")
# A longer run is not a header: the model has begun its text without one.
_MAX_HEADER_CHARS = 200


def style_of(template: str) -> Style | None:
    if CHANNEL in template and MESSAGE in template:
        return "harmony"
    return "gemma" if GEMMA_CLOSE in template else None


class ChannelRewriter(Protocol):
    """Rewrites one answer as it streams. Each method returns the text that has become final."""

    def text(self, text: str) -> str: ...

    def marker(self, marker: str) -> str: ...

    def finish(self, cut: bool) -> str: ...


class Channels(NamedTuple):
    """How a model marks the parts of its answer."""

    style: Style
    markers: Mapping[int, str]  # by token id
    in_text: bool = False  # the prompt ends within the answer's text
    in_reasoning: bool = False

    def rewriter(self) -> ChannelRewriter:
        if self.style == "gemma":
            return _GemmaRewriter(self.in_text, self.in_reasoning)
        return _HarmonyRewriter(self.in_text)


class _GemmaRewriter:
    """Gemma's only channel holds the reasoning, and its first line is the channel's name."""

    def __init__(self, in_text: bool, in_reasoning: bool) -> None:
        self._channel_name: str | None = None  # None unless the name is being read
        self._part: Literal["reasoning", "text", "dropped"] = (
            "reasoning" if in_reasoning else "text"
        )
        self._may_reason = not in_text and not in_reasoning  # reasoning can only open an answer

    def text(self, text: str) -> str:
        if self._part == "dropped":
            return ""
        self._may_reason &= not text.strip()
        if self._channel_name is None:
            return text
        self._channel_name += text
        if "thought".startswith(self._channel_name):
            return ""
        text, self._channel_name = self._channel_name.removeprefix("thought"), None
        return text

    def marker(self, marker: str) -> str:
        if marker == GEMMA_CLOSE:
            closing = CLOSE * (self._part == "reasoning")
            self._part, self._channel_name = "text", None
            return closing
        if self._may_reason:
            self._part, self._channel_name, self._may_reason = "reasoning", "", False
            return OPEN
        self._part = "reasoning" if self._part == "reasoning" else "dropped"
        return ""

    def finish(self, cut: bool) -> str:
        return ""


class _HarmonyRewriter:
    """In Harmony an answer is several messages, whose headers name a channel or a recipient."""

    def __init__(self, in_text: bool) -> None:
        self._part: Literal["header", "reasoning", "text", "call", "dropped"] = (
            "text" if in_text else "header"
        )
        self._header = ""
        self._think_is_open, self._answer_started, self._message_is_empty = False, in_text, True
        self._has_marker = False

    def text(self, text: str) -> str:
        if self._part == "header":
            self._header += text
            return self._header_as_text() if len(self._header) > _MAX_HEADER_CHARS else ""
        self._message_is_empty &= not text.strip()
        return "" if self._part == "dropped" else text

    def marker(self, marker: str) -> str:
        if self._part != "header":
            ending = self._call_ending() + CALL_CLOSE if self._part == "call" else ""
            self._part, self._header, self._has_marker = "header", "", True
            return ending
        self._header, self._has_marker = self._header + " ", True
        return self._begin_message() if marker == MESSAGE else ""

    def finish(self, cut: bool) -> str:
        if self._part == "call":  # a call truncated by a limit must not look complete
            return "" if cut else self._call_ending()
        return self._header_as_text() if self._part == "header" and not self._has_marker else ""

    def _begin_message(self) -> str:
        self._message_is_empty = True
        if recipient := _RECIPIENT.search(self._header):
            self._part = "call"
            name = json.dumps(recipient[1], ensure_ascii=False)
            return f'{self._start_answer()}{CALL_OPEN}{{"name": {name}, "arguments": '
        if "analysis" not in self._header.split():
            self._part, gap = "text", "\n\n" * self._answer_started
            return gap + self._start_answer()
        if self._answer_started:  # reasoning can only open an answer
            self._part = "dropped"
            return ""
        prefix = "\n\n" if self._think_is_open else OPEN
        self._part, self._think_is_open = "reasoning", True
        return prefix

    def _header_as_text(self) -> str:
        self._part = "text"
        return self._start_answer() + self._header

    def _start_answer(self) -> str:
        """Marks the answer as started, and returns the text that closes any open reasoning."""
        closing = f"{CLOSE}\n\n" * self._think_is_open
        self._think_is_open, self._answer_started = False, True
        return closing

    def _call_ending(self) -> str:
        return "null}" if self._message_is_empty else "}"
