"""Writes one answer as OpenAI's API has it: a piece for each token, and the whole at the end."""

import codecs
import secrets
from collections.abc import Callable, Collection
from typing import Any, Protocol, TypeAlias

from forerun.chat.answer_format import AnswerFormat
from forerun.chat.reasoning import ReasoningParser
from forerun.chat.tool_parser import ToolCall, ToolCallParser
from forerun.engine.request import Request
from forerun.engine.results import Chunk, TokenLogprob

Json: TypeAlias = dict[str, Any]
Spelling: TypeAlias = Callable[[int], bytes]

_LOWEST_LOGPROB = -9999.0


class Choice(Protocol):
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


class ChatChoice:
    def __init__(
        self, request: Request, spelling: Spelling, tools: Collection[str], style: AnswerFormat
    ) -> None:
        self.request = request
        self.completion_tokens = 0
        self._spelling = spelling
        self._thoughts = ReasoningParser(style.thinking)
        self._splitter = ToolCallParser(tools, style.syntax) if tools else None
        self._several_calls = style.several_calls
        self._markers = {id: marker for marker, id in style.marker_ids.items()}
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []
        self._reason: str | None = None

    def pieces(self, chunk: Chunk) -> list[Json]:
        self.completion_tokens += 1
        deltas = self._deltas(chunk)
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
            reason = chunk.completion.finish_reason
            self._reason = "tool_calls" if self._calls and reason == "stop" else reason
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

    def _deltas(self, chunk: Chunk) -> list[Json]:
        # A marker that is a control token is left out of the engine's text.
        marker, last = self._markers.get(chunk.token_id, ""), chunk.completion is not None
        thought, text = self._thoughts.push(chunk.text.removesuffix(marker) + marker, last)
        parts: list[str | ToolCall] = [text] if text else []
        if self._splitter:
            parts = self._splitter.push(text) + (self._splitter.finish() if last else [])
        self._reasoning += [thought] if thought else []
        deltas = [{"reasoning_content": thought}] if thought else []
        return deltas + [delta for part in parts if (delta := self._delta(part))]

    def _delta(self, part: str | ToolCall) -> Json | None:
        if isinstance(part, str):
            self._text.append(part)
            return {"content": part}
        if self._calls and not self._several_calls:
            return None
        call = {
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": part._asdict(),
        }
        self._calls.append(call)
        return {"tool_calls": [{"index": len(self._calls) - 1, **call}]}

    def _entry(self, entry: TokenLogprob) -> Json:
        spelling = self._spelling(entry.token_id)
        logprob = max(entry.logprob, _LOWEST_LOGPROB)
        return {"token": _shown(spelling), "logprob": logprob, "bytes": list(spelling)}


class TextChoice:
    """With `only_echo`, the one token that the engine has to make is left out."""

    def __init__(
        self, request: Request, spelling: Spelling, prompt: str, echo: bool, only_echo: bool
    ) -> None:
        self.request = request
        self.completion_tokens = 0
        self._spelling = spelling
        self._prompt = prompt
        self._echo, self._only_echo = echo, only_echo
        self._offset = 0 if echo else len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pieces: list[Json] = []

    def pieces(self, chunk: Chunk) -> list[Json]:
        text, rows = "", []
        if self._echo and not self._pieces:
            text = self._prompt
            if chunk.logprob:
                rows = [self._row(self.request.sequence.tokens[0], None)]
                rows += [self._row(one.token_id, one) for one in self.request.prompt_logprobs]
        if not self._only_echo:
            self.completion_tokens += 1
            text += chunk.text
            rows += [self._row(chunk.token_id, chunk.logprob)] if chunk.logprob else []
        reason = chunk.completion and chunk.completion.finish_reason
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
