"""Writes an answer as a Messages API message, or as the stream events that build one."""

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
from forerun.server.apis.content_blocks import AnswerBlock, AnswerBlocks, BlockChange
from forerun.server.apis.wire_format import Json, ReplyWriter
from forerun.server.http.event_stream import named_event

# Clients drop a thinking block that has no signature. This placeholder is never checked.
_SIGNATURE = "unsigned"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def model_info(card: Json) -> Json:
    """Returns the fields that Anthropic's model list has beyond OpenAI's."""
    return {
        "type": "model",
        "display_name": card["id"],
        "created_at": datetime.fromtimestamp(card["created"], UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": card["max_model_len"],
    }


class MessageWriter(ReplyWriter):
    def __init__(
        self,
        model: str,
        max_tokens: int | None,
        omits_reasoning: bool,
        _chat: ChatProcessor,
        choices: Sequence[Choice],
    ) -> None:
        self._model, self._max_tokens, self._omits_reasoning = model, max_tokens, omits_reasoning
        self._answer, self._id = AnswerBlocks(choices[0]), secrets.token_hex(12)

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
        changes = self._answer.push(chunk)
        return b"".join(named_event(event) for change in changes for event in self._events(change))

    def stream_end(self) -> bytes:
        end = {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()}
        return named_event(end) + named_event({"type": "message_stop"})

    def stream_error(self, error: ApiError) -> bytes:
        return stream_error(error)

    def whole(self) -> Iterator[bytes]:
        yield json.dumps(self._message()).encode()

    def _events(self, change: BlockChange) -> Iterator[Json]:
        action, block, piece = change
        block_index, is_reasoning = {"index": block.index}, block.kind == "reasoning"
        if action == "open":
            yield {
                "type": "content_block_start",
                **block_index,
                "content_block": self._content(block),
            }
        elif action == "close":
            if is_reasoning:
                delta = {"type": "signature_delta", "signature": _SIGNATURE}
                yield {"type": "content_block_delta", **block_index, "delta": delta}
            yield {"type": "content_block_stop", **block_index}
        elif not (is_reasoning and self._omits_reasoning):
            kind, field = _DELTAS[block.kind]
            yield {
                "type": "content_block_delta",
                **block_index,
                "delta": {"type": kind, field: piece},
            }

    def _content(self, block: AnswerBlock) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            reasoning = "" if self._omits_reasoning else block.text
            return {
                "type": "thinking",
                "thinking": reasoning,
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
            **self._stop_fields(),
            "usage": self._usage(),
        }

    def _stop_fields(self) -> Json:
        answer, reason = self._answer, None
        stop = answer.request.stop_string if answer.reason == "stop" else None
        if answer.reason == "length":
            at_limit = answer.tokens == self._max_tokens
            reason = "max_tokens" if at_limit else "model_context_window_exceeded"
        elif answer.reason:
            reason = "tool_use" if answer.reason == "tool_calls" else "end_turn"
        return {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """Returns the token counts. In this API `input_tokens` excludes cached tokens."""
        stats = self._answer.request.stats
        return {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": stats.cached_tokens,
            "output_tokens": self._answer.tokens,
            "output_tokens_details": {"thinking_tokens": self._answer.reasoning_tokens},
        }
