"""What a costly request does to the others, and how its own cost grows with its size."""

import argparse
import contextlib
import json
import resource
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from server.capped_server import CappedServer, Outcome, capped_server
from server.costly_requests import COSTLY, SCALED, Call, chat

_WATCH_SECONDS = 12  # then the costly request's client leaves
_FILES = 1024


@contextlib.contextmanager
def _sampling(measure: Callable[[], float], pause: float) -> Iterator[list[float]]:
    values: list[float] = []
    done = threading.Event()

    def repeat() -> None:
        values.append(measure())
        while not done.wait(pause):
            values.append(measure())

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat)
        try:
            yield values
        finally:
            done.set()
            future.result()


def _salted(call: Call) -> Call:
    """So that no other request makes it cheaper."""
    opening = b'{"cache_salt": "%s", ' % secrets.token_hex(8).encode()
    return Call(call.path, call.body.replace(b"{", opening, 1))


def _timed(server: CappedServer, call: Call) -> float:
    outcome = server.ask(_salted(call))
    assert outcome.status == 200, outcome
    return outcome.seconds


@contextlib.contextmanager
def _stream(server: CappedServer) -> Iterator[list[float]]:
    """Yields the waits for the tokens of an answer that has begun."""
    with contextlib.closing(server.connect(120)) as connection:
        connection.request("POST", *_salted(chat(max_tokens=8000, ignore_eos=True, stream=True)))
        response = connection.getresponse()
        response.readline()

        def next_token() -> float:
            started = time.perf_counter()
            while not (line := response.readline()).startswith(b"data"):
                assert line, "the stream ended"
            return time.perf_counter() - started

        with _sampling(next_token, 0) as gaps:
            yield gaps


def _watch(server: CappedServer, name: str, act: Callable[[], str]) -> None:
    with (
        _stream(server) as gaps,
        _sampling(partial(_timed, server, Call("/health", b"")), 0.05) as health,
        _sampling(lambda: _timed(server, chat(f"{time.time()}", max_tokens=1)), 0.2) as newcomers,
        _sampling(server.memory, 0.2) as memory,
    ):
        fate = act()
        time.sleep(1)
    worst = " | ".join(f"{max(values):.2f}" for values in (health, newcomers, gaps))
    print(f"| {name} | {fate} | {worst} | {max(memory) / 2**30:.2f} |", flush=True)


def _send(server: CappedServer, calls: list[Call]) -> str:
    with ThreadPoolExecutor(len(calls)) as pool:
        futures: list[Future[Outcome]] = [
            pool.submit(server.ask, _salted(call), _WATCH_SECONDS) for call in calls
        ]
    last = max((future.result() for future in futures), key=lambda outcome: outcome.seconds)
    if last.status is None:
        return "still running"
    if last.status == 200:
        return f"answered in {last.seconds:.1f} s"
    return f"{last.status} in {last.seconds:.2f} s: {json.loads(last.body)['error']['message']}"


def _hold_connections(server: CappedServer) -> str:
    with contextlib.ExitStack() as stack:
        for _ in range(2 * _FILES):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: he")
        time.sleep(3)
    return "the oldest are dropped"


def _send_tiny_chunks(server: CappedServer) -> str:
    head = b"POST /v1/completions HTTP/1.1\r\nHost: here\r\nTransfer-Encoding: chunked\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(head + b"1\r\n \r\n" * 200_000 + b"0\r\n\r\n")
        return connection.recv(12)[-3:].decode()


def beside(server: CappedServer, only: str) -> None:
    print("| Request | Outcome | /health, s | One token, s | A stream's gap, s | Memory, GB |")
    acts: dict[str, Callable[[], str]] = {"None": str}
    acts |= {name: partial(_send, server, make()) for name, make in COSTLY.items() if only in name}
    acts["Half-sent headers, twice the limit of files"] = partial(_hold_connections, server)
    acts["A body in 200,000 chunks of one byte"] = partial(_send_tiny_chunks, server)
    for name, act in acts.items():
        if only in name:
            _watch(server, name, act)


def scaling(server: CappedServer, only: str) -> None:
    print("| Input | A tenth: s | Whole: s | Ratio | A tenth: MB | Whole: MB |")
    for unit, (size, make) in SCALED.items():
        if only not in unit:
            continue
        seconds, growth = [], []
        for call in (make(size // 10), make(size)):
            before = server.memory()
            with _sampling(server.memory, 0.05) as memory:
                seconds.append(_timed(server, call))
            growth.append(max(max(memory) - before, 0) / 2**20)
        times = f"{seconds[0]:.2f} | {seconds[1]:.2f} | {seconds[1] / seconds[0]:.1f}"
        print(f"| {size:,} {unit} | {times} | {growth[0]:.0f} | {growth[1]:.0f} |", flush=True)


def main() -> None:
    parts = {"beside": beside, "scaling": scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--only", default="", help="the rows with this in their name")
    options = parser.parse_args()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4 * _FILES), most))
    with capped_server(files=_FILES) as server:
        parts[options.part](server, options.only)
