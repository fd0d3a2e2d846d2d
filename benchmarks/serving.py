"""The server: beside others under load, replicas, what HTTP costs, `/health`, and memory."""

import argparse
import contextlib
import itertools
import json
import random
import statistics
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

import psutil

import llama_cpp
from forerun import LLM, SamplingParams
from forerun.bench.load import endless
from forerun.bench.remote import Remote
from forerun.prompt_files.prompt_entries import PromptEntry, read_prompts
from harness import listening

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVE = [sys.executable, "-m", "forerun", "serve", "--disk-cache=off"]
PARAMS = SamplingParams(max_tokens=128, ignore_eos=True, seed=0)


def forerun(*flags: str) -> contextlib.AbstractContextManager[tuple[str, int]]:
    return listening([*SERVE, *flags])


def in_turns(
    commands: dict[str, list[str]], prompts: Iterator[PromptEntry], options: argparse.Namespace
) -> None:
    clients, params = options.clients, replace(PARAMS, max_tokens=options.tokens)
    speeds: dict[str, list[float]] = {name: [] for name in commands}
    with contextlib.ExitStack() as stack:
        remotes = {n: Remote(stack.enter_context(listening(c))[0], "") for n, c in commands.items()}
        for _ in range(options.rounds):
            entries = list(itertools.islice(prompts, options.requests or clients))
            for name, remote in remotes.items():
                speeds[name].append(remote.run(entries, params, clients).throughput)
    first = statistics.harmonic_mean(next(iter(speeds.values())))
    for name, values in speeds.items():
        each, ratio = (
            ", ".join(f"{v:.1f}" for v in values),
            first / statistics.harmonic_mean(values),
        )
        print(f"{name}: {each} tokens/s; the first has {ratio:.2f} times that")


def beside_llama(prompts: Iterator[PromptEntry], options: argparse.Namespace) -> None:
    peers = {
        f"llama.cpp {flags}": llama_cpp.server_command(
            options.llama, options.gguf, flags, options.clients
        )
        for flags in options.llama_flags
    }
    in_turns({"Forerun": SERVE, **peers}, prompts, options)


def beside_release(prompts: Iterator[PromptEntry], options: argparse.Namespace) -> None:
    in_turns({"this": SERVE, "the other": [options.python, *SERVE[1:-1]]}, prompts, options)


def replicas(prompts: Iterator[PromptEntry], options: argparse.Namespace) -> None:
    ways = ("--replicas 2 --threads 1", "--replicas 1 --threads 1", "--threads 2")
    in_turns({flags: [*SERVE, *flags.split()] for flags in ways}, prompts, options)


def http_cost(prompts: Iterator[PromptEntry], options: argparse.Namespace) -> None:
    """A fixed chain gives both sides the very same passes."""
    llm, params = LLM(draft_tokens=2), SamplingParams(max_tokens=options.tokens, ignore_eos=True)
    ratios = []
    with forerun("--draft-tokens", "2") as (url, _):
        remote = Remote(url, "")
        for turn, entry in enumerate(itertools.islice(prompts, options.rounds)):
            seconds = {}
            for side in ("library", "server")[:: 1 if turn % 2 else -1]:
                started = time.perf_counter()
                _ = (
                    remote.run([entry], params, 1)
                    if side == "server"
                    else llm.generate(entry.prompt, replace(params, cache_salt=str(turn)))
                )
                seconds[side] = time.perf_counter() - started
            ratios.append(seconds["server"] / seconds["library"] - 1)
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"HTTP adds {statistics.mean(ratios):.1%} ± {error:.1%} (standard error)")


def health(prompts: Iterator[PromptEntry], _options: argparse.Namespace) -> None:
    with forerun() as (url, _):
        entries = list(itertools.islice(prompts, 40))
        load = threading.Thread(target=Remote(url, "").run, args=(entries, PARAMS, 40))
        load.start()
        waits = []
        while load.is_alive():
            started = time.perf_counter()
            urllib.request.urlopen(f"{url}/health").close()
            waits.append(1000 * (time.perf_counter() - started))
            time.sleep(0.1)
    print(f"{len(waits)} probes: median {statistics.median(waits):.1f} ms, most {max(waits):.1f}")


def memory(prompts: Iterator[PromptEntry], options: argparse.Namespace) -> None:
    flags = "-m", SMALL, "--prefix-cache", "360MB"
    with forerun(*flags) as (url, pid), ThreadPool(16) as pool:

        def ask(numbered: tuple[int, PromptEntry]) -> None:
            number, entry = numbered
            length = random.Random(number).randint(8, 2 * options.tokens - 8)
            body = {"messages": entry.messages, "max_tokens": length, "stream": True}
            data = json.dumps(body | {"ignore_eos": True}).encode()
            with urllib.request.urlopen(f"{url}/v1/chat/completions", data) as reply:
                # Each token is two lines, so a tenth of the clients leave halfway.
                list(itertools.islice(reply, length if number % 10 == 0 else None))

        for done in range(200, 2001, 200):
            pool.map(ask, list(zip(range(done - 200, done), prompts, strict=False)), chunksize=1)
            time.sleep(1)
            print(f"{done}: {psutil.Process(pid).memory_info().rss >> 20} MB", flush=True)


def main() -> None:
    parts = {
        "llama": beside_llama,
        "release": beside_release,
        "replicas": replicas,
        "http": http_cost,
        "health": health,
        "memory": memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--llama", help="what comes before `llama-server`")
    parser.add_argument("--llama-flags", action="append", default=[], help="one server for each")
    parser.add_argument("--python", help="that of another install, as for releases.py")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--requests", type=int, help="in a round; default: one for each client")
    options = parser.parse_args()
    parts[options.part](endless(read_prompts(options.prompts)), options)


if __name__ == "__main__":
    main()
