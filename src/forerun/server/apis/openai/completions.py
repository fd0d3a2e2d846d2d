"""Turns a chat or text completion request body into a query, in a worker."""

from functools import partial
from typing import Any

from forerun.chat.content_parts import ContentReader
from forerun.chat.grammars.constraint import Constraint
from forerun.chat.infill import Infill
from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Query
from forerun.server.apis.api_errors import blame_on, blaming, invalid
from forerun.server.apis.openai import bodies
from forerun.server.apis.openai.chat_turns import turns_of
from forerun.server.apis.openai.constraints import offered_tools, requested_constraint
from forerun.server.apis.openai.replies import (
    ReplyStyle,
    chat_reply_writer,
    max_reply_logprobs,
    text_reply_writer,
)
from forerun.server.apis.openai.text_choices import PromptText
from forerun.server.apis.openai.translation import (
    request_options,
    requested_thinking,
    sampling_params,
    template_variables,
)
from forerun.server.apis.validation import read_json
from forerun.server.apis.wire_format import ParsedBody, ServedModel
from forerun.text.detokenizer import Detokenizer
from forerun.text.tokenizer import Tokenizer
from forerun.utils.checks import is_integer, refuse


def parse_chat(chat: ChatProcessor, data: bytes, served: ServedModel) -> ParsedBody:
    body, ignored = bodies.parse(bodies.ChatBody, read_json(data))
    _check(body, 1, served)
    query, fields, unsupported = chat_query(chat, body, served)
    custom = {tool.custom.name for tool in body.tools if tool.custom}
    make_writer = partial(chat_reply_writer, _style(body, served), body.include_reasoning, custom)
    checked = chat.check(query, blame_on(fields))
    return ParsedBody(
        checked, body.stream, ignored + unsupported, fields, make_writer, body.return_progress
    )


def chat_query(
    chat: ChatProcessor, body: bodies.ChatBody, served: ServedModel
) -> tuple[Query, dict[str, str], list[str]]:
    """Returns the query, the request field behind each of its parts, and the ignored fields."""
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", 'needs "logprobs": true')
    thinking, reader = requested_thinking(body, chat.encoder.reads_effort), ContentReader()
    params = sampling_params(
        body,
        chat.defaults,
        served.caller,
        thinking_budget=thinking.budget,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        chat_template_kwargs=template_variables(body, thinking.variables),
    )
    (tools, calling), (field, constraint_args) = offered_tools(body), requested_constraint(body)
    query = Query(
        prompts=[turns_of(body.messages, reader)],
        params=params,
        tools=tools,
        constraint=Constraint(**constraint_args, **calling),
        n=body.n,
        splits_answer=True,
        streams=body.stream,
        options=request_options(body),
    )
    return (
        query,
        {"prompt": "messages", "constraint": field},
        thinking.ignored + sorted(reader.omitted),
    )


def parse_text(chat: ChatProcessor, data: bytes, served: ServedModel) -> ParsedBody:
    body, ignored = bodies.parse(bodies.CompletionBody, read_json(data))
    many = isinstance(body.prompt, list) and body.prompt and not is_integer(body.prompt[0])
    prompts = body.prompt if many else [body.prompt]
    _check(body, len(prompts), served)
    only_echo = body.echo and body.max_tokens == 0
    limit = {"max_tokens": 1} if only_echo else {}
    params = sampling_params(body, chat.defaults, served.caller, logprobs=body.logprobs, **limit)
    with blaming("prompt"):
        for prompt in prompts:
            if not isinstance(prompt, str | list) or any(isinstance(t, dict) for t in prompt[:1]):
                raise refuse("prompt", "text, token ids, or a list of either", prompt)
    if body.suffix and (body.echo or not all(isinstance(prompt, str) for prompt in prompts)):
        raise invalid("suffix", "it goes with a prompt of text, and not with echo")
    field, constraint_args = requested_constraint(body)
    scores = body.echo and body.logprobs is not None
    query = Query(
        prompts=[Infill(prompt, body.suffix) for prompt in prompts] if body.suffix else prompts,
        params=params,
        raw=True,
        adds_bos=body.add_special_tokens,
        constraint=Constraint(**constraint_args),
        n=body.n,
        options=request_options(body, scores),
    )
    fields = {"constraint": field}
    if body.suffix and not chat.prompts.infill.is_supported:
        fields["prompt"] = "suffix"
    checked = chat.check(query, blame_on(fields))
    wanted = sum(map(len, checked.prompts)) * (1 + (body.logprobs or 0)) * scores
    if wanted > (max_entries := max_reply_logprobs(chat)):
        raise invalid(
            "logprobs",
            f"echo would give {wanted}, and the limit is {max_entries}; send fewer prompts",
        )
    texts = [_prompt_text(prompt, body, scores, chat.tokenizer) for prompt in prompts]
    make_writer = partial(
        text_reply_writer, _style(body, served), texts, only_echo, checked.options
    )
    return ParsedBody(checked, body.stream, ignored, fields, make_writer, body.return_progress)


def _prompt_text(
    prompt: Any, body: bodies.CompletionBody, scored: bool, tokenizer: Tokenizer
) -> PromptText:
    text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt, keep_special=True)
    offsets: list[int] = []
    if scored and isinstance(prompt, str):
        offsets = tokenizer.offsets(prompt, body.add_special_tokens)
    elif scored:
        stream, reached = Detokenizer(tokenizer, (), shows_controls=True), 0
        for token in prompt:
            offsets.append(reached)
            reached += len(stream.push(token))
    return PromptText(text if body.echo else None, len(text), offsets)


def _style(body: bodies.Body, served: ServedModel) -> ReplyStyle:
    usage = body.stream and body.stream_options.include_usage
    return ReplyStyle(served.name, body.n, body.stream, usage, body.speculation.origins)


def _check(body: bodies.Body, prompts: int, served: ServedModel) -> None:
    if prompts * body.n > served.capacity:
        raise invalid(
            "n" if prompts == 1 else "prompt",
            f"{prompts * body.n} answers are more than the limit of {served.capacity} that this "
            "server takes at once; ask in several requests, or raise --max-waiting",
        )
    body.check_drafter(served)
