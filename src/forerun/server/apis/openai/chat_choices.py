"""Writes a chat completion's choice."""

import secrets
from collections.abc import Collection
from typing import ClassVar

from forerun.chat.answers.events import CallDelta, End, Event, ReasoningDelta, TextDelta, ToolCall
from forerun.chat.query import Choice
from forerun.engine.results import Chunk, TokenLogprob
from forerun.server.apis.custom_tools import custom_input
from forerun.server.apis.openai.choices import MIN_LOGPROB, Spelling, token_text
from forerun.server.apis.wire_format import Json

# Clients read one name or the other.
_REASONING_FIELDS = ("reasoning", "reasoning_content")


class ChatWriter:
    """The `ChoiceWriter` for a chat message, with its reasoning and tool calls."""

    empty_piece: ClassVar[Json] = {"delta": {}}

    def __init__(
        self,
        choice: Choice,
        spelling: Spelling,
        streams: bool,
        shows_reasoning: bool,
        custom: Collection[str],
    ) -> None:
        self._custom = custom  # the tools that take free text
        self.request, self._parser = choice
        self.completion_tokens = 0
        self._spelling, self._streams, self._shows_reasoning = spelling, streams, shows_reasoning
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []
        self._reason: str | None = None

    def pieces(self, chunk: Chunk) -> list[Json]:
        self.completion_tokens += 1
        deltas = [delta for event in self._parser.push(chunk) if (delta := self._record(event))]
        if self.completion_tokens == 1:
            deltas.insert(0, {"role": "assistant", "content": ""})
        if not deltas:
            deltas.append({"content": ""})
        pieces = [{"delta": delta, "logprobs": None, "finish_reason": None} for delta in deltas]
        if chunk.logprob:
            entries = [logprob_entry(chunk.logprob, self._spelling)]
            self._logprobs += [] if self._streams else entries
            pieces[-1]["logprobs"] = {"content": entries}
        if chunk.completion:
            last: Json = {"delta": {}, "logprobs": None, "finish_reason": self._reason}
            return [*pieces, last]
        return pieces

    def whole(self) -> Json:
        text = "".join(self._text)
        message: Json = {"role": "assistant", "content": text}
        if self._reasoning:
            message |= dict.fromkeys(_REASONING_FIELDS, "".join(self._reasoning))
        if self._calls:
            message |= {"content": text or None, "tool_calls": self._calls}
        logprobs = {"content": self._logprobs} if self._logprobs else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self._reason}

    def _record(self, event: Event) -> Json | None:
        """Records an event for the whole message, and returns its stream delta, if any."""
        match event:
            case TextDelta(text):
                self._text.append(text)
                return {"content": text}
            case ReasoningDelta(text):
                if not self._shows_reasoning:
                    return None
                self._reasoning.append(text)
                return dict.fromkeys(_REASONING_FIELDS, text)
            case CallDelta(name, text, is_first):
                return self._add_call(name, text, is_first) if name not in self._custom else None
            case ToolCall(name, arguments, sent):
                sent *= name not in self._custom
                return self._add_call(name, arguments[sent:], not sent)
            case End(reason):
                self._reason = reason
                return None

    def _add_call(self, name: str, arguments: str, is_first: bool) -> Json:
        call: Json = {"function": {"arguments": arguments}}
        if is_first:
            kind, given = "function", {"arguments": arguments}
            if name in self._custom:
                kind, given = "custom", {"input": custom_input(arguments)}
            call = {
                "id": f"call_{secrets.token_hex(12)}",
                "type": kind,
                kind: {"name": name, **given},
            }
            self._calls.append(call)
        return {"tool_calls": [{"index": len(self._calls) - 1, **call}]}


def logprob_entry(logprob: TokenLogprob, spelling: Spelling) -> Json:
    def entry(token: TokenLogprob) -> Json:
        spelt, value = spelling(token.token_id), max(token.logprob, MIN_LOGPROB)
        return {"token": token_text(spelt), "logprob": value, "bytes": list(spelt)}

    return entry(logprob) | {"top_logprobs": list(map(entry, logprob.top))}
