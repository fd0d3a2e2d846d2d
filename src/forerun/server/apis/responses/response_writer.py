"""Writes an answer as a Responses API response, or as the stream events that build one."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Choice
from forerun.engine.request import PromptProgress
from forerun.engine.results import Chunk
from forerun.server.apis.api_errors import ApiError
from forerun.server.apis.content_blocks import AnswerBlock, AnswerBlocks, BlockChange
from forerun.server.apis.custom_tools import custom_input
from forerun.server.apis.response_store import StoredResponse
from forerun.server.apis.responses.response_items import item_id
from forerun.server.apis.responses.response_tools import ToolName
from forerun.server.apis.wire_format import Json, ReplyWriter
from forerun.server.http.event_stream import named_event


class ResponsePlan(NamedTuple):
    """The settings from a request body that shape its response."""

    id: str
    settings: str  # the echoed request fields as JSON, encoded once since they may be large
    names: Mapping[str, ToolName]
    summarises: bool  # the reasoning comes as a summary, which is all that some clients show
    history: bytes | None  # the input items as JSON, or None if the response is not stored
    salt: str | None


class _ItemFormat(NamedTuple):
    """The event and field names for one type of output item."""

    text: str  # the stem of its delta and done events
    field: str  # the field that holds the text
    part: str = ""  # the stem of the enclosing part events, if any
    parts: str = "content"  # the item's list of parts


_TEXT = _ItemFormat("output_text", "text", "content_part")
_REASONING = _ItemFormat("reasoning_text", "text", "content_part")
_SUMMARY = _ItemFormat("reasoning_summary_text", "text", "reasoning_summary_part", "summary")
_CALL = _ItemFormat("function_call_arguments", "arguments")
_CUSTOM_CALL = _ItemFormat("custom_tool_call_input", "input")


def stream_error(error: ApiError, number: int = 0) -> bytes:
    """Encodes an error event with its fields twice.

    The spec has them at the top level, but the official client looks under `error`.
    """
    fields = {"code": error.code, "message": str(error), "param": error.param}
    return named_event({"type": "error", "sequence_number": number, **fields, **error.body})


class ResponseWriter(ReplyWriter):
    def __init__(self, plan: ResponsePlan, _chat: ChatProcessor, choices: Sequence[Choice]) -> None:
        self._plan, self._answer, self._numbers = plan, AnswerBlocks(choices[0]), itertools.count()
        self._output: list[Json] = []
        self._input_sent = 0  # characters of the open custom call's input

    def stream_start(self) -> bytes:
        return self._status_event("created") + self._status_event("in_progress")

    def keep_alive(self) -> bytes:
        """Returns a real event, since agents' idle timeouts ignore SSE comments."""
        return self._status_event("in_progress")

    def progress(self, index: int, progress: PromptProgress) -> bytes:
        return self._status_event("in_progress", prompt_progress=progress._asdict())

    def push(self, index: int, chunk: Chunk) -> bytes:
        return b"".join(
            named_event(
                {
                    "type": f"response.{kind}",
                    "sequence_number": next(self._numbers),
                    "output_index": change.block.index,
                    **fields,
                }
            )
            for change in self._answer.push(chunk)
            for kind, fields in self._events(change)
        )

    def stream_end(self) -> bytes:
        return self._status_event(self._status)

    def stream_error(self, error: ApiError) -> bytes:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = self._status_event("failed", {"code": code, "message": str(error)})
        return failed + stream_error(error, next(self._numbers))

    def whole(self) -> Iterator[bytes]:
        yield self._response(self._status).encode()

    def to_store(self) -> StoredResponse | None:
        plan = self._plan
        return (
            None
            if plan.history is None
            else StoredResponse(plan.id, plan.history, b"".join(self.whole()), plan.salt)
        )

    @property
    def _status(self) -> str:
        return "incomplete" if self._answer.reason == "length" else "completed"

    def _events(self, change: BlockChange) -> Iterator[tuple[str, Json]]:
        action, block, piece = change
        format = self._format(block)
        location: Json = {"item_id": self._id(block)} | (
            {f"{format.parts}_index": 0} if format.part else {}
        )
        logprobs: Json = {"logprobs": []} if format is _TEXT else {}
        if action == "add":
            if format is _CUSTOM_CALL:
                piece = self._text(block)[self._input_sent :]
                self._input_sent += len(piece)
            yield f"{format.text}.delta", {**location, "delta": piece, **logprobs}
            return
        self._input_sent = 0
        item = self._item(block, "in_progress" if action == "open" else self._status)
        part = {**location, "part": item[format.parts][0]} if format.part else {}
        if action == "open":
            yield "output_item.added", {"item": item | ({format.parts: []} if part else {})}
            if part:
                yield f"{format.part}.added", part
            return
        self._output.append(item)
        yield f"{format.text}.done", {**location, format.field: self._text(block), **logprobs}
        if part:
            yield f"{format.part}.done", part
        yield "output_item.done", {"item": item}

    def _format(self, block: AnswerBlock) -> _ItemFormat:
        if block.kind == "call":
            return _CUSTOM_CALL if self._name(block).is_custom else _CALL
        return _TEXT if block.kind == "text" else _SUMMARY if self._plan.summarises else _REASONING

    def _id(self, block: AnswerBlock) -> str:
        prefix = {"text": "msg", "reasoning": "rs", "call": "fc"}[block.kind]
        return item_id(prefix, self._plan.id, block.index)

    def _text(self, block: AnswerBlock) -> str:
        is_custom = self._format(block) is _CUSTOM_CALL
        return custom_input(block.text, block.is_whole) if is_custom else block.text

    def _name(self, block: AnswerBlock) -> ToolName:
        """Returns the client's name for a called function, which may not be one that it offered."""
        return self._plan.names.get(block.name, ToolName(block.name, None, False))

    def _item(self, block: AnswerBlock, status: str) -> Json:
        format, text = self._format(block), self._text(block)
        item: Json = {"id": self._id(block), "status": status}
        if format is _TEXT:
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        if block.kind == "reasoning":
            kind = "summary_text" if format is _SUMMARY else "reasoning_text"
            return item | {
                "type": "reasoning",
                "summary": [],
                format.parts: [{"type": kind, "text": text}],
            }
        name, namespace, is_custom = self._name(block)
        if block.pieces:
            status = "completed" if block.is_whole else "incomplete"
        return item | {
            "type": "custom_tool_call" if is_custom else "function_call",
            "status": status,
            "call_id": f"call_{self._plan.id[-24:]}{block.index}",
            "name": name,
            format.field: text,
            **({"namespace": namespace} if namespace else {}),
        }

    def _status_event(self, kind: str, error: Json | None = None, **more: Json) -> bytes:
        """Encodes a `response.*` event that carries the whole response so far."""
        response = self._response("in_progress" if kind == "created" else kind, error)
        fields = f'"type":"response.{kind}","sequence_number":{next(self._numbers)}'
        fields += "".join(f',"{name}":{json.dumps(value)}' for name, value in more.items())
        return f'event: response.{kind}\ndata: {{{fields},"response":{response}}}\n\n'.encode()

    def _response(self, status: str, error: Json | None = None) -> str:
        dynamic_fields = {
            "id": self._plan.id,
            "status": status,
            "error": error,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": self._output,
            "usage": None if status == "in_progress" else self._usage(),
        }
        return f"{json.dumps(dynamic_fields)[:-1]}, {self._plan.settings[1:]}"

    def _usage(self) -> Json:
        answer, stats = self._answer, self._answer.request.stats
        return {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer.tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + answer.tokens,
        }
