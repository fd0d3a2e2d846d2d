"""vLLM's `/tokenize` and `/detokenize`. Both run in a worker, and ignore the context limit."""

import json

from pydantic import Field

from forerun.chat.processor import ChatProcessor
from forerun.server.apis.api_errors import blaming, invalid
from forerun.server.apis.openai.bodies import ChatBody, parse
from forerun.server.apis.openai.completions import chat_query
from forerun.server.apis.validation import JsonObject, read_json, validated
from forerun.server.apis.wire_format import ServedModel


class TokenizeBody(JsonObject):
    """The body of `/tokenize`. A body with `messages` is also parsed as a `ChatBody`."""

    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(JsonObject):
    tokens: list[int] = Field(fail_fast=True)


def tokenize(chat: ChatProcessor, data: bytes, served: ServedModel) -> bytes:
    given = read_json(data)
    body = validated(TokenizeBody, given)
    if (body.prompt is None) == (given.get("messages") is None):
        raise invalid("prompt", "give either this or messages")
    if body.prompt is None:
        query = chat_query(chat, parse(ChatBody, given)[0], served)[0]
        with blaming("messages"):
            tokens = chat.prompt_tokens(query)
    else:
        with blaming("prompt"):
            tokens = chat.tokenizer.encode(body.prompt, body.add_special_tokens)
    names = list(map(chat.tokenizer.core.id_to_token, tokens)) if body.return_token_strs else None
    reply = {
        "count": len(tokens),
        "max_model_len": chat.context,
        "tokens": tokens,
        "token_strs": names,
    }
    return json.dumps(reply).encode()


def detokenize(chat: ChatProcessor, data: bytes, _served: ServedModel) -> bytes:
    body = validated(DetokenizeBody, read_json(data))
    with blaming("tokens"):
        tokens = chat.prompts.checked_ids("tokens", body.tokens)
    return json.dumps({"prompt": chat.tokenizer.decode(tokens, keep_special=True)}).encode()
