"""Finds tool calls in an answer as it arrives. Each character is looked at about once."""

import re
from typing import TypeAlias

from forerun.chat.call_reader import read_calls
from forerun.chat.events import ToolCall
from forerun.chat.notations import Texts
from forerun.chat.tools import TAGGED, CallSyntax
from forerun.chat.trailing_space import TrailingSpace
from forerun.text.markers import possible_start

Part: TypeAlias = str | ToolCall

_IN_A_STRING = re.compile(r'"|\\.?', re.DOTALL)
_LOOK_BACK = 64


class ToolCallParser:
    """Splits an answer into text and calls. What is no call of a known tool stays text."""

    def __init__(self, names: Texts, syntax: CallSyntax = TAGGED) -> None:
        self._names, self._syntax = names, syntax
        self._outside_strings = re.compile('"|' * syntax.is_json + re.escape(syntax.closer))
        self._space = TrailingSpace()
        self._held = ""  # it may be the start of a marker, or of an escape
        self._block: list[str] | None = None  # what has followed an opener
        self._opener = ""  # as it was written
        self._in_string = self._spoke = False
        self.called = False

    def push(self, text: str) -> list[Part]:
        text, self._held = self._held + text, ""
        found: list[Part] = []
        at = 0
        while at < len(text):
            if self._block is None:
                at = self._read_text(text, at, found)
            else:
                at = self._read_block(self._block, text, at, found)
        return [part for part in found if part]

    def finish(self, cut: bool = False) -> list[Part]:
        """What is left. If a limit has `cut` the answer, half a call or marker is dropped."""
        if self._block is not None:  # models often end in place of the last closing tag
            found = self._end_block("".join(self._block), self._held, cut)
        elif self._held:
            found = [] if cut else [self._space.take() + self._held]
        else:
            found = [] if self.called else [self._space.take()]
        return [part for part in found if part]

    def _read_text(self, text: str, at: int, found: list[Part]) -> int:
        openers = self._syntax.openers
        starts = {opener: start for opener in openers if (start := text.find(opener, at)) >= 0}
        if not openers and not self._spoke and text.lstrip().startswith("{"):
            starts = {"": text.find("{")}
        if starts:
            self._opener = min(starts, key=starts.__getitem__)
            found.append(self._space.hold(text[at : starts[self._opener]]))
            self._block = []
            return starts[self._opener] + len(self._opener)
        found.append(self._space.hold(self._certain(text[at:], *openers)))
        self._spoke |= bool(found[-1])
        return len(text)

    def _read_block(self, block: list[str], text: str, start: int, found: list[Part]) -> int:
        """A closing tag within a JSON string closes nothing."""
        closer, at = self._syntax.closer, start
        while closer:
            sign = (_IN_A_STRING if self._in_string else self._outside_strings).search(text, at)
            if sign is None:
                break
            at = sign.end()
            if sign[0] == closer and self._may_close(block, text[start : sign.start()]):
                found += self._end_block("".join(block) + text[start : sign.start()], closer, False)
                return at
            if sign[0] == "\\":
                self._held = sign[0]
            self._in_string ^= sign[0] == '"'
        rest = text[start : len(text) - len(self._held)]
        block.append(rest if self._in_string else self._certain(rest, closer))
        return len(text)

    def _may_close(self, block: list[str], latest: str) -> bool:
        """XML has no quotes, so there the tag counts only after the end of a function."""
        if self._syntax.notation != "xml":
            return True
        return (
            "".join([*block[-_LOOK_BACK:], latest[-_LOOK_BACK:]]).rstrip().endswith("</function>")
        )

    def _certain(self, text: str, *markers: str) -> str:
        end = possible_start(text, markers)
        self._held = text[end:]
        return text[:end]

    def _end_block(self, body: str, ending: str, cut: bool) -> list[Part]:
        calls = read_calls(body, self._syntax, self._names, cut)
        self._block, space = None, self._space.take()
        if calls is None:
            return [space + self._opener + body + ending]
        self.called = True
        return [*calls]


class ThoughtCalls:
    """Finds the calls in a thought. They count only if it is never closed.

    So from the first call on, the thought is held until it is known how it ends.
    """

    def __init__(self, names: Texts, syntax: CallSyntax) -> None:
        self._parser = ToolCallParser(names, syntax)
        self._thought: list[str] = []
        self._shown = 0
        self._held: list[Part] = []

    def push(self, text: str) -> list[Part]:
        self._thought.append(text)
        parts = self._parser.push(text)
        if self._parser.called:
            self._held += parts
            return []
        self._shown += sum(len(part) for part in parts if isinstance(part, str))
        return parts

    def close(self) -> list[Part]:
        """The model was only thinking of its calls: they stay in the thought, as written."""
        rest = "".join(self._thought)[self._shown :]
        return [rest] if rest else []

    def finish(self, cut: bool) -> list[Part]:
        return self._held + self._parser.finish(cut)
