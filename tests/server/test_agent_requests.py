"""What agents send over a long session, and what they need back."""

import json
import re

import anthropic
import openai
import pytest
from anthropic.types import ContentBlockParam, tool_result_block_param
from anthropic.types.beta import BetaContentBlockParam
from openai.types import chat, responses
from openai.types.beta.beta_response_input_item_param import BetaResponseInputItemParam

from checkpoints import TEMPLATE
from forerun import LLM, SamplingParams
from sdk_unions import instance, members
from serving import CHAT, MESSAGES, PARROT, RESPONSES, named_events, serving, user
from tools import TOOLS, as_schema

IGNORED, COUNT = "X-Forerun-Ignored", f"{RESPONSES}/input_tokens"
LONG = "Some words. " * 50
WRITE = {
    "name": "write",
    "parameters": {"type": "object", "properties": {"input": {"type": "string"}}},
}
LONG_CALL = f'<tool_call>{{"name": "write", "arguments": {{"input": "{LONG}"}}}}</tool_call>'
ANSWERED = [*user("Hi"), {"role": "assistant", "content": "Yes"}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture(scope="module")
def server(roomy):
    """Its template knows of thoughts."""
    template = TEMPLATE + "{% if enable_thinking is false %}{# <think> #}{{ '' }}{% endif %}"
    with serving(roomy, "--chat-template", template, "--temperature=0", program=PARROT) as server:
        yield server


def size(server, path, body):
    """Of the prompt. With this tokenizer, a character is a token."""
    reply = server.fetch(path, body)
    assert reply.status == 200, (body, reply.text)
    counts = json.loads(reply.text)
    return counts.get("input_tokens", counts.get("count"))


def assert_accepted_and_shown(server, path, union, body_with, unshown):
    for kind in members(union):
        short, long = (instance(kind, text) for text in ("Word", "Word" * 9))
        grows = size(server, path, body_with(long)) > size(server, path, body_with(short))
        assert grows or short.get("type") in unshown, short


@pytest.mark.parametrize("union", [responses.ResponseInputItemParam, BetaResponseInputItemParam])
def test_every_item_of_responses_is_accepted(server, union):
    stored = server.client.responses.create(model="any", input="Hi").output[0].id

    def body_with(item):
        item |= {"id": stored} if item["type"] == "item_reference" else {}
        item |= {"call_id": "a"} if item["type"] == "function_call_output" else {}
        return {"input": [*user("Hi"), item, *user("Hi")]}

    # These have no text among their required fields, or none that this template shows.
    unshown = {
        *(
            "item_reference",
            "reasoning",
            "configuration_update",
            "compaction",
            "compaction_trigger",
        ),
        *("computer_call", "computer_call_output", "image_generation_call", "web_search_call"),
        *("clock_call", "apply_patch_call_output", "video_metadata_call", "video_read_call"),
        *("video_metadata_call_output", "video_read_call_output", "custom_tool_call_output"),
    }
    assert_accepted_and_shown(server, COUNT, union, body_with, unshown)


@pytest.mark.parametrize("union", [ContentBlockParam, BetaContentBlockParam])
def test_every_block_of_messages_is_accepted(server, union):
    def body_with(block):
        role = "user" if block["type"] == "tool_result" else "assistant"
        return {"messages": [*user("Hi"), {"role": role, "content": [block]}, *user("Hi")]}

    unshown = {
        *("image", "document", "container_upload", "thinking", "redacted_thinking", "fallback"),
        *("compaction", "tool_result", "mcp_tool_result", "advisor_tool_result"),
        *(f"{tool}code_execution_tool_result" for tool in ("", "bash_", "text_editor_")),
        *("web_fetch_tool_result", "tool_search_tool_result"),
    }
    assert_accepted_and_shown(server, f"{MESSAGES}/count_tokens", union, body_with, unshown)


def test_every_part_of_a_result_is_accepted(server):
    def as_message(part):
        return {"messages": user([{"type": "tool_result", "tool_use_id": "a", "content": [part]}])}

    def as_item(part):
        return {"input": [{"type": "function_call_output", "call_id": "a", "output": [part]}]}

    parts, path = tool_result_block_param.Content, f"{MESSAGES}/count_tokens"
    assert_accepted_and_shown(server, path, parts, as_message, {"image", "document"})
    parts, media = responses.ResponseFunctionCallOutputItemParam, ("image", "file", "audio")
    assert_accepted_and_shown(server, COUNT, parts, as_item, {f"input_{one}" for one in media})


def test_every_message_and_tool_of_chat_is_accepted(server):
    def check(union, body_with, unshown=()):
        assert_accepted_and_shown(server, "/tokenize", union, body_with, unshown)

    def as_calls(call):
        return {"messages": [*user("Hi"), {"role": "assistant", "tool_calls": [call]}]}

    check(chat.ChatCompletionMessageParam, lambda one: {"messages": [*user("Hi"), one]}, {None})
    check(chat.ChatCompletionMessageToolCallUnionParam, as_calls)
    check(chat.ChatCompletionToolUnionParam, lambda one: {"messages": user("Hi"), "tools": [one]})
    check(
        chat.ChatCompletionContentPartParam,
        lambda part: {"messages": [*user([part]), *ANSWERED]},
        {"image_url", "input_audio", "file"},
    )


def test_a_text_document_is_shown(server):
    source = {"type": "text", "media_type": "text/plain", "data": "Tea costs 2."}
    asked = user([{"type": "document", "title": "Prices", "source": source}])
    reply = server.anthropic.messages.create(model="any", max_tokens=99, messages=asked)
    assert reply.content[0].text == "Prices\nTea costs 2."


@pytest.mark.parametrize(
    "item",
    [
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", **WRITE}]},
        {"type": "tool_search_output", "tools": [{"type": "custom", **WRITE}]},
        {
            "type": "configuration_update",
            "tools": {"add": [{"definition": {"type": "custom", **WRITE}}]},
        },
    ],
)
def test_a_tool_that_an_item_adds_can_be_called(server, item):
    [call] = server.client.responses.create(
        model="any", input=[item, *ANSWERED, *user(LONG_CALL)]
    ).output
    assert (call.type, call.input) == ("custom_tool_call", LONG)


def test_an_image_in_a_result_becomes_a_note(server):
    url = {"image_url": "data:image/png;base64,AAAA"}
    output = {
        "type": "function_call_output",
        "call_id": "a",
        "output": [{"type": "input_image", **url}],
    }
    bodies = {
        CHAT: {"messages": [{"role": "tool", "content": [{"type": "image_url", **url}]}]},
        RESPONSES: {"input": [output]},
        MESSAGES: {
            "messages": user([{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}])
        },
    }
    for path, body in bodies.items():
        reply = server.fetch(path, body)
        assert (reply.headers[IGNORED], "[image left out" in reply.text) == ("image", True)


def test_a_long_call_is_streamed_in_every_api(server):
    expected = json.dumps({"input": LONG})
    chunks = server.chat(LONG_CALL, tools=[{"type": "function", "function": WRITE}], stream=True)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [(call.index, bool(call.id), call.function.name) for call in calls] == [
        (0, True, "write"),
        *[(0, False, None)] * (len(calls) - 1),
    ]
    streams = [([call.function.arguments for call in calls], expected)]

    tools = [{"name": "write", "input_schema": WRITE["parameters"]}]
    with server.anthropic.messages.stream(
        model="any", max_tokens=999, messages=user(LONG_CALL), tools=tools
    ) as stream:
        streams.append(([one.partial_json for one in stream if one.type == "input_json"], expected))
        assert [block.input for block in stream.get_final_message().content] == [{"input": LONG}]

    for kind, whole in (("function", expected), ("custom", LONG)):
        body = {"input": LONG_CALL, "tools": [{"type": kind, **WRITE}], "stream": True}
        events = named_events(server.fetch(RESPONSES, body).text)
        streams.append(([one["delta"] for one in events if "delta" in one], whole))
        assert [item["status"] for item in events[-1]["response"]["output"]] == ["completed"]
        cut = named_events(server.fetch(RESPONSES, body | {"max_output_tokens": 400}).text)
        assert [item["status"] for item in cut[-1]["response"]["output"]] == ["incomplete"]
    for pieces, whole in streams:
        assert ("".join(pieces), len(pieces) > 20) == (whole, True)


def test_a_custom_tool_of_chat_takes_free_text(server):
    tools = [{"type": "custom", "custom": {"name": "write"}}]
    [call] = server.chat(LONG_CALL, tools=tools).choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "write", LONG)


def test_a_call_of_an_unknown_tool_reaches_the_client(server):
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    [call] = server.client.responses.create(model="any", input=LONG_CALL, tools=tools).output
    assert (call.type, call.name) == ("function_call", "write")
    only = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "add"}]}
    tools.append({"type": "function", **WRITE})
    reply = server.client.responses.create(
        model="any", input=LONG_CALL, tools=tools, tool_choice=only
    )
    assert "write" not in [getattr(item, "name", "") for item in reply.output]


@pytest.mark.parametrize("guesses", [0, 5, 64])
def test_a_thought_ends_at_its_budget_in_every_api(server, guesses):
    text, speculation = f"<think>{'x' * 18}Yes", {"draft_tokens": guesses}
    fields = {"thinking_token_budget": 10, "speculation": speculation}
    prediction = {"type": "content", "content": text}
    message = server.chat(text, max_tokens=60, prediction=prediction, **fields).choices[0].message
    assert (message.reasoning, message.content) == ("x" * 10, "Yes")
    thinking = {"type": "enabled", "budget_tokens": 10}
    assert server.chat(text, thinking=thinking).choices[0].message == message
    thought, answer = server.anthropic.messages.create(
        model="any", max_tokens=60, messages=user(text), thinking=thinking
    ).content
    assert (thought.thinking, answer.text) == ("x" * 10, "Yes")
    assert (
        server.client.responses.create(model="any", input=text, extra_body=fields).output_text
        == "Yes"
    )


def test_a_budget_gives_way_to_a_grammar_and_then_holds(server):
    reply = server.chat(f"<think>{'x' * 18}7", thinking_token_budget=10, guided_regex=r"\d")
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == ("x" * 10, "7")


def test_an_effort_reaches_the_template_in_every_api(roomy):
    template = "{{ {'low': '', 'max': 'abc'}[reasoning_effort or 'low'] + '' }}" + TEMPLATE
    with serving(roomy, "--chat-template", template, program=PARROT) as server:
        for path, body in {
            "/tokenize": lambda effort: {"messages": user("Hi"), "reasoning_effort": effort},
            COUNT: lambda effort: {"input": "Hi", "reasoning": {"effort": effort}},
            f"{MESSAGES}/count_tokens": lambda e: {
                "messages": user("Hi"),
                "output_config": {"effort": e},
            },
        }.items():
            assert size(server, path, body("xhigh")) == size(server, path, body("medium")) + 3
        assert not server.fetch(CHAT, {"messages": user("Hi"), "reasoning_effort": "low"}).headers[
            IGNORED
        ]


def test_a_templates_fall_back_reaches_the_servers_log(roomy):
    template = (
        "{{ 1 / 0 if tools and tools[0].function.name == 'add' }}<tool_call>{{ tools }}" + TEMPLATE
    )
    with serving(roomy, "--chat-template", template, program=PARROT) as server:
        server.chat(tools=TOOLS)
        assert "the chat template failed" in server.log


def test_an_overflow_has_the_words_of_each_apis_maker(server):
    long = "x" * 9000
    with pytest.raises(openai.BadRequestError, match="This model's maximum context length is 8192"):
        server.chat(long)
    with pytest.raises(openai.BadRequestError, match="Your input exceeds the context window"):
        server.client.responses.create(model="any", input=long)
    with pytest.raises(anthropic.BadRequestError, match=r"too long: 90\d\d tokens > 8192 maximum"):
        server.anthropic.messages.create(model="any", max_tokens=9, messages=user(long))


def test_truncation_drops_the_oldest_turns_and_keeps_a_prefix(server):
    def ask(turns, **fields):
        items = [one for n in range(turns) for one in (*user(f"{n} {LONG}"), ANSWERED[1])]
        body = {"instructions": "Be brief.", "input": [*items, *user("Last")], **fields}
        return json.loads(server.fetch(RESPONSES, body).text)

    assert ask(30)["error"]["code"] == "context_length_exceeded"
    replies = [ask(turns, truncation="auto") for turns in range(30, 34)]
    assert {reply["output"][0]["content"][0]["text"] for reply in replies} == {"Last"}
    assert all(4000 < reply["usage"]["input_tokens"] < 7200 for reply in replies)
    assert max(reply["usage"]["input_tokens_details"]["cached_tokens"] for reply in replies) > 4000
    assert ask(3, truncation="auto")["usage"]["input_tokens"] == ask(3)["usage"]["input_tokens"]


def test_other_requests_that_the_sdks_document(server):
    asked = {"model": "any", "messages": user("Fill the cache, please")}
    warming = server.anthropic.messages.create(max_tokens=0, **asked)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == (
        [],
        "max_tokens",
        0,
    )
    assert server.anthropic.messages.create(max_tokens=1, **asked).usage.input_tokens == 1
    tools = [{"name": f"t{number}", "input_schema": {}} for number in range(200)]
    assert server.anthropic.messages.count_tokens(tools=tools, **asked).input_tokens > 8000
    counted = server.client.responses.input_tokens.count(model="any", input="Hi").input_tokens
    assert counted == server.client.responses.create(model="any", input="Hi").usage.input_tokens


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True, "maxItems": 0}, "uniqueItems"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
    ],
)
def test_the_caller_hears_of_a_relaxed_schema(server, tiny, schema, keyword):
    for stream in (False, True):
        body = {"messages": user("Hi"), "max_tokens": 2, "stream": stream, **as_schema(schema)}
        assert server.fetch(CHAT, body).headers[IGNORED] == keyword
    with pytest.warns(UserWarning, match=re.escape(keyword)):
        LLM(tiny).generate("Hi", SamplingParams(json_schema=schema, max_tokens=2))
