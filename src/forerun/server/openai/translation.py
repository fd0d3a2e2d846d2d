"""From the fields of OpenAI's API to what the sampler and chat templates take."""

from collections.abc import Sequence
from typing import Any

from forerun.engine.request import RequestOptions
from forerun.sampling.params import SamplingParams
from forerun.server.api_errors import invalid
from forerun.server.openai import bodies

_COMPLETION_TOKENS = 16
# Other names for a parameter, each of which overrules those before it.
_ALIASES = {
    "n_predict": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "repeat_penalty": "repetition_penalty",
}
_UNREADABLE = {"function_call": "use tool_calls", "images": "send text", "audio": "send text"}
_BUDGETS = ("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")
_SWITCHES = ("reasoning_effort", "reasoning", "think", "thinking", "enable_thinking")


def sampling_params(body: bodies.Body, defaults: SamplingParams, **others: Any) -> SamplingParams:
    values = {"max_tokens": body.max_tokens, "stop": body.stop}
    if isinstance(body, bodies.CompletionBody) and body.max_tokens is None:
        values["max_tokens"] = defaults.max_tokens or _COMPLETION_TOKENS
    fields = {}
    for alias, name in _ALIASES.items():
        # Clients send every engine's name for it, and leave all but one at its neutral value.
        neutral = (-1 if name == "max_tokens" else 1) if name in body.model_fields_set else None
        if getattr(body, alias) not in (None, neutral):
            values[name], fields[name] = getattr(body, alias), alias
    values["prediction"] = body.prediction and body.prediction.content
    values["logit_bias"] = {
        int(token) if token.isdecimal() and len(token) < 16 else token: bias
        for token, bias in body.logit_bias.items()
    }
    return body.params(defaults, fields, **values | others)


def request_options(body: bodies.Body, scores_prompt: bool = False) -> RequestOptions:
    return RequestOptions(
        allowed_tokens=frozenset(body.allowed_token_ids) or None,
        stop_tokens=frozenset(body.stop_token_ids),
        min_tokens=body.min_tokens,
        keeps_stop=body.include_stop_str_in_output,
        shows_controls=not body.skip_special_tokens,
        keeps_logprobs=False,
        draft_tokens=body.speculation.draft_tokens,
        scores_prompt=scores_prompt,
    )


def template_variables(body: bodies.ChatBody, efforts: Sequence[str]) -> tuple[Any, list[str]]:
    """Also returns the fields that ask for an amount of thinking which the model cannot be told."""
    variables: dict[str, Any] = {}
    ignored = []
    for name in (*_SWITCHES, *_BUDGETS):
        if (value := getattr(body, name)) is not None:
            thinks, asks_more = _budget(value) if name in _BUDGETS else _switch(value)
            if thinks is not None:
                variables["enable_thinking"] = thinks and variables.get("enable_thinking", True)
            effort = value.get("effort") if isinstance(value, dict) and len(value) == 1 else value
            if name in _SWITCHES and effort in efforts:
                variables["reasoning_effort"], asks_more = effort, False
            ignored += [name] * asks_more
    if body.continue_final_message:
        if body.add_generation_prompt:
            raise invalid("add_generation_prompt", "it contradicts continue_final_message")
        variables["continue_final_message"] = True
    elif body.add_generation_prompt is False:
        variables["add_generation_prompt"] = False
    own = body.chat_template_kwargs
    return variables | (own or {}) if isinstance(own, dict | None) else own, ignored


def _switch(value: Any) -> tuple[bool | None, bool]:
    """Whether to think, if it says so, and whether it asks for more than that."""
    match value:
        case False | "none" | {"effort": "none"} | {"enabled": False} | {"type": "disabled"}:
            return False, False
        case True:
            return True, False
        case {"enabled": True} | {"type": "enabled"}:
            return True, len(value) > 1
        case str() | {"effort": str()}:
            return (True, True) if value else (None, False)
    return None, bool(value)


def _budget(value: Any) -> tuple[bool | None, bool]:
    return (False, False) if value == 0 else (None, value != -1)


def as_turn(message: bodies.Message, index: int) -> dict[str, Any]:
    """As the chat layer expects it."""
    if message.content is None and message.role != "assistant":
        raise invalid(f"messages[{index}].content", "field required")
    for name, fix in _UNREADABLE.items():
        if getattr(message, name):
            raise invalid(f"messages[{index}].{name}", f"it is not supported; {fix}")
    turn = message.model_dump(exclude_defaults=True, exclude={"tool_calls", "reasoning", "refusal"})
    refusal = message.refusal if isinstance(message.refusal, str) else ""
    turn |= {"role": message.role, "content": message.content or refusal}
    if isinstance(message.reasoning, str):
        turn.setdefault("reasoning_content", message.reasoning)
    if message.tool_calls:
        turn["tool_calls"] = [
            {"id": call.id, "type": "function", "function": call.function.model_dump()}
            for call in message.tool_calls
        ]
    return turn
