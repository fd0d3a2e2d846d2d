"""Requests that are expensive to prepare or to answer, each made at any scale."""

import json
import random
from collections.abc import Callable
from typing import Any, NamedTuple

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# A variable makes it loop, so that one server can also take good requests.
ENDLESS_TEMPLATE = (
    "{% if spin %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    "{% endif %}"
)
_WORDS = ("one", "two", "three", "red", "blue", "dog", "cat", "run", "house", "tree", "day", "old")


class Call(NamedTuple):
    path: str
    body: bytes


def chat(text: str = "Hello", **fields: Any) -> Call:
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 8} | fields
    return Call(CHAT, json.dumps(body).encode())


def completion(prompt: Any, **fields: Any) -> Call:
    return Call(COMPLETIONS, json.dumps({"prompt": prompt, "max_tokens": 1} | fields).encode())


def words(count: int, seed: int = 0) -> str:
    """About so many tokens."""
    return " ".join(random.Random(seed).choices(_WORDS, k=count))


def with_schema(schema: dict[str, Any], **fields: Any) -> Call:
    return chat(
        response_format={"type": "json_schema", "json_schema": {"schema": schema}}, **fields
    )


def references(count: int) -> Call:
    chain: dict[str, Any] = {
        f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(count)
    }
    return with_schema({"$defs": chain | {f"d{count}": {"type": "null"}}, "$ref": "#/$defs/d0"})


def properties(count: int, required: bool) -> Call:
    fields = {f"property_{number}": {"type": "string"} for number in range(count)}
    return with_schema({"type": "object", "properties": fields, "required": [*fields] * required})


def nested_lists(size: int) -> Call:
    return Call(CHAT, chat().body[:-1] + b', "unknown": [' + b"[[]]," * (size // 5) + b"0]}")


def predictions(count: int) -> Call:
    prediction = {"type": "content", "content": words(8000)}
    return completion([f"{n} a" for n in range(count)], prediction=prediction, max_tokens=4)


def messages(count: int) -> Call:
    roles = ("user", "assistant")
    return chat(messages=[{"role": roles[n % 2], "content": "Hi"} for n in range(count | 1)])


_PATTERN = {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}
_LONG: dict[str, Any] = {"max_tokens": 4000, "ignore_eos": True}
# Each is a list of requests that are sent at once.
COSTLY: dict[str, Callable[[], list[Call]]] = {
    "3,000 references in a chain": lambda: [references(3000)],
    "A pattern of 10^9 letters, n=32": lambda: [with_schema(_PATTERN, n=32)],
    "The same after a free choice": lambda: [
        chat(guided_regex="[bc]((a{1000}){1000}){1000}", n=32)
    ],
    "A const of 200 KB, n=32": lambda: [with_schema({"const": "ab c" * 50_000}, n=32)],
    "A const of 60 KB, n=32": lambda: [with_schema({"const": "ab c" * 15_000}, n=32)],
    "Six schemas of 5,000 optional properties": lambda: [properties(5000, False)] * 6,
    "Six schemas of 5,000 required properties": lambda: [properties(5000, True)] * 6,
    "280 prompts with a long prediction": lambda: [predictions(280)],
    "16 MB of nested lists": lambda: [nested_lists(16_700_000)],
    "Six of those": lambda: [nested_lists(16_700_000)] * 6,
    "A message of 16 MB": lambda: [chat(words(3_500_000))],
    "n=128, long answers": lambda: [chat(n=128, **_LONG)],
    "The same with 64 guesses and 20 logprobs": lambda: [
        chat(n=128, **_LONG, logprobs=True, top_logprobs=20, speculation={"draft_tokens": 64})
    ],
    "The same with a long prediction": lambda: [
        chat(n=128, **_LONG, prediction={"content": words(8000)}, speculation={"draft_tokens": 2})
    ],
    "A prompt that fills the context": lambda: [chat(words(8100))],
    "64 such prompts": lambda: [completion([words(8100, seed) for seed in range(64)])],
    "echo of 1,000 tokens, 20 logprobs, n=128": lambda: [
        completion(words(1000), echo=True, logprobs=20, n=128)
    ],
    "A template that never ends": lambda: [chat(chat_template_kwargs={"spin": True})],
}
# Within the limits: the unit, the larger of two sizes, and the request at a size.
SCALED: dict[str, tuple[int, Callable[[int], Call]]] = {
    "references": (900, references),
    "required properties": (5000, lambda count: properties(count, True)),
    "optional properties": (1000, lambda count: properties(count, False)),
    "bytes of const": (60_000, lambda size: with_schema({"const": "ab c" * (size // 4)})),
    "bytes of nested lists": (16_000_000, nested_lists),
    "prompts with a prediction": (280, predictions),
    "messages": (200, messages),
    "choices of an echo": (120, lambda n: completion(words(500, n), echo=True, logprobs=5, n=n)),
}
