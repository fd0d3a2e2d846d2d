"""From the fields of OpenAI's API to what the sampler, grammars and chat templates take."""

import contextlib
from typing import Any

from pydantic_core import from_json

from forerun.chat.tools import Tool
from forerun.sampling.params import SamplingParams
from forerun.server.api_errors import blaming, invalid
from forerun.server.openai import bodies
from forerun.utils.checks import is_integer

_AS_GIVEN = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "seed",
    "stop",
    "ignore_eos",
)


def sampling_params(body: bodies.Body, defaults: SamplingParams, **others: Any) -> SamplingParams:
    values = {name: getattr(body, name) for name in _AS_GIVEN} | others
    values["prediction"] = body.prediction and body.prediction.content
    values["logit_bias"] = {
        int(token) if token.isdecimal() and len(token) < 16 else token: bias
        for token, bias in body.logit_bias.items()
    }
    if body.temperature is None and defaults.temperature is None:
        values["temperature"] = 1.0
    # Other servers' ways to say "all tokens", "only the best" and "no stop string".
    if is_integer(body.top_k) and body.top_k == -1:
        values["top_k"] = 0
    if body.top_p == 0 and body.top_p is not False:
        values["top_p"] = 1e-9
    if isinstance(body.stop, str | list):
        stops = body.stop if isinstance(body.stop, list) else [body.stop]
        values["stop"] = [stop for stop in stops if stop != ""]
    for name, value in values.items():
        with blaming(name):
            SamplingParams(**{name: value})
    return SamplingParams(**values)


def wanted_schema(wanted: bodies.ResponseFormat) -> dict[str, Any] | None:
    if wanted.type != "json_schema":
        return {"type": "object"} if wanted.type == "json_object" else None
    if wanted.json_schema is None:
        raise invalid("response_format.json_schema", "field required")
    return wanted.json_schema.definition


def offered_tools(body: bodies.ChatBody) -> tuple[list[Tool], bool]:
    """The tools that the model may call, and whether it must."""
    tools: dict[str, Tool] = {t.function.name: t.model_dump(exclude_none=True) for t in body.tools}
    if len(tools) < len(body.tools):
        raise invalid("tools", "two functions have the same name")
    match body.tool_choice:
        case "none":
            return [], False
        case "auto":
            return list(tools.values()), False
        case "required" if tools:
            return list(tools.values()), True
        case {"type": "function", "function": {"name": str(name)}} if name in tools:
            return [tools[name]], True
    raise invalid(
        "tool_choice",
        'must be "none" or "auto", or with tools "required" or '
        '{"type": "function", "function": {"name": one of theirs}}',
    )


def as_turn(message: bodies.Message, index: int) -> dict[str, Any]:
    """As chat templates expect it."""
    if message.content is None and message.role != "assistant":
        raise invalid(f"messages[{index}].content", "field required")
    turn = message.model_dump(exclude_defaults=True, exclude={"tool_calls"})
    turn |= {"role": message.role.replace("developer", "system"), "content": message.content or ""}
    for call in message.tool_calls:
        function = call.function.model_dump()
        with contextlib.suppress(ValueError):
            function["arguments"] = from_json(call.function.arguments, allow_inf_nan=False)
        turn.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    return turn
