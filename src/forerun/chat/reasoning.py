"""Tells a thinking model's reasoning from its answer, as they arrive."""

from typing import Literal, TypeAlias

from forerun.chat.trailing_space import TrailingSpace
from forerun.text import channels
from forerun.text.markers import possible_start

OPEN, CLOSE = channels.OPEN, channels.CLOSE
_NO_ANALYSIS = (
    f"{channels.CHANNEL}analysis{channels.MESSAGE}{channels.END}{channels.START}assistant"
)

# Where the prompt leaves the model: free to think, thinking already, or done with that.
Thinking: TypeAlias = Literal["may", "does", "no"]


def thinking_after(prompt_ending: str) -> Thinking:
    ending = prompt_ending.rstrip()
    if ending.endswith((OPEN, f"{channels.GEMMA_OPEN}thought")):
        return "does"
    return "no" if ending.endswith((CLOSE, channels.GEMMA_CLOSE, _NO_ANALYSIS)) else "may"


def closed(prompt: str, opens_itself: bool, style: channels.Style | None = None) -> str:
    """The prompt with the answer's thought over. `opens_itself`: the model would begin one."""
    state = thinking_after(prompt)
    if state == "does":
        return prompt + channels.GEMMA_CLOSE if style else f"{prompt.rstrip()}\n\n{CLOSE}\n\n"
    if state == "may" and style == "harmony":
        return prompt + _NO_ANALYSIS
    return f"{prompt}{OPEN}\n\n{CLOSE}\n\n" if state == "may" and opens_itself else prompt


def continued(prompt: str, answer: str) -> str:
    """An answer that opens its own thought replaces the empty one that a template puts first."""
    before, marker, after = prompt.rpartition(OPEN)
    if marker and answer.startswith(OPEN) and after.strip() in ("", CLOSE):
        return before + answer
    return prompt + answer


class ReasoningParser:
    """Splits a stream of text into reasoning and answer, without the white space between them."""

    def __init__(self, thinking: Thinking) -> None:
        self.state = thinking
        self._space = TrailingSpace()
        self._held = ""  # it may be the start of a marker
        self._at_an_edge = thinking == "does"

    def push(self, text: str, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that have become certain."""
        text, self._held = self._held + text, ""
        if self.state == "may":
            text = self._past_opening(text, last)
        if self.state != "does":
            return "", self._past_edge(text)
        thought, marker, answer = text.partition(CLOSE)
        if not marker and not last:
            certain = possible_start(thought, [CLOSE])
            thought, self._held = thought[:certain], thought[certain:]
        thought = self._space.hold(self._past_edge(thought))
        if marker:
            self.state, self._at_an_edge = "no", True
        return thought, self._past_edge(answer)

    def _past_opening(self, text: str, last: bool) -> str:
        opening = text.lstrip()
        if opening.startswith(OPEN):
            self.state, self._at_an_edge = "does", True
            self._space.take()
            return opening[len(OPEN) :]
        if last or not OPEN.startswith(opening):
            self.state = "no"
            return self._space.take() + text
        self._held = opening
        return self._space.hold(text.removesuffix(opening))

    def _past_edge(self, text: str) -> str:
        if self._at_an_edge:
            text = text.lstrip()
            self._at_an_edge = not text
        return text
