"""A request's options for sampling and stopping."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from forerun.errors import InputError
from forerun.utils.checks import (
    check_integer,
    check_number,
    check_text,
    is_integer,
    is_list,
    refuse,
)

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_VARIABLES_LENGTH = 1 << 20
MAX_SALT_LENGTH = 1024
RANDOM_SEED = -1
_CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")

_NUMBER_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}
_INTEGER_RANGES = {
    "max_tokens": (1, None),
    "thinking_budget": (0, None),
    "top_k": (0, None),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Options of one request. Those left as None follow the model's generation_config.json.

    Where that says nothing either, decoding is greedy and runs to the end of the context.
    As in other engines, -1 for `max_tokens` or `top_k` is no limit, and for `seed` a random one.
    Logits pass through the bias, the penalties, temperature, top-k, top-p and min-p, in that order.
    `prediction` is text that the answer is likely to resemble; it changes only the speed.
    `chat_template_kwargs` are further variables for the chat template, such as enable_thinking.
    Only requests with the same `cache_salt`, or with none, gain speed from each other's text.
    Without `cache_prompt`, a request uses nothing of earlier ones, and nothing of it is kept.
    A thinking model's reasoning is closed after `thinking_budget` tokens.
    `n` is the number of independent answers. One of `json_schema` (a dict or a pydantic model),
    `regex`, `choice` and `grammar` (GBNF or Lark) may constrain an answer's `content`.
    """

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: str | Sequence[str] = ()
    logprobs: int | None = None
    ignore_eos: bool = False
    prediction: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    cache_salt: str | None = field(default=None, repr=False)  # a secret, which no log should get
    cache_prompt: bool = True
    thinking_budget: int | None = None
    n: int = 1
    json_schema: Mapping[str, Any] | type | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        for name, no_limit in (("max_tokens", None), ("thinking_budget", None), ("top_k", 0)):
            if is_integer(getattr(self, name)) and getattr(self, name) == -1:
                object.__setattr__(self, name, no_limit)
        checked: dict[str, Any] = {
            "logit_bias": _checked_bias(self.logit_bias),
            "stop": _checked_stops(self.stop),
            "chat_template_kwargs": _checked_variables(self.chat_template_kwargs),
            "n": check_integer("n", self.n, 1, MAX_CHOICES),
            **_checked_constraint(self),
        }
        for name, span in _NUMBER_RANGES.items():
            if getattr(self, name) is not None:
                checked[name] = check_number(name, getattr(self, name), *span)
        for name, (lowest, highest) in _INTEGER_RANGES.items():
            if getattr(self, name) is not None:
                checked[name] = check_integer(name, getattr(self, name), lowest, highest)
        if self.top_p == 0:
            raise refuse("top_p", "above 0", self.top_p)
        for name in ("ignore_eos", "cache_prompt"):
            if not isinstance(getattr(self, name), bool):
                raise refuse(name, "True or False", getattr(self, name))
        if self.prediction is not None:
            check_text("prediction", self.prediction)
        if self.cache_salt is not None:
            _check_salt(self.cache_salt)
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def with_defaults(params: SamplingParams, defaults: SamplingParams) -> SamplingParams:
    """Fills unset options from `defaults`, except `max_tokens`, where None may mean no limit."""
    unset = {
        name: getattr(defaults, name)
        for name in _NUMBER_RANGES.keys() | {"top_k", "thinking_budget"}
        if getattr(params, name) is None
    }
    variables = {**defaults.chat_template_kwargs, **params.chat_template_kwargs}
    return replace(params, **unset, chat_template_kwargs=variables)


def _checked_constraint(params: SamplingParams) -> dict[str, Any]:
    given = {name: value for name in _CONSTRAINTS if (value := getattr(params, name)) is not None}
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} cannot be enforced together; give only one")
    checks: dict[str, Callable[[Any], Any]] = {
        "json_schema": _checked_schema,
        "regex": partial(check_text, "regex"),
        "choice": _checked_choice,
        "grammar": partial(check_text, "grammar"),
    }
    return {name: checks[name](value) for name, value in given.items()}


def _checked_choice(choice: Any) -> tuple[str, ...]:
    if not is_list(choice) or len(choice) == 0:
        raise refuse("choice", "a list of one or more texts", choice)
    return tuple(check_text("a choice", text) for text in choice)


def _checked_schema(schema: Any) -> dict[str, Any]:
    """Returns a copy of a schema, or a pydantic model's schema, as a dict."""
    is_model = isinstance(schema, type) and hasattr(schema, "model_json_schema")
    try:
        text = json.dumps({**(schema.model_json_schema() if is_model else schema)}, allow_nan=False)
    except (TypeError, ValueError, RuntimeError):
        raise refuse(
            "json_schema", "a JSON object, or a pydantic model that has a schema", schema
        ) from None
    copy: dict[str, Any] = json.loads(text)
    # pydantic allows extra keys only to drop them, and the LLM would go on inventing some.
    for node in (copy, *copy.get("$defs", {}).values()) if is_model else ():
        if "properties" in node:
            node.setdefault("additionalProperties", False)
    return copy


def _check_salt(salt: str) -> None:
    if not 0 < len(check_text("cache_salt", salt)) <= MAX_SALT_LENGTH:
        raise refuse("cache_salt", f"1 to {MAX_SALT_LENGTH} characters long", len(salt))


def _checked_bias(bias: Mapping[int, float] | None) -> dict[int, float]:
    if bias is not None and not isinstance(bias, Mapping):
        raise refuse("logit_bias", "a mapping from token ids to numbers", bias)
    return {
        check_integer("a token id in logit_bias", token, 0): check_number(
            "a value in logit_bias", value, -100, 100
        )
        for token, value in (bias or {}).items()
    }


def _checked_variables(variables: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        text = json.dumps({} if variables is None else {**variables}, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise refuse("chat_template_kwargs", "a JSON object", variables) from None
    if len(check_text("chat_template_kwargs", text)) > MAX_VARIABLES_LENGTH:
        raise refuse(
            "chat_template_kwargs", f"{MAX_VARIABLES_LENGTH} characters or fewer", len(text)
        )
    checked: dict[str, Any] = json.loads(text)
    if taken := checked.keys() & {"messages", "tools"}:
        raise refuse(
            "chat_template_kwargs", "other variables than the conversation's own", min(taken)
        )
    return checked


def _checked_stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else () if stop is None else stop
    if not isinstance(stops, Sequence) or len(stops) > MAX_STOPS:
        raise refuse("stop", f"a string or a list of at most {MAX_STOPS}", stop)
    for text in stops:
        if not 0 < len(check_text("a stop string", text)) <= MAX_STOP_LENGTH:
            raise refuse("a stop string", f"1 to {MAX_STOP_LENGTH} characters long", text)
    return tuple(stops)
