"""Forerun and its peers answer the same prompts greedily, taking turns prompt by prompt."""

import argparse
import contextlib
import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from common.prompts import TASKS, spec_bench
from forerun import Stats
from forerun.bench.comparison import total
from forerun.config import DEFAULT_MODEL
from forerun.runtime.model import Model
from forerun.utils.progress import say
from peers import racers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=racers.__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("sides", nargs="+", help="the first sets the length of each answer")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a GGUF file, for some peers")
    parser.add_argument("--llama", default="", help="what comes before `llama-server`")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--per-task", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--output", type=Path, help="gets each side's totals, as JSON")
    options = parser.parse_args()

    encoder = Model.open(options.model).encoder
    prompts = [
        encoder.encode([{"role": "user", "content": text}], variables={"enable_thinking": False})
        for task, text in spec_bench(options.questions, options.per_task)
        if task in options.tasks
    ]
    runs: dict[str, list[Stats]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        sides = {
            side: stack.enter_context(racers.start(side, options.model, options.llama))
            for side in options.sides
        }
        for complete in sides.values():  # some compile their kernels at first use
            complete(prompts[0][-12:], 6)
        for number, prompt in enumerate(prompts, 1):
            say(f"prompt {number} of {len(prompts)}")
            tokens = options.tokens
            for side, complete in sides.items():
                runs[side].append(complete(prompt, tokens))
                tokens = runs[options.sides[0]][-1].completion_tokens

    totals = {side: total(stats) for side, stats in runs.items()}
    print(f"{len(prompts)} prompts of {sum(map(len, prompts)) // len(prompts)} tokens on average")
    print("tokens/s  first token  whole request")
    for side, run in totals.items():
        first, rest = run.prefill_seconds / len(prompts), run.decode_seconds / len(prompts)
        print(f"{run.tokens_per_second:8.2f}  {first:9.2f} s  {first + rest:11.2f} s  {side}")
    if options.output:
        options.output.write_text(json.dumps({side: asdict(run) for side, run in totals.items()}))
