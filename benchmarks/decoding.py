"""Plain decoding beside the memory's speed, and what a pass costs by its rows."""

import argparse
import statistics

from forerun import SamplingParams
from forerun.bench.probes import pass_seconds, read_bandwidth
from forerun.config import DEFAULT_MODEL
from harness import Rig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()

    rig = Rig(options.model, precision=options.precision, draft="none")
    target, params = rig.native, SamplingParams(max_tokens=16, ignore_eos=True)
    speeds, bandwidths = [], []
    for _ in range(5):
        stats = rig.generate(["Explain how tides work."], params)[0].stats
        kv_share = target.kv_share * (stats.prompt_tokens + stats.completion_tokens / 2)
        speeds.append(stats.tokens_per_second * target.bytes_per_pass * (1 + kv_share))
        bandwidths.append(read_bandwidth(target.weights.data, target.pool))
    streamed, peak = statistics.mean(speeds), statistics.mean(bandwidths)
    print(f"{target.description}, {target.pool.threads} threads")
    print(f"streamed {streamed / 1e9:.1f} of {peak / 1e9:.1f} GB/s: {streamed / peak:.0%}")
    costs = pass_seconds(target, [1, 2, 3, 4, 6, 8, 16], context=256, repeats=9)
    for rows, cost in costs.items():
        print(f"pass of {rows}: {cost * 1000:.0f} ms, {cost / costs[1]:.2f} of one row")


if __name__ == "__main__":
    main()
