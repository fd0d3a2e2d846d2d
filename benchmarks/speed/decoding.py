"""Plain decoding beside the memory's speed, and what a pass costs by its rows."""

import argparse
import contextlib
import random
import statistics
from pathlib import Path

from common.harness import Rig
from forerun import SamplingParams
from forerun.bench.probes import pass_seconds, read_bandwidth
from forerun.config import DEFAULT_MODEL
from peers import llama_cpp

_PROMPT_TOKENS, _MOST_READ = 32, 2 << 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--llama", help="what comes before `llama-server`, to run it in turns")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    rig = Rig(options.model, precision=options.precision, draft="none")
    target, params = rig.native, SamplingParams(max_tokens=16, ignore_eos=True)
    speeds, theirs, bandwidths = [], [], []
    with contextlib.ExitStack() as stack:
        peer = options.llama and stack.enter_context(
            llama_cpp.server(options.llama, Path(options.model), "")
        )
        for seed in range(options.rounds):
            # Other tokens each time, which choose other experts.
            prompt = random.Random(seed).choices(range(250), k=_PROMPT_TOKENS)
            speeds.append(rig.generate([prompt], params)[0].stats.tokens_per_second)
            bandwidths.append(read_bandwidth(target.weights.data[:_MOST_READ], target.pool))
            theirs += [peer(prompt, 16).tokens_per_second] if peer else []
    speed, peak = statistics.mean(speeds), statistics.mean(bandwidths)
    streamed = speed * target.bytes_per_pass * (1 + target.kv_share * (_PROMPT_TOKENS + 8))
    print(f"{target.description}, {target.pool.threads} threads, {speed:.1f} tokens/s")
    print(f"streamed {streamed / 1e9:.1f} of {peak / 1e9:.1f} GB/s: {streamed / peak:.0%}")
    if theirs:
        print(
            f"{speed / statistics.mean(theirs):.2f} times llama.cpp's {statistics.mean(theirs):.1f}"
        )
    costs = pass_seconds(target, [1, 2, 3, 4, 6, 8, 16], context=256, repeats=9)
    for rows, cost in costs.items():
        print(f"pass of {rows}: {cost * 1000:.0f} ms, {cost / costs[1]:.2f} of one row")
