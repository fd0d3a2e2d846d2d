"""The share of a conversation's prompts, after the first, that a running server finds cached."""

import argparse
import secrets
from collections.abc import Iterator
from typing import Any

import anthropic
import openai

SYSTEM = "You are a patient teacher of geography. Answer in two or three sentences."
QUESTIONS = (
    *("What is a river delta?", "Name a famous one.", "Why do people live there?"),
    *("What threatens it?", "How does an estuary differ?", "Which has more fish?"),
    *("What is an oxbow lake?", "How long does one last?", "Do glaciers make lakes?", "Sum it up."),
)
# For each turn: the tokens of its prompt, and those that were cached.
Counts = Iterator[tuple[int, int]]


def chat(url: str, fields: dict[str, Any], tokens: int) -> Counts:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    turns: list[Any] = [{"role": "system", "content": SYSTEM}]
    for question in QUESTIONS:
        turns.append({"role": "user", "content": question})
        reply: Any = client.chat.completions.create(
            model="any", messages=turns, max_tokens=tokens, extra_body=fields
        )
        turns.append(reply.choices[0].message.to_dict())
        yield reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens


def responses(url: str, fields: dict[str, Any], tokens: int) -> Counts:
    client, previous = openai.OpenAI(base_url=f"{url}/v1", api_key="unused"), None
    for question in QUESTIONS:
        reply: Any = client.responses.create(
            model="any",
            instructions=SYSTEM,
            input=question,
            previous_response_id=previous,
            max_output_tokens=tokens,
            extra_body=fields,
        )
        previous = reply.id
        yield reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens


def messages(url: str, fields: dict[str, Any], tokens: int) -> Counts:
    client = anthropic.Anthropic(base_url=url, api_key="unused")
    turns: list[Any] = []
    for question in QUESTIONS:
        turns.append({"role": "user", "content": question})
        system: Any = [
            {"type": "text", "text": text}
            for text in (f"x-anthropic-billing-header: cch={len(turns)};", SYSTEM)
        ]
        reply: Any = client.messages.create(
            model="any", system=system, messages=turns, max_tokens=tokens, extra_body=fields
        )
        turns.append({"role": "assistant", "content": reply.content})
        cached = reply.usage.cache_read_input_tokens
        yield reply.usage.input_tokens + cached, cached


def main() -> None:
    apis = {api.__name__: api for api in (chat, responses, messages)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("--apis", nargs="+", choices=apis, default=list(apis))
    parser.add_argument("--tokens", type=int, default=100)
    options = parser.parse_args()

    for name in options.apis:
        fields = {"temperature": 0, "cache_salt": secrets.token_hex(8)}
        _, *later = apis[name](options.url, fields, options.tokens)
        read, cached = map(sum, zip(*later, strict=True))
        print(f"{name}: {cached} of {read} tokens, {cached / read:.1%}", flush=True)
