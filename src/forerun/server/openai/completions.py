"""Turns a checked body into the engine's requests, and a writer for each one's answer."""

import logging
from dataclasses import dataclass

from forerun.chat import reasoning
from forerun.chat.answer_format import AnswerFormat
from forerun.engine.request import Request, RequestOptions
from forerun.errors import ModelError
from forerun.runtime.runtime import Runtime
from forerun.sampling.grammar import GrammarCompiler, GrammarState
from forerun.sampling.params import SamplingParams
from forerun.server.api_errors import blaming, invalid
from forerun.server.openai import bodies
from forerun.server.openai.choices import ChatChoice, Choice, TextChoice
from forerun.server.openai.translation import as_turn, offered_tools, sampling_params, wanted_schema
from forerun.text.tools import Tool
from forerun.utils.checks import is_integer, refuse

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

    def __init__(self, runtime: Runtime, capacity: int) -> None:
        self._model, self._chat = runtime.model, runtime.chat
        self._runtime = runtime
        self._capacity = capacity
        self._lexicon: GrammarCompiler | None = None
        try:
            self._lexicon = GrammarCompiler(
                self._model.tokenizer.core.to_str(),
                runtime.target.vocabulary,
                self._model.end_tokens(),
            )
        except ModelError as error:
            _log.warning("%s", error)

    def chat(self, data: bytes) -> Order:
        body = bodies.parse(bodies.ChatBody, data)
        self._check_size(body, 1)
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", 'needs "logprobs": true')
        params = sampling_params(
            body,
            self._chat.defaults,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
            chat_template_kwargs=body.chat_template_kwargs,
        )
        tools, required = offered_tools(body)
        messages = [as_turn(message, index) for index, message in enumerate(body.messages)]
        with blaming("messages"):
            tokens = self._chat.tokens(messages, tools, params.chat_template_kwargs)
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
        params = sampling_params(
            body,
            self._chat.defaults,
            max_tokens=1 if only_echo else body.max_tokens,
            logprobs=body.logprobs,
        )
        grammar = self._grammar(body, [], False, AnswerFormat())
        choices: list[Choice] = []
        for prompt in prompts:
            with blaming("prompt"):
                if not isinstance(prompt, str | list) or any(
                    isinstance(t, dict) for t in prompt[:1]
                ):
                    raise refuse("prompt", "text, token ids, or a list of either", prompt)
                tokens = self._chat.tokens(prompt)
            text = prompt if isinstance(prompt, str) else self._model.tokenizer.decode(tokens, True)
            choices += [
                TextChoice(request, self._spelling, text, body.echo, only_echo)
                for request in self._requests(body, tokens, params, grammar)
            ]
        return Order(body, choices)

    def _style(self, body: bodies.ChatBody, tools: list[Tool], prompt: list[int]) -> AnswerFormat:
        tokenizer = self._model.tokenizer
        template, ids = tokenizer.template_for(tools), tokenizer.vocabulary
        thinks = template.thinks or reasoning.CLOSE in ids
        markers = [reasoning.OPEN, reasoning.CLOSE] * thinks + template.syntax.markers * bool(tools)
        lexicon = self._lexicon
        return AnswerFormat(
            template.syntax,
            body.parallel_tool_calls and isinstance(body.tool_choice, str),
            reasoning.thinking_after(tokenizer.decode(prompt[-16:], True)) if thinks else "no",
            {m: ids[m] for m in markers if m in ids and lexicon and lexicon.is_opaque(ids[m])},
        )

    def _check_size(self, body: bodies.Body, prompts: int) -> None:
        if prompts * body.n > self._capacity:
            raise invalid(
                "n" if prompts == 1 else "prompt",
                f"{prompts * body.n} answers are more than the {self._capacity} that this server "
                "takes at once; ask in several requests, or raise --max-waiting",
            )

    def _requests(
        self,
        body: bodies.Body,
        tokens: list[int],
        params: SamplingParams,
        grammar: GrammarState | None,
    ) -> list[Request]:
        if body.speculation.draft_tokens and not self._runtime.drafters.choices:
            raise invalid(
                "speculation.draft_tokens",
                "this server has no drafter; leave it out",
            )
        raw = isinstance(body, bodies.CompletionBody)
        echo = isinstance(body, bodies.CompletionBody) and body.echo
        options = RequestOptions(
            grammar=grammar,
            draft_tokens=body.speculation.draft_tokens,
            scores_prompt=echo and params.logprobs is not None,
        )
        with blaming("logit_bias"):
            return self._chat.choices(tokens, params, raw, options, body.n)

    def _grammar(
        self, body: bodies.Body, tools: list[Tool], required: bool, style: AnswerFormat
    ) -> GrammarState | None:
        schema = wanted_schema(body.response_format)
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
