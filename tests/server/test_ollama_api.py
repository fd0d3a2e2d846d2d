"""Ollama's API through its own client, on a model that says each message back."""

import json

import ollama
import pytest
from ollama import _types

from checkpoints import TEMPLATE
from forerun.server.apis.ollama.ollama_models import keep_alive_seconds
from serving import PARROT, serving, user
from tools import ADD, NEG, OK, TOOLS

CALLS = f"<tool_call>{ADD}</tool_call>\n<tool_call>{NEG}</tool_call>"


@pytest.fixture(scope="module")
def server(roomy):
    flags = "--served-model-name", "parrot", "--chat-template", TEMPLATE + "{# <think></think> #}"
    with serving(roomy, *flags, program=PARROT, key="secret") as server:
        yield server


def said(server, text, stream, **fields):
    reply = server.ollama.chat("any", user(text), stream=stream, **fields)
    *parts, last = list(reply) if stream else [reply]
    assert [part.done for part in (*parts, last)] == [False] * len(parts) + [True]
    messages = [part.message for part in (*parts, last)]
    calls = [call.function for message in messages for call in message.tool_calls or ()]
    return (
        "".join(message.thinking or "" for message in messages),
        "".join(message.content for message in messages),
        [(call.name, call.arguments) for call in calls],
        last.done_reason,
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("añ 森", {}, ("", "añ 森", [], "stop")),
        ("<think>Hm</think>Yes", {"think": True}, ("Hm", "Yes", [], "stop")),
        (CALLS, {"tools": TOOLS}, ("", "", [("add", {"a": 1, "b": 2}), ("neg", {"x": 3})], "stop")),
        ("abcdef", {"options": {"num_predict": 3, "num_ctx": 9}}, ("", "abc", [], "length")),
        ("abcdef", {"options": {"stop": ["d"], "num_predict": -1}}, ("", "abc", [], "stop")),
        ('{"ok": true}', {"format": OK}, ("", '{"ok": true}', [], "stop")),
    ],
)
def test_chat(server, stream, text, fields, expected):
    assert said(server, text, stream, **fields) == expected


@pytest.mark.parametrize("format", ["json", OK])
def test_a_format_binds_an_answer_that_would_be_no_json(server, format):
    options = {"num_predict": 30, "temperature": 0}
    assert said(server, "Words", False, format=format, think=False, options=options)[1].startswith(
        "{"
    )


def test_results_that_have_only_names_stand_with_their_calls(server):
    asked = server.ollama.chat("any", user(CALLS), tools=TOOLS).message
    results = [
        {"role": "tool", "tool_name": name, "content": f"of {name}"} for name in ("neg", "add")
    ]
    reply = server.ollama.chat("any", [*user(CALLS), asked, *results], tools=TOOLS).message.content
    assert reply.index("of add") < reply.index("of neg")


def test_generate_with_counts_and_logprobs(server):
    reply = server.ollama.generate("any", "Hello", system="Be brief", logprobs=True, top_logprobs=2)
    assert (reply.model, reply.response, reply.eval_count) == ("parrot", "Hello", 6)
    assert [(one.token, len(one.top_logprobs)) for one in reply.logprobs[:2]] == [
        ("H", 2),
        ("e", 2),
    ]
    raw = "<|im_start|>user\nRaw<|im_end|>\n<|im_start|>assistant\n"
    *parts, last = server.ollama.generate("any", raw, raw=True, stream=True)
    assert ("".join(part.response for part in parts), last.prompt_eval_count) == ("Raw", 22)


def test_a_stream_is_lines_of_json_and_the_default(server):
    reply = server.fetch("/api/chat", {"messages": user("Hi")})
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert [json.loads(line)["done"] for line in reply.text.splitlines()] == [False, False, True]


def test_the_model_is_listed_shown_and_running(server):
    [listed], [running] = server.ollama.list().models, server.ollama.ps().models
    shown = server.ollama.show("parrot:latest")
    assert (listed.model, listed.details.family, running.context_length) == (
        "parrot",
        "llama",
        8192,
    )
    assert (shown.modelinfo["llama.context_length"], shown.capabilities[:2]) == (
        8192,
        ["completion", "tools"],
    )
    assert ".Suffix" not in shown.template
    assert json.loads(server.fetch("/api/version").text)["version"].count(".") == 2
    assert server.ollama.generate("parrot").done_reason == "load"


@pytest.mark.parametrize(
    ("call", "status", "message"),
    [
        (lambda client: client.pull("a/b"), 403, "forerun pull"),
        (lambda client: client.delete("parrot"), 403, "forerun rm"),
        (lambda client: client.create("x", from_="parrot"), 403, "forerun serve -m"),
        (lambda client: client.copy("parrot", "x"), 403, "--served-model-name"),
        (lambda client: client.embed("any", "Hi"), 400, "no embedding model is served"),
        (lambda client: client.embed("parrot", "Hi"), 400, "not an embedding model"),
        (lambda client: client.generate("any", "a", suffix="b"), 400, "no tokens for filling in"),
        (lambda client: client.generate("any", "a", images=[b"x"]), 400, "send text"),
        (lambda client: client.generate("any", "a", context=[1]), 400, "/api/chat"),
        (lambda client: client.generate("any", "a", keep_alive="soon"), 400, "keep_alive"),
        (lambda client: client.generate("any", "a", options={"top_p": 7}), 400, "options.top_p"),
        (lambda client: list(client.generate("any", "NaN", stream=True)), -1, "finite"),
    ],
)
def test_errors_reach_the_client(server, call, status, message):
    with pytest.raises(ollama.ResponseError, match=message) as caught:
        call(server.ollama)
    assert caught.value.status_code == status


def test_a_key_is_needed(server):
    with pytest.raises(ollama.ResponseError, match="key is missing"):
        ollama.Client(server.url).list()


@pytest.mark.parametrize(
    ("path", "kind"), [("/api/chat", _types.ChatRequest), ("/api/generate", _types.GenerateRequest)]
)
def test_no_field_of_the_package_breaks_the_server(server, path, kind):
    body = {"prompt": "Hi", "messages": user("Hi"), "stream": False}
    for name in kind.model_fields:
        for value in ([[{"no": 1}]], {"no": []}, "no", -1):
            assert server.fetch(path, body | {name: value}).status in (200, 400), name


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(0, 0), ("0", 0), (1.5, 1.5), ("1h30m", 5400), ("500ms", 0.5), (-1, None), ("-1m", None)],
)
def test_keep_alive(given, seconds):
    assert keep_alive_seconds(given) == seconds
