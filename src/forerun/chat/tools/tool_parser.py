"""Finds tool calls in an answer as it arrives. Each character is looked at about once."""

import re
from typing import TypeAlias

from forerun.chat.answers.events import CallDelta, ToolCall
from forerun.chat.answers.reasoning import quote_before
from forerun.chat.answers.trailing_space import TrailingSpace
from forerun.chat.tools import call_openings
from forerun.chat.tools.call_openings import FUNCTION, LONGEST_OPENING
from forerun.chat.tools.call_preview import CallPreview
from forerun.chat.tools.call_reader import KnownTools, read_calls, read_closed_block
from forerun.chat.tools.call_syntax import TAGGED, XML, CallSyntax
from forerun.text.markers import possible_start

Part: TypeAlias = str | CallDelta | ToolCall

_IN_A_STRING = re.compile(r'"|\\.?', re.DOTALL)
_FENCE = "```"
_LOOK_BACK = 64


class _Quoting:
    """Whether the text so far ends within Markdown's code, where a marker is only shown."""

    def __init__(self) -> None:
        self._line = ""  # its first characters, without indentation
        self._end = ""
        self._in_fence = self._spoke = self._fence_leads = False

    def note(self, text: str) -> None:
        self._end = (self._end + text)[-2:]
        for number, piece in enumerate(text.split("\n")):
            if number:
                self._spoke, self._line = self._spoke or bool(self._line), ""
            if len(self._line) < len(_FENCE):
                self._line = (self._line + piece).lstrip()[: len(_FENCE)]
                if self._line == _FENCE:
                    self._in_fence, self._fence_leads = not self._in_fence, not self._spoke

    @property
    def is_open(self) -> bool:
        """Small models put a real call in a fence, which then is all that they say."""
        in_span = quote_before(self._end, len(self._end)) == "`"
        return in_span or (self._in_fence and not self._fence_leads)


class ToolCallParser:
    """Splits an answer into text and calls. What is no call stays text.

    With `previews`, the arguments of a long call also come while they are written.
    """

    def __init__(
        self, tools: KnownTools, syntax: CallSyntax = TAGGED, previews: bool = False
    ) -> None:
        self._tools, self._syntax, self._previews = tools, syntax, previews
        self._unmarked = [name for name in tools.offered if name not in tools.strict]
        self._openers = syntax.openers + [FUNCTION] * (syntax == XML)
        self._space, self._quoting = TrailingSpace(), _Quoting()
        self._held = ""  # it may be the start of a marker, or of an escape
        self._spoke = self._in_string = self.called = False
        self._block: list[str] | None = None  # what has followed an opener
        self._opener = ""  # as it was written
        self._start = ""  # of the block, without white space
        self._written: CallSyntax | None = None  # the block's syntax, once its start has shown it
        self._preview = CallPreview(syntax, tools)

    def push(self, text: str) -> list[Part]:
        text, self._held = self._held + text, ""
        found: list[Part] = []
        while text:
            if self._block is None:
                text = self._read_text(text, found)
            elif self._written is None:
                text = self._read_opening(self._block, text, found)
            else:
                text = self._read_block(self._block, self._written, text, found)
        return [part for part in found if part]

    def finish(self, cut: bool = False) -> list[Part]:
        """What is left. If a limit has `cut` the answer, half a call or marker is dropped."""
        found: list[Part] = []
        if self._block is not None and self._written is None and not (cut and self._opener):
            return found + self.push(self._as_text(self._block, found)) + self.finish(cut)
        if self._block is not None:  # models often end in place of the last closing tag
            found = self._end_block("".join(self._block), self._held, cut)
        elif self._held:
            found = [] if cut else [self._space.take() + self._held]
        else:
            found = [] if self.called else [self._space.take()]
        return [part for part in found if part]

    def _show(self, text: str, found: list[Part]) -> None:
        self._quoting.note(text)
        found.append(self._space.hold(text))

    def _read_text(self, text: str, found: list[Part]) -> str:
        """Like the other readers, it returns what it has not read."""
        starts = {opener: at for opener in self._openers if (at := text.find(opener)) >= 0}
        if not self._spoke and (words := text.lstrip()):
            self._spoke, starts = True, {"": len(text) - len(words)}
        if not starts:
            self._show(self._certain(text, *self._openers), found)
            return ""
        opener = min(starts, key=starts.__getitem__)
        self._show(text[: starts[opener]], found)
        rest = text[starts[opener] :]
        if self._quoting.is_open:
            self._show(opener, found)
            return rest.removeprefix(opener)
        self._opener = "" if opener == FUNCTION else opener
        self._block, self._start, self._written, self._in_string = [], "", None, False
        return rest.removeprefix(self._opener)

    def _read_opening(self, block: list[str], text: str, found: list[Part]) -> str:
        self._start += "".join(text.split())[:LONGEST_OPENING]
        if self._opener:
            verdict = call_openings.marked_opening(self._start, self._syntax)
        else:
            verdict = call_openings.unmarked_opening(self._start, self._syntax, self._unmarked)
        block.append(text)
        if isinstance(verdict, bool):
            return "" if verdict else self._as_text(block, found)
        self._block, self._written = [], verdict
        self._preview = CallPreview(verdict, self._tools)
        return "".join(block)

    def _as_text(self, block: list[str], found: list[Part]) -> str:
        """The block is no call, but may hold the opener of one."""
        text, self._block = "".join(block), None
        passed = FUNCTION if not self._opener and text.startswith(FUNCTION) else ""
        self._show(self._opener + passed, found)
        return text.removeprefix(passed)

    def _read_block(
        self, block: list[str], syntax: CallSyntax, text: str, found: list[Part]
    ) -> str:
        """It ends at its closer, or at the next opener. Within a JSON string, neither counts."""
        ends, at = [marker for marker in (syntax.closer, *syntax.openers) if marker], 0
        signs = re.compile("|".join([*'"' * syntax.is_json, *map(re.escape, ends)]))
        while sign := (_IN_A_STRING if self._in_string else signs).search(text, at):
            at, body = sign.end(), text[: sign.start()]
            if sign[0] in ends and self._may_end(block, syntax, body):
                closer = sign[0] * (sign[0] == syntax.closer)
                found += self._end_block("".join(block) + body, closer, False)
                return text[len(body) + len(closer) :]
            if sign[0] == "\\":
                self._held = sign[0]
            self._in_string ^= sign[0] == '"'
        rest = text[: len(text) - len(self._held)]
        block.append(rest if self._in_string else self._certain(rest, *ends))
        if self._previews and not self._needs_closer(syntax):
            found += self._preview.grow(block, len(block[-1]))
        return ""

    def _may_end(self, block: list[str], syntax: CallSyntax, latest: str) -> bool:
        """XML has no quotes, so there a marker counts only after a closing tag."""
        if syntax.notation != "xml":
            return True
        before = "".join([*block[-_LOOK_BACK:], latest[-_LOOK_BACK:]]).rstrip()
        return before.endswith(("</function>", "</parameter>"))

    def _needs_closer(self, syntax: CallSyntax) -> bool:
        """JSON with neither of its tags is an answer."""
        return syntax == TAGGED and not self._opener

    def _certain(self, text: str, *markers: str) -> str:
        end = possible_start(text, markers)
        self._held = text[end:]
        return text[:end]

    def _end_block(self, body: str, ending: str, cut: bool) -> list[Part]:
        syntax, tools, after = self._written or self._syntax, self._tools, ""
        is_closed = bool(ending) and ending == syntax.closer
        if syntax == XML and not (self._opener or is_closed or cut) and "</function>" in body:
            body, end, after = body.rpartition("</function>")
            body += end
        if is_closed:
            calls = read_closed_block(body, syntax, tools)
        else:
            calls = None if self._needs_closer(syntax) else read_calls(body, syntax, tools, cut)
        if cut and calls == [] and not syntax.opener:
            calls = calls if call_openings.is_half_a_bare_call(body, tools.offered) else None
        self._block, self._held, space = None, "", self._space.take()
        if calls is None:
            self._quoting.note(text := self._opener + body + after + ending)
            return [space + text]
        self.called = True
        return [*self._preview.finish(calls), after.rstrip()]


class ThoughtCalls:
    """Finds the calls in a thought. They count only if it is never closed.

    So from the first call on, the thought is held until it is known how it ends.
    """

    def __init__(self, tools: KnownTools, syntax: CallSyntax) -> None:
        self._parser = ToolCallParser(tools, syntax)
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
