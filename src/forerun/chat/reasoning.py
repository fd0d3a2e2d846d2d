"""Tells a thinking model's reasoning from its answer, as they arrive."""

from typing import Literal, TypeAlias

from forerun.text.markers import possible_start

OPEN, CLOSE = "<think>", "</think>"

# Where the prompt leaves the model: free to think, thinking already, or done with that.
Thinking: TypeAlias = Literal["may", "does", "no"]


def thinking_after(prompt_ending: str) -> Thinking:
    ending = prompt_ending.rstrip()
    return "does" if ending.endswith(OPEN) else "no" if ending.endswith(CLOSE) else "may"


class ReasoningParser:
    """Splits a stream of text into reasoning and answer, without the white space between them."""

    def __init__(self, thinking: Thinking) -> None:
        self._state = thinking
        self._held = ""
        self._at_an_edge = thinking == "does"

    def push(self, text: str, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that have become certain."""
        self._held += text
        if self._state == "may":
            opening = self._held.lstrip()
            if opening.startswith(OPEN):
                self._state, self._held, self._at_an_edge = "does", opening[len(OPEN) :], True
            elif last or not OPEN.startswith(opening):
                self._state = "no"
        thought = self._thought(last) if self._state == "does" else ""
        return thought, self._take(len(self._held)) if self._state == "no" else ""

    def _thought(self, last: bool) -> str:
        end = self._held.find(CLOSE)
        certain = (
            end if end >= 0 else len(self._held) if last else possible_start(self._held, [CLOSE])
        )
        thought = self._take(len(self._held[:certain].rstrip()))
        if end >= 0:
            self._state, self._held, self._at_an_edge = "no", self._held.partition(CLOSE)[2], True
        return thought

    def _take(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        if self._at_an_edge:
            text = text.lstrip()
            self._at_an_edge = not text
        return text
