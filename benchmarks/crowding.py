"""Decoding speed with more threads than cores, and with two processes on the same cores."""

import contextlib
import multiprocessing
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache

from forerun import LLM, SamplingParams, Stats
from forerun.bench.comparison import total
from forerun.system.cores import physical_cores

PARAMS = SamplingParams(max_tokens=32, ignore_eos=True)
PROMPTS = ("Explain how tides work.", "Write a function that reverses a list.", "Name five rivers.")


@cache
def loaded(threads: int) -> LLM:
    return LLM(threads=threads)


def answer(threads: int, prompt: str) -> Stats:
    return loaded(threads).generate(prompt, replace(PARAMS, cache_salt=prompt)).stats


def main() -> None:
    cores = physical_cores()
    cases = {f"{times * cores} threads": [times * cores] for times in (1, 2, 8)}
    cases[f"two processes of {cores} threads"] = [cores, cores]
    runs: dict[str, list[Stats]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {
            name: [(stack.enter_context(ProcessPoolExecutor(1, spawn)), count) for count in counts]
            for name, counts in cases.items()
        }
        for prompt in ("Hello", *PROMPTS):
            for name, some in processes.items():
                running = [process.submit(answer, threads, prompt) for process, threads in some]
                answers = [one.result() for one in running]
                runs[name] += answers if prompt in PROMPTS else []
    speeds = {name: len(cases[name]) * total(runs[name]).tokens_per_second for name in cases}
    for name, speed in speeds.items():
        print(f"{name}: {speed:.1f} tokens/s in all, {speed / next(iter(speeds.values())):.2f}")


if __name__ == "__main__":
    main()
