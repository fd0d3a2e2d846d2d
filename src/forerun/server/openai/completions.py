"""OpenAI's chat completions and text completions: from a body to a query, and back to a reply."""

import json
import secrets
import time
from collections.abc import Sequence

from forerun.chat.query import Blame, Constraint, Query
from forerun.engine.request import RequestOptions
from forerun.engine.results import Chunk
from forerun.server.api_errors import ApiError, blaming, invalid
from forerun.server.exchange import Json, ServedModel
from forerun.server.openai import bodies
from forerun.server.openai.choices import ChatWriter, ChoiceWriter, TextWriter
from forerun.server.openai.translation import as_turn, offered_tools, sampling_params, wanted_schema
from forerun.utils.checks import is_integer, refuse

_DONE = b"data: [DONE]\n\n"


def open_chat(data: bytes, served: ServedModel) -> "Completions":
    body = bodies.parse(bodies.ChatBody, data)
    _check(body, 1, served)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", 'needs "logprobs": true')
    params = sampling_params(
        body,
        served.chat.defaults,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        chat_template_kwargs=body.chat_template_kwargs,
    )
    tools, must_call = offered_tools(body)
    query = Query(
        prompts=[[as_turn(message, index) for index, message in enumerate(body.messages)]],
        params=params,
        tools=tools,
        constraint=Constraint(
            schema=wanted_schema(body.response_format),
            must_call=must_call,
            several_calls=body.parallel_tool_calls and isinstance(body.tool_choice, str),
        ),
        n=body.n,
        splits_answer=True,
        options=RequestOptions(draft_tokens=body.speculation.draft_tokens),
    )
    choices = served.chat.prepare(query, _blame(prompt_field="messages"))
    writers = [ChatWriter(choice, served.chat.structure.spelling) for choice in choices]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return Completions(body, writers, _head("chatcmpl", kind, served))


def open_text(data: bytes, served: ServedModel) -> "Completions":
    body = bodies.parse(bodies.CompletionBody, data)
    many = isinstance(body.prompt, list) and body.prompt and not is_integer(body.prompt[0])
    prompts = body.prompt if many else [body.prompt]
    _check(body, len(prompts), served)
    only_echo = body.echo and body.max_tokens == 0
    params = sampling_params(
        body,
        served.chat.defaults,
        max_tokens=1 if only_echo else body.max_tokens,
        logprobs=body.logprobs,
    )
    with blaming("prompt"):
        for prompt in prompts:
            if not isinstance(prompt, str | list) or any(isinstance(t, dict) for t in prompt[:1]):
                raise refuse("prompt", "text, token ids, or a list of either", prompt)
    query = Query(
        prompts=prompts,
        params=params,
        raw=True,
        constraint=Constraint(schema=wanted_schema(body.response_format)),
        n=body.n,
        options=RequestOptions(
            draft_tokens=body.speculation.draft_tokens,
            scores_prompt=body.echo and params.logprobs is not None,
        ),
    )
    choices = served.chat.prepare(query, _blame(prompt_field="prompt"))
    decode, spelling = served.chat.tokenizer.decode, served.chat.structure.spelling
    texts = [one if isinstance(one, str) else decode(one, keep_special=True) for one in prompts]
    writers = [
        TextWriter(choice, spelling, texts[index // body.n], body.echo, only_echo)
        for index, choice in enumerate(choices)
    ]
    return Completions(body, writers, _head("cmpl", "text_completion", served))


def stream_error(error: ApiError) -> bytes:
    return _event(error.body) + _DONE


class Completions:
    """The `Exchange` of both routes. It has a writer for each choice, `n` for each prompt."""

    def __init__(self, body: bodies.Body, writers: Sequence[ChoiceWriter], head: Json) -> None:
        self.requests, self.streams = [writer.request for writer in writers], body.stream
        self._body, self._writers = body, writers
        self._streams_usage = body.stream and body.stream_options.include_usage
        self._head = head | ({"usage": None} if self._streams_usage else {})

    def push(self, index: int, chunk: Chunk) -> bytes:
        pieces = self._writers[index].pieces(chunk)
        origin = {"origin": chunk.origin} if self._body.speculation.origins else {}
        return b"".join(
            _event(self._head | {"choices": [{"index": index, **piece, **origin}]})
            for piece in pieces
            if self.streams
        )

    def stream_end(self) -> bytes:
        if not self._streams_usage:
            return _DONE
        return _event(self._head | {"choices": [], "usage": self._usage()}) + _DONE

    def whole(self) -> Json:
        choices = [{"index": index, **one.whole()} for index, one in enumerate(self._writers)]
        return self._head | {"choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        requests = self.requests
        prompts = [request.stats for request in requests[:: self._body.n]]
        read = sum(stats.prompt_tokens for stats in prompts)
        written = sum(writer.completion_tokens for writer in self._writers)
        accepted = sum(request.counts.predicted_well for request in requests)
        rejected = sum(request.counts.predicted for request in requests) - accepted
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in prompts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            },
        }


def _check(body: bodies.Body, prompts: int, served: ServedModel) -> None:
    if prompts * body.n > served.capacity:
        raise invalid(
            "n" if prompts == 1 else "prompt",
            f"{prompts * body.n} answers are more than the {served.capacity} that this server "
            "takes at once; ask in several requests, or raise --max-waiting",
        )
    if body.speculation.draft_tokens and not served.has_drafter:
        raise invalid("speculation.draft_tokens", "this server has no drafter; leave it out")


def _blame(prompt_field: str) -> Blame:
    fields = {"prompt": prompt_field, "schema": "response_format"}
    return lambda part: blaming(fields.get(part, part))


def _head(prefix: str, kind: str, served: ServedModel) -> Json:
    return {
        "id": f"{prefix}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": served.name,
    }


def _event(content: Json) -> bytes:
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n".encode()
