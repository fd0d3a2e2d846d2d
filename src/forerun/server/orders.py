"""Turns a checked body into the engine's requests, and a writer for each one's answer."""

import contextlib
import logging
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from forerun.assembly import Assembly
from forerun.checks import is_integer, refuse
from forerun.engine.request import Extras, Request
from forerun.errors import ModelError
from forerun.sampling.grammar import GrammarState, Lexicon
from forerun.sampling.params import SamplingParams
from forerun.server import bodies
from forerun.server.choices import ChatChoice, Choice, TextChoice
from forerun.server.refusals import blaming, invalid
from forerun.text import thoughts
from forerun.text.lark import Style
from forerun.text.tools import Tool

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

_log = logging.getLogger("forerun")


@dataclass(frozen=True)
class Order:
    body: bodies.Body
    choices: list[Choice]  # `n` for each prompt

    @property
    def requests(self) -> list[Request]:
        return [choice.request for choice in self.choices]


class Desk:
    """Any thread may use it. `capacity` is the most requests that one order may make."""

    def __init__(self, assembly: Assembly, capacity: int) -> None:
        self._model, self._intake = assembly.model, assembly.intake
        self._assembly = assembly
        self._capacity = capacity
        self._lexicon: Lexicon | None = None
        try:
            self._lexicon = Lexicon(
                self._model.tokenizer.core.to_str(),
                assembly.target.vocabulary,
                self._model.end_tokens(),
            )
        except ModelError as error:
            _log.warning("%s", error)

    def chat(self, data: bytes) -> Order:
        body = bodies.parse(bodies.ChatBody, data)
        self._check_size(body, 1)
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", 'needs "logprobs": true')
        params = self._params(
            body,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
            chat_template_kwargs=body.chat_template_kwargs,
        )
        tools, required = _offered_tools(body)
        messages = [_message(message, index) for index, message in enumerate(body.messages)]
        with blaming("messages"):
            tokens = self._intake.tokens(messages, tools, params.chat_template_kwargs)
            style = self._style(body, tools, tokens)
        requests = self._requests(body, tokens, params, self._grammar(body, tools, required, style))
        names = {tool["function"]["name"] for tool in tools}
        return Order(body, [ChatChoice(one, self._spelling, names, style) for one in requests])

    def completion(self, data: bytes) -> Order:
        body = bodies.parse(bodies.CompletionBody, data)
        many = isinstance(body.prompt, list) and body.prompt and not is_integer(body.prompt[0])
        prompts = body.prompt if many else [body.prompt]
        self._check_size(body, len(prompts))
        only_echo = body.echo and body.max_tokens == 0
        params = self._params(
            body, max_tokens=1 if only_echo else body.max_tokens, logprobs=body.logprobs
        )
        grammar = self._grammar(body, [], False, Style())
        choices: list[Choice] = []
        for prompt in prompts:
            with blaming("prompt"):
                if not isinstance(prompt, str | list) or any(
                    isinstance(t, dict) for t in prompt[:1]
                ):
                    raise refuse("prompt", "text, token ids, or a list of either", prompt)
                tokens = self._intake.tokens(prompt)
            text = prompt if isinstance(prompt, str) else self._model.tokenizer.decode(tokens, True)
            choices += [
                TextChoice(request, self._spelling, text, body.echo, only_echo)
                for request in self._requests(body, tokens, params, grammar)
            ]
        return Order(body, choices)

    def _style(self, body: bodies.ChatBody, tools: list[Tool], prompt: list[int]) -> Style:
        tokenizer = self._model.tokenizer
        template, ids = tokenizer.template_for(tools), tokenizer.vocabulary
        thinks = template.thinks or thoughts.CLOSE in ids
        markers = [thoughts.OPEN, thoughts.CLOSE] * thinks + template.syntax.markers * bool(tools)
        lexicon = self._lexicon
        return Style(
            template.syntax,
            body.parallel_tool_calls and isinstance(body.tool_choice, str),
            thoughts.thinking_after(tokenizer.decode(prompt[-16:], True)) if thinks else "no",
            {m: ids[m] for m in markers if m in ids and lexicon and lexicon.is_opaque(ids[m])},
        )

    def _check_size(self, body: bodies.Body, prompts: int) -> None:
        if prompts * body.n > self._capacity:
            raise invalid(
                "n" if prompts == 1 else "prompt",
                f"{prompts * body.n} answers are more than the {self._capacity} that this server "
                "takes at once; ask in several requests, or raise --max-waiting",
            )

    def _params(self, body: bodies.Body, **others: Any) -> SamplingParams:
        values = {name: getattr(body, name) for name in _AS_GIVEN} | others
        values["prediction"] = body.prediction and body.prediction.content
        values["logit_bias"] = {
            int(token) if token.isdecimal() and len(token) < 16 else token: bias
            for token, bias in body.logit_bias.items()
        }
        if body.temperature is None and self._intake.defaults.temperature is None:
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

    def _requests(
        self,
        body: bodies.Body,
        tokens: list[int],
        params: SamplingParams,
        grammar: GrammarState | None,
    ) -> list[Request]:
        if body.speculation.draft_tokens and not self._assembly.drafters.choices:
            raise invalid(
                "speculation.draft_tokens",
                "this server has no drafter; leave it out",
            )
        raw = isinstance(body, bodies.CompletionBody)
        echo = isinstance(body, bodies.CompletionBody) and body.echo
        extras = Extras(
            grammar=grammar,
            draft_tokens=body.speculation.draft_tokens,
            scores_prompt=echo and params.logprobs is not None,
        )
        with blaming("logit_bias"):
            return self._intake.choices(tokens, params, raw, extras, body.n)

    def _grammar(
        self, body: bodies.Body, tools: list[Tool], required: bool, style: Style
    ) -> GrammarState | None:
        schema = _schema(body.response_format)
        if schema is None and not required:
            return None
        if not required:
            grammar = self._compiled("response_format", style.grammar(schema, []))
            if not tools:
                return grammar
        return self._compiled("tools", style.grammar(None if required else schema, tools))

    def _compiled(self, param: str, lark: str) -> GrammarState:
        if self._lexicon is None:
            raise invalid(param, "grammars cannot be used with this model's tokenizer")
        with blaming(param):
            return self._lexicon.compile(lark)

    def _spelling(self, token: int) -> bytes:
        if self._lexicon:
            return self._lexicon.spelling(token)
        return self._model.tokenizer.decode([token], keep_special=True).encode()


def _schema(wanted: bodies.ResponseFormat) -> dict[str, Any] | None:
    if wanted.type != "json_schema":
        return {"type": "object"} if wanted.type == "json_object" else None
    if wanted.json_schema is None:
        raise invalid("response_format.json_schema", "field required")
    return wanted.json_schema.definition


def _offered_tools(body: bodies.ChatBody) -> tuple[list[Tool], bool]:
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


def _message(message: bodies.Message, index: int) -> dict[str, Any]:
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
