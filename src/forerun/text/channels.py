"""Respells an answer that comes in channels as one with <think> and <tool_call> tags.

Stop strings, parsers and users then meet the same form from every model.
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
# Anything longer is no header: the model has begun its text without one.
_LONGEST_HEADER = 200


def style_of(template: str) -> Style | None:
    if CHANNEL in template and MESSAGE in template:
        return "harmony"
    return "gemma" if GEMMA_CLOSE in template else None


class Respeller(Protocol):
    """Each method returns the text that has become certain."""

    def text(self, text: str) -> str: ...

    def marker(self, marker: str) -> str: ...

    def finish(self, cut: bool) -> str: ...


class Channels(NamedTuple):
    """How a model marks the parts of its answer."""

    style: Style
    markers: Mapping[int, str]  # by token
    in_text: bool = False  # the prompt ends within the answer's text
    in_thought: bool = False

    def respeller(self) -> Respeller:
        if self.style == "gemma":
            return _Gemma(self.in_text, self.in_thought)
        return _Harmony(self.in_text)


class _Gemma:
    """A thought is the one channel, and its first line is that channel's name."""

    def __init__(self, in_text: bool, in_thought: bool) -> None:
        self._name: str | None = None  # while it is being read
        self._part: Literal["thought", "text", "unseen"] = "thought" if in_thought else "text"
        self._may_think = not in_text and not in_thought  # reasoning can only open an answer

    def text(self, text: str) -> str:
        if self._part == "unseen":
            return ""
        self._may_think &= not text.strip()
        if self._name is None:
            return text
        self._name += text
        if "thought".startswith(self._name):
            return ""
        text, self._name = self._name.removeprefix("thought"), None
        return text

    def marker(self, marker: str) -> str:
        if marker == GEMMA_CLOSE:
            closing, self._part, self._name = CLOSE * (self._part == "thought"), "text", None
            return closing
        if self._may_think:
            self._part, self._name, self._may_think = "thought", "", False
            return OPEN
        self._part = "thought" if self._part == "thought" else "unseen"
        return ""

    def finish(self, cut: bool) -> str:
        return ""


class _Harmony:
    """An answer is several messages, each with a header that names its channel or its recipient."""

    def __init__(self, in_text: bool) -> None:
        self._part: Literal["header", "thought", "text", "call", "unseen"] = (
            "text" if in_text else "header"
        )
        self._header = ""
        self._thinks, self._spoke, self._is_empty = False, in_text, True
        self._has_marker = False

    def text(self, text: str) -> str:
        if self._part == "header":
            self._header += text
            return self._as_text() if len(self._header) > _LONGEST_HEADER else ""
        self._is_empty &= not text.strip()
        return "" if self._part == "unseen" else text

    def marker(self, marker: str) -> str:
        if self._part != "header":
            ending = self._call_ending() + CALL_CLOSE if self._part == "call" else ""
            self._part, self._header, self._has_marker = "header", "", True
            return ending
        self._header, self._has_marker = self._header + " ", True
        return self._begin_message() if marker == MESSAGE else ""

    def finish(self, cut: bool) -> str:
        if self._part == "call":  # one that a limit has cut must not come to look whole
            return "" if cut else self._call_ending()
        return self._as_text() if self._part == "header" and not self._has_marker else ""

    def _begin_message(self) -> str:
        self._is_empty = True
        if recipient := _RECIPIENT.search(self._header):
            self._part = "call"
            name = json.dumps(recipient[1], ensure_ascii=False)
            return f'{self._speak()}{CALL_OPEN}{{"name": {name}, "arguments": '
        if "analysis" not in self._header.split():
            self._part, gap = "text", "\n\n" * self._spoke
            return gap + self._speak()
        if self._spoke:  # reasoning can only open an answer
            self._part = "unseen"
            return ""
        opening, self._part, self._thinks = "\n\n" if self._thinks else OPEN, "thought", True
        return opening

    def _as_text(self) -> str:
        self._part = "text"
        return self._speak() + self._header

    def _speak(self) -> str:
        closing, self._thinks, self._spoke = f"{CLOSE}\n\n" * self._thinks, False, True
        return closing

    def _call_ending(self) -> str:
        return "null}" if self._is_empty else "}"
