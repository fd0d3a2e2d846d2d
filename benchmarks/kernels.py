"""Plain decoding, prompt processing and fixed chains, beside llama.cpp and the memory's speed."""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

import llama_cpp
from forerun import LLM, SamplingParams, Stats
from forerun.backends.native import page_bytes
from forerun.bench.probes import pass_seconds, read_bandwidth
from forerun.speculation.speculator import Speculator
from harness import Rig, decode_speed, spec_bench


def prompt_speed(runs: list[Stats]) -> float:
    return sum(run.prompt_tokens for run in runs) / sum(run.prefill_seconds for run in runs)


def bytes_streamed(rig: Rig, run: Stats) -> float:
    layout, passes = rig.target.layout, run.completion_tokens - 1
    kv_per_token = page_bytes(layout.spec) / rig.target.pages.slots_per_page
    return passes * (layout.bytes_per_pass + kv_per_token * (run.prompt_tokens + (passes + 1) / 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--llama", required=True, help="what comes before `llama-server`")
    parser.add_argument("--llama-flags", default="")
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--precision", default="q8")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--chains", type=int, nargs="*", default=[1, 2, 3, 4, 5])
    options = parser.parse_args()

    rig = Rig(LLM(precision=options.precision, draft_tokens=1))
    [drafter] = rig.llm._engine.speculator.models
    params = SamplingParams(max_tokens=options.tokens)
    runs: dict[str, list[Stats]] = defaultdict(list)
    bandwidths, identical = [], True
    with llama_cpp.server(options.llama, options.gguf, options.llama_flags) as peer:
        for _, text in spec_bench(options.questions, per_task=2):
            prompt = rig.encode(text)
            plain = rig.run(Speculator(None, 0, draws=False), prompt, params)
            runs["plain"].append(plain.stats)
            bandwidths.append(read_bandwidth(rig.target.weights, rig.target.pool))
            for length in options.chains:
                answer = rig.run(Speculator(drafter, length, draws=False), prompt, params)
                runs[f"chain of {length}"].append(answer.stats)
                identical &= answer.token_ids == plain.token_ids
            runs["llama.cpp"].append(peer(prompt, len(plain.token_ids)))

    print(f"{options.precision}, {rig.target.kernels} kernels, {rig.target.pool.threads} threads")
    for name, stats in runs.items():
        ratio = decode_speed(stats) / decode_speed(runs["plain"])
        print(f"{name:12} {decode_speed(stats):6.2f} tokens/s  {ratio:.2f} of plain")
    if options.chains:
        print(f"identical tokens: {identical}")
    ours, theirs = prompt_speed(runs["plain"]), prompt_speed(runs["llama.cpp"])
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
