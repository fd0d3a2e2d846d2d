"""Separates a thinking model's reasoning from its answer while they stream."""

import re
from typing import Literal, TypeAlias

from forerun.chat.answers.trailing_space import TrailingSpace
from forerun.text import channels
from forerun.text.markers import partial_marker_start

OPEN, CLOSE = channels.OPEN, channels.CLOSE
# Empty reasoning in harmony, gpt-oss's format.
_NO_ANALYSIS = (
    f"{channels.CHANNEL}analysis{channels.MESSAGE}{channels.END}{channels.START}assistant"
)

_OPENING_QUOTE = re.compile(r"""(?<![^\s(\[*])[`"']\Z""")

# Where the prompt leaves the model: free to reason ("may"), already reasoning ("does"), or after
# reasoning that it may still reopen ("closed"). With "no", the markers are only text.
Thinking: TypeAlias = Literal["may", "does", "closed", "no"]


def thinking_after(prompt_ending: str) -> Thinking:
    ending = prompt_ending.rstrip()
    if ending.endswith((OPEN, f"{channels.GEMMA_OPEN}thought")):
        return "does"
    return "closed" if ending.endswith((CLOSE, channels.GEMMA_CLOSE, _NO_ANALYSIS)) else "may"


def quote_before(text: str, at: int) -> str:
    """Returns the opening quotation mark just before offset `at`, or ""."""
    found = _OPENING_QUOTE.search(text, max(at - 1, 0), at)
    return found[0] if found else ""


def find_closer(text: str, start: int = 0, last: bool = True, closer: str = CLOSE) -> int:
    """Returns the offset of the first closer of reasoning that is not in quotes, or -1.

    `last` means that no more text will follow.
    """
    while (start := text.find(closer, start)) >= 0:
        quote, end = quote_before(text, start), start + len(closer)
        if not quote or (text[end : end + 1] or quote * (not last)) != quote:
            break
        start = end
    return start


def mentions(answer: str) -> list[int]:
    """Returns the offsets of markers that a past answer only mentions, and so must stay text."""
    opener, closer = answer.find(OPEN), find_closer(answer)
    if not answer.lstrip().startswith(OPEN):
        # The prompt may have opened the reasoning. In prose, a space comes before the closer.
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
    """Returns the prompt with its reasoning closed, so that the model answers at once.

    `opens_itself` means that the model would start reasoning unprompted.
    """
    thinking = thinking_after(prompt)
    if thinking == "does":
        return prompt + channels.GEMMA_CLOSE if style else f"{prompt.rstrip()}\n\n{CLOSE}\n\n"
    if thinking == "may" and style == "harmony":
        return prompt + _NO_ANALYSIS
    return f"{prompt}{OPEN}\n\n{CLOSE}\n\n" if thinking == "may" and opens_itself else prompt


def continued(prompt: str, answer: str) -> str:
    """Appends a partial answer to the prompt. Its own reasoning replaces a template's empty one."""
    before, marker, after = prompt.rpartition(OPEN)
    if marker and answer.startswith(OPEN) and after.strip() in ("", CLOSE):
        return before + answer
    return prompt + answer


class ReasoningParser:
    """Splits a stream of text into reasoning and answer, without the white space between them."""

    def __init__(self, thinking: Thinking) -> None:
        self.state = thinking
        self._space = TrailingSpace()
        self._held = ""  # text that may be the start of a marker
        self._before = ""  # the reasoning's last characters, which may open a quotation
        self._after_marker = thinking == "does"

    def push(self, text: str, last: bool = False) -> tuple[str, str]:
        """Takes more text, and returns the reasoning and the answer that have become certain."""
        text, self._held = self._held + text, ""
        if self.state in ("may", "closed"):
            text = self._consume_opener(text, last)
        if self.state != "does":
            return "", self._strip_after_marker(text)
        end = find_closer(self._before + text, len(self._before), last) - len(self._before)
        reasoning, answer = (text[:end], text[end + len(CLOSE) :]) if end >= 0 else (text, "")
        if end < 0 and not last:
            certain = partial_marker_start(reasoning, [CLOSE])
            reasoning, self._held = reasoning[:certain], reasoning[certain:]
        self._before = (self._before + reasoning)[-2:]
        reasoning = self._space.hold(self._strip_after_marker(reasoning))
        if end >= 0:
            self.state, self._after_marker = "no", True
        return reasoning, self._strip_after_marker(answer)

    def _consume_opener(self, text: str, last: bool) -> str:
        stripped = text.lstrip()
        # After closed reasoning, "<think> is a tag" is likelier a sentence than more reasoning.
        is_sentence = self.state == "closed" and stripped[len(OPEN) :][:1] in ("", " ")
        if stripped.startswith(OPEN) and not is_sentence:
            self.state, self._after_marker = "does", True
            self._space.take()
            return stripped[len(OPEN) :]
        if last or not OPEN.startswith(stripped):
            self.state = "no"
            return self._space.take() + text
        self._held = stripped
        return self._space.hold(text.removesuffix(stripped))

    def _strip_after_marker(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip()
            self._after_marker = not text
        return text
