"""Throughput by clients after long prompts, which the target reads once for all sides and loads.

`forerun bench --concurrency` reads them every time, which on two cores takes an hour.
"""

import argparse
import itertools
import json
from pathlib import Path

from forerun import SamplingParams
from forerun.bench.load import LoadResult, summarise_level
from forerun.bench.race import TimedEngine, interleave
from forerun.prompt_files.prompt_entries import read_prompts
from harness import Rig

SIDES = {"speculation off": ["none"], "speculation on": ["auto"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    options = parser.parse_args()

    rig, entries = Rig(memory="16GB"), read_prompts(options.prompts)
    runtime = rig.runtime
    engines = [rig.engine(rig.speculator(choices), rig.shared) for choices in SIDES.values()]
    first = SamplingParams(max_tokens=1)
    prefill = TimedEngine(engines[0], [entry.request(runtime.chat, first) for entry in entries])
    interleave([prefill])

    params, supply = SamplingParams(max_tokens=128, ignore_eos=True), itertools.cycle(entries)
    levels = []
    for clients in options.clients:
        some = [rig.encode(str(e.prompt)) for e in itertools.islice(supply, max(clients, 4))]
        sides = [TimedEngine(e, [rig.request(p, params) for p in some], clients) for e in engines]
        interleave(sides)
        runs = [LoadResult.of(name, side) for name, side in zip(SIDES, sides, strict=True)]
        levels.append(summarise_level(clients, runs))
    print(json.dumps({"seconds_a_prompt": prefill.seconds / len(entries), "levels": levels}))


if __name__ == "__main__":
    main()
