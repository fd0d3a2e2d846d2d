"""Races a new drafter against the user's current drafters, on held-out prompts."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from forerun.bench.comparison import total
from forerun.bench.race import race
from forerun.config import DrafterSpecs, EngineConfig
from forerun.engine.results import Stats
from forerun.runtime.loaders.base import TargetLoader
from forerun.runtime.provenance import MIN_GAIN
from forerun.runtime.runtime import Runtime
from forerun.sampling.params import SamplingParams

_PARAMS = SamplingParams(max_tokens=64, seed=0)


class Verdict(NamedTuple):
    """The speeds of plain decoding, the user's drafters (`before`) and the new one (`after`)."""

    baseline: str  # the names of the user's drafters
    prompts: int
    plain: Stats
    before: Stats
    after: Stats
    rival: str = ""  # the user's draft model or draft head, if there was just one

    @property
    def better(self) -> bool:
        # Without accepted draft tokens, any gain is the machine's noise.
        accepts_drafts = self.after.tokens_per_pass > MIN_GAIN
        return accepts_drafts and self.speedup(self.after) > MIN_GAIN * max(
            self.speedup(self.before), 1
        )

    def speedup(self, side: Stats) -> float:
        return self.plain.decode_seconds / side.decode_seconds if side.decode_seconds else 1.0


def compare(
    target: TargetLoader,
    config: EngineConfig,
    sides: tuple[DrafterSpecs, DrafterSpecs],
    prompts: Sequence[Sequence[int]],
    seconds_left: Callable[[], float],
) -> Verdict:
    """Races plain decoding and both sides."""
    drafters = tuple(dict.fromkeys([*sides[0], *sides[1]]))
    runtime = Runtime(target, dataclasses.replace(config, drafters=drafters))
    raced, (plain, before, after) = race_drafters(runtime, [(), *sides], prompts, seconds_left)
    baseline = " + ".join(runtime.drafters.labels(sides[0]))
    rivals = [loader.spec.name for loader in runtime.drafters.loaders(sides[0]) if loader.weights]
    return Verdict(baseline, raced, plain, before, after, rivals[0] if len(rivals) == 1 else "")


def race_drafters(
    runtime: Runtime,
    sides: Sequence[DrafterSpecs],
    prompts: Sequence[Sequence[int]],
    seconds_left: Callable[[], float],
    clock: Callable[[], float] = time.perf_counter,
) -> tuple[int, list[Stats]]:
    """Races on as many prompts as time allows, at least one. Returns how many, and the totals."""
    engines = [runtime.engine(specs) for specs in sides]
    rounds: list[list[Stats]] = []
    longest = 0.0
    for prompt in prompts:
        left = seconds_left()
        if rounds and left < longest:
            break
        requests = [runtime.chat.request(prompt, _PARAMS) for _ in engines]
        race(list(zip(engines, requests, strict=True)), clock=clock)
        rounds.append([request.stats for request in requests])
        longest = max(longest, left - seconds_left())
    return len(rounds), list(map(total, zip(*rounds, strict=True)))
