"""What `check` and `bench` share."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

from forerun.bench.comparison import BUILT_IN_PROMPTS
from forerun.cli.options import SamplingOptions
from forerun.config import EngineConfig
from forerun.prompt_files.prompt_entries import PromptEntry, interleave_categories, read_prompts
from forerun.runtime.loaders.base import TargetLoader
from forerun.runtime.runtime import Runtime, load_runtime
from forerun.sampling.params import SamplingParams
from forerun.utils.progress import printable


def workload(
    prompts: Path | None, sampling: SamplingOptions, default_tokens: int
) -> tuple[list[PromptEntry], SamplingParams]:
    """The prompts and sampling options, with a fixed seed and length so that runs compare."""
    params = sampling.params()
    params = dataclasses.replace(
        params, seed=params.seed or 0, max_tokens=params.max_tokens or default_tokens
    )
    return interleave_categories(read_prompts(prompts or BUILT_IN_PROMPTS)), params


def load_and_check_prompts(
    target: TargetLoader,
    config: EngineConfig,
    entries: Sequence[PromptEntry],
    params: SamplingParams,
    all_offers: bool = False,
) -> Runtime:
    """Loads the runtime, and refuses a bad prompt at once and not after an hour of measuring."""
    runtime = load_runtime(config, target, all_offers)
    for entry in entries:
        entry.request(runtime.chat, params)
    return runtime


def print_table(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> None:
    """Prints a table. Headings wrap to the width of their cells, which are never cut."""
    from rich import box
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [[printable(cell) for cell in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, heading in enumerate(headings):
        width = max(map(cell_len, [*heading.split(), *(row[index] for row in cells)]))
        table.add_column(heading, width=width, justify="right" if index else "left")
    for row in cells:
        table.add_row(*map(Text, row))
    Console(width=10_000, highlight=False).print(table)
