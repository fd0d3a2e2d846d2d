"""Writes the replies of `/api/chat` and `/api/generate`: lines of JSON, or one object."""

import json
import secrets
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from forerun.chat.answers.events import End, ReasoningDelta, TextDelta, ToolCall
from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Choice
from forerun.engine.results import Chunk
from forerun.server.apis.api_errors import ApiError
from forerun.server.apis.openai.chat_choices import logprob_entry
from forerun.server.apis.wire_format import Json, ReplyWriter


def ollama_error(error: ApiError) -> Json:
    return {"error": str(error)}


def stream_error(error: ApiError) -> bytes:
    return _line(ollama_error(error))


def empty_reply(model: str, is_chat: bool) -> Json:
    text = {"message": {"role": "assistant", "content": ""}} if is_chat else {"response": ""}
    return {"model": model, "created_at": datetime.now(UTC).isoformat(), **text, "done": False}


class OllamaWriter(ReplyWriter):
    """Gathers an answer's parts, until a stream takes them or the answer is whole."""

    def __init__(
        self,
        model: str,
        is_chat: bool,
        streams: bool,
        chat: ChatProcessor,
        choices: Sequence[Choice],
    ) -> None:
        self._model, self._is_chat, self._streams = model, is_chat, streams
        self._spelling = chat.structure.spelling
        self._request, self._parser = choices[0]
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []
        self._call_count, self._reason = 0, "stop"

    def keep_alive(self) -> bytes:
        """Ollama's clients take no blank line."""
        return _line(empty_reply(self._model, self._is_chat))

    def push(self, index: int, chunk: Chunk) -> bytes:
        for event in self._parser.push(chunk):
            match event:
                case TextDelta(text):
                    self._text.append(text)
                case ReasoningDelta(text):
                    self._thinking.append(text)
                case ToolCall(name, arguments):
                    function = {"index": self._call_count, "name": name}
                    function["arguments"] = json.loads(arguments)
                    self._calls.append({"id": f"call_{secrets.token_hex(4)}", "function": function})
                    self._call_count += 1
                case End("length"):
                    self._reason = "length"
        if chunk.logprob:
            self._logprobs.append(logprob_entry(chunk.logprob, self._spelling))
        has_news = self._text or self._thinking or self._calls
        return _line(self._take()) if self._streams and has_news else b""

    def stream_end(self) -> bytes:
        stats = self._request.stats
        prefill, decode = (round(1e9 * s) for s in (stats.prefill_seconds, stats.decode_seconds))
        return _line(
            self._take()
            | {
                "done": True,
                "done_reason": self._reason,
                "total_duration": prefill + decode,
                "load_duration": 0,
                "prompt_eval_count": stats.prompt_tokens,
                "prompt_eval_duration": prefill,
                "eval_count": stats.completion_tokens,
                "eval_duration": max(decode, 1),  # clients divide by it
            }
        )

    def stream_error(self, error: ApiError) -> bytes:
        return stream_error(error)

    def whole(self) -> Iterator[bytes]:
        yield self.stream_end()

    def _take(self) -> Json:
        reply = empty_reply(self._model, self._is_chat)
        holder, name = (reply["message"], "content") if self._is_chat else (reply, "response")
        parts = {name: "".join(self._text), "thinking": "".join(self._thinking)}
        holder |= {k: v for k, v in {**parts, "tool_calls": self._calls}.items() if v}
        reply |= {"logprobs": self._logprobs} if self._logprobs else {}
        self._text, self._thinking, self._calls, self._logprobs = [], [], [], []
        return reply


def _line(content: Json) -> bytes:
    return f"{json.dumps(content)}\n".encode()
