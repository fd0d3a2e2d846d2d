"""Turns Ollama's request bodies into queries, in a worker, by way of OpenAI's equivalents."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

from pydantic import Field

from forerun.chat.grammars.constraint import Constraint
from forerun.chat.infill import Infill
from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Query
from forerun.server.apis.api_errors import ApiError, blame_on, invalid
from forerun.server.apis.common_fields import MAX_MESSAGES
from forerun.server.apis.ollama.ollama_writer import OllamaWriter
from forerun.server.apis.openai import bodies, embeddings
from forerun.server.apis.openai.completions import chat_query
from forerun.server.apis.openai.constraints import requested_constraint
from forerun.server.apis.openai.translation import request_options, sampling_params
from forerun.server.apis.validation import JsonObject, read_json, validated
from forerun.server.apis.wire_format import Json, ParsedBody, ServedModel
from forerun.utils.arrays import Floats

# Options, by their names in OpenAI's or llama.cpp's bodies. Those about loading are left out.
_OPTIONS = {"num_predict": "max_tokens"} | {
    name: name
    for name in (
        *("temperature", "top_k", "top_p", "min_p", "seed", "stop", "repeat_penalty"),
        *("presence_penalty", "frequency_penalty", "mirostat", "typical_p", "tfs_z"),
    )
}
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}  # Ollama's, for a model without any
_PASSED_ON = (
    *("tools", "think", "logprobs", "top_logprobs"),
    *("cache_salt", "cache_prompt", "speculation", "user"),
)
_OWN_NAMES = {theirs: f"options.{ours}" for ours, theirs in _OPTIONS.items()}
_OWN_NAMES["response_format"] = "format"


class _Body(JsonObject):
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    options: dict[str, Any] = Field({})


class ChatBody(_Body):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)


class GenerateBody(_Body):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: Any = None
    template: str = ""
    context: Any = None


class EmbeddingBody(JsonObject):
    prompt: str


def parse_chat(chat: ChatProcessor, data: bytes, served: ServedModel) -> ParsedBody:
    body = validated(ChatBody, given := read_json(data))
    fields = _common(chat, body, given) | {"messages": list(map(_message, body.messages))}
    return _conversation(chat, fields, served, "messages")


def parse_generate(chat: ChatProcessor, data: bytes, served: ServedModel) -> ParsedBody:
    body = validated(GenerateBody, given := read_json(data))
    if body.context:
        raise invalid("context", "it is not supported; send the conversation to /api/chat")
    if body.images:
        raise invalid("images", "they are not supported; send text")
    is_raw = body.raw or body.template.replace(" ", "") == "{{.Prompt}}"
    if body.template and not is_raw:
        raise invalid("template", "a request may not bring its own; fill it in, and set raw")
    fields = _common(chat, body, given)
    if chat.encoder.template and not (is_raw or body.suffix):
        system = [{"role": "system", "content": body.system}] * bool(body.system)
        messages = [*system, {"role": "user", "content": body.prompt}]
        return _conversation(chat, fields | {"messages": messages}, served, "prompt")
    with _in_ollamas_names():
        text, ignored = bodies.parse(bodies.ChatBody, fields | {"messages": [{"role": "user"}]})
        logprobs = (text.top_logprobs or 0) if text.logprobs else None
        query = Query(
            prompts=[Infill(body.prompt, body.suffix) if body.suffix else body.prompt],
            params=sampling_params(text, chat.defaults, served.caller, logprobs=logprobs),
            raw=True,
            constraint=Constraint(**requested_constraint(text)[1]),
            options=request_options(text),
        )
    return _parsed(chat, query, body.stream, ignored, served, "prompt")


def parse_embed(chat: ChatProcessor, data: bytes, served: ServedModel) -> ParsedBody:
    body = validated(embeddings.EmbeddingsBody, read_json(data))
    body.truncate |= "truncate" not in body.model_fields_set
    return embeddings.parsed(chat, body, partial(_embed_reply, served.name), normalises=True)


def parse_embedding(chat: ChatProcessor, data: bytes, _served: ServedModel) -> ParsedBody:
    """The older route, for one text."""
    prompt = validated(EmbeddingBody, read_json(data)).prompt
    body = embeddings.EmbeddingsBody(input=prompt, truncate=True)
    return embeddings.parsed(chat, body, _embedding_reply)


def _common(chat: ChatProcessor, body: _Body, given: Json) -> Json:
    fields = dict(_DEFAULTS) if chat.defaults.temperature is None else {}
    fields = {k: v for k, v in fields.items() if getattr(chat.defaults, k) is None}
    options = {_OPTIONS[k]: v for k, v in body.options.items() if k in _OPTIONS and v is not None}
    if options.get("max_tokens") in (0, -2):  # no limit, and "fill the context"
        del options["max_tokens"]
    schema = {"schema": body.format} if isinstance(body.format, dict) else {}
    format = {"response_format": {"type": "json_object", **schema}} if body.format else {}
    passed_on = {name: given.get(name) for name in _PASSED_ON}
    if isinstance(tools := given.get("tools"), list):
        passed_on["tools"] = [{"type": "function"} | t if isinstance(t, dict) else t for t in tools]
    return {**fields, **options, **format, **passed_on, "stream": body.stream}


def _message(given: Json) -> Json:
    role = given.get("role")
    return given | {
        "role": role.lower() if isinstance(role, str) else role,
        "content": given.get("content") or "",
        "reasoning_content": given.get("thinking") or None,
        "name": given.get("tool_name") or given.get("name"),
    }


def _conversation(chat: ChatProcessor, fields: Json, served: ServedModel, part: str) -> ParsedBody:
    with _in_ollamas_names():
        body, ignored = bodies.parse(bodies.ChatBody, fields)
        last = body.messages[-1]
        body.continue_final_message = last.role == "assistant" and not last.tool_calls
        query, _, unsupported = chat_query(chat, body, served)
    return _parsed(chat, query, body.stream, ignored + unsupported, served, part)


def _parsed(
    chat: ChatProcessor,
    query: Query,
    streams: bool,
    ignored: Sequence[str],
    served: ServedModel,
    part: str,
) -> ParsedBody:
    fields = {"prompt": part, "constraint": "format"}
    make_writer = partial(OllamaWriter, served.name, part == "messages", streams)
    return ParsedBody(chat.check(query, blame_on(fields)), streams, ignored, fields, make_writer)


@contextlib.contextmanager
def _in_ollamas_names() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.param not in _OWN_NAMES:
            raise
        name = _OWN_NAMES[error.param]
        message = str(error).replace(error.param, name, 1)
        raise ApiError(error.status, message, name, logged=error.logged) from None


def _embed_reply(
    model: str, vectors: Sequence[Floats], tokens: int, seconds: float
) -> Iterator[bytes]:
    durations = {"total_duration": round(seconds * 1e9), "load_duration": 0}
    about = json.dumps({"model": model, "prompt_eval_count": tokens, **durations})
    yield f'{about[:-1]}, "embeddings": ['.encode()
    for index, vector in enumerate(vectors):
        yield (", " * bool(index) + json.dumps(vector.tolist())).encode()
    yield b"]}"


def _embedding_reply(vectors: Sequence[Floats], _tokens: int, _seconds: float) -> Iterator[bytes]:
    yield json.dumps({"embedding": vectors[0].tolist()}).encode()
