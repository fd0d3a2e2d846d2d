"""Prints the `--output` files of `race` as one SVG: each engine's best, plain and speculating."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from forerun import Stats

NAMES = {"forerun": "Forerun", "llama.cpp": "llama.cpp", "openvino": "OpenVINO"}
COLOURS = {"plain": "#9aa5b1", "speculating": "#1f7a5c"}


def way_of(side: str) -> str:
    guesses = any(word in side for word in ("draft", "ngram", "lookup"))
    return "speculating" if guesses != side.startswith("forerun") else "plain"


def main() -> None:
    matplotlib.rcParams.update(
        {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    )
    paths = [Path(name) for name in sys.argv[1:]]
    figure = Figure(figsize=(4.2 * len(paths), 2.6), layout="constrained")
    for path, axes in zip(paths, figure.subplots(1, len(paths), squeeze=False)[0], strict=True):
        best: dict[tuple[str, str], float] = {}
        for side, stats in json.loads(path.read_text()).items():
            key = side.split()[0], way_of(side)
            best[key] = max(best.get(key, 0), Stats(**stats).tokens_per_second)
        engines = [name for name in NAMES if any(name == engine for engine, _ in best)]
        for shift, (way, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
            raced = {
                place: best[name, way] for place, name in enumerate(engines) if (name, way) in best
            }
            places, speeds = [place + shift for place in raced], list(raced.values())
            axes.bar_label(axes.barh(places, speeds, 0.38, color=colour, label=way), fmt=" %.1f")
        axes.set_yticks(range(len(engines)), [NAMES[name] for name in engines])
        axes.set(title=path.stem, xlabel="tokens a second")
        axes.invert_yaxis()
        axes.margins(x=0.12)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(sys.stdout, format="svg", metadata=dict.fromkeys(("Creator", "Date")))
