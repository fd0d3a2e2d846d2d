"""Translates OpenAI's request fields into sampling parameters and template variables."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from forerun.chat.templates.efforts import EFFORT, LEVELS
from forerun.engine.request import RequestOptions
from forerun.sampling.params import SamplingParams
from forerun.server.apis.api_errors import invalid
from forerun.server.apis.openai import bodies
from forerun.utils.checks import is_integer

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default `max_tokens` for a text completion
# Other names for a parameter. A later alias overrides an earlier one.
_ALIASES = {
    "n_predict": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "repeat_penalty": "repetition_penalty",
}
_BUDGET_FIELDS = ("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")
_SWITCH_FIELDS = ("reasoning_effort", "reasoning", "think", "thinking", "enable_thinking")


def sampling_params(
    body: bodies.Body, defaults: SamplingParams, caller: str, **others: Any
) -> SamplingParams:
    values = {"max_tokens": body.max_tokens, "stop": body.stop}
    if isinstance(body, bodies.CompletionBody) and body.max_tokens is None:
        values["max_tokens"] = defaults.max_tokens or _DEFAULT_COMPLETION_TOKENS
    fields = {}
    for alias, name in _ALIASES.items():
        # Clients send every engine's name for a parameter, and leave all but one neutral.
        neutral = (-1 if name == "max_tokens" else 1) if name in body.model_fields_set else None
        if getattr(body, alias) not in (None, neutral):
            values[name], fields[name] = getattr(body, alias), alias
    values["prediction"] = body.prediction and body.prediction.content
    values["logit_bias"] = {
        int(token) if token.isdecimal() and len(token) < 16 else token: bias
        for token, bias in body.logit_bias.items()
    }
    return body.params(defaults, caller, fields, **values | others)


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


class Thinking(NamedTuple):
    """The reasoning settings, gathered from the many fields that can set them."""

    variables: dict[str, Any]
    budget: int | None
    ignored: list[str]  # fields with an effort or value that cannot be passed to the model


def requested_thinking(body: bodies.ChatBody, reads_effort: bool) -> Thinking:
    variables: dict[str, Any] = {}
    ignored, budgets, switches = [], [getattr(body, name) for name in _BUDGET_FIELDS], []
    for name in _SWITCH_FIELDS:
        value = getattr(body, name)
        switches.append(_switch(value))
        details = value if isinstance(value, dict) else {"effort": value}
        budgets += [details.get("budget_tokens"), details.get("max_tokens")]
        if isinstance(effort := details.get("effort"), str) and effort not in ("", "none"):
            if reads_effort and effort in LEVELS:
                variables[EFFORT] = effort
            else:
                ignored.append(name)
        elif value and switches[-1] is None and not any(budgets[-2:]):
            ignored.append(name)
    budget = min((tokens for tokens in budgets if is_integer(tokens) and tokens >= 0), default=None)
    if budget == 0 or False in switches or True in switches:
        variables["enable_thinking"] = budget != 0 and False not in switches
    return Thinking(variables, budget, ignored)


def template_variables(body: bodies.ChatBody, thinking: Mapping[str, Any]) -> Any:
    variables = dict(thinking)
    if body.continue_final_message:
        if body.add_generation_prompt:
            raise invalid("add_generation_prompt", "it contradicts continue_final_message")
        variables["continue_final_message"] = True
    elif body.add_generation_prompt is False:
        variables["add_generation_prompt"] = False
    own = body.chat_template_kwargs
    return variables | (own or {}) if isinstance(own, dict | None) else own


def _switch(value: Any) -> bool | None:
    """Returns whether a field's value turns reasoning on or off, or None if it does neither."""
    match value:
        case False | "none" | {"effort": "none"} | {"enabled": False} | {"type": "disabled"}:
            return False
        case True | {"enabled": True} | {"type": "enabled" | "adaptive"}:
            return True
        case str(effort) | {"effort": str(effort)} if effort:
            return True
    return None
