"""Streams a long call's arguments while the model is still writing them."""

import re

from forerun.chat.answers.events import CallDelta, ToolCall
from forerun.chat.tools.call_reader import KnownTools, read_calls
from forerun.chat.tools.call_syntax import CallSyntax
from forerun.chat.tools.notations import GEMMA_QUOTE
from forerun.kv.prefix_cache import common_length

# In characters. A shorter call waits until it is known to be valid: a stream can take nothing back.
_MIN_PREVIEW_LENGTH = 128
# The body is parsed again once it has grown by the larger of these, to keep the cost linear.
_MIN_REPARSE_STEP = 16  # characters
_REPARSE_FRACTION = 1 / 256  # of the body's length

_STRING = r"(?P<{0}>{1})(?:[^{1}\\]|\\.)*+(?:(?P<{0}_end>{1})|\\?\Z)"
_JSON_STRING = _STRING.format("double", '"')
_STRINGS = {
    "gemma": r'(?P<token><\|"\|>).*?(?:(?P<token_end><\|"\|>)|\Z)|' + _JSON_STRING,
    "python": _STRING.format("single", "'") + "|" + _JSON_STRING,
}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_PARTIAL_ESCAPE = re.compile(r"(\\(\\|[uUx][0-9a-fA-F]{0,8})?)+\Z|<\|?\"?\|?\Z")
_PARTIAL_TAG = re.compile(r"\s*(</parameter>\s*)?(<[^<>]*)?\Z")
_TAIL = 200  # the last characters searched for a partial tag or escape; also caps brackets closed


class CallPreview:
    """Streams the arguments in one call body as it grows.

    Each step closes the open strings and brackets, parses the result, and sends the prefix that it
    shares with the previous parse.
    """

    def __init__(self, syntax: CallSyntax, tools: KnownTools) -> None:
        self._syntax, self._tools = syntax, tools
        self._size, self._next_parse_size = 0, _MIN_PREVIEW_LENGTH
        self._calls_sent = 0  # calls that have been returned in full
        self._last: ToolCall | None = None  # the latest parse of the call in progress
        self._sent = ""

    def grow(self, pieces: list[str], added: int) -> list[CallDelta | ToolCall]:
        self._size += added
        if self._size < self._next_parse_size:
            return []
        self._next_parse_size = self._size + max(
            _MIN_REPARSE_STEP, int(self._size * _REPARSE_FRACTION)
        )
        calls = read_calls(self._closed("".join(pieces)), self._syntax, self._tools) or []
        if len(calls) <= self._calls_sent:
            return []
        events: list[CallDelta | ToolCall] = [*self.finish(calls[:-1])]
        earlier, self._last = self._last, calls[-1]
        if earlier:
            known, latest = len(self._sent), self._last.arguments
            end = known + common_length(earlier.arguments[known:], latest[known:])
            shared = latest[:end].rstrip('"]}')
            if shared.startswith(self._sent) and (text := shared[len(self._sent) :]):
                events.append(CallDelta(self._last.name, text, not self._sent))
                self._sent = shared
        return events

    def finish(self, calls: list[ToolCall]) -> list[ToolCall]:
        """Returns those of the body's complete calls that have not been returned yet."""
        if not (new := calls[self._calls_sent :]):
            return []
        sent = len(self._sent) * new[0].arguments.startswith(self._sent)
        self._calls_sent, self._last, self._sent = len(calls), None, ""
        return [ToolCall(new[0].name, new[0].arguments, sent), *new[1:]]

    def _closed(self, body: str) -> str:
        if self._syntax.notation != "xml":
            return _with_closers(body, self._syntax.notation)
        body = body[:-_TAIL] + _PARTIAL_TAG.sub("", body[-_TAIL:], count=1)
        before, _, parameter = body.rpartition("<parameter=")
        key, _, value = parameter.partition(">")
        name = before.rpartition("<function=")[2].partition(">")[0].strip()
        is_text = "string" in self._tools.offered.get(name, {}).get(key.strip(), ())
        if not is_text and value.lstrip().startswith(("[", "{", '"')):
            body = body.removesuffix(value) + _with_closers(value, "python")
        return f"{body}\n</parameter>\n</function>"


def _with_closers(text: str, notation: str) -> str:
    """Closes the open string and brackets. Outside a string, first cuts back to a whole value."""
    opened: list[str] = []
    end, closing = 0, ""
    strings = _STRINGS.get(notation, _JSON_STRING)
    for part in re.finditer(strings + r"|[][{}(),]", text, re.DOTALL):
        if part.lastgroup and not part.lastgroup.endswith("_end"):
            whole = text[:-_TAIL] + _PARTIAL_ESCAPE.sub("", text[-_TAIL:])
            quote = GEMMA_QUOTE if part.lastgroup == "token" else part[0][0]
            return whole + quote + "".join(reversed(opened))
        if part[0] in _CLOSERS:
            opened.append(_CLOSERS[part[0]])
        elif not part.lastgroup:
            del opened[len(opened) - (part[0] != ",") :]
            end, closing = part.start() + (part[0] != ","), "".join(reversed(opened[-_TAIL:]))
    return text[:end] + closing
