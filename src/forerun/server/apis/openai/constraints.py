"""Reduces the many request fields that can constrain an answer to a single constraint."""

from typing import Any

from forerun.chat.tools.call_syntax import Tool
from forerun.server.apis.api_errors import invalid
from forerun.server.apis.common_fields import checked_offer
from forerun.server.apis.custom_tools import custom_function
from forerun.server.apis.openai import bodies

_ANY_OBJECT = {"type": "object"}
_UNSUPPORTED = (
    *("structural_tag", "whitespace_pattern"),
    *("disable_any_whitespace", "disable_additional_properties"),
)


def requested_constraint(body: bodies.Body) -> tuple[str, dict[str, Any]]:
    """Returns the field that asks for a constraint, and the arguments for `Constraint`."""
    format, vllm = body.response_format, body.structured_outputs
    for name in _UNSUPPORTED:
        if getattr(vllm, name):
            raise invalid(f"structured_outputs.{name}", "it is not supported; use a grammar")
    fields = [
        ("response_format", "schema", _schema_of(format)),
        ("json_schema", "schema", body.json_schema),
        ("guided_json", "schema", body.guided_json),
        ("structured_outputs.json", "schema", vllm.definition),
        ("guided_regex", "regex", body.guided_regex),
        ("structured_outputs.regex", "regex", vllm.regex),
        ("guided_choice", "choices", body.guided_choice),
        ("structured_outputs.choice", "choices", vllm.choice),
        ("grammar", "grammar", body.grammar),
        ("guided_grammar", "grammar", body.guided_grammar),
        ("structured_outputs.grammar", "grammar", vllm.grammar),
    ]
    asked = [(field, {kind: value}) for field, kind, value in fields if value not in (None, "", [])]
    # A schema is more specific than `json_object`, and so takes precedence.
    has_schema = any("schema" in arguments for _, arguments in asked)
    if (format.type == "json_object" or vllm.json_object) and not has_schema:
        field = "structured_outputs.json_object" if vllm.json_object else "response_format"
        asked.insert(0, (field, {"schema": _ANY_OBJECT}))
    field, arguments = asked[0] if asked else ("response_format", {})
    for other, other_arguments in asked:
        if other_arguments != arguments:
            raise invalid(other, f"it cannot be enforced together with {field}; leave one out")
    strict = format.strict is True or bool(format.json_schema and format.json_schema.strict is True)
    return field, arguments | {"strict": strict}


def _schema_of(format: bodies.ResponseFormat) -> dict[str, Any] | None:
    if format.type == "text":
        return None
    if format.json_schema:
        return format.json_schema.definition
    if format.type == "json_schema" and format.definition is None:
        raise invalid("response_format.json_schema", "field required")
    return format.definition or None if format.type == "json_object" else format.definition


def offered_tools(body: bodies.ChatBody) -> tuple[list[Tool], dict[str, Any]]:
    functions = []
    for index, tool in enumerate(body.tools):
        if tool.type == "custom" and (custom := tool.custom):
            functions.append(custom_function(custom.name, custom.description, custom.format))
        elif tool.type == "function" and tool.function:
            functions.append(tool.function.described())
        else:
            raise invalid(f"tools[{index}].{tool.type}", "field required")
    return checked_offer(functions, body.tool_choice, body.parallel_tool_calls)
