"""`bench`'s results as one HTML file that needs nothing else."""

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from forerun.bench.table import HEADINGS, setup_line, table_rows, two_places
from forerun.files import replacing
from forerun.progress import printable

_PLAIN, _FAST, _INK = "#9aa5b1", "#1f7a5c", "#1f2933"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a category's name is the user's text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
}
_MOST_CATEGORIES, _LONGEST_LABEL, _MOST_POSITIONS = 40, 24, 12

Rows = Sequence[Mapping[str, Any]]


def write_report(results: Mapping[str, Any], path: Path) -> None:
    rows = [*results["categories"][:_MOST_CATEGORIES], results["overall"]]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of glyphs that the browser will have
        plots = {
            "Decoding speed-up; the line spans single prompts": _speedups(rows),
            "Tokens a second": _off_and_on(rows, "tokens_per_second"),
            "Acceptance by position in a block": _acceptance(results["overall"]),
            "Seconds to the first token": _off_and_on(rows, "first_token_seconds"),
        }
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        results=results,
        setup=setup_line(results),
        speedup=two_places(results["overall"]["speedup"]),
        headings=HEADINGS,
        rows=table_rows(results),
        plots=plots,
    )
    with replacing(path) as stream:
        stream.write(page.encode(errors="replace"))


def _axes(rows: int) -> Axes:
    return Figure(figsize=(5.6, 1 + 0.32 * max(rows, 5)), layout="constrained").add_subplot()


def _by_category(rows: Rows) -> Axes:
    axes = _axes(len(rows))
    axes.set_yticks(range(len(rows)), [printable(r["category"])[:_LONGEST_LABEL] for r in rows])
    axes.invert_yaxis()
    return axes


def _svg(axes: Axes) -> str:
    text, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure
    nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=nothing)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _speedups(rows: Rows) -> str:
    axes = _by_category(rows)
    for place, row in enumerate(rows):
        if row["speedup"] and row["lowest_speedup"]:
            axes.barh(place, row["speedup"], color=_FAST, height=0.65)
            span = [row["lowest_speedup"], row["highest_speedup"]]
            axes.plot(span, [place, place], color=_INK, marker="|", linewidth=1)
            axes.annotate(f"{row['speedup']:.2f}", (0.03, place), color="white", va="center")
    axes.axvline(1, color=_INK, linestyle=":", linewidth=1)
    axes.set_xlabel("times plain decoding")
    return _svg(axes)


def _off_and_on(rows: Rows, key: str) -> str:
    axes = _by_category(rows)
    for shift, prefix, colour, label in ((-0.2, "plain_", _PLAIN, "off"), (0.2, "", _FAST, "on")):
        places = [place + shift for place in range(len(rows))]
        values = [row[prefix + key] for row in rows]
        axes.barh(places, values, height=0.38, color=colour, label=f"speculation {label}")
    axes.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return _svg(axes)


def _acceptance(overall: Mapping[str, Any]) -> str:
    axes, shares = _axes(8), overall["acceptance_by_position"][:_MOST_POSITIONS]
    positions = range(1, len(shares) + 1)
    bars = axes.bar(positions, [100 * share for share in shares], color=_FAST)
    axes.bar_label(bars, [str(n) for n in overall["drafted_by_position"][: len(shares)]], size=8)
    axes.set(xticks=positions, ylim=(0, 108), ylabel="% of rounds that guessed this far")
    axes.set_xlabel("position; above each bar, the number of such rounds")
    return _svg(axes)
