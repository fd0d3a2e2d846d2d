"""One request's cost stays its own. `benchmarks/neighbours.py` has the timings."""

import asyncio
import contextlib
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from checkpoints import TEMPLATE, edit_json
from forerun import ForerunError
from forerun.config import parse_config
from forerun.runtime.runtime import load_runtime
from forerun.server.apis.api_errors import api_error_for, blaming
from forerun.server.apis.endpoints import ENDPOINTS
from forerun.server.apis.wire_format import ServedModel
from forerun.server.preparation import Preparation, new_workers
from serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, serving, user
from systems import WINDOWS, WINE, only_on_linux
from tools import AS_OK, as_schema
from waiting import kill_itself, until

SHORT = {"messages": user("Hello"), "max_tokens": 2}
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
ENDLESS = "((a{1000}){1000}){1000}"
FILES = 512 if WINDOWS else 200
# The command, with few files, and with comments in a stream that a test need not wait for.
PROGRAM = [
    "-c",
    f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({FILES}, {FILES}));"
    * (not WINDOWS)
    + "from forerun.server.http import event_stream; event_stream.KEEP_ALIVE_SECONDS = 0.1;"
    "from forerun import __main__; __main__.main()",
]


@pytest.fixture(scope="module")
def server(roomy, tmp_path_factory):
    folder = shutil.copytree(roomy, tmp_path_factory.mktemp("costly") / "model")
    template = "{% if spin %}" + LOOPS + "{% endif %}" + TEMPLATE
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with serving(folder, "--max-running", 2, "--stall-seconds", 2, program=PROGRAM) as server:
        yield server


def workers(server):
    """Those that are forked from the fork server."""
    [parent] = psutil.Process(server.process.pid).children()
    return set(parent.children())


def references(count):
    chain = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(count)}
    return {"$defs": chain | {f"d{count}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def hidden_references(count):
    """By anchors, which the check on depth does not follow."""
    chain = {f"d{n}": {"$anchor": f"a{n}", "items": {"$ref": f"#a{n + 1}"}} for n in range(count)}
    return {"$defs": chain | {"last": {"$anchor": f"a{count}"}}, "$ref": "#a0"}


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        (as_schema(references(3000)), "limit of 2000 levels"),
        pytest.param(
            as_schema(hidden_references(6000)),
            "limit of the stack",
            marks=pytest.mark.skipif(WINE, reason="Wine reports a stack overflow as a clean exit"),
        ),
        (as_schema({"const": "a" * 200_000}), "limit is 65536"),
        (as_schema({"properties": dict.fromkeys(map(str, range(5000)), True)}), "limit is 1000"),
        ({"guided_choice": [f"{n:0>999}" for n in range(3000)]}, "limit is 2.0 MB"),
        ({"guided_regex": ENDLESS, "n": 32}, "limit of 0.5 s|too many expressions"),
        (
            {"guided_regex": f"[bc]{ENDLESS}", "max_tokens": 5},
            "limit of 0.5 s|too many expressions",
        ),
        ({"chat_template_kwargs": {"spin": True}}, "template.*limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_limit_and_the_server_goes_on(server, fields, limit):
    with pytest.raises(openai.BadRequestError, match=limit):
        server.chat(**SHORT | fields)
    assert server.chat(response_format=AS_OK, seed=0).choices[0].finish_reason == "stop"


def test_a_reply_holds_only_so_many_logprobs(server):
    reply = server.fetch(COMPLETIONS, {"prompt": [[1] * 8000] * 13, "echo": True, "logprobs": 20})
    assert (reply.status, "the limit is 2000000" in reply.text) == (400, True)


def test_a_large_reply_comes_whole_and_each_choice_has_the_prompts_logprobs(server):
    reply = server.complete([1, 2, 3] * 100, echo=True, logprobs=5, n=32, max_tokens=1)
    [scores] = {tuple(choice.logprobs.token_logprobs[:-1]) for choice in reply.choices}
    assert (len(scores), len(reply.choices), reply.usage.prompt_tokens) == (300, 32, 300)


def test_a_body_is_parsed_in_another_process(server):
    process = psutil.Process(server.process.pid)
    body = json.dumps(SHORT)[:-1] + ', "unknown": [' + "[[]]," * 600_000 + "0]}"
    before = process.memory_info().rss
    assert server.fetch(CHAT, body).status == 200
    assert process.memory_info().rss - before < 30 << 20  # its lists take 90 MB


@only_on_linux
def test_the_work_on_a_grammar_stops_when_its_client_leaves(server):
    server.chat(**SHORT)
    before = workers(server)
    with server.send(CHAT, as_schema({"const": "ab" * 30_000}) | {"messages": user("Hello")}):
        until(lambda: server.metric("requests_running"))
        [worker] = workers(server) - before
    until(lambda: not worker.is_running(), 10)
    server.await_idle()


@only_on_linux
def test_a_grammar_that_stalls_or_dies_holds_up_nobody_else(server):
    alone = server.chat(response_format=AS_OK, seed=5).choices
    before = workers(server)
    with ThreadPoolExecutor() as pool:
        stalled = pool.submit(server.chat, guided_regex="[a-z]{8000}")
        until(lambda: server.metric("requests_running"))
        [worker] = [one for one in workers(server) - before if one.status() != "zombie"]
        worker.suspend()
        assert server.chat(response_format=AS_OK, seed=5).choices == alone
        worker.kill()
        with pytest.raises(openai.InternalServerError, match="try again") as lost:
            stalled.result()
    assert (lost.value.status_code, lost.value.response.headers["Retry-After"]) == (503, "2")


def test_a_body_whose_worker_is_lost_may_be_sent_again(tiny):
    async def statuses():
        preparation = Preparation(load_runtime(parse_config(tiny)).chat, 1, new_workers())
        body, served = json.dumps({"messages": user("Hi")}).encode(), ServedModel("any", 1, False)
        with pytest.raises(ForerunError) as lost, blaming("messages"):
            await preparation.parse(ENDPOINTS[CHAT]._replace(parse=kill_itself), body, served)
        assert api_error_for(lost.value).status == 503
        assert (await preparation.parse(ENDPOINTS[CHAT], body, served)).query.prompts

    asyncio.run(statuses())


def test_a_newcomer_is_answered_beside_a_client_that_asks_for_every_place(server):
    with server.send(CHAT, {"messages": user("Hello"), "ignore_eos": True, "n": 128}):
        until(lambda: server.metric("requests_running") == 2)
        assert server.chat(**SHORT).choices
        assert server.metric("requests_waiting") > 120
    server.await_idle()


@pytest.mark.parametrize(
    ("path", "filler"),
    [
        (CHAT, b": waiting\n\n"),
        (MESSAGES, b"event: ping\n"),
        (RESPONSES, b"event: response.in_progress\n"),
    ],
)
def test_a_stream_that_waits_sends_its_headers_and_then_fillers(server, path, filler):
    hog = {"messages": user("Hello"), "ignore_eos": True}
    with server.send(CHAT, hog), server.send(CHAT, hog):
        until(lambda: server.metric("requests_running") == 2)
        with server.send(path, SHORT | {"input": "Hello", "stream": True}) as waiting:
            received = b""
            while received.count(filler) < 3 and b"delta" not in received:
                received += waiting.recv(4096)
    assert received.startswith(b"HTTP/1.1 200")
    assert b"delta" not in received
    server.await_idle()


@pytest.mark.parametrize("sent", [b"", b"POST /v1/completions HTTP/1.1\r\nHost: he"])
def test_unfinished_headers_are_dropped_and_cannot_use_up_the_files(server, sent):
    with contextlib.ExitStack() as stack:
        for _ in range(2 * FILES):
            last = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 20))
            last.sendall(sent)
        # On a new connection, since the client's idle one is rightly the first to be dropped.
        reply = server.fetch(CHAT, {"messages": user("Hello"), "response_format": AS_OK})
        assert json.loads(reply.text)["choices"]
        with contextlib.suppress(ConnectionResetError):
            assert last.recv(1) == b""
    assert "ulimit" not in server.log


def from_page(server, host, **others):
    response = server.fetch(CHAT, SHORT, {"Host": host, "Origin": f"http://{host}", **others})
    return response.status, "--allow-origin" in response.text


def check_public_names_are_refused(server):
    for host in (
        "evil.example:8000",
        "localhost.evil.example",
        "127.0.0.1.evil.example",
        "box.local.evil.example",
        "evil.notlocal",
    ):
        assert from_page(server, host) == (403, True)
        assert from_page(server, host, **{"Sec-Fetch-Site": "same-origin"}) == (403, True)
    for host in ("localhost:8000", "127.0.0.1:8000", "[::1]:8000"):
        assert from_page(server, host) == (200, False)
    assert server.fetch(CHAT, SHORT, {"Host": "evil.example"}).status == 200


def test_a_page_whose_name_points_here_is_refused(server):
    check_public_names_are_refused(server)
    assert from_page(server, "box.local") == (403, True)


def test_on_the_network_a_page_needs_a_private_name_or_a_permit(roomy):
    with serving(roomy, "--host", "0.0.0.0", "--allow-origin", "http://llm.example") as server:
        check_public_names_are_refused(server)
        for host in ("192.168.1.5:8000", "[fd00::5]", "box:8000", "box.local", "llm.example"):
            assert from_page(server, host) == (200, False)
        assert from_page(server, "box", Origin="http://192.168.1.6") == (403, True)
