"""Throughput over HTTP with many clients: beside llama.cpp or a release, and with replicas."""

import argparse
import contextlib
import itertools
import statistics
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from common.harness import listening
from forerun import SamplingParams
from forerun.bench.load import cycle_prompts
from forerun.bench.remote import Remote
from forerun.prompt_files.prompt_entries import PromptEntry, read_prompts
from peers import llama_cpp

SERVE = [sys.executable, "-m", "forerun", "serve", "--disk-cache=off"]
PARAMS = SamplingParams(max_tokens=128, ignore_eos=True, seed=0)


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


def main() -> None:
    parts = {
        "llama": beside_llama,
        "release": beside_release,
        "replicas": replicas,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--llama", help="what comes before `llama-server`")
    parser.add_argument("--llama-flags", action="append", default=[], help="one server for each")
    parser.add_argument("--python", help="that of another install, as for `releases`")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--requests", type=int, help="in a round; default: one for each client")
    options = parser.parse_args()
    parts[options.part](cycle_prompts(read_prompts(options.prompts)), options)
