"""OpenAI's responses: from a body to a query. It runs in a worker."""

import json
import secrets
import time
from functools import partial
from typing import Any

from forerun.chat.constraint import Constraint
from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Query
from forerun.engine.request import RequestOptions
from forerun.sampling.params import SamplingParams
from forerun.server.affinity import conversation_key
from forerun.server.api_errors import blame_on, invalid
from forerun.server.common_fields import checked_offer
from forerun.server.exchange import Json, ParsedBody, Recall, ServedModel
from forerun.server.responses.response_bodies import ResponsesBody
from forerun.server.responses.response_items import all_items, as_history, responses_named, turns_of
from forerun.server.responses.response_tools import KINDS, flattened
from forerun.server.responses.response_writer import ResponsePlan, ResponseWriter
from forerun.server.validation import read_json, validated

_FIELDS = {"prompt": "input", "constraint": "text.format", "max_tokens": "max_output_tokens"}
_REFUSED = {
    "background": "answers are not made in the background; stream it",
    "conversation": "conversations are not stored; use previous_response_id",
    "prompt": "prompts are not stored; send instructions and input",
}


def parse(chat: ChatProcessor, data: bytes, served: ServedModel) -> ParsedBody | Recall:
    body = validated(ResponsesBody, read_json(data))
    body.check_drafter(served)
    for name, reason in _REFUSED.items():
        if getattr(body, name):
            raise invalid(name, reason)
    if served.recalled is None and (ids := responses_named(body)):
        return Recall(ids, body.previous_response_id)
    items, named = all_items(body, served.recalled or {}), flattened(body.tools)
    functions = [function for function, _ in named]
    tools, calling = checked_offer(functions, body.tool_choice, body.parallel_tool_calls)
    params = body.params(
        chat.defaults,
        _FIELDS,
        max_tokens=body.max_output_tokens,
        chat_template_kwargs=_thinking(chat, body) | body.chat_template_kwargs,
    )
    query = Query(
        prompts=[turns_of(body.instructions, items)],
        params=params,
        tools=tools,
        constraint=Constraint(**_form(body), **calling),
        splits_answer=True,
        options=RequestOptions(draft_tokens=body.speculation.draft_tokens),
    )
    checked = chat.check(query, blame_on(_FIELDS))
    plan = ResponsePlan(
        id=f"resp_{conversation_key(data)}{secrets.token_hex(16)}",
        settings=_settings(body, checked.params, served),
        names={function.name: name for function, name in named},
        summarises=body.reasoning.summary not in (None, "none"),
        history=as_history(items) if body.store else None,
    )
    return ParsedBody(
        checked, body.stream, _ignored(chat, body), _FIELDS, partial(ResponseWriter, plan)
    )


def _form(body: ResponsesBody) -> dict[str, Any]:
    wanted = body.text.format
    if wanted.type == "json_schema" and wanted.definition is None:
        raise invalid("text.format.schema", "field required")
    schemas = {"text": None, "json_object": {"type": "object"}, "json_schema": wanted.definition}
    return {"schema": schemas[wanted.type], "strict": bool(wanted.strict)}


def _thinking(chat: ChatProcessor, body: ResponsesBody) -> dict[str, Any]:
    effort = body.reasoning.effort
    if effort in chat.encoder.efforts:
        return {"enable_thinking": True, "reasoning_effort": effort}
    return {"enable_thinking": effort != "none"} if effort else {}


def _ignored(chat: ChatProcessor, body: ResponsesBody) -> list[str]:
    efforts = (None, "none", *chat.encoder.efforts)
    unmet = {
        "tools.type": any(tool.type not in KINDS for tool in body.tools),
        "reasoning.effort": body.reasoning.effort not in efforts,
        "text.verbosity": body.text.verbosity not in (None, "medium"),
        "top_logprobs": body.top_logprobs or "message.output_text.logprobs" in body.include,
        "truncation": body.truncation == "auto",
        "context_management": body.context_management,
        "moderation": body.moderation,
    }
    return [name for name, asked in unmet.items() if asked]


def _settings(body: ResponsesBody, params: SamplingParams, served: ServedModel) -> str:
    """The fields that a response repeats from its request, as JSON."""
    repeated = {
        "instructions",
        "previous_response_id",
        "store",
        "metadata",
        "tool_choice",
        "parallel_tool_calls",
        "reasoning",
    }
    settings: Json = body.model_dump(include=repeated) | {
        "object": "response",
        "created_at": int(time.time()),
        "model": served.name,
        "max_output_tokens": params.max_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p or 1.0,
        "text": body.text.model_dump(exclude_none=True, by_alias=True),
        "tools": [one.model_dump(exclude_none=True) for one in body.tools if one.type in KINDS],
        "truncation": "disabled",
    }
    return json.dumps(settings)
