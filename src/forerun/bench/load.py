"""Measures throughput by number of clients, for each side: an engine or a server to compare."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from forerun.bench.race import TimedEngine, interleave
from forerun.engine.results import Stats
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.runtime.runtime import Runtime
from forerun.sampling.params import SamplingParams


@dataclass(frozen=True)
class LoadResult:
    """One side's result at one load. `seconds` run from the first request to the last token."""

    name: str
    seconds: float
    stats: list[Stats]
    answers: list[object]

    @classmethod
    def of(cls, name: str, side: TimedEngine) -> "LoadResult":
        requests = side.requests
        return cls(
            name, side.seconds, [r.stats for r in requests], [r.sequence.tokens for r in requests]
        )

    @property
    def throughput(self) -> float:
        return sum(stats.completion_tokens for stats in self.stats) / self.seconds


# Runs every side on the prompts, with the given number of clients.
RunSides: TypeAlias = Callable[[Sequence[PromptEntry], int], list[LoadResult]]


def off_and_on(runtime: Runtime, params: SamplingParams) -> RunSides:
    """A runner of two local sides, with speculation off and on, or one if no drafter is set."""
    engines = {"speculation off": runtime.engine(()), "speculation on": runtime.engine()}
    if not runtime.drafters.specs:
        engines = {"Plain decoding": engines["speculation off"]}

    def run(entries: Sequence[PromptEntry], clients: int) -> list[LoadResult]:
        runtime.forget_prefixes()
        sides = [
            TimedEngine(engine, [entry.request(runtime.chat, params) for entry in entries], clients)
            for engine in engines.values()
        ]
        interleave(sides)
        return [LoadResult.of(name, side) for name, side in zip(engines, sides, strict=True)]

    return run


def cycle_prompts(entries: Sequence[PromptEntry]) -> Iterator[PromptEntry]:
    """Repeats the prompts for ever. A repeat gets a number in front, to miss the caches."""
    yield from entries
    for number, entry in enumerate(itertools.cycle(entries), len(entries) + 1):
        if isinstance(entry.prompt, str):
            yield replace(entry, prompt=f"{number}. {entry.prompt}")
        else:
            first, *rest = entry.prompt
            yield replace(
                entry, prompt=[{**first, "content": f"{number}. {first['content']}"}, *rest]
            )


def summarise_level(clients: int, runs: Sequence[LoadResult]) -> dict[str, Any]:
    return {
        "clients": clients,
        "requests": len(runs[0].stats),
        "identical": all(run.answers == runs[0].answers for run in runs),
        "sides": [
            {
                "name": run.name,
                "tokens_per_second": run.throughput,
                "ratio": run.throughput / runs[0].throughput if runs[0].throughput else None,
                "first_token_seconds": statistics.median(s.prefill_seconds for s in run.stats),
                "seconds": run.seconds,
                **{
                    name: sum(getattr(stats, name) for stats in run.stats)
                    for name in ("prompt_tokens", "cached_tokens", "completion_tokens")
                },
            }
            for run in runs
        ],
    }
