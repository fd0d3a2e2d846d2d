"""Anthropic's API, through its own client, on a model that says each message back."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent

from serving import MESSAGES, PARROT, named_events, serving, user
from tools import ADD, NEG, TOOLS

CALLS = f"<tool_call>{ADD}</tool_call>\n<tool_call>{NEG}</tool_call>"
OFFERED = [
    {"name": one["function"]["name"], "input_schema": one["function"]["parameters"]}
    for one in TOOLS
]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.fixture(scope="module")
def server(roomy):
    with serving(
        roomy, "--draft", "lookup", "--temperature", 0, program=PARROT, key="sesame"
    ) as server:
        yield server


def ask(server, messages, max_tokens=500, **fields):
    """The reply, which a stream must build too."""
    messages = user(messages) if isinstance(messages, str) else messages
    fields |= {"model": "any", "max_tokens": max_tokens, "messages": messages}
    whole = server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()

    def essence(message):
        blocks = [
            one.model_dump(include={"type", "text", "thinking", "signature", "name", "input"})
            for one in message.content
        ]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert essence(streamed) == essence(whole)
    assert streamed.usage.cache_read_input_tokens > 0
    return whole


def count(server, **fields):
    return server.anthropic.messages.count_tokens(model="any", **fields).input_tokens


def test_text_and_usage(server):
    reply = ask(server, "añ 🦉", system="Be brief.")
    assert ([one.text for one in reply.content], reply.stop_reason) == (["añ 🦉"], "end_turn")
    read = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert read == count(server, messages=user("añ 🦉"), system="Be brief.")
    assert reply.usage.output_tokens == len("añ 🦉".encode()) + 1


def test_replies_and_events_fit_the_clients_types(server):
    body = {"messages": user(f"So: {CALLS}"), "tools": OFFERED, "max_tokens": 500}
    Message.model_validate_json(server.fetch(MESSAGES, body).text)
    events = named_events(server.fetch(MESSAGES, body | {"stream": True}).text)
    for event in events:
        pydantic.TypeAdapter(RawMessageStreamEvent).validate_python(event)
    outline = [
        (one["type"], one.get("index")) for one in events if one["type"] != "content_block_delta"
    ]
    blocks = [(f"content_block_{edge}", index) for index in range(3) for edge in ("start", "stop")]
    assert outline == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]
    [card] = server.anthropic.models.list()
    ModelInfo.model_validate(card.to_dict())


def test_why_it_stopped(server):
    stopped = ask(server, "one two three", stop_sequences=["ree", " tw"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "one",
        "stop_sequence",
        " tw",
    )
    assert ask(server, "one two", max_tokens=3).stop_reason == "max_tokens"
    assert ask(server, "x" * 8150).stop_reason == "model_context_window_exceeded"


def test_calls_and_their_results(server):
    reply = ask(server, CALLS, tools=OFFERED)
    assert [(one.name, one.input) for one in reply.content] == [
        ("add", {"a": 1, "b": 2}),
        ("neg", {"x": 3}),
    ]
    assert (reply.stop_reason, len({one.id for one in reply.content})) == ("tool_use", 2)
    results = [
        {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": "3"},
        {
            "type": "tool_result",
            "tool_use_id": reply.content[1].id,
            "content": [{"type": "text", "text": "no"}],
            "is_error": True,
        },
    ]
    turns = [*user(CALLS), {"role": "assistant", "content": reply.content}, *user(results)]
    said = "<tool_response>3</tool_response>\n<tool_response>Error: no</tool_response>"
    assert ask(server, turns, tools=OFFERED).content[0].text == said


@pytest.mark.parametrize(
    ("text", "choice", "names"),
    [
        (CALLS, {"type": "tool", "name": "neg"}, ["neg"]),
        (CALLS, {"type": "auto", "disable_parallel_tool_use": True}, ["add"]),
        (CALLS, {"type": "any"}, ["add", "neg"]),
        (CALLS, {"type": "none"}, [None]),
    ],
)
def test_tool_choice(server, text, choice, names):
    reply = ask(server, text, tools=OFFERED, tool_choice=choice)
    assert [getattr(one, "name", None) for one in reply.content] == names


def test_structured_output_and_a_begun_answer(server):
    class Verdict(pydantic.BaseModel):
        ok: bool

    asked = {"model": "any", "max_tokens": 50, "messages": user('{"ok": true}, more')}
    assert server.anthropic.messages.parse(**asked, output_format=Verdict).parsed_output == Verdict(
        ok=True
    )
    begun = [*user("Red, orange"), {"role": "assistant", "content": "Red, or"}]
    assert ask(server, begun).content[0].text == "ange"


def test_the_billing_block_does_not_defeat_the_cache(server):
    def usage(stamp):
        texts = [f"x-anthropic-billing-header: cch={stamp};", "A long system prompt. " * 9]
        system = [{"type": "text", "text": text} for text in texts]
        return server.anthropic.messages.create(
            model="any", max_tokens=1, messages=user("Hi"), system=system
        ).usage

    assert usage("1a").input_tokens > 190
    assert usage("2b").input_tokens == 1


def test_a_prompt_beyond_the_context_is_counted_but_refused(server):
    assert count(server, messages=user("x" * 9000)) > 9000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(server, "x" * 9000)


def test_what_only_anthropic_runs_is_named(server):
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    thinking = {"type": "enabled", "budget_tokens": 1024}
    reply = server.fetch(MESSAGES, {"messages": user("Hi"), "tools": tools, "thinking": thinking})
    assert reply.headers["X-Forerun-Ignored"] == "tools.type"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": user([IMAGE])}, "messages[0].content[0].type"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0].text"),
        (
            {"messages": user([{"type": "tool_use", "id": "a", "name": "f"}])},
            "messages[0].content[0]",
        ),
        ({"max_tokens": -2}, "max_tokens"),
        ({"stop_sequences": [1]}, "stop_sequences"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": OFFERED * 2}, "tools"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
    ],
)
@pytest.mark.parametrize("path", [MESSAGES, f"{MESSAGES}/count_tokens"])
def test_a_bad_request_is_refused_in_this_apis_shape(server, path, fields, named):
    reply = server.fetch(path, {"messages": user("Hi")} | fields)
    error = ErrorResponse.model_validate_json(reply.text).error
    assert (reply.status, error.type) == (400, "invalid_request_error")
    assert error.message.startswith(named)


def test_keys_and_an_error_midway(server):
    body = {"messages": user("Hi")}
    assert server.fetch(MESSAGES, body, {"x-api-key": "sesame"}).status == 200
    for headers, fault in (({"x-api-key": "barley"}, "wrong"), ({}, "missing")):
        error = json.loads(server.fetch(MESSAGES, body, headers).text)["error"]
        assert (error["type"], fault in error["message"]) == ("authentication_error", True)
    with pytest.raises(anthropic.APIStatusError, match="not finite"):
        list(
            server.anthropic.messages.create(
                model="any", max_tokens=9, messages=user("NaN"), stream=True
            )
        )
