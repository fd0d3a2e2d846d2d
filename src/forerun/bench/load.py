"""Throughput by the number of clients, of sides that are given the same prompts."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from forerun.bench.race import Lane, race_lanes
from forerun.chat.prompt_files import Entry
from forerun.engine.results import Stats
from forerun.runtime.runtime import Assembly
from forerun.sampling.params import SamplingParams


@dataclass(frozen=True)
class Run:
    """One side at one load. `seconds` last from the first request to the last token."""

    name: str
    seconds: float
    stats: list[Stats]
    answers: list[object]

    @classmethod
    def of(cls, name: str, lane: Lane) -> "Run":
        requests = lane.requests
        return cls(
            name, lane.seconds, [r.stats for r in requests], [r.text.tokens for r in requests]
        )

    @property
    def throughput(self) -> float:
        return sum(one.completion_tokens for one in self.stats) / self.seconds


# Runs every side on the prompts, with so many clients.
Sides: TypeAlias = Callable[[Sequence[Entry], int], list[Run]]


def off_and_on(assembly: Assembly, params: SamplingParams) -> Sides:
    engines = {"speculation off": assembly.engine([]), "speculation on": assembly.engine()}

    def run(entries: Sequence[Entry], clients: int) -> list[Run]:
        assembly.forget_prefixes()
        lanes = [
            Lane(engine, [entry.request(assembly.intake, params) for entry in entries], clients)
            for engine in engines.values()
        ]
        race_lanes(lanes)
        return [Run.of(name, lane) for name, lane in zip(engines, lanes, strict=True)]

    return run


def endless(entries: Sequence[Entry]) -> Iterator[Entry]:
    """A prompt that comes round again gets a number in front, or a cache would answer for it."""
    yield from entries
    for number, entry in enumerate(itertools.cycle(entries), len(entries) + 1):
        if isinstance(entry.prompt, str):
            yield replace(entry, prompt=f"{number}. {entry.prompt}")
        else:
            first, *rest = entry.prompt
            yield replace(
                entry, prompt=[{**first, "content": f"{number}. {first['content']}"}, *rest]
            )


def summarise_level(clients: int, runs: Sequence[Run]) -> dict[str, Any]:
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
                    name: sum(getattr(one, name) for one in run.stats)
                    for name in ("prompt_tokens", "cached_tokens", "completion_tokens")
                },
            }
            for run in runs
        ],
    }
