"""Turns a Messages API request body into a query, in a worker."""

import json
from functools import partial
from typing import Any

from forerun.chat.content_parts import ContentReader
from forerun.chat.grammars.constraint import Constraint
from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Query
from forerun.chat.templates.efforts import EFFORT, LEVELS
from forerun.chat.tools.call_syntax import Tool
from forerun.chat.tools.tool_offer import Function
from forerun.engine.request import RequestOptions
from forerun.server.apis.anthropic import message_bodies
from forerun.server.apis.anthropic.message_bodies import MessagesBody
from forerun.server.apis.anthropic.message_turns import turns_of
from forerun.server.apis.anthropic.message_writer import MessageWriter
from forerun.server.apis.api_errors import blame_on, blaming, invalid
from forerun.server.apis.common_fields import checked_offer
from forerun.server.apis.validation import read_json, validated
from forerun.server.apis.wire_format import ParsedBody, ServedModel

_FIELDS = {"prompt": "messages", "constraint": "output_config.format", "stop": "stop_sequences"}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def parse(chat: ChatProcessor, data: bytes, served: ServedModel) -> ParsedBody:
    body = validated(MessagesBody, read_json(data))
    body.check_drafter(served)
    reader = ContentReader()
    checked = chat.check(_query(chat, body, served, reader), blame_on(_FIELDS))
    omits_reasoning = bool(body.thinking and body.thinking.display == "omitted")
    max_new_tokens = 0 if body.max_tokens == 0 else checked.params.max_tokens
    ignored = _ignored_fields(chat, body) + sorted(reader.omitted)
    make_writer = partial(MessageWriter, served.name, max_new_tokens, omits_reasoning)
    return ParsedBody(checked, body.stream, ignored, _FIELDS, make_writer, body.return_progress)


def count_tokens(chat: ChatProcessor, data: bytes, served: ServedModel) -> bytes:
    query = _query(chat, validated(MessagesBody, read_json(data)), served, ContentReader())
    with blaming("messages"):
        return json.dumps({"input_tokens": len(chat.prompt_tokens(query))}).encode()


def _query(
    chat: ChatProcessor, body: MessagesBody, served: ServedModel, reader: ContentReader
) -> Query:
    for name in ("mcp_servers", "container"):
        if getattr(body, name):
            raise invalid(name, "this server runs no tools; offer them in tools")
    turns, (tools, calling) = turns_of(body, reader), _offer(body)
    variables = _thinking_variables(chat, body)
    if turns[-1]["role"] == "assistant":  # the answer continues this message
        variables["continue_final_message"] = True
    output_format = body.output_config.format or body.output_format
    params = body.params(
        chat.defaults,
        served.caller,
        _FIELDS,
        max_tokens=1 if body.max_tokens == 0 else body.max_tokens,  # 0 asks only for prefill
        thinking_budget=body.thinking.budget_tokens if body.thinking else None,
        stop=body.stop_sequences,
        chat_template_kwargs=variables | body.chat_template_kwargs,
    )
    return Query(
        prompts=[turns],
        params=params,
        tools=tools,
        constraint=Constraint(
            schema=output_format.definition if output_format else None, **calling
        ),
        splits_answer=True,
        streams=body.stream,
        options=RequestOptions(draft_tokens=body.speculation.draft_tokens),
    )


def _current_tools(body: MessagesBody) -> list[message_bodies.Tool]:
    """Returns the request's tools, after the conversation's additions and removals."""
    added, removed = {}, set[str | None]()
    for block in (block for message in body.messages for block in message.content):
        name = str(block.tool.get("name"))
        if block.type == "tool_addition" and "definition" in block.tool:
            tool = validated(message_bodies.Tool, block.tool["definition"])
            added[name := str(tool.name)] = tool
        if block.type in ("tool_addition", "tool_removal"):
            (removed.add if block.type == "tool_removal" else removed.discard)(name)
    tools = [*(tool for tool in body.tools if tool.name not in added), *added.values()]
    return [tool for tool in tools if tool.name not in removed]


def _offer(body: MessagesBody) -> tuple[list[Tool], dict[str, Any]]:
    functions = []
    for number, tool in enumerate(_current_tools(body)):
        if tool.type == "custom":
            if tool.name is None:
                raise invalid(f"tools[{number}].name", "field required")
            functions.append(Function(tool.name, tool.description, tool.input_schema, tool.strict))
    requested, names = body.tool_choice, [function.name for function in functions]
    if (requested.type == "any" and not names) or (
        requested.type == "tool" and requested.name not in names
    ):
        raise invalid("tool_choice", "it asks for a call, so tools must have such a tool")
    choice = _TOOL_CHOICES.get(requested.type) or {"type": "function", "name": requested.name}
    return checked_offer(functions, choice, not requested.disable_parallel_tool_use)


def _thinking_variables(chat: ChatProcessor, body: MessagesBody) -> dict[str, Any]:
    """Returns the template variables for reasoning.

    In this API reasoning is off unless the request or the server's default turns it on.
    """
    default = chat.defaults.chat_template_kwargs.get("enable_thinking", False)
    variables = {"enable_thinking": body.thinking.type != "disabled" if body.thinking else default}
    if body.output_config.effort in LEVELS:
        variables[EFFORT] = body.output_config.effort
    return variables


def _ignored_fields(chat: ChatProcessor, body: MessagesBody) -> list[str]:
    effort = body.output_config.effort
    unsupported = {
        "tools.type": any(tool.type != "custom" for tool in body.tools),
        "output_config.effort": effort and not (chat.encoder.reads_effort and effort in LEVELS),
    }
    return [name for name, asked in unsupported.items() if asked]
