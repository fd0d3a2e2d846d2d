"""Finds tool calls in an answer while it streams. Each character is looked at about once."""

import re
from typing import TypeAlias

from forerun.chat.answers.events import CallDelta, ToolCall
from forerun.chat.answers.reasoning import quote_before
from forerun.chat.answers.trailing_space import TrailingSpace
from forerun.chat.tools import call_prefixes
from forerun.chat.tools.call_prefixes import MAX_PREFIX_LENGTH, XML_FUNCTION_OPENER
from forerun.chat.tools.call_preview import CallPreview
from forerun.chat.tools.call_reader import KnownTools, read_calls, read_closed_body
from forerun.chat.tools.call_syntax import TAGGED, XML, CallSyntax
from forerun.text.markers import partial_marker_start

Part: TypeAlias = str | CallDelta | ToolCall

_IN_A_STRING = re.compile(r'"|\\.?', re.DOTALL)
_FENCE = "```"
_LOOK_BACK = 64  # characters searched for XML's closing tag before a marker


class _MarkdownCode:
    """Tracks whether the text so far ends inside Markdown code, where a marker is only quoted."""

    def __init__(self) -> None:
        self._line = ""  # the current line's first characters, without indentation
        self._end = ""
        self._in_fence = self._seen_text = self._fence_is_first = False

    def feed(self, text: str) -> None:
        self._end = (self._end + text)[-2:]
        for number, piece in enumerate(text.split("\n")):
            if number:
                self._seen_text, self._line = self._seen_text or bool(self._line), ""
            if len(self._line) < len(_FENCE):
                self._line = (self._line + piece).lstrip()[: len(_FENCE)]
                if self._line == _FENCE:
                    self._in_fence, self._fence_is_first = not self._in_fence, not self._seen_text

    @property
    def is_open(self) -> bool:
        """Whether code is open. A fence that starts the answer is exempt.

        Small models put a real call in a fence, which is then all that they say.
        """
        in_span = quote_before(self._end, len(self._end)) == "`"
        return in_span or (self._in_fence and not self._fence_is_first)


class ToolCallParser:
    """Splits an answer into text and calls. Whatever is not a valid call stays text.

    With `previews`, a long call's arguments are also streamed while the model writes them.
    """

    def __init__(
        self, tools: KnownTools, syntax: CallSyntax = TAGGED, previews: bool = False
    ) -> None:
        self._tools, self._syntax, self._previews = tools, syntax, previews
        self._unmarked_names = [name for name in tools.offered if name not in tools.strict]
        self._openers = syntax.openers + [XML_FUNCTION_OPENER] * (syntax == XML)
        self._space, self._code = TrailingSpace(), _MarkdownCode()
        self._held = ""  # text that may be the start of a marker, or of an escape
        self._seen_text = self._in_string = self.called = False
        self._body: list[str] | None = None  # the text since an opener, or None outside a call
        self._opener = ""  # as the model wrote it
        self._prefix = ""  # the start of the body, without white space
        self._body_syntax: CallSyntax | None = None  # known once the prefix has shown it
        self._preview = CallPreview(syntax, tools)

    def push(self, text: str) -> list[Part]:
        text, self._held = self._held + text, ""
        found: list[Part] = []
        while text:
            if self._body is None:
                text = self._read_text(text, found)
            elif self._body_syntax is None:
                text = self._read_prefix(self._body, text, found)
            else:
                text = self._read_body(self._body, self._body_syntax, text, found)
        return [part for part in found if part]

    def finish(self, cut: bool = False) -> list[Part]:
        """Returns the remaining parts. A call or marker that a limit has `cut` off is dropped."""
        found: list[Part] = []
        if self._body is not None and self._body_syntax is None and not (cut and self._opener):
            return found + self.push(self._as_text(self._body, found)) + self.finish(cut)
        if self._body is not None:  # models often stop without the last closing tag
            found = self._end_body("".join(self._body), self._held, cut)
        elif self._held:
            found = [] if cut else [self._space.take() + self._held]
        else:
            found = [] if self.called else [self._space.take()]
        return [part for part in found if part]

    def _emit_text(self, text: str, found: list[Part]) -> None:
        self._code.feed(text)
        found.append(self._space.hold(text))

    def _read_text(self, text: str, found: list[Part]) -> str:
        """Reads text up to the next opener. Each `_read_` method returns the unread rest."""
        starts = {opener: at for opener in self._openers if (at := text.find(opener)) >= 0}
        if not self._seen_text and (words := text.lstrip()):
            self._seen_text, starts = True, {"": len(text) - len(words)}
        if not starts:
            self._emit_text(self._hold_partial_marker(text, *self._openers), found)
            return ""
        opener = min(starts, key=starts.__getitem__)
        self._emit_text(text[: starts[opener]], found)
        rest = text[starts[opener] :]
        if self._code.is_open:
            self._emit_text(opener, found)
            return rest.removeprefix(opener)
        self._opener = "" if opener == XML_FUNCTION_OPENER else opener
        self._body, self._prefix, self._body_syntax, self._in_string = [], "", None, False
        return rest.removeprefix(self._opener)

    def _read_prefix(self, pieces: list[str], text: str, found: list[Part]) -> str:
        """Reads a body's start until it shows the call's syntax, or that it is not a call."""
        self._prefix += "".join(text.split())[:MAX_PREFIX_LENGTH]
        if self._opener:
            verdict = call_prefixes.match_marked_prefix(self._prefix, self._syntax)
        else:
            verdict = call_prefixes.match_unmarked_prefix(
                self._prefix, self._syntax, self._unmarked_names
            )
        pieces.append(text)
        if isinstance(verdict, bool):
            return "" if verdict else self._as_text(pieces, found)
        self._body, self._body_syntax = [], verdict
        self._preview = CallPreview(verdict, self._tools)
        return "".join(pieces)

    def _as_text(self, pieces: list[str], found: list[Part]) -> str:
        """Gives up on a body that is not a call. Returns it to be reread: it may hold an opener."""
        text, self._body = "".join(pieces), None
        passed = (
            XML_FUNCTION_OPENER if not self._opener and text.startswith(XML_FUNCTION_OPENER) else ""
        )
        self._emit_text(self._opener + passed, found)
        return text.removeprefix(passed)

    def _read_body(
        self, pieces: list[str], syntax: CallSyntax, text: str, found: list[Part]
    ) -> str:
        """Reads a call's body up to its closer or the next opener, except inside a JSON string."""
        ends, at = [marker for marker in (syntax.closer, *syntax.openers) if marker], 0
        delimiters = re.compile("|".join([*'"' * syntax.is_json, *map(re.escape, ends)]))
        while delimiter := (_IN_A_STRING if self._in_string else delimiters).search(text, at):
            at, body = delimiter.end(), text[: delimiter.start()]
            if delimiter[0] in ends and self._may_end(pieces, syntax, body):
                closer = delimiter[0] * (delimiter[0] == syntax.closer)
                found += self._end_body("".join(pieces) + body, closer, False)
                return text[len(body) + len(closer) :]
            if delimiter[0] == "\\":
                self._held = delimiter[0]
            self._in_string ^= delimiter[0] == '"'
        rest = text[: len(text) - len(self._held)]
        pieces.append(rest if self._in_string else self._hold_partial_marker(rest, *ends))
        if self._previews and not self._needs_closer(syntax):
            found += self._preview.grow(pieces, len(pieces[-1]))
        return ""

    def _may_end(self, pieces: list[str], syntax: CallSyntax, latest: str) -> bool:
        """Whether a marker here ends the body. XML has no quotes, so a closing tag must precede."""
        if syntax.notation != "xml":
            return True
        before = "".join([*pieces[-_LOOK_BACK:], latest[-_LOOK_BACK:]]).rstrip()
        return before.endswith(("</function>", "</parameter>"))

    def _needs_closer(self, syntax: CallSyntax) -> bool:
        """Whether the body needs a closer to be a call: JSON with neither tag is an answer."""
        return syntax == TAGGED and not self._opener

    def _hold_partial_marker(self, text: str, *markers: str) -> str:
        end = partial_marker_start(text, markers)
        self._held = text[end:]
        return text[:end]

    def _end_body(self, body: str, ending: str, cut: bool) -> list[Part]:
        """Parses a finished body. Returns its calls, or its text if it is not a call."""
        syntax, tools, after = self._body_syntax or self._syntax, self._tools, ""
        is_closed = bool(ending) and ending == syntax.closer
        if syntax == XML and not (self._opener or is_closed or cut) and "</function>" in body:
            body, end, after = body.rpartition("</function>")
            body += end
        if is_closed:
            calls = read_closed_body(body, syntax, tools)
        else:
            calls = None if self._needs_closer(syntax) else read_calls(body, syntax, tools, cut)
        if cut and calls == [] and not syntax.opener:
            calls = calls if call_prefixes.is_truncated_bare_call(body, tools.offered) else None
        self._body, self._held, space = None, "", self._space.take()
        if calls is None:
            self._code.feed(text := self._opener + body + after + ending)
            return [space + text]
        self.called = True
        return [*self._preview.finish(calls), after.rstrip()]


class ReasoningCallParser:
    """Finds tool calls in reasoning. They count only if the reasoning is never closed.

    So from the first call on, the reasoning is held back until it is known how it ends.
    """

    def __init__(self, tools: KnownTools, syntax: CallSyntax) -> None:
        self._parser = ToolCallParser(tools, syntax)
        self._reasoning: list[str] = []
        self._shown = 0
        self._held: list[Part] = []

    def push(self, text: str) -> list[Part]:
        self._reasoning.append(text)
        parts = self._parser.push(text)
        if self._parser.called:
            self._held += parts
            return []
        self._shown += sum(len(part) for part in parts if isinstance(part, str))
        return parts

    def close(self) -> list[Part]:
        """Releases the held reasoning as text: the model was only considering the calls in it."""
        rest = "".join(self._reasoning)[self._shown :]
        return [rest] if rest else []

    def finish(self, cut: bool) -> list[Part]:
        """Ends reasoning that was never closed, so the calls held back count as calls."""
        return self._held + self._parser.finish(cut)
