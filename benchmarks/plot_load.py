"""Prints the throughput curve of `forerun bench --concurrency --json`, read from stdin, as SVG."""

import json
import sys

from forerun.bench.report import load_curve

if __name__ == "__main__":
    print(load_curve(json.load(sys.stdin), "tokens_per_second"), end="")
