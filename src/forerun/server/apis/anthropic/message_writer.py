"""Writes an answer as Anthropic's message, or as the events that build one."""

import json
import secrets
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Choice
from forerun.engine.request import PromptProgress
from forerun.engine.results import Chunk
from forerun.server.apis.anthropic.message_errors import stream_error
from forerun.server.apis.api_errors import ApiError
from forerun.server.apis.blocks import Block, Blocks, Step
from forerun.server.apis.exchange import Exchange, Json
from forerun.server.http.event_stream import named_event

# Clients drop a thought that has none. It proves nothing, and is never checked.
_SIGNATURE = "unsigned"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def model_info(card: Json) -> Json:
    """What Anthropic's list of models has beyond OpenAI's."""
    return {
        "type": "model",
        "display_name": card["id"],
        "created_at": datetime.fromtimestamp(card["created"], UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": card["max_model_len"],
    }


class MessageWriter(Exchange):
    def __init__(
        self,
        model: str,
        max_tokens: int | None,
        omits_thoughts: bool,
        _chat: ChatProcessor,
        choices: Sequence[Choice],
    ) -> None:
        self._model, self._max_tokens, self._omits_thoughts = model, max_tokens, omits_thoughts
        self._answer, self._id = Blocks(choices[0]), secrets.token_hex(12)

    def stream_start(self) -> bytes:
        return named_event({"type": "message_start", "message": self._message()})

    def keep_alive(self) -> bytes:
        return named_event({"type": "ping"})

    def progress(self, index: int, progress: PromptProgress) -> bytes:
        return named_event({"type": "ping", "prompt_progress": progress._asdict()})

    def push(self, index: int, chunk: Chunk) -> bytes:
        if self._max_tokens == 0:  # the engine's one token is left out
            self._answer.reason = "length"
            return b""
        steps = self._answer.push(chunk)
        return b"".join(named_event(event) for step in steps for event in self._events(step))

    def stream_end(self) -> bytes:
        end = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return named_event(end) + named_event({"type": "message_stop"})

    def stream_error(self, error: ApiError) -> bytes:
        return stream_error(error)

    def whole(self) -> Iterator[bytes]:
        yield json.dumps(self._message()).encode()

    def _events(self, step: Step) -> Iterator[Json]:
        action, block, piece = step
        place, thinks = {"index": block.index}, block.kind == "reasoning"
        if action == "open":
            yield {"type": "content_block_start", **place, "content_block": self._content(block)}
        elif action == "close":
            if thinks:
                delta = {"type": "signature_delta", "signature": _SIGNATURE}
                yield {"type": "content_block_delta", **place, "delta": delta}
            yield {"type": "content_block_stop", **place}
        elif not (thinks and self._omits_thoughts):
            kind, field = _DELTAS[block.kind]
            yield {"type": "content_block_delta", **place, "delta": {"type": kind, field: piece}}

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            thought = "" if self._omits_thoughts else block.text
            return {
                "type": "thinking",
                "thinking": thought,
                "signature": _SIGNATURE * bool(block.pieces),
            }
        id, arguments = f"toolu_{self._id}{block.index}", json.loads(block.text or "{}")
        return {"type": "tool_use", "id": id, "name": block.name, "input": arguments}

    def _message(self) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(map(self._content, self._answer.blocks)),
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        answer, reason = self._answer, None
        stop = answer.request.stop_string if answer.reason == "stop" else None
        if answer.reason == "length":
            at_limit = answer.tokens == self._max_tokens
            reason = "max_tokens" if at_limit else "model_context_window_exceeded"
        elif answer.reason:
            reason = "tool_use" if answer.reason == "tool_calls" else "end_turn"
        return {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """Here `input_tokens` leaves out those that were cached."""
        stats = self._answer.request.stats
        return {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": stats.cached_tokens,
            "output_tokens": self._answer.tokens,
            "output_tokens_details": {"thinking_tokens": self._answer.reasoning_tokens},
        }
