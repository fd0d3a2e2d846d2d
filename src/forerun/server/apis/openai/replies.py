"""Writes chat and text completion replies: a stream of events, or one object."""

import json
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Choice
from forerun.engine.request import PromptProgress, RequestOptions
from forerun.engine.results import Chunk
from forerun.sampling.params import MAX_LOGPROBS
from forerun.server.apis.api_errors import ApiError, invalid
from forerun.server.apis.openai.chat_choices import ChatWriter
from forerun.server.apis.openai.choices import ChoiceWriter
from forerun.server.apis.openai.text_choices import PromptText, TextWriter
from forerun.server.apis.timings import timings
from forerun.server.apis.wire_format import Json, ReplyWriter

_DONE = b"data: [DONE]\n\n"
_MAX_REPLY_LOGPROBS = 2_000_000  # held for one reply; this many take 700 MB


class ReplyStyle(NamedTuple):
    """The settings from a request body that shape its reply."""

    model: str
    n: int
    streams: bool
    streams_usage: bool
    origins: bool


def max_reply_logprobs(chat: ChatProcessor) -> int:
    """Returns the limit on a reply's logprobs. A single answer or prompt always fits."""
    return max(_MAX_REPLY_LOGPROBS, chat.context * (MAX_LOGPROBS + 1))


def chat_reply_writer(
    style: ReplyStyle,
    shows_reasoning: bool,
    custom: Collection[str],
    chat: ChatProcessor,
    choices: Sequence[Choice],
) -> "CompletionsWriter":
    spelling = chat.structure.spelling
    writers = [
        ChatWriter(choice, spelling, style.streams, shows_reasoning, custom) for choice in choices
    ]
    kind = "chat.completion.chunk" if style.streams else "chat.completion"
    return CompletionsWriter(style, writers, "chatcmpl", kind, max_reply_logprobs(chat))


def text_reply_writer(
    style: ReplyStyle,
    prompts: Sequence[PromptText],
    only_echo: bool,
    options: RequestOptions,
    chat: ChatProcessor,
    choices: Sequence[Choice],
) -> "CompletionsWriter":
    writers = [
        TextWriter(choice, chat, prompts[index // style.n], style.streams, only_echo, options)
        for index, choice in enumerate(choices)
    ]
    return CompletionsWriter(style, writers, "cmpl", "text_completion", max_reply_logprobs(chat))


def stream_error(error: ApiError) -> bytes:
    return data_event(error.body) + _DONE


class CompletionsWriter(ReplyWriter):
    """The `ReplyWriter` of both routes. It has a `ChoiceWriter` per choice, `n` per prompt."""

    def __init__(
        self,
        style: ReplyStyle,
        writers: Sequence[ChoiceWriter],
        prefix: str,
        kind: str,
        max_logprobs: int,
    ) -> None:
        self._style, self._writers = style, writers
        self._max_logprobs, self._held_logprobs = max_logprobs, 0
        self._common_fields: Json = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": style.model,
        } | ({"usage": None} if style.streams_usage else {})

    def progress(self, index: int, progress: PromptProgress) -> bytes:
        choice = {"index": index, "logprobs": None, "finish_reason": None}
        choices = [choice | self._writers[index].empty_piece]
        return data_event(
            self._common_fields | {"choices": choices, "prompt_progress": progress._asdict()}
        )

    def push(self, index: int, chunk: Chunk) -> bytes:
        pieces = self._writers[index].pieces(chunk)
        if not self._style.streams:
            self._held_logprobs += 1 + len(chunk.logprob.top) if chunk.logprob else 0
            if self._held_logprobs > self._max_logprobs:
                reason = f"the reply has passed the limit of {self._max_logprobs}; stream it"
                raise invalid("logprobs", reason)
            return b""
        origin = {"origin": chunk.origin} if self._style.origins else {}
        events = [
            self._common_fields | {"choices": [{"index": index, **piece, **origin}]}
            for piece in pieces
        ]
        if chunk.completion:
            events[-1]["timings"] = timings([chunk.completion.stats])
        return b"".join(map(data_event, events))

    def stream_end(self) -> bytes:
        if not self._style.streams_usage:
            return _DONE
        last: Json = self._common_fields | {"choices": [], **self._totals()}
        if self._style.origins:
            last["shared_passes"] = sum(
                writer.request.stats.shared_passes for writer in self._writers
            )
        return data_event(last) + _DONE

    def stream_error(self, error: ApiError) -> bytes:
        return stream_error(error)

    def whole(self) -> Iterator[bytes]:
        yield f'{json.dumps(self._common_fields)[:-1]}, "choices": ['.encode()
        for index, writer in enumerate(self._writers):
            yield (", " * bool(index) + json.dumps({"index": index, **writer.whole()})).encode()
        yield f"], {json.dumps(self._totals())[1:]}".encode()

    def _totals(self) -> Json:
        stats = [writer.request.stats for writer in self._writers]
        return {"usage": self._usage(), "timings": timings(stats)}

    def _usage(self) -> Json:
        requests = [writer.request for writer in self._writers]
        prompts = [request.stats for request in requests[:: self._style.n]]
        prompt_tokens = sum(stats.prompt_tokens for stats in prompts)
        generated = sum(writer.completion_tokens for writer in self._writers)
        accepted = sum(request.counts.predicted_accepted for request in requests)
        rejected = sum(request.counts.predicted for request in requests) - accepted
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in prompts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            },
        }


def data_event(content: Json) -> bytes:
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n".encode()
