"""Tools and schemas for the tests of chat."""

import json

ADD, NEG = (
    '{"name": "add", "arguments": {"a": 1, "b": 2}}',
    '{"name": "neg", "arguments": {"x": 3}}',
)
OK = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
AS_OK = {"type": "json_schema", "json_schema": {"name": "ok", "schema": OK}}


def tool(name, *parameters):
    fields = {parameter: {"enum": [1, 2, 3]} for parameter in parameters}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [tool("add", "a", "b"), tool("neg", "x")]


def calls_of(message):
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls
    ]


def as_schema(schema, **others):
    named = {"schema": schema, **others}
    return {"response_format": {"type": "json_schema", "json_schema": named}}
