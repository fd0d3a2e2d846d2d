"""Plain decoding, prompt processing and fixed chains, beside llama.cpp and the memory's speed."""

import argparse
import contextlib
import statistics
from collections import defaultdict
from pathlib import Path

import llama_cpp
from forerun import LLM, SamplingParams, Stats
from forerun.backends.native import page_bytes
from forerun.bench.comparison import total
from forerun.bench.probes import pass_seconds, read_bandwidth
from forerun.settings import DEFAULT_MODEL
from harness import Rig, spec_bench


def prompt_speed(runs: list[Stats]) -> float:
    return sum(run.prompt_tokens for run in runs) / sum(run.prefill_seconds for run in runs)


def bytes_streamed(rig: Rig, run: Stats) -> float:
    layout, passes = rig.native.layout, run.completion_tokens - 1
    kv_per_token = page_bytes(layout.spec) / rig.target.pages.slots_per_page
    return passes * (layout.bytes_per_pass + kv_per_token * (run.prompt_tokens + (passes + 1) / 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--llama", required=True, help="what comes before `llama-server`")
    parser.add_argument("--llama-flags", action="append", help="one server for each")
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="may be that same file")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--auto", action="store_true", help="also with default speculation")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--per-task", type=int, default=2)
    parser.add_argument("--chains", type=int, nargs="*", default=[1, 2, 3, 4, 5])
    options = parser.parse_args()

    rig = Rig(LLM(options.model, precision=options.precision))
    speculators = {"plain": rig.assembly.speculator([])} | {
        f"chain of {length}": rig.assembly.speculator(length=length) for length in options.chains
    }
    speculators |= {"auto": rig.assembly.speculator()} if options.auto else {}
    params = SamplingParams(max_tokens=options.tokens)
    runs: dict[str, list[Stats]] = defaultdict(list)
    bandwidths, identical = [], True
    with contextlib.ExitStack() as stack:
        peers = {
            f"llama.cpp {flags}".strip(): stack.enter_context(
                llama_cpp.server(options.llama, options.gguf, flags)
            )
            for flags in options.llama_flags or [""]
        }
        for _, text in spec_bench(options.questions, options.per_task):
            prompt = rig.encode(text)
            requests = rig.race(list(speculators.values()), prompt, params)
            identical &= all(one.text.tokens == requests[0].text.tokens for one in requests)
            for name, request in zip(speculators, requests, strict=True):
                runs[name].append(request.stats)
            bandwidths.append(read_bandwidth(rig.native.weights, rig.native.pool))
            for name, peer in peers.items():
                runs[name].append(peer(prompt, requests[0].stats.completion_tokens))

    print(f"{rig.target.description}, {rig.native.pool.threads} threads")
    speeds = {name: total(stats).tokens_per_second for name, stats in runs.items()}
    for name, speed in speeds.items():
        print(f"{name:12} {speed:6.2f} tokens/s  {speed / speeds['plain']:.2f} of plain")
    if len(speculators) > 1:
        print(f"identical tokens: {identical}")
    ours, theirs = prompt_speed(runs["plain"]), max(prompt_speed(runs[name]) for name in peers)
    print(f"prompts: {ours:.1f} tokens/s, llama.cpp {theirs:.1f}, ratio {ours / theirs:.2f}")
    seconds = sum(run.decode_seconds for run in runs["plain"])
    streamed = sum(bytes_streamed(rig, run) for run in runs["plain"]) / seconds
    peak = statistics.mean(bandwidths)
    print(f"streamed {streamed / 1e9:.1f} of {peak / 1e9:.1f} GB/s: {streamed / peak:.0%}")
    costs = pass_seconds(rig.target, [1, 2, 3, 4, 6, 8], context=256, repeats=9)
    for rows, cost in costs.items():
        print(f"pass of {rows}: {cost * 1000:.0f} ms, {cost / costs[1]:.2f} of one row")


if __name__ == "__main__":
    main()
