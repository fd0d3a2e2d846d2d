"""`forerun bench` with `--concurrency` or `--against`."""

import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forerun.bench.findings import load_verdict
from forerun.bench.load import RunSides, cycle_prompts, summarise_level
from forerun.bench.table import load_table, setup_line
from forerun.cli.measuring import print_table
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.utils.checks import check_integer, refuse
from forerun.utils.progress import printable, progress_bar, say

_MAX_CLIENTS = 256


def parse_levels(text: str) -> list[int]:
    if not re.fullmatch(r"[0-9]{1,9}([, ]+[0-9]{1,9})*", text.strip()):
        raise refuse("--concurrency", "numbers of clients, such as 1,2,4,8", text)
    numbers = map(int, re.findall("[0-9]+", text))
    return [check_integer("--concurrency", number, 1, _MAX_CLIENTS) for number in numbers]


def measure_load(
    sides: RunSides,
    entries: Sequence[PromptEntry],
    plan: Sequence[tuple[int, int]],
    about: dict[str, Any],
    report: Path | None,
    as_json: bool,
) -> bool:
    """Measures each (clients, requests) level of `plan`. Returns whether the texts all agree."""
    supply, done = cycle_prompts(entries), 0
    levels: list[dict[str, Any]] = []
    results = about | {"planned_levels": len(plan), "complete": False, "levels": levels}
    try:
        with progress_bar(f"{len(plan)} loads", sum(count for _, count in plan)) as show_progress:
            for clients, count in plan:
                runs = sides(list(itertools.islice(supply, count)), clients)
                levels.append(summarise_level(clients, runs))
                results["complete"] = len(levels) == len(plan)
                if report:
                    from forerun.bench.report import write_load_report  # slow to import

                    write_load_report(results, report)
                show_progress(done := done + count)
    finally:
        if levels:
            _print(results, as_json)
    return all(level["identical"] for level in levels)


def _print(results: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(results))
    else:
        print(printable(load_verdict(results)))
        print(printable(setup_line(results)), end="\n\n")
        table = load_table(results)
        print_table(list(table[0]), map(dict.values, table))
    if not results["complete"]:
        say(f"stopped after {len(results['levels'])} of {results['planned_levels']} loads")
