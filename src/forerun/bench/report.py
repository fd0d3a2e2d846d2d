"""Writes `bench`'s results as one self-contained HTML file."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from forerun.bench.findings import has_drafter, is_slower, load_verdict, verdict
from forerun.bench.table import category_table, load_table, setup_line
from forerun.utils.files import atomic_write
from forerun.utils.progress import printable

_GREY = "#9aa5b1"
_GREEN = "#1f7a5c"
_RED = "#b42318"
_BLUE = "#3b5bdb"
_INK = "#1f2933"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a category's name is the user's text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
}
# Limits that keep a plot legible.
_MAX_CATEGORIES = 40
_MAX_LABEL_CHARACTERS = 24
_MAX_DRAFT_POSITIONS = 12

Rows = Sequence[Mapping[str, Any]]


def write_report(results: Mapping[str, Any], path: Path) -> None:
    rows = [*results["categories"][:_MAX_CATEGORIES], results["overall"]]
    plots = _plots(rows) if has_drafter(results) else {}
    table = category_table(results)
    _write("report.html", path, results, plots=plots, verdict=verdict(results), table=table)


def _plots(rows: Rows) -> dict[str, str]:
    with _plotting():
        return {
            "Decoding speed-up; the line spans single prompts": _speedups(rows),
            "Tokens a second": _off_and_on(rows, "tokens_per_second"),
            "Acceptance by position in a block": _acceptance(rows[-1]),
            "Seconds to the first token": _off_and_on(rows, "first_token_seconds"),
        }


def write_load_report(results: Mapping[str, Any], path: Path) -> None:
    plots = {
        "Tokens a second, all clients together": load_curve(results, "tokens_per_second"),
        "Seconds to the first token, median": load_curve(results, "first_token_seconds"),
    }
    table = load_table(results)
    _write("load.html", path, results, plots=plots, verdict=load_verdict(results), table=table)


def load_curve(results: Mapping[str, Any], key: str) -> str:
    levels = sorted(results["levels"], key=lambda level: level["clients"])
    clients = [level["clients"] for level in levels]
    with _plotting():
        axes = _axes(8)
        axes.set_prop_cycle(color=[_GREY, _BLUE, "#b45309", "#862e9c", _INK])
        for index, side in enumerate(levels[0]["sides"]):
            values = [level["sides"][index][key] for level in levels]
            axes.plot(clients, values, marker="o", label=printable(side["name"]))
        axes.set_xscale("log", base=2)
        axes.set_xticks(clients, map(str, clients))
        axes.set(xlabel="clients", ylabel=key.replace("_", " "), ylim=(0, None))
        axes.legend(frameon=False)
        return _svg(axes)


@contextlib.contextmanager
def _plotting() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about missing glyphs, which the browser will have
        yield


def _write(template: str, path: Path, results: Mapping[str, Any], **values: object) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_escape_control_characters,
    )
    page = templates.get_template(template).render(
        results=results, setup=setup_line(results), **values
    )
    with atomic_write(path) as stream:
        stream.write(page.encode(errors="replace"))


def _escape_control_characters(value: object) -> object:
    """Spells out control characters, which HTML escaping leaves as they are."""
    return value if hasattr(value, "__html__") else printable(str(value))


def _axes(rows: int) -> Axes:
    return Figure(figsize=(5.6, 1 + 0.32 * max(rows, 5)), layout="constrained").add_subplot()


def _by_category(rows: Rows) -> Axes:
    axes = _axes(len(rows))
    axes.set_yticks(
        range(len(rows)), [printable(r["category"])[:_MAX_LABEL_CHARACTERS] for r in rows]
    )
    axes.invert_yaxis()
    return axes


def _svg(axes: Axes) -> str:
    text, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=no_metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _speedups(rows: Rows) -> str:
    axes = _by_category(rows)
    for y, row in enumerate(rows):
        if row["speedup"] and row["lowest_speedup"]:
            colour = _RED if is_slower(row["speedup"]) else _GREEN
            axes.barh(y, row["speedup"], color=colour, height=0.65)
            span = [row["lowest_speedup"], row["highest_speedup"]]
            axes.plot(span, [y, y], color=_INK, marker="|", linewidth=1)
            axes.annotate(f"{row['speedup']:.2f}", (0.03, y), color="white", va="center")
    axes.axvline(1, color=_INK, linestyle=":", linewidth=1)
    axes.set_xlabel("times plain decoding")
    return _svg(axes)


def _off_and_on(rows: Rows, key: str) -> str:
    axes = _by_category(rows)
    for shift, prefix, colour, label in (
        (-0.2, "plain_", _GREY, "off"),
        (0.2, "", _BLUE, "on"),
    ):
        ys = [y + shift for y in range(len(rows))]
        values = [row[prefix + key] for row in rows]
        axes.barh(ys, values, height=0.38, color=colour, label=f"speculation {label}")
    axes.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return _svg(axes)


def _acceptance(overall: Mapping[str, Any]) -> str:
    axes, shares = _axes(8), overall["acceptance_by_position"][:_MAX_DRAFT_POSITIONS]
    positions = range(1, len(shares) + 1)
    bars = axes.bar(positions, [100 * share for share in shares], color=_BLUE)
    axes.bar_label(bars, [str(n) for n in overall["drafted_by_position"][: len(shares)]], size=8)
    axes.set(xticks=positions, ylim=(0, 108), ylabel="guesses accepted, %")
    axes.set_xlabel("position of the guess; above each bar, the rounds that guessed so far")
    return _svg(axes)
