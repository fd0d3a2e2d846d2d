"""Shows a long call's arguments while the model is still writing them."""

import re

from forerun.chat.answers.events import CallDelta, ToolCall
from forerun.chat.tools.call_reader import KnownTools, read_calls
from forerun.chat.tools.call_syntax import CallSyntax
from forerun.chat.tools.notations import GEMMA_QUOTE
from forerun.kv.prefix_cache import common_length

# A shorter call waits until it is known to be sound, since a stream can take nothing back.
_SHORTEST = 128
# The block is read again after so many more characters, or such a share, to keep the cost linear.
_STEP, _STEP_SHARE = 16, 1 / 256

_STRING = r"(?P<{0}>{1})(?:[^{1}\\]|\\.)*+(?:(?P<{0}_end>{1})|\\?\Z)"
_JSON_STRING = _STRING.format("double", '"')
_STRINGS = {
    "gemma": r'(?P<token><\|"\|>).*?(?:(?P<token_end><\|"\|>)|\Z)|' + _JSON_STRING,
    "python": _STRING.format("single", "'") + "|" + _JSON_STRING,
}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_HALF_AN_ESCAPE = re.compile(r"(\\(\\|[uUx][0-9a-fA-F]{0,8})?)+\Z|<\|?\"?\|?\Z")
_HALF_A_TAG = re.compile(r"\s*(</parameter>\s*)?(<[^<>]*)?\Z")
_TAIL = 200


class CallPreview:
    """Follows one block. It closes what is open, reads that, and shows what two readings share."""

    def __init__(self, syntax: CallSyntax, tools: KnownTools) -> None:
        self._syntax, self._tools = syntax, tools
        self._size, self._due = 0, _SHORTEST
        self._whole = 0  # calls that have been given in full
        self._last: ToolCall | None = None  # the latest reading of the call after those
        self._sent = ""

    def grow(self, block: list[str], added: int) -> list[CallDelta | ToolCall]:
        self._size += added
        if self._size < self._due:
            return []
        self._due = self._size + max(_STEP, int(self._size * _STEP_SHARE))
        calls = read_calls(self._closed("".join(block)), self._syntax, self._tools) or []
        if len(calls) <= self._whole:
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
        """Of the block's whole calls, those that have not been given yet."""
        if not (new := calls[self._whole :]):
            return []
        sent = len(self._sent) * new[0].arguments.startswith(self._sent)
        self._whole, self._last, self._sent = len(calls), None, ""
        return [ToolCall(new[0].name, new[0].arguments, sent), *new[1:]]

    def _closed(self, body: str) -> str:
        if self._syntax.notation != "xml":
            return _with_closers(body, self._syntax.notation)
        body = body[:-_TAIL] + _HALF_A_TAG.sub("", body[-_TAIL:], count=1)
        before, _, parameter = body.rpartition("<parameter=")
        key, _, value = parameter.partition(">")
        name = before.rpartition("<function=")[2].partition(">")[0].strip()
        is_text = "string" in self._tools.offered.get(name, {}).get(key.strip(), ())
        if not is_text and value.lstrip().startswith(("[", "{", '"')):
            body = body.removesuffix(value) + _with_closers(value, "python")
        return f"{body}\n</parameter>\n</function>"


def _with_closers(text: str, notation: str) -> str:
    """Cut back to within a string or to the last whole value, with all that is open closed."""
    opened: list[str] = []
    end, closing = 0, ""
    strings = _STRINGS.get(notation, _JSON_STRING)
    for part in re.finditer(strings + r"|[][{}(),]", text, re.DOTALL):
        if part.lastgroup and not part.lastgroup.endswith("_end"):
            whole = text[:-_TAIL] + _HALF_AN_ESCAPE.sub("", text[-_TAIL:])
            quote = GEMMA_QUOTE if part.lastgroup == "token" else part[0][0]
            return whole + quote + "".join(reversed(opened))
        if part[0] in _CLOSERS:
            opened.append(_CLOSERS[part[0]])
        elif not part.lastgroup:
            del opened[len(opened) - (part[0] != ",") :]
            end, closing = part.start() + (part[0] != ","), "".join(reversed(opened[-_TAIL:]))
    return text[:end] + closing
