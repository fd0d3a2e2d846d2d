"""Decoding speed under the controller, fixed chains and other drafters, over plain decoding's."""

import argparse
from collections import defaultdict

from common.harness import Rig
from common.prompts import news_of, prompts_of
from forerun import SamplingParams, Stats
from forerun.bench.comparison import total
from forerun.config import DEFAULT_MODEL
from forerun.speculation.speculator import Speculator


def drafts_of(mode: str) -> list[str]:
    return mode.partition("@")[0].split("+")


def speculator_for(rig: Rig, mode: str) -> Speculator:
    length = mode.partition("@")[2]
    return rig.speculator(drafts_of(mode), int(length) if length else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "questions", help="Spec-Bench's question.jsonl, a prompt file, `edits` or `foreign`"
    )
    parser.add_argument("modes", nargs="+", help="drafts joined by +, with @K for a chain")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precision", default="q8")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--per-task", type=int, default=4)
    parser.add_argument("--context", type=int, default=0, help="tokens of news before each prompt")
    options = parser.parse_args()

    drafts = [draft for mode in options.modes for draft in drafts_of(mode)]
    rig = Rig(options.model, precision=options.precision, draft=drafts)
    speculators: dict[str, Speculator] = {"plain": rig.speculator(())}
    speculators |= {mode: speculator_for(rig, mode) for mode in options.modes}
    prompts = prompts_of(options.questions, options.per_task)
    news = news_of(options.questions, options.context, options.model)

    runs: dict[str, dict[str, list[Stats]]] = defaultdict(lambda: defaultdict(list))
    identical = True
    for seed, (task, text) in enumerate(prompts):
        params = SamplingParams(
            max_tokens=options.tokens, temperature=options.temperature, seed=seed
        )
        requests = rig.race(list(speculators.values()), rig.encode(text, news), params)
        identical &= all(one.sequence.tokens == requests[0].sequence.tokens for one in requests)
        for mode, request in zip(speculators, requests, strict=True):
            runs[task][mode].append(request.stats)

    runs["all"] = {m: [s for task in runs.values() for s in task[m]] for m in speculators}
    print(f"{options.precision}, temperature {options.temperature}, identical: {identical}")
    print(f"{'speed-up (tokens a pass)':24} plain/s", *(f"{mode:>12}" for mode in options.modes))
    for task, by_mode in runs.items():
        plain, *others = (total(stats) for stats in by_mode.values())
        cells = (
            f"{run.tokens_per_second / plain.tokens_per_second:5.2f} ({run.tokens_per_pass:4.2f})"
            for run in others
        )
        print(f"{task:24} {plain.tokens_per_second:7.1f}", *cells)
