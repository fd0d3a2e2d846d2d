"""`forerun bench`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from forerun.bench.comparison import Pair, describe, describe_sampling, measure, summarise
from forerun.bench.findings import verdict
from forerun.bench.load import off_and_on
from forerun.bench.remote import Remote, remote_sides
from forerun.bench.table import category_table, setup_line
from forerun.cli.bench_load import measure_load, parse_levels
from forerun.cli.measuring import load_and_check_prompts, print_table, workload
from forerun.cli.options import AsJson, ModelOptions, PromptFile, SamplingOptions, with_groups
from forerun.errors import GenerationError, InputError
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.runtime.placement import place_target
from forerun.runtime.runtime import Runtime
from forerun.sampling.params import SamplingParams
from forerun.utils.checks import check_integer
from forerun.utils.progress import printable, progress_bar, say

_DEFAULT_TOKENS = 128
_MAX_REPEATS = 1000
# Requests at each number of clients, unless --limit says otherwise.
_MIN_REQUESTS = 8


@with_groups
def bench(
    model: ModelOptions,
    sampling: SamplingOptions,
    prompts: PromptFile = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", help="Only N prompts, spread over the categories.")
    ] = None,
    repeats: Annotated[int, typer.Option(metavar="N", help="Run every prompt N times.")] = 1,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write an HTML report, after every prompt.")
    ] = None,
    concurrency: Annotated[
        str | None,
        typer.Option(metavar="N,N", help="Measure throughput with so many clients at once."),
    ] = None,
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="Measure an OpenAI-compatible server. Repeatable."),
    ] = None,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", help="For those servers.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure speed with speculation off and on. Answers end at 128 tokens by default."""
    entries, params = workload(prompts, sampling, _DEFAULT_TOKENS)
    limit = None if limit is None else check_integer("limit", limit, 1)
    check_integer("repeats", repeats, 1, _MAX_REPEATS)
    levels = parse_levels("1" if concurrency is None else concurrency)
    plan = [(clients, repeats * max(clients, limit or _MIN_REQUESTS)) for clients in levels]
    if report:
        _check_report_path(report, prompts)
    config = model.config()
    if against:
        remotes = [Remote(url, model.model, api_key) for url in against]
        servers = {"servers": [{"url": remote.name, "model": remote.model} for remote in remotes]}
        about = describe_sampling(params) | servers
        measure_load(remote_sides(remotes, params), entries, plan, about, report, as_json)
        return
    entries = entries[:limit] if concurrency is None else entries
    runtime = load_and_check_prompts(place_target(config), config, entries, params)
    if concurrency is None:
        identical = _measure_prompts(runtime, entries * repeats, params, report, as_json)
    else:
        sides, about = off_and_on(runtime, params), describe(runtime, params)
        identical = measure_load(sides, entries, plan, about, report, as_json)
    if not identical and config.verify == "coupled" and runtime.target.exact:
        raise GenerationError("speculation changed a text, which is a bug in Forerun; report it")
    if not identical:
        cause = runtime.target.description if config.verify == "coupled" else "--verify rejection"
        say(f"some texts differ, which is expected: {cause} keeps only the distribution")


def _measure_prompts(
    runtime: Runtime,
    entries: list[PromptEntry],
    params: SamplingParams,
    report: Path | None,
    as_json: bool,
) -> bool:
    """Runs each prompt with speculation off and on. Returns whether all texts were identical."""
    pairs: list[Pair] = []

    def results() -> dict[str, Any]:
        return describe(runtime, params) | summarise(pairs, len(entries))

    try:
        with progress_bar(f"{len(entries)} runs, off and on", len(entries)) as show_progress:
            for pair in measure(runtime, entries, params):
                pairs.append(pair)
                if report:
                    _write_report(results(), report)
                show_progress(len(pairs))
    finally:
        if pairs:
            _print(results(), as_json)
    return all(pair.identical for pair in pairs)


def _check_report_path(report: Path, prompts: Path | None) -> None:
    if report.is_dir() or not os.access(report.parent, os.W_OK | os.X_OK):
        raise InputError(f"cannot write the report to {report}; name a file in a writable folder")
    if report.exists() and (not report.is_file() or (prompts and report.samefile(prompts))):
        raise InputError(f"the report would replace {report}; choose another name")


def _write_report(results: dict[str, Any], path: Path) -> None:
    from forerun.bench.report import write_report  # matplotlib is slow to import

    write_report(results, path)


def _print(results: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(results))
    else:
        print(verdict(results))
        print(printable(f"{setup_line(results)}; draft: {', '.join(results['draft'])}"), end="\n\n")
        table = category_table(results)
        print_table(list(table[0]), map(dict.values, table))
    if not results["complete"]:
        say(f"stopped after {len(results['runs'])} of {results['planned_runs']} runs")
