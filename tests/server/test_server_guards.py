"""Bad requests, bad clients, access, starting and stopping."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.server.apis.openai.bodies import ChatBody, CompletionBody
from serving import CHAT, COMPLETIONS, serving, user
from systems import STOP, WINE, interrupt
from tools import as_schema
from waiting import until

SHORT = {"messages": user("Hello"), "max_tokens": 2}
# Takes far longer than any test waits.
ENDLESS = {"messages": user("Hello"), "ignore_eos": True, "n": 20}
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def server(roomy):
    limits = ["--max-running", 2, "--max-waiting", 18, "--max-body", "1MB", "--stall-seconds", 1]
    with serving(roomy, *limits) as server:
        yield server


def error_of(response):
    error = json.loads(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status, error["param"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": {"role": "user"}}, "messages"),
        ({"messages": [3]}, "messages[0]"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": user([{"type": "image_url"}])}, "messages[0].content"),
        ({"messages": user("a" * 8192)}, "messages"),
        ({"messages": user("a" * 900_000)}, "messages"),
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": "0"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"min_p": True}, "min_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": 1.5}, "max_completion_tokens"),
        ({"n": 0}, "n"),
        ({"n": 21}, "n"),
        ({"seed": 2**64}, "seed"),
        ({"stop": [1]}, "stop"),
        ({"stream": "yes"}, "stream"),
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"258": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        ({"prediction": {"content": 1}}, "prediction.content"),
        ({"speculation": {"draft_tokens": -1}}, "speculation.draft_tokens"),
        ({"speculation": {"tokens": 1}}, "speculation.tokens"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (as_schema({"type": "integer", "minimum": 3, "maximum": 1}), "response_format"),
        (as_schema({"$ref": "#"}), "response_format"),
        (as_schema({"type": "array", "uniqueItems": True}, strict=True), "response_format"),
        ({"tools": [TOOL, TOOL]}, "tools"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {**TOOL, "function": {"name": "g"}}}, "tool_choice"),
        ({"chat_template_kwargs": [1]}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"functions": [{}]}, "functions"),
    ],
)
def test_a_bad_field_is_named(server, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(**SHORT | fields)
    assert caught.value.param == param
    assert caught.value.body["message"].startswith(param)


@pytest.mark.parametrize(
    "prompt", [None, "", [], [[]], 5, [258], [1, "a"], user(""), [user("")], [1] * 8192]
)
def test_a_bad_prompt_is_named(server, prompt):
    assert error_of(server.fetch(COMPLETIONS, {"prompt": prompt})) == (400, "prompt")


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfd", b'{"top_p": NaN}', b"[" * 100_000],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_is_no_json_object(server, body):
    assert error_of(server.fetch(CHAT, body)) == (400, None)


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 3)
    | st.sampled_from([10**30, 1e308, 0.5, "", "user", "function", "json_object", "auto", "²"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                ["type", "role", "content", "function", "name", "draft_tokens", "1", "²"]
            ),
            inner,
            max_size=3,
        )
    ),
    max_leaves=5,
)
FIELDS = sorted({*ChatBody.model_fields, *CompletionBody.model_fields})


@settings(max_examples=400)
@given(
    st.sampled_from([CHAT, COMPLETIONS]),
    st.dictionaries(st.sampled_from(FIELDS), values, max_size=2),
)
def test_no_body_gives_a_server_error(server, path, fields):
    body = SHORT | {"prompt": "a", "logit_bias": {257: 100}} | fields
    response = server.fetch(path, body)
    assert response.status == 200 or error_of(response)[0] == 400


def test_wrong_paths_and_methods_have_the_same_shape(server):
    assert error_of(server.fetch("/chat/completions", SHORT)) == (404, None)
    assert error_of(server.fetch(CHAT)) == (405, None)
    assert error_of(server.fetch("/v1/models/other")) == (404, "model")


def test_an_oversized_body(server):
    assert error_of(server.fetch(CHAT, b" " * (2**20 + 1))) == (413, None)
    assert error_of(server.fetch(CHAT, (b" " * 2**16 for _ in range(17)))) == (413, None)
    assert server.fetch(CHAT, json.dumps(SHORT).ljust(2**20)).status == 200


def test_a_body_that_stops_arriving(server):
    with server.send(CHAT, SHORT, length=10_000) as connection:
        assert b" 408 " in connection.recv(100)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_a_client_leaves(server, stream):
    cancelled = server.metric("requests_total", outcome="cancelled")
    with server.send(CHAT, ENDLESS | {"stream": stream}):
        until(lambda: server.metric("requests_running") == 2)
        assert server.metric("requests_waiting") == 18
        assert server.metric("kv_pages", state="used") > 0
        with pytest.raises(openai.RateLimitError) as caught:
            server.chat(**SHORT)
        assert int(caught.value.response.headers["Retry-After"]) > 0
    server.await_idle()
    assert server.metric("requests_total", outcome="cancelled") == cancelled + 20
    assert server.chat(**SHORT).choices


def test_a_client_that_stops_reading_is_dropped(server):
    cancelled = server.metric("requests_total", outcome="cancelled")
    with server.send(CHAT, ENDLESS | {"stream": True}):
        until(lambda: server.metric("requests_total", outcome="cancelled") > cancelled, 20)
        server.await_idle()


def test_memory_levels_off(tiny, tiny_sibling):
    with serving(tiny, "--draft", tiny_sibling, "--prefix-cache", "4MB") as server:

        def resident_after(numbers):
            for number in numbers:
                speculation = {"draft_tokens": number % 2 * 4}
                reply = server.chat(
                    f"{number} " * 30, max_tokens=16, n=2, stream=True, speculation=speculation
                )
                with reply:
                    _ = next(reply) if number % 10 == 0 else list(reply)
            server.await_idle()
            process = psutil.Process(server.process.pid)
            # Pools start their threads at any time, and under Wine each one takes 1 MB.
            stacks = process.num_threads() if WINE else 0
            assert stacks < 32
            return process.memory_info().rss - (stacks << 20)

        settled = resident_after(range(150))
        assert resident_after(range(150, 450)) < settled + (3 << 20)


def test_keys_origins_and_logs(tiny):
    with serving(tiny, "--allow-origin", "https://app.example/", key="sesame") as server:
        assert server.chat("a private matter", max_tokens=2).choices
        for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "Bearer \xe9"}):
            assert error_of(server.fetch(CHAT, SHORT, headers)) == (401, None)
        statuses = {
            path: server.fetch(path, headers={}).status for path in ("/", "/health", "/metrics")
        }
        assert statuses == {"/": 200, "/health": 200, "/metrics": 401}

        def from_page(origin):
            headers = {"Authorization": "Bearer sesame", "Origin": origin}
            response = server.fetch(CHAT, SHORT, headers)
            return response.status, response.headers["Access-Control-Allow-Origin"]

        assert from_page("https://app.example") == (200, "https://app.example")
        assert from_page(server.url) == (200, None)
        assert from_page("https://other.example") == (403, None)
        asking = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
        assert server.fetch(CHAT, headers=asking, method="OPTIONS").status == 200
        server.fetch(CHAT, {"messages": "a private matter"})
        assert "private" not in server.log
        assert "sesame" not in server.log


def test_by_default_no_other_page_may_call(server):
    response = server.fetch(CHAT, SHORT, {"Origin": "https://app.example"})
    assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (403, None)


def test_sigterm_lets_running_and_waiting_requests_finish(roomy):
    with serving(roomy, "--max-running", 1) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.chat, **ENDLESS | {"n": 4, "max_tokens": 1500})
        until(lambda: server.metric("requests_waiting"))
        interrupt(server.process)
        assert reply.result().usage.completion_tokens == 6000
        assert server.process.wait(10) == 0


def test_a_second_signal_does_not_wait(roomy):
    with serving(roomy, "--max-running", 1) as server, server.send(CHAT, ENDLESS):
        until(lambda: server.metric("requests_running"))
        interrupt(server.process)
        until(lambda: "finishing" in server.log)
        interrupt(server.process)
        assert server.process.wait(5) == 128 + STOP


def test_health_is_not_ready_until_the_model_is(tiny):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    held_back = (
        "from forerun import __main__; from forerun.runtime import runtime;"
        "runtime.Runtime.warm_up = lambda self: input(print('warming', flush=True) or '');"
        "__main__.main()"
    )
    command = [sys.executable, "-c", held_back, "serve", "-m", tiny, "--port", str(port)]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}", api_key="none", max_retries=0)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            process.stdout.readline()
            with pytest.raises(openai.InternalServerError, match="503.*still loading"):  # noqa: RUF043
                client.get("/health", cast_to=object)
            print(file=process.stdin, flush=True)
            until(lambda: "serving" in process.stderr.readline())
            assert client.get("/health", cast_to=object) == {"status": "ok"}
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--port", "70000"], "--port"),
        (["--api-key", ""], "API key"),
        (["--allow-origin", "app.example"], "--allow-origin"),
        (["--max-body", "big"], "--max-body"),
        (["--port", "taken"], "another --host or --port"),
        (["--port", "0", "--memory", "1KB"], "memory limit"),
    ],
)
def test_a_server_that_cannot_start_says_why(tiny, flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.replace("taken", str(taken.getsockname()[1])) for flag in flags]
        command = [sys.executable, "-m", "forerun", "serve", "-m", tiny, *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    [line] = done.stderr.splitlines()
    assert done.returncode
    assert cause in line
