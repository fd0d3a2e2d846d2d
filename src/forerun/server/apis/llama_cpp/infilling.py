"""llama.cpp's `/infill`: the code at an editor's cursor."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from pydantic import Field

from forerun.chat.grammars.constraint import Constraint
from forerun.chat.infill import Infill
from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Choice, Query
from forerun.engine.request import PromptProgress
from forerun.engine.results import Chunk
from forerun.server.apis.api_errors import ApiError, blame_on, invalid
from forerun.server.apis.openai import bodies
from forerun.server.apis.openai.constraints import requested_constraint
from forerun.server.apis.openai.replies import data_event
from forerun.server.apis.openai.translation import request_options, sampling_params
from forerun.server.apis.timings import timings
from forerun.server.apis.validation import JsonObject, read_json
from forerun.server.apis.wire_format import Json, ParsedBody, ReplyWriter, ServedModel

_MAX_FILES = 1024


class ExtraFile(JsonObject):
    text: str
    filename: str = ""


class InfillBody(bodies.Body):
    input_prefix: str
    input_suffix: str
    input_extra: list[ExtraFile] = Field([], max_length=_MAX_FILES, fail_fast=True)
    prompt: str = ""  # the cursor's line so far
    n_indent: int = 0
    t_max_predict_ms: float = 0
    samplers: object = None  # editors send it with every keystroke, so it is not reported


class Limits(NamedTuple):
    """Ways to end an answer that only this route has."""

    only_prefill: bool
    indent: int  # a line with less ends the answer
    seconds: float  # after so long, the end of a line does


def parse(chat: ChatProcessor, data: bytes, served: ServedModel) -> ParsedBody:
    body, ignored = bodies.parse(InfillBody, read_json(data))
    if body.n != 1:
        raise invalid("n", "this route gives one answer; use /v1/completions with suffix")
    if body.temperature is None and chat.defaults.temperature is None:
        body.temperature = 0
    limits = Limits(body.n_predict == 0, body.n_indent, body.t_max_predict_ms / 1000)
    shortest = {"max_tokens": 1} if limits.only_prefill else {}
    files = [(file.filename, file.text) for file in body.input_extra]
    field, constraint = requested_constraint(body)
    query = Query(
        prompts=[Infill(body.input_prefix + body.prompt, body.input_suffix, files)],
        params=sampling_params(body, chat.defaults, served.caller, **shortest),
        constraint=Constraint(**constraint),
        options=request_options(body),
    )
    fields = {
        "constraint": field,
        "prompt": "input_prefix" if chat.prompts.infill.is_supported else "model",
    }
    checked = chat.check(query, blame_on(fields))
    make_writer = partial(InfillWriter, served.name, limits)
    return ParsedBody(checked, body.stream, ignored, fields, make_writer, body.return_progress)


def stream_error(error: ApiError) -> bytes:
    return data_event(error.body)


class InfillWriter(ReplyWriter):
    def __init__(
        self, model: str, limits: Limits, chat: ChatProcessor, choices: Sequence[Choice]
    ) -> None:
        self._model, self._limits, self._context = model, limits, chat.context
        self._request, self._text, self._stop_type = choices[0].request, "", "limit"
        self._indent: int | None = None  # of the new line so far, while it is blank

    def progress(self, index: int, progress: PromptProgress) -> bytes:
        return data_event({"content": "", "stop": False, "prompt_progress": progress._asdict()})

    def push(self, index: int, chunk: Chunk) -> bytes:
        if self.has_ended or self._limits.only_prefill:
            return b""
        self._text += (text := self._within_limits(chunk.text))
        if chunk.completion and chunk.completion.finish_reason == "stop" and not self.has_ended:
            self._stop_type = "word" if self._request.stop_string else "eos"
        return data_event({"index": 0, "content": text, "stop": False})

    def stream_end(self) -> bytes:
        return data_event(self._final(""))

    def stream_error(self, error: ApiError) -> bytes:
        return stream_error(error)

    def whole(self) -> Iterator[bytes]:
        yield json.dumps(self._final(self._text)).encode()

    def _within_limits(self, text: str) -> str:
        limits = self._limits
        is_late = 0 < limits.seconds < self._request.stats.decode_seconds
        for at, character in enumerate(text):
            if character == "\n":
                self.has_ended, self._indent = is_late and bool((self._text + text[:at]).strip()), 0
            elif self._indent is not None and character.isspace():
                self._indent += 1
            elif self._indent is not None:
                self.has_ended, self._indent = self._indent < limits.indent, None
            if self.has_ended:
                return text[:at]
        return text

    def _final(self, content: str) -> Json:
        stats = self._request.stats
        return {
            "index": 0,
            "content": content,
            "stop": True,
            "stop_type": self._stop_type,
            "stopping_word": self._request.stop_string or "",
            "model": self._model,
            "tokens_predicted": 0 if self._limits.only_prefill else stats.completion_tokens,
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_cached": stats.prompt_tokens + stats.completion_tokens - 1,
            "has_new_line": "\n" in self._text,
            "truncated": False,
            "generation_settings": {"n_ctx": self._context},
            "timings": timings([stats]),
        }
