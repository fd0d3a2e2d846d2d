"""Tells a thinking model's reasoning from its answer, as they arrive."""

import re
from typing import Literal, TypeAlias

from forerun.chat.answers.trailing_space import TrailingSpace
from forerun.text import channels
from forerun.text.markers import possible_start

OPEN, CLOSE = channels.OPEN, channels.CLOSE
_NO_ANALYSIS = (
    f"{channels.CHANNEL}analysis{channels.MESSAGE}{channels.END}{channels.START}assistant"
)

_OPENING_QUOTE = re.compile(r"""(?<![^\s(\[*])[`"']\Z""")

# Where the prompt leaves the model: free to think, thinking already, or after a closed thought,
# where it may begin another all the same. With "no", the markers are only text.
Thinking: TypeAlias = Literal["may", "does", "closed", "no"]


def thinking_after(prompt_ending: str) -> Thinking:
    ending = prompt_ending.rstrip()
    if ending.endswith((OPEN, f"{channels.GEMMA_OPEN}thought")):
        return "does"
    return "closed" if ending.endswith((CLOSE, channels.GEMMA_CLOSE, _NO_ANALYSIS)) else "may"


def quote_before(text: str, at: int) -> str:
    """The quotation mark that opens just before a place, if any."""
    found = _OPENING_QUOTE.search(text, max(at - 1, 0), at)
    return found[0] if found else ""


def closer_in(text: str, start: int = 0, last: bool = True, closer: str = CLOSE) -> int:
    """Where a thought's closer stands without quotes around it, or -1. `last`: no text follows."""
    while (start := text.find(closer, start)) >= 0:
        quote, end = quote_before(text, start), start + len(closer)
        if not quote or (text[end : end + 1] or quote * (not last)) != quote:
            break
        start = end
    return start


def mentions(answer: str) -> list[int]:
    """Where a past answer only speaks of a marker, which a template must then take for text."""
    opener, closer = answer.find(OPEN), closer_in(answer)
    if not answer.lstrip().startswith(OPEN):
        # The prompt may have opened the thought. A sentence has a space before the closer.
        is_prose = 0 <= opener < closer or answer[:closer].endswith(" ")
        opener, closer = -1, -1 if is_prose else closer
    return [
        found.start()
        for found in re.finditer(r"(</?think>)|</?tool_call>", answer)
        if (
            found.start() not in (opener, closer)
            if found[1]
            else quote_before(answer, found.start())
        )
    ]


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
        self._before = ""  # the thought's last characters, which may open a quotation
        self._at_an_edge = thinking == "does"

    def push(self, text: str, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that have become certain."""
        text, self._held = self._held + text, ""
        if self.state in ("may", "closed"):
            text = self._past_opening(text, last)
        if self.state != "does":
            return "", self._past_edge(text)
        end = closer_in(self._before + text, len(self._before), last) - len(self._before)
        thought, answer = (text[:end], text[end + len(CLOSE) :]) if end >= 0 else (text, "")
        if end < 0 and not last:
            certain = possible_start(thought, [CLOSE])
            thought, self._held = thought[:certain], thought[certain:]
        self._before = (self._before + thought)[-2:]
        thought = self._space.hold(self._past_edge(thought))
        if end >= 0:
            self.state, self._at_an_edge = "no", True
        return thought, self._past_edge(answer)

    def _past_opening(self, text: str, last: bool) -> str:
        opening = text.lstrip()
        # After a closed thought, "<think> is a tag" is likelier a sentence than another thought.
        is_sentence = self.state == "closed" and opening[len(OPEN) :][:1] in ("", " ")
        if opening.startswith(OPEN) and not is_sentence:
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
