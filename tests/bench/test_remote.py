"""`bench --against`, on a server that streams what it is told to."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from forerun import SamplingParams
from forerun.bench import remote
from forerun.cli.app import run
from forerun.prompt_files.prompt_entries import PromptEntry


def event(**delta):
    return f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n"


def call(**function):
    return {"tool_calls": [{"index": 0, "function": function}]}


@pytest.fixture
def server():
    state = SimpleNamespace(stream="", status=200, bodies=[], strict=False)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, json.dumps({"data": [{"id": "m\x1b[2J"}]}))

        def do_POST(self):
            state.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            refuses = state.strict and "cache_salt" in state.bodies[-1]
            self.reply(400 if refuses else state.status, state.stream + "data: [DONE]\n\n")

        def reply(self, status, text):
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(text.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{http.server_port}"
        yield state
        http.shutdown()


def ask(server, *events):
    server.stream = "".join(events)
    return remote.Remote(server.url, "").run([PromptEntry("Hi", "", "")], SamplingParams(), 1)


@pytest.mark.parametrize(
    "delta",
    [
        {"content": "a"},
        {"reasoning": "a"},
        {"reasoning_content": "a", "content": None},
        {"reasoning": "a", "reasoning_content": "a"},
        call(name="f"),
        call(arguments="{"),
    ],
)
def test_whatever_the_model_writes_counts_once(server, monkeypatch, delta):
    clock, events, seconds = SimpleNamespace(now=0), remote._events, itertools.count(1)

    def one_a_second(reply):
        for one in events(reply):
            clock.now = next(seconds)
            yield one

    monkeypatch.setattr(remote, "_events", one_a_second)
    monkeypatch.setattr(remote, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    idle = ": waiting\n\n: waiting\ndata:\n\nevent: ping\ndata: noon\n\n"
    opening = event(role="assistant", content="", reasoning=None, tool_calls=None)
    [stats] = ask(server, idle, opening, event(**delta) * 2, idle, event(content="b")).stats
    assert (stats.completion_tokens, stats.prefill_seconds, stats.decode_seconds) == (3, 2, 2)


def test_each_request_asks_for_caches_of_its_own(server):
    assert run(["bench", "--against", server.url, "--limit=2", "--repeats=2"]) == 0
    assert len({body["cache_salt"] for body in server.bodies}) == 4
    assert [body["cache_prompt"] for body in server.bodies] == [False] * 4


def test_a_server_that_refuses_that_is_measured_with_a_notice(server, capsys):
    server.strict = True
    assert run(["bench", "--against", server.url, "--limit=3"]) == 0
    assert ["cache_salt" in body for body in server.bodies] == [True, False, False, False]
    assert capsys.readouterr().err.count("may flatter it") == 1


def test_the_servers_own_count_wins(server):
    usage = 'data: {"choices": null, "error": null, "usage": {"completion_tokens": 9}}\n\n'
    assert ask(server, event(reasoning="a b c"), usage).stats[0].completion_tokens == 9


def test_texts_are_compared_with_their_reasoning_under_either_name(server):
    same = ask(server, event(reasoning="a"), event(reasoning="b")).answers
    assert ask(server, event(reasoning_content="ab", reasoning="ab")).answers == same
    assert ask(server, event(reasoning_content="ac")).answers != same


@pytest.mark.parametrize(
    ("status", "stream"),
    [(200, event(content="a")), (500, "\x1b[2J\n"), (200, 'data: {"error": "\\u001b[2J"}\n\n')],
)
def test_a_server_cannot_steer_the_terminal(server, capsys, status, stream):
    server.status, server.stream = status, stream
    run(["bench", "--against", server.url, "--limit=1"])
    text = "".join(capsys.readouterr())
    assert ("\\x1b[2J" in text, "\x1b" in text) == (True, False)
