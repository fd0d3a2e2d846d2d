"""Turns a Responses API request body into a query, in a worker."""

import json
import secrets
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from forerun.chat.content_parts import ContentReader
from forerun.chat.grammars.constraint import Constraint
from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Query
from forerun.chat.templates.efforts import EFFORT, LEVELS
from forerun.engine.request import RequestOptions
from forerun.sampling.params import SamplingParams
from forerun.server.affinity import conversation_key
from forerun.server.apis.api_errors import blame_on, blaming, invalid
from forerun.server.apis.common_fields import checked_offer
from forerun.server.apis.responses.response_bodies import Item, ResponsesBody, Settings
from forerun.server.apis.responses.response_items import all_items, as_history, referenced_responses
from forerun.server.apis.responses.response_tools import KINDS, ToolName, flatten_tools
from forerun.server.apis.responses.response_turns import turns_of
from forerun.server.apis.responses.response_writer import ResponsePlan, ResponseWriter
from forerun.server.apis.responses.truncation import truncated
from forerun.server.apis.validation import read_json, validated
from forerun.server.apis.wire_format import Json, ParsedBody, RecallNeeded, ServedModel

_FIELDS = {"prompt": "input", "constraint": "text.format", "max_tokens": "max_output_tokens"}
_REFUSED = {
    "background": "answers are not made in the background; stream it",
    "conversation": "conversations are not stored; use previous_response_id",
    "prompt": "prompts are not stored; send instructions and input",
}


def parse(chat: ChatProcessor, data: bytes, served: ServedModel) -> ParsedBody | RecallNeeded:
    body = validated(ResponsesBody, read_json(data))
    body.check_drafter(served)
    if served.recalled is None and (ids := referenced_responses(body)):
        return RecallNeeded(ids, body.previous_response_id)
    recalled = served.recalled or {}
    body.cache_salt = body.cache_salt or max(
        (one.salt or "" for one in recalled.values()), default=""
    )
    items, reader = all_items(body, recalled), ContentReader()
    query, names = _query(chat, body, items, served, reader)
    checked = chat.check(query, blame_on(_FIELDS))
    if "store" not in body.model_fields_set:
        body.store = body.cache_prompt
    plan = ResponsePlan(
        id=f"resp_{conversation_key(data)}{secrets.token_hex(16)}",
        settings=_settings(body, checked.params, served),
        names=names,
        summarises=body.reasoning.summary not in (None, "none"),
        history=as_history(items) if body.store else None,
        salt=body.cache_salt if body.cache_prompt else secrets.token_hex(16),
    )
    ignored = _ignored_fields(chat, body) + sorted(reader.omitted)
    make_writer = partial(ResponseWriter, plan)
    return ParsedBody(checked, body.stream, ignored, _FIELDS, make_writer, body.return_progress)


def count_tokens(chat: ChatProcessor, data: bytes, served: ServedModel) -> bytes | RecallNeeded:
    body = validated(ResponsesBody, read_json(data))
    if served.recalled is None and (ids := referenced_responses(body)):
        return RecallNeeded(ids, body.previous_response_id)
    query, _ = _query(chat, body, all_items(body, served.recalled or {}), served, ContentReader())
    with blaming("input"):
        count = len(chat.prompt_tokens(query))
    return json.dumps({"object": "response.input_tokens", "input_tokens": count}).encode()


def _query(
    chat: ChatProcessor,
    body: ResponsesBody,
    items: Sequence[Item],
    served: ServedModel,
    reader: ContentReader,
) -> tuple[Query, dict[str, ToolName]]:
    """Returns the query, and the client's name for each function.

    Also applies the `configuration_update` items to `body`, in place.
    """
    for name, reason in _REFUSED.items():
        if getattr(body, name):
            raise invalid(name, reason)
    for item in items:
        if item.type == "configuration_update":
            update = validated(Settings, item.model_extra)
            body.reasoning.effort = update.reasoning.effort or body.reasoning.effort
            if "format" in update.text.model_fields_set:
                body.text.format = update.text.format
    named = flatten_tools(body.tools, items)
    functions = [function for function, _ in named]
    tools, calling = checked_offer(functions, body.tool_choice, body.parallel_tool_calls)
    params = body.params(
        chat.defaults,
        served.caller,
        _FIELDS,
        max_tokens=body.max_output_tokens,
        chat_template_kwargs=_thinking_variables(body) | body.chat_template_kwargs,
    )
    query = Query(
        prompts=[turns_of(body.instructions, items, len(items) - len(body.input), reader)],
        params=params,
        tools=tools,
        constraint=Constraint(**_constraint_arguments(body), **calling),
        splits_answer=True,
        streams=body.stream,
        options=RequestOptions(draft_tokens=body.speculation.draft_tokens),
    )
    with blaming("input"):
        query = truncated(chat, query) if body.truncation == "auto" else query
    return query, {function.name: name for function, name in named}


def _constraint_arguments(body: ResponsesBody) -> dict[str, Any]:
    wanted = body.text.format
    if wanted.type == "json_schema" and wanted.definition is None:
        raise invalid("text.format.schema", "field required")
    schemas = {"text": None, "json_object": {"type": "object"}, "json_schema": wanted.definition}
    return {"schema": schemas[wanted.type], "strict": bool(wanted.strict)}


def _thinking_variables(body: ResponsesBody) -> dict[str, Any]:
    effort = body.reasoning.effort
    if effort in LEVELS:
        return {"enable_thinking": True, EFFORT: effort}
    return {"enable_thinking": effort != "none"} if effort else {}


def _ignored_fields(chat: ChatProcessor, body: ResponsesBody) -> list[str]:
    efforts = (None, "none", *LEVELS * chat.encoder.reads_effort)
    unsupported = {
        "tools.type": any(tool.type not in KINDS for tool in body.tools),
        "reasoning.effort": body.reasoning.effort not in efforts,
        "text.verbosity": body.text.verbosity not in (None, "medium"),
        "top_logprobs": body.top_logprobs or "message.output_text.logprobs" in body.include,
        "context_management": body.context_management,
        "moderation": body.moderation,
    }
    return [name for name, asked in unsupported.items() if asked]


def _settings(body: ResponsesBody, params: SamplingParams, served: ServedModel) -> str:
    """Returns the fields that a response echoes from its request, as JSON."""
    echoed = {
        "instructions",
        "previous_response_id",
        "store",
        "metadata",
        "tool_choice",
        "parallel_tool_calls",
        "reasoning",
        "truncation",
    }
    settings: Json = body.model_dump(include=echoed) | {
        "object": "response",
        "created_at": int(time.time()),
        "model": served.name,
        "max_output_tokens": params.max_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p or 1.0,
        "text": body.text.model_dump(exclude_none=True, by_alias=True),
        "tools": [tool.model_dump(exclude_none=True) for tool in body.tools if tool.type in KINDS],
    }
    return json.dumps(settings)
