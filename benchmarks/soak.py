"""Many clients mix good, costly, malformed and abandoned requests, for a long time."""

import argparse
import contextlib
import json
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import costly_requests as costly
from capped_server import CappedServer, Outcome, capped_server
from costly_requests import Call, chat, completion, with_schema, words

_HANG_SECONDS = 120
_RIVER = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "long": {"type": "boolean"}},
    "required": ["name", "long"],
}
_TOOLS = [{"type": "function", "function": {"name": "describe", "parameters": _RIVER}}]


def good_requests() -> list[Call]:
    calls = []
    for seed, topic in enumerate(("rivers", "owls", "trains", "bread", "chess", "rain")):
        text, fixed = f"Tell me about {topic}.", {"seed": seed, "max_tokens": 24}
        calls += [
            chat(text, **fixed, temperature=0, logprobs=True, top_logprobs=2),
            chat(text, **fixed, stream=True, stop=["."]),
            chat(f"{words(150, seed)} {text}", **fixed, n=3),
            with_schema(_RIVER, **fixed, n=2),
            chat(text, **fixed, tools=_TOOLS, tool_choice="required", stream=True),
            chat(text, **fixed, guided_choice=["yes", "no", topic]),
            completion(text, **fixed, echo=True, logprobs=1, n=2),
        ]
    return calls


def answer_of(outcome: Outcome) -> list[Any]:
    """Its choices, without the ids of calls, which are random."""
    parts = [outcome.body]
    if outcome.body.startswith((b"data:", b":")):
        parts = [line[6:] for line in outcome.body.splitlines() if line.startswith(b"data: {")]

    def without_ids(pairs: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in pairs.items() if key != "id"}

    return [json.loads(part, object_hook=without_ids).get("choices") for part in parts]


class Soak:
    """The clients, and the tally of what became of their requests."""

    def __init__(self, server: CappedServer, seconds: float) -> None:
        self._server = server
        self._alone = {call: answer_of(server.ask(call)) for call in good_requests()}
        self._costly = [make()[0] for make in costly.COSTLY.values()]
        self.end = time.monotonic() + seconds
        self.tally: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.good_seconds: list[float] = []

    def client(self, seed: int) -> None:
        rng = random.Random(seed)
        kinds = (self._good, self._dear, self._malformed, self._abandoned)
        while time.monotonic() < self.end:
            [kind] = rng.choices(kinds, (60, 10, 15, 15))
            try:
                status = kind(rng)
            except OSError as error:
                self.faults[f"{kind.__name__[1:]}: {type(error).__name__}"] += 1
                continue
            self.tally[f"{kind.__name__[1:]}: {status or 'left'}"] += 1
            if status and status >= 500:
                self.faults[f"status {status}"] += 1
            if status == 429:
                time.sleep(2)

    def _good(self, rng: random.Random) -> int | None:
        call = rng.choice(list(self._alone))
        outcome = self._server.ask(call, _HANG_SECONDS)
        if outcome.status == 200:
            self.good_seconds.append(outcome.seconds)
            self.faults["another answer"] += answer_of(outcome) != self._alone[call]
        elif outcome.status != 429:
            self.faults[f"a good request got {outcome.status or 'no answer'}"] += 1
        return outcome.status

    def _dear(self, rng: random.Random) -> int | None:
        return self._server.ask(rng.choice(self._costly), rng.uniform(1, 10)).status

    def _malformed(self, rng: random.Random) -> int | None:
        path, body = rng.choice(list(self._alone))
        data = bytearray(body)
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(len(data))
            data[place : place + rng.randint(0, 4)] = rng.choice(
                (b"", b"-", b"null", b'"', b"[", b"{}", b"1e999", b"\\udc00", rng.randbytes(2))
            )
        outcome = self._server.ask(Call(path, bytes(data)), 10)
        self.faults["a server error in a stream"] += b"server_error" in outcome.body
        return outcome.status

    def _abandoned(self, rng: random.Random) -> int | None:
        path, body = rng.choice(list(self._alone))
        message = b"POST %s HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n%s"
        whole = message % (path.encode(), len(body), body)
        with contextlib.closing(self._server.connect(_HANG_SECONDS)) as connection:
            connection.send(whole[: rng.choice((len(whole), rng.randrange(len(whole))))])
            time.sleep(rng.choice((0, 0.01, 0.1, 2)) * rng.random())
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=32)
    options = parser.parse_args()
    with capped_server() as server, ThreadPoolExecutor(options.clients) as pool:
        soak = Soak(server, 60 * options.minutes)
        clients = [pool.submit(soak.client, seed) for seed in range(options.clients)]
        for tenth in range(1, 11):
            samples = []
            while time.monotonic() < soak.end - 6 * options.minutes * (10 - tenth):
                samples.append(server.memory() >> 20)
                time.sleep(1)
            print(
                f"{tenth}/10: {min(samples)} to {max(samples)} MB, median "
                f"{statistics.median(samples):.0f}; {server.process.num_fds()} files",
                flush=True,
            )
        for client in clients:
            client.result()
        time.sleep(3)
        files, workers = server.process.num_fds(), len(server.process.children(recursive=True)) - 1
        print(f"at rest: {server.memory() >> 20} MB, {files} files, {workers} workers")
    print(*(f"{kind}: {count}" for kind, count in sorted(soak.tally.items())), sep="\n")
    seconds = soak.good_seconds
    print(f"good requests took {statistics.median(seconds):.1f} s, and at most {max(seconds):.1f}")
    print(f"faults: {dict(+soak.faults) or 'none'}")
    sys.exit(bool(+soak.faults))


if __name__ == "__main__":
    main()
