"""Writes one answer as OpenAI's API has it: a piece for each token, and the whole at the end."""

import codecs
import secrets
from collections.abc import Callable
from typing import Protocol, TypeAlias

from forerun.chat.events import End, Event, ReasoningDelta, TextDelta, ToolCall
from forerun.chat.query import Choice
from forerun.engine.request import Request
from forerun.engine.results import Chunk, TokenLogprob
from forerun.server.exchange import Json

Spelling: TypeAlias = Callable[[int], bytes]

_LOWEST_LOGPROB = -9999.0


class ChoiceWriter(Protocol):
    """Turns one answer's chunks into a choice of the reply."""

    request: Request
    completion_tokens: int

    def pieces(self, chunk: Chunk) -> list[Json]:
        """What a stream sends for this token."""

    def whole(self) -> Json: ...


def _shown(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class ChatWriter:
    """Writes a chat completion's choice."""

    def __init__(self, choice: Choice, spelling: Spelling) -> None:
        self.request, self._parser = choice
        self.completion_tokens = 0
        self._spelling = spelling
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []
        self._reason: str | None = None

    def pieces(self, chunk: Chunk) -> list[Json]:
        self.completion_tokens += 1
        deltas = [delta for event in self._parser.push(chunk) if (delta := self._take(event))]
        if self.completion_tokens == 1:
            deltas.insert(0, {"role": "assistant", "content": ""})
        if not deltas:
            deltas.append({"content": ""})
        pieces = [{"delta": delta, "logprobs": None, "finish_reason": None} for delta in deltas]
        if chunk.logprob:
            top = [self._entry(other) for other in chunk.logprob.top]
            self._logprobs.append(self._entry(chunk.logprob) | {"top_logprobs": top})
            pieces[-1]["logprobs"] = {"content": self._logprobs[-1:]}
        if chunk.completion:
            last: Json = {"delta": {}, "logprobs": None, "finish_reason": self._reason}
            return [*pieces, last]
        return pieces

    def whole(self) -> Json:
        text = "".join(self._text)
        message: Json = {"role": "assistant", "content": text}
        if self._reasoning:
            message["reasoning_content"] = "".join(self._reasoning)
        if self._calls:
            message |= {"content": text or None, "tool_calls": self._calls}
        logprobs = {"content": self._logprobs} if self._logprobs else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self._reason}

    def _take(self, event: Event) -> Json | None:
        """Notes an event for the whole message, and returns its delta."""
        match event:
            case TextDelta(text):
                self._text.append(text)
                return {"content": text}
            case ReasoningDelta(text):
                self._reasoning.append(text)
                return {"reasoning_content": text}
            case ToolCall(name, arguments):
                call = {
                    "id": f"call_{secrets.token_hex(12)}",
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                }
                self._calls.append(call)
                return {"tool_calls": [{"index": len(self._calls) - 1, **call}]}
            case End(reason):
                self._reason = reason
                return None

    def _entry(self, entry: TokenLogprob) -> Json:
        spelling = self._spelling(entry.token_id)
        logprob = max(entry.logprob, _LOWEST_LOGPROB)
        return {"token": _shown(spelling), "logprob": logprob, "bytes": list(spelling)}


class TextWriter:
    """Writes a text completion's choice.

    With `only_echo`, the one token that the engine has to make is left out.
    """

    def __init__(
        self, choice: Choice, spelling: Spelling, prompt: str, echo: bool, only_echo: bool
    ) -> None:
        self.request, self._parser = choice
        self.completion_tokens = 0
        self._spelling = spelling
        self._prompt = prompt
        self._echo, self._only_echo = echo, only_echo
        self._offset = 0 if echo else len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pieces: list[Json] = []

    def pieces(self, chunk: Chunk) -> list[Json]:
        text, rows, events = "", [], self._parser.push(chunk)
        if self._echo and not self._pieces:
            text = self._prompt
            if chunk.logprob:
                rows = [self._row(self.request.sequence.tokens[0], None)]
                rows += [self._row(one.token_id, one) for one in self.request.prompt_logprobs]
        if not self._only_echo:
            self.completion_tokens += 1
            text += "".join(event.text for event in events if isinstance(event, TextDelta))
            rows += [self._row(chunk.token_id, chunk.logprob)] if chunk.logprob else []
        reason = next((event.reason for event in events if isinstance(event, End)), None)
        self._pieces.append(
            {
                "text": text,
                "logprobs": {key: [row[key] for row in rows] for key in rows[0]} if rows else None,
                "finish_reason": "length" if self._only_echo else reason,
            }
        )
        return self._pieces[-1:]

    def whole(self) -> Json:
        pieces = self._pieces
        logprobs = {
            key: [value for piece in pieces for value in piece["logprobs"][key]]
            for key in pieces[0]["logprobs"] or ()
        }
        text = "".join(piece["text"] for piece in pieces)
        return pieces[-1] | {"text": text, "logprobs": logprobs or None}

    def _row(self, token: int, entry: TokenLogprob | None) -> Json:
        spelling, offset = self._spelling(token), self._offset
        self._offset += len(self._decoder.decode(spelling))
        top: dict[str, float] = {}
        for other in (*entry.top, entry) if entry else ():
            shown = _shown(self._spelling(other.token_id))
            top.setdefault(shown, max(other.logprob, _LOWEST_LOGPROB))
        return {
            "tokens": _shown(spelling),
            "token_logprobs": max(entry.logprob, _LOWEST_LOGPROB) if entry else None,
            "top_logprobs": top or None,
            "text_offset": offset,
        }
