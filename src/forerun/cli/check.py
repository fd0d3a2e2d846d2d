"""`forerun check`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import typer

from forerun.bench.comparison import describe
from forerun.bench.forecast import CHAIN_LENGTHS, forecast
from forerun.bench.table import setup_line, two_decimals
from forerun.cli.measuring import load_and_check_prompts, print_table, workload
from forerun.cli.options import AsJson, ModelOptions, PromptFile, SamplingOptions, with_groups
from forerun.config import AUTO, LOOKUP, DrafterKind, DrafterSpec, EngineConfig
from forerun.errors import InputError, ModelError
from forerun.runtime.drafters.drafter_set import resolve
from forerun.runtime.drafters.measurements import Measurements
from forerun.runtime.loaders.base import TargetLoader
from forerun.runtime.placement import place_target
from forerun.runtime.runtime import Runtime
from forerun.utils.progress import printable, progress_bar, say

_DEFAULT_TOKENS = 48
# A smaller gain is lost in a machine's noise.
_MIN_SPEEDUP = 1.05


@with_groups
def check(
    model: ModelOptions,
    sampling: SamplingOptions,
    prompts: PromptFile = None,
    as_json: AsJson = False,
) -> None:
    """Predict the gain on this machine, and rank the drafters. It takes about a minute."""
    entries, params = workload(prompts, sampling, _DEFAULT_TOKENS)
    config = model.config()
    if not config.drafters or config.draft_tokens == 0:
        raise InputError("there is nothing to check without drafting; name a drafter with --draft")
    target = place_target(config)
    refused = _incompatible(target, config)
    usable = tuple(spec for spec in config.drafters if spec not in refused)
    if not usable:
        raise ModelError(f"not compatible: {'; '.join(refused.values())}")
    config = dataclasses.replace(config, drafters=usable, verify="coupled")
    runtime = load_and_check_prompts(target, config, entries, params, all_offers=True)
    with progress_bar("measuring", 1) as show_progress:
        results = describe(runtime, params) | forecast(runtime, entries, params, show_progress)
    incompatible = {spec.name: reason for spec, reason in refused.items()}
    results |= {"incompatible": incompatible, "verdict": verdict(results)}
    if as_json:
        print(json.dumps(results))
    else:
        _print(results)
    if AUTO in usable and config.draft_tokens is None:
        _save_ranking(runtime, results)
    if refused:
        raise typer.Exit(1)


def _save_ranking(runtime: Runtime, results: Mapping[str, Any]) -> None:
    """Saves the speed-ups of `auto`'s candidates, and that of a named drafter if it has won."""
    drafters, winner = runtime.drafters, results["drafters"][0]["draft"]
    by_label = {drafter["draft"]: drafter["speedup"] for drafter in results["drafters"]}
    speedups, entrant = {}, ""
    for spec in drafters.contestants:
        [label], weights = drafters.labels((spec,)), drafters.loaders((spec,))[-1].weights
        if spec in (AUTO, LOOKUP):
            speedups[LOOKUP.name] = by_label[label]
        elif spec.kind is DrafterKind.AUTO:
            speedups[spec.name] = by_label[label]
        elif label == winner and spec.kind is DrafterKind.CHECKPOINT and weights:
            speedups[entrant := weights.identity] = by_label[label]
    if len(speedups) > 1 and Measurements(runtime.loader).save_check(speedups, entrant):
        say("--draft auto follows this ranking from now on, for this model on this machine")


def _incompatible(target: TargetLoader, config: EngineConfig) -> dict[DrafterSpec, str]:
    reasons = {}
    for spec in config.drafters:
        try:
            resolve(spec, target, config)
        except ModelError as error:
            reasons[spec] = str(error)
    return reasons


def verdict(results: Mapping[str, Any]) -> str:
    best, knee = results["drafters"][0], results["compute_bound_from_rows"]
    cost = best["step_seconds"] / results["pass_seconds"]["1"]
    if cost > 0.25:
        limit = f"a draft step costs {cost:.0%} of a pass; a smaller drafter would help"
    elif best["acceptance"] < 0.5:
        limit = f"only {best['acceptance']:.0%} of first guesses are right"
    elif knee and knee <= 6:
        limit = f"this processor turns compute-bound at {knee} rows, so few guesses are free"
    else:
        limit = f"{1 - best['acceptance']:.0%} of first guesses are wrong"
    if best["speedup"] >= _MIN_SPEEDUP:
        return (
            f"Speculation pays here: with {best['draft']}, expect about {best['speedup']:.1f} "
            f"times the speed of plain decoding. What holds it back: {limit}."
        )
    note = " Left on auto, it pauses itself." if results["draft_tokens"] == "auto" else ""
    return f"Speculation with {best['draft']} does not pay here: {limit}.{note}"


def _print(results: Mapping[str, Any]) -> None:
    passes, knee = results["pass_seconds"], results["compute_bound_from_rows"]
    print(printable(setup_line(results)))
    if bandwidth := results["bandwidth_bytes_per_second"]:
        print(f"Memory bandwidth is {bandwidth / 1e9:.1f} GB/s.", end=" ")
    print(f"Plain decoding streams {results['streamed_bytes_per_second'] / 1e9:.1f} GB/s.\n")
    print_table(
        ["Rows", *passes],
        [
            ["ms a pass", *(f"{seconds * 1000:.1f}" for seconds in passes.values())],
            ["of one row", *(two_decimals(seconds / passes["1"]) for seconds in passes.values())],
        ],
    )
    print(f"A pass turns compute-bound at {knee} rows." if knee else "No size is compute-bound.")
    print(
        f"\nCompatible drafters, best first, on {results['tokens']} tokens of "
        f"{results['prompts']} answers. Speed-ups are predicted."
    )
    print_table(
        [
            *("Drafter", "Step (ms)", "First guess right"),
            *(f"K={length}" for length in CHAIN_LENGTHS),
            f"K={results['draft_tokens']}",
        ],
        [
            [
                drafter["draft"],
                two_decimals(drafter["step_seconds"] * 1000),
                f"{drafter['acceptance']:.0%}",
                *map(two_decimals, [*drafter["speedup_by_length"].values(), drafter["speedup"]]),
            ]
            for drafter in results["drafters"]
        ],
    )
    for reason in results["incompatible"].values():
        print(printable(f"Not compatible: {reason}"))
    print(f"\n{printable(results['verdict'])}")
