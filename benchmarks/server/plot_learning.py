"""Prints the outputs of `learning` as one SVG: the gain against the hours of use."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def main() -> None:
    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(6, 2.8), layout="constrained")
    axes = figure.subplots()
    for name in sys.argv[1:]:
        result = json.loads(Path(name).read_text())
        hours, gains = ([stage[key] for stage in result["stages"]] for key in ("hours", "gain"))
        axes.step([0, *hours], [1, *gains], "o-", where="post", label=result["kind"])
    axes.set(xlabel="hours of use, traffic and rest together", ylabel="decoding, over the original")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(sys.stdout, format="svg", metadata=dict.fromkeys(("Creator", "Date")))
