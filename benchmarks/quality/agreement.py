"""How often each drafter's first choice is the target's, at every place of its greedy answers."""

import argparse
import statistics
from pathlib import Path

from common.harness import Rig
from forerun import SamplingParams
from forerun.bench.replay import Recording, agreement
from forerun.config import DEFAULT_MODEL
from forerun.prompt_files.prompt_entries import read_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("drafts", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()

    rig, entries = Rig(options.model, draft=options.drafts), read_prompts(options.prompts)
    params = SamplingParams(max_tokens=options.tokens, temperature=0)
    answers = rig.generate([entry.prompt for entry in entries], params)
    recordings = [Recording(e, params, answer) for e, answer in zip(entries, answers, strict=True)]
    for spec in rig.runtime.drafters.specs:
        hits = [hit for one in recordings for hit in agreement(rig.runtime, spec, one).hits]
        print(f"{statistics.mean(hits):.1%} of {len(hits)} places: {spec.name}")
