"""The Responses API, through OpenAI's client, on a model that says each message back."""

import json

import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from forerun.server.affinity import conversation_key
from forerun.server.apis.response_store import ResponseStore, StoredResponse
from serving import PARROT, RESPONSES, named_events, serving, user
from tools import ADD, NEG, TOOLS

CALLS = f"<tool_call>{ADD}</tool_call>\n<tool_call>{NEG}</tool_call>"
OFFERED = [{"type": "function", **one["function"]} for one in TOOLS]


@pytest.fixture(scope="module")
def server(roomy):
    with serving(roomy, "--draft", "lookup", "--temperature", 0, program=PARROT) as server:
        yield server


def ask(server, input, **fields):
    return server.client.responses.create(model="any", input=input, **fields)


def checked_events(server, **body):
    """They fit the client's types, and their deltas add up to the items."""
    events = named_events(server.fetch(RESPONSES, body | {"stream": True}).text)
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    for item in done:
        [part] = item.get("content") or item.get("summary") or [item]
        deltas = (one["delta"] for one in events if "delta" in one and one["item_id"] == item["id"])
        assert "".join(deltas) == part.get("text", part.get("arguments", part.get("input")))
    return events


def test_text_whole_and_streamed(server):
    reply = ask(server, "añ 🦉", instructions="Be brief.", metadata={"a": "b"})
    Response.model_validate(reply.to_dict())
    assert (reply.output_text, reply.status, reply.metadata) == ("añ 🦉", "completed", {"a": "b"})
    with server.client.responses.stream(
        model="any", input="añ 🦉", instructions="Be brief."
    ) as stream:
        streamed = stream.get_final_response()
    assert streamed.output_text == "añ 🦉"
    assert streamed.usage.input_tokens_details.cached_tokens == reply.usage.input_tokens - 1
    kinds = [event["type"].removeprefix("response.") for event in checked_events(server, input="a")]
    assert kinds == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]


def test_an_answer_that_is_cut_off(server):
    last = checked_events(server, input="one two", max_output_tokens=3)[-1]
    assert (last["type"], last["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )


def test_calls_and_three_ways_to_go_on(server):
    checked_events(server, input=f"So: {CALLS}", tools=OFFERED)
    first = ask(server, CALLS, tools=OFFERED)
    assert [(one.name, json.loads(one.arguments)) for one in first.output] == [
        ("add", {"a": 1, "b": 2}),
        ("neg", {"x": 3}),
    ]
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "3"}
    references = [{"type": "item_reference", "id": one.id} for one in first.output]
    replies = [
        ask(server, [*user(CALLS), *first.output, result], tools=OFFERED, store=False),
        ask(server, [result], tools=OFFERED, previous_response_id=first.id),
        ask(server, [*user(CALLS), *references, result], tools=OFFERED),
    ]
    assert {one.output_text for one in replies} == {"<tool_response>3</tool_response>"}
    for later in replies[1:]:
        assert later.usage.input_tokens_details.cached_tokens == replies[0].usage.input_tokens - 1


def test_custom_tools_namespaces_and_hosted_tools(server):
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "maths", "description": "Sums", "tools": OFFERED},
        {"type": "web_search"},
    ]
    calls = [
        {"name": "patch", "arguments": {"input": "a\nb"}},
        {"name": "maths.neg", "arguments": {}},
    ]
    text = "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls)
    response = checked_events(server, input=text, tools=tools)[-1]["response"]
    patch, neg = response["output"]
    assert (patch["type"], patch["input"], neg["name"], neg["namespace"]) == (
        "custom_tool_call",
        "a\nb",
        "neg",
        "maths",
    )
    result = {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Done"}
    reply = server.fetch(
        RESPONSES, {"input": [result], "tools": tools, "previous_response_id": response["id"]}
    )
    assert (reply.headers["X-Forerun-Ignored"], "Done" in reply.text) == ("tools.type", True)


def test_structured_output(server):
    class Verdict(pydantic.BaseModel):
        ok: bool

    reply = server.client.responses.parse(
        model="any", input='{"ok": true}, more', text_format=Verdict
    )
    assert reply.output_parsed == Verdict(ok=True)


def test_a_chain_keeps_its_turns_and_its_replica_but_not_its_instructions(server):
    first = ask(server, "One", instructions="Only for now.")
    second = ask(server, "Two", previous_response_id=first.id)
    assert server.client.responses.retrieve(first.id) == first
    server.client.responses.delete(first.id)
    third = ask(server, "Three", previous_response_id=second.id)
    said = [
        {"role": role, "content": text} for text in ("One", "Two") for role in ("user", "assistant")
    ]
    assert third.usage.input_tokens == server.chat([*said, *user("Three")]).usage.prompt_tokens
    bodies = {"input": "One"}, {"input": "x" * 200_000, "previous_response_id": third.id}
    assert len({conversation_key(json.dumps(body).encode()) for body in bodies}) == 1
    for gone in (first.id, ask(server, "One", store=False).id):
        with pytest.raises(openai.BadRequestError, match="no such response is stored"):
            ask(server, "Two", previous_response_id=gone)
        with pytest.raises(openai.NotFoundError):
            server.client.responses.retrieve(gone)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20))))
def test_the_store_keeps_the_most_recently_used_that_fit(steps):
    store, used = ResponseStore(max_responses=4, max_bytes=100), []
    for number, (size, recalled) in enumerate(steps):
        used.sort(key=lambda one, id=str(recalled): one.id == id)
        store.recall([str(recalled)])
        used.append(StoredResponse(str(number), b"", bytes(size)))
        store.add(used[-1])
        while len(used) > 4 or sum(one.size for one in used) > 100:
            del used[0]
    assert set(store.recall(map(str, range(len(steps)))).values()) == set(used)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": "x" * 9000}, "input"),
        ({"input": user([{"type": "input_image", "image_url": "x"}])}, "input[0].content"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
        ({"input": [{"type": "item_reference", "id": "msg_0_0"}]}, "input[0].id"),
        ({"input": [{"type": "no_such_item"}]}, "input[0].type"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "no"}}}}, "text.format"),
        ({"background": True}, "background"),
    ],
)
def test_a_bad_request_names_its_field(server, fields, param):
    reply = server.fetch(RESPONSES, {"input": "Hi"} | fields)
    assert (reply.status, json.loads(reply.text)["error"]["param"]) == (400, param)


def test_an_error_midway(server):
    events = named_events(server.fetch(RESPONSES, {"input": "NaN", "stream": True}).text)
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["type"] for event in events[-2:]] == ["response.failed", "error"]
    with pytest.raises(openai.APIError, match="not finite"):
        list(ask(server, "NaN", stream=True))
