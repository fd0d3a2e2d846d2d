"""Runs prompts with speculation off and on, and sums up what was measured."""

import dataclasses
import platform
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.bench.race import race
from forerun.engine.results import Stats
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.runtime.runtime import Runtime
from forerun.sampling.params import SamplingParams

# The version of the JSON that `bench` and `check` print.
FORMAT_VERSION = 1
BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class Pair:
    """One prompt's results, with speculation off and on."""

    category: str
    location: str  # of the prompt, in its file
    plain: Stats
    speculative: Stats
    identical: bool
    drafted_at: Counter[int]  # by position in the draft
    accepted_at: Counter[int]


def measure(
    runtime: Runtime, entries: Sequence[PromptEntry], params: SamplingParams
) -> Iterator[Pair]:
    plain, speculative = runtime.engine(()), runtime.engine()
    for entry in entries:
        off, on = (entry.request(runtime.chat, params) for _ in range(2))
        runtime.forget_prefixes()
        race([(plain, off), (speculative, on)])
        identical = off.sequence.tokens == on.sequence.tokens
        yield Pair(
            entry.category,
            entry.location,
            off.stats,
            on.stats,
            identical,
            on.counts.drafted_at,
            on.counts.accepted_at,
        )


def total(runs: Iterable[Stats]) -> Stats:
    """Sums several runs' statistics into one, whose speed leaves out each run's first token."""
    stats = list(runs)
    sums = {f.name: sum(getattr(run, f.name) for run in stats) for f in dataclasses.fields(Stats)}
    for name in ("completion_tokens", "target_passes"):
        sums[name] -= len(stats) - 1
    return Stats(**sums)


def _ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def _summary(category: str, pairs: Sequence[Pair]) -> dict[str, Any]:
    plain, speculative = total(p.plain for p in pairs), total(p.speculative for p in pairs)
    ratios = [_ratio(p.speculative.tokens_per_second, p.plain.tokens_per_second) for p in pairs]
    speedups = [speedup for speedup in ratios if speedup]
    drafted = sum((pair.drafted_at for pair in pairs), Counter[int]())
    accepted = sum((pair.accepted_at for pair in pairs), Counter[int]())
    return {
        "category": category,
        "prompts": len(pairs),
        "plain_tokens_per_second": plain.tokens_per_second,
        "tokens_per_second": speculative.tokens_per_second,
        "speedup": _ratio(speculative.tokens_per_second, plain.tokens_per_second),
        "lowest_speedup": min(speedups, default=None),
        "highest_speedup": max(speedups, default=None),
        "tokens_per_pass": _ratio(speculative.completion_tokens - 1, speculative.target_passes - 1),
        "drafted_by_position": [drafted[position] for position in range(len(drafted))],
        "acceptance_by_position": [accepted[at] / drafted[at] for at in range(len(drafted))],
        "plain_first_token_seconds": statistics.mean(p.plain.prefill_seconds for p in pairs),
        "first_token_seconds": statistics.mean(p.speculative.prefill_seconds for p in pairs),
        "identical": all(pair.identical for pair in pairs),
    }


def describe_sampling(params: SamplingParams) -> dict[str, Any]:
    sampling = {name: value for name, value in dataclasses.asdict(params).items() if value}
    return {"format_version": FORMAT_VERSION, "sampling": sampling | {"seed": params.seed}}


def describe(runtime: Runtime, params: SamplingParams) -> dict[str, Any]:
    """The model, machine and settings that a result was measured with."""
    config = runtime.config
    return describe_sampling(params) | {
        "model": runtime.model.name,
        "backend": runtime.target.description,
        "precision": runtime.loader.precision_name,
        "draft": runtime.drafters.labels(config.drafters),
        "draft_tokens": "auto" if config.draft_tokens is None else config.draft_tokens,
        "verify": config.verify,
        "machine": platform.machine(),
        "kernels": getattr(runtime.target, "kernels", None),
        "threads": config.threads,
    }


def summarise(pairs: Sequence[Pair], planned: int) -> dict[str, Any]:
    groups: dict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        groups[pair.category].append(pair)
    return {
        "planned_runs": planned,
        "complete": len(pairs) == planned,
        "overall": _summary("all", pairs),
        "categories": [_summary(category, group) for category, group in groups.items()],
        "runs": [
            {
                "category": pair.category,
                "prompt": pair.location,
                "plain": dataclasses.asdict(pair.plain),
                "speculative": dataclasses.asdict(pair.speculative),
                "identical": pair.identical,
            }
            for pair in pairs
        ],
    }
