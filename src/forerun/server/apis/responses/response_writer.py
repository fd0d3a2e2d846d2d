"""Writes an answer as OpenAI's response, or as the events that build one."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Choice
from forerun.engine.request import PromptProgress
from forerun.engine.results import Chunk
from forerun.server.apis.api_errors import ApiError
from forerun.server.apis.blocks import Block, Blocks, Step
from forerun.server.apis.custom_tools import custom_input
from forerun.server.apis.exchange import Exchange, Json
from forerun.server.apis.response_store import Stored
from forerun.server.apis.responses.response_items import item_id
from forerun.server.apis.responses.response_tools import ToolName
from forerun.server.http.event_stream import named_event


class ResponsePlan(NamedTuple):
    """What a body says about its reply."""

    id: str
    settings: str  # a JSON object, which may be large, and so is written only once
    names: Mapping[str, ToolName]
    summarises: bool  # the reasoning comes as a summary, which is all that some clients show
    history: bytes | None  # if it is to be stored


class _Form(NamedTuple):
    """The names that an item's events have."""

    text: str  # of its delta and done events
    field: str  # that holds the text
    part: str = ""  # of the events that enclose those, if any
    parts: str = "content"  # the item's list of parts


_TEXT = _Form("output_text", "text", "content_part")
_REASONING = _Form("reasoning_text", "text", "content_part")
_SUMMARY = _Form("reasoning_summary_text", "text", "reasoning_summary_part", "summary")
_CALL = _Form("function_call_arguments", "arguments")
_CUSTOM_CALL = _Form("custom_tool_call_input", "input")


def stream_error(error: ApiError, number: int = 0) -> bytes:
    """The spec has its fields at the top, and the official client looks for them under `error`."""
    fields = {"code": error.code, "message": str(error), "param": error.param}
    return named_event({"type": "error", "sequence_number": number, **fields, **error.body})


class ResponseWriter(Exchange):
    def __init__(self, plan: ResponsePlan, _chat: ChatProcessor, choices: Sequence[Choice]) -> None:
        self._plan, self._answer, self._numbers = plan, Blocks(choices[0]), itertools.count()
        self._output: list[Json] = []
        self._input_sent = 0  # characters of the open custom call's

    def stream_start(self) -> bytes:
        return self._report("created") + self._report("in_progress")

    def keep_alive(self) -> bytes:
        """An event, since agents that time a silence do not count comments."""
        return self._report("in_progress")

    def progress(self, index: int, progress: PromptProgress) -> bytes:
        return self._report("in_progress", prompt_progress=progress._asdict())

    def push(self, index: int, chunk: Chunk) -> bytes:
        return b"".join(
            named_event(
                {
                    "type": f"response.{kind}",
                    "sequence_number": next(self._numbers),
                    "output_index": step.block.index,
                    **fields,
                }
            )
            for step in self._answer.push(chunk)
            for kind, fields in self._events(step)
        )

    def stream_end(self) -> bytes:
        return self._report(self._status)

    def stream_error(self, error: ApiError) -> bytes:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = self._report("failed", {"code": code, "message": str(error)})
        return failed + stream_error(error, next(self._numbers))

    def whole(self) -> Iterator[bytes]:
        yield self._response(self._status).encode()

    def to_store(self) -> Stored | None:
        plan = self._plan
        return (
            None if plan.history is None else Stored(plan.id, plan.history, b"".join(self.whole()))
        )

    @property
    def _status(self) -> str:
        return "incomplete" if self._answer.reason == "length" else "completed"

    def _events(self, step: Step) -> Iterator[tuple[str, Json]]:
        action, block, piece = step
        form = self._form(block)
        place: Json = {"item_id": self._id(block)} | (
            {f"{form.parts}_index": 0} if form.part else {}
        )
        logprobs: Json = {"logprobs": []} if form is _TEXT else {}
        if action == "add":
            if form is _CUSTOM_CALL:
                piece = self._text(block)[self._input_sent :]
                self._input_sent += len(piece)
            yield f"{form.text}.delta", {**place, "delta": piece, **logprobs}
            return
        self._input_sent = 0
        item = self._item(block, "in_progress" if action == "open" else self._status)
        part = {**place, "part": item[form.parts][0]} if form.part else {}
        if action == "open":
            yield "output_item.added", {"item": item | ({form.parts: []} if part else {})}
            if part:
                yield f"{form.part}.added", part
            return
        self._output.append(item)
        yield f"{form.text}.done", {**place, form.field: self._text(block), **logprobs}
        if part:
            yield f"{form.part}.done", part
        yield "output_item.done", {"item": item}

    def _form(self, block: Block) -> _Form:
        if block.kind == "call":
            return _CUSTOM_CALL if self._name(block).is_custom else _CALL
        return _TEXT if block.kind == "text" else _SUMMARY if self._plan.summarises else _REASONING

    def _id(self, block: Block) -> str:
        prefix = {"text": "msg", "reasoning": "rs", "call": "fc"}[block.kind]
        return item_id(prefix, self._plan.id, block.index)

    def _text(self, block: Block) -> str:
        is_custom = self._form(block) is _CUSTOM_CALL
        return custom_input(block.text, block.is_whole) if is_custom else block.text

    def _name(self, block: Block) -> ToolName:
        """The model may call a function that it was not offered."""
        return self._plan.names.get(block.name, ToolName(block.name, None, False))

    def _item(self, block: Block, status: str) -> Json:
        form, text = self._form(block), self._text(block)
        item: Json = {"id": self._id(block), "status": status}
        if form is _TEXT:
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        if block.kind == "reasoning":
            kind = "summary_text" if form is _SUMMARY else "reasoning_text"
            return item | {
                "type": "reasoning",
                "summary": [],
                form.parts: [{"type": kind, "text": text}],
            }
        name, namespace, is_custom = self._name(block)
        if block.pieces:
            status = "completed" if block.is_whole else "incomplete"
        return item | {
            "type": "custom_tool_call" if is_custom else "function_call",
            "status": status,
            "call_id": f"call_{self._plan.id[-24:]}{block.index}",
            "name": name,
            form.field: text,
            **({"namespace": namespace} if namespace else {}),
        }

    def _report(self, kind: str, error: Json | None = None, **more: Json) -> bytes:
        response = self._response("in_progress" if kind == "created" else kind, error)
        fields = f'"type":"response.{kind}","sequence_number":{next(self._numbers)}'
        fields += "".join(f',"{name}":{json.dumps(value)}' for name, value in more.items())
        return f'event: response.{kind}\ndata: {{{fields},"response":{response}}}\n\n'.encode()

    def _response(self, status: str, error: Json | None = None) -> str:
        state = {
            "id": self._plan.id,
            "status": status,
            "error": error,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": self._output,
            "usage": None if status == "in_progress" else self._usage(),
        }
        return f"{json.dumps(state)[:-1]}, {self._plan.settings[1:]}"

    def _usage(self) -> Json:
        answer, stats = self._answer, self._answer.request.stats
        return {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer.tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + answer.tokens,
        }
