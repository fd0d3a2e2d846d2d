"""`serve --replicas`, on a real Ray that keeps to loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from forerun.cli.app import run
from heads import make_head
from serving import CHAT, put, serving, state, user
from waiting import has_ended, until

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def proxy():
    """Any HTTP request that Ray makes to the outside comes here instead."""
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.MonkeyPatch.context() as patch:
        for name in ("http_proxy", "https_proxy"):
            patch.setenv(name, f"http://127.0.0.1:{listener.getsockname()[1]}")
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="module")
def fleet(roomy, proxy):
    flags = ("--replicas", 2, "--draft-tokens", 2, "--admin-key", "root")
    with serving(roomy, *flags, "--max-running", 4, "--max-waiting", 4) as server:
        yield server
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait(60) == 0
        until(lambda: all(map(has_ended, family)))


def by_replica(server, name):
    names = [one["replica"] for one in state(server)["replicas"]]
    return {replica: server.metric(name, replica=replica) for replica in names}


def test_two_replicas_give_the_texts_of_one_process(roomy, fleet):
    def answers(server):
        def ask(number):
            fields = {"max_tokens": 30, "temperature": number % 2, "seed": number}
            if number % 3 == 0:
                return server.complete(f"Text {number}", logprobs=1, **fields).choices
            if number % 3 == 1:
                return server.chat(f"Question {number}", n=2, **fields).choices
            return [one.choices for one in server.chat(f"Tell {number}", stream=True, **fields)]

        with ThreadPoolExecutor(3) as clients:
            return list(clients.map(ask, range(24)))

    with serving(roomy, "--draft", "none") as alone:
        assert answers(fleet) == answers(alone)
        for body in ("{", {"messages": []}, {"messages": user("Hi"), "top_p": 7}):
            ours, theirs = fleet.fetch(CHAT, body), alone.fetch(CHAT, body)
            assert (ours.status, ours.text) == (400, theirs.text)
    assert fleet.metric("replicas") == 2
    assert all(by_replica(fleet, "generation_tokens_total").values())
    assert fleet.client.models.list().data[0].id == str(roomy)


def test_a_conversation_returns_to_its_prefix(fleet):
    for number in range(8):
        messages = user(f"{number} opens conversation number {number}")
        for turn in range(3):
            usage = fleet.chat(messages, max_tokens=1).usage
            if turn:
                assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens <= 32
            messages += [{"role": "assistant", "content": "Yes"}, *user("And?")]


def test_a_response_is_found_again_on_its_replica(fleet):
    responses, asked = fleet.client.responses, {"model": "any", "max_output_tokens": 2}
    for number in range(6):
        first = responses.create(input=f"Question {number}", **asked)
        second = responses.create(input="More", previous_response_id=first.id, **asked)
        assert responses.retrieve(second.id).previous_response_id == first.id
    assert fleet.anthropic.messages.count_tokens(model="any", messages=user("Hi")).input_tokens > 2


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(fleet):
    with contextlib.ExitStack() as clients:
        body = {"messages": user("Go on"), "n": 4, "stream": True, **ENDLESS}
        for _ in range(2):
            clients.enter_context(fleet.send(CHAT, body))
        until(lambda: fleet.metric("requests_waiting") == 4)
        reply = fleet.fetch(CHAT, body)
        assert (reply.status, json.loads(reply.text)["error"]["code"]) == (429, "queue_full")
        assert fleet.metric("replicas") == 2
    fleet.await_idle()


def test_a_swap_covers_every_replica_and_one_that_is_killed_comes_back_with_it(fleet, tmp_path):
    head = str(make_head(tmp_path / "head"))
    assert put(fleet, str(tmp_path))[0] == 400
    status, now = put(fleet, head)
    assert (status, [one["draft"] for one in now["replicas"]]) == (200, [[head]] * 2)

    stream = fleet.chat("Doomed", stream=True, **ENDLESS)
    next(stream)
    with ThreadPoolExecutor() as client:
        whole = client.submit(fleet.chat, "Doomed", **ENDLESS)
        until(lambda: max(by_replica(fleet, "requests_running").values()) == 2)
        running = by_replica(fleet, "requests_running")
        [victim] = [one for one in now["replicas"] if running[one["replica"]]]
        os.kill(victim["pid"], signal.SIGKILL)
        for finish in (lambda: list(stream), whole.result):
            with pytest.raises(openai.APIError, match="replica that was answering has stopped"):
                finish()
    assert all(fleet.chat(text, max_tokens=2).choices for text in ("Doomed", "a", "b", "c"))

    until(lambda: len(state(fleet)["replicas"]) == 2, 120)
    replicas = state(fleet)["replicas"]
    assert victim["pid"] not in [one["pid"] for one in replicas]
    assert [one["draft"] for one in replicas] == [[head]] * 2


def test_ray_keeps_to_this_machine(fleet, proxy):
    assert_keeps_to_this_machine(fleet, proxy)


def assert_keeps_to_this_machine(server, proxy):
    family = psutil.Process(server.process.pid).children(recursive=True)
    sockets = [
        one
        for process in family
        if not has_ended(process)
        for one in process.net_connections("tcp")
    ]
    assert len(sockets) > 10
    assert {one.laddr.ip.removeprefix("::ffff:") for one in sockets} <= {"127.0.0.1", "::1"}
    with pytest.raises(BlockingIOError):
        proxy.accept()


def joining(server, monkeypatch):
    """The server's own Ray stands in for a cluster. Returns the flag that joins it."""
    family = psutil.Process(server.process.pid).children(recursive=True)
    [raylet] = [
        process for process in family if not has_ended(process) and process.name() == "raylet"
    ]
    for name, value in raylet.environ().items():
        if name.startswith(("RAY_AUTH", "RAY_ENABLE_WINDOWS", "RAY_USAGE")):
            monkeypatch.setenv(name, value)
    [address] = [one for one in raylet.cmdline() if one.startswith("--gcs-address=")]
    return address.replace("gcs", "ray")


def test_a_cluster_is_joined_and_left_and_its_own_server_grows_under_load(
    roomy, proxy, monkeypatch
):
    with serving(roomy, "--replicas", "1-2", "--threads", 1) as first:
        with serving(roomy, "--replicas", 1, "--threads", 1, joining(first, monkeypatch)) as second:
            texts = [one.chat(max_tokens=9, seed=1).choices for one in (first, second)]
            assert texts[0] == texts[1]
            assert_keeps_to_this_machine(first, proxy)
            second.process.terminate()
            assert second.process.wait(60) == 0
        assert first.metric("replicas") == 1
        with contextlib.ExitStack() as clients:
            for number in range(12):
                body = {"messages": user(f"Go on {number}"), "n": 8, **ENDLESS}
                clients.enter_context(first.send(CHAT, body))
            until(lambda: time.sleep(1) or first.metric("replicas") == 2, 150)
        first.process.terminate()
        first.process.wait(60)


def test_a_full_cluster_is_said_to_be_full_and_left_running(tiny, fleet, monkeypatch):
    command = [sys.executable, "-m", "forerun", "serve", "-m", tiny, "--port=0", "--threads=1"]
    done = subprocess.run(
        [*command, "--replicas=1", joining(fleet, monkeypatch)],
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert (done.returncode, "need 1 CPUs, but Ray has 0 free" in done.stderr) == (1, True)
    assert fleet.chat(max_tokens=2).choices


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--replicas=0"], "--replicas must be"),
        (["--replicas=4-2"], "--replicas must be"),
        (["--ray-address=127.0.0.1:1"], "and --replicas"),
        (["--replicas=1", "--ray-address=127.0.0.1:1"], "cannot reach Ray"),
        (["--replicas=2", "--draft=/nowhere"], "neither a folder"),
    ],
)
def test_bad_options_are_refused_before_ray_starts(tiny, capsys, flags, reason):
    assert run(["serve", "-m", str(tiny), "--port=0", *flags])
    assert reason in capsys.readouterr().err
