"""How long a server takes to switch to a packed model, beyond reading that model's files."""

import argparse
import json
import statistics
import sys
import time
import urllib.request
from typing import Any

from common.harness import listening
from forerun import _native
from forerun.config import DEFAULT_MODEL, parse_config
from forerun.runtime.loaders.base import MemoryPlan
from forerun.runtime.placement import place_target
from forerun.system.cores import physical_cores

MODELS = DEFAULT_MODEL, "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
_REST_SECONDS = 5  # in which the server prepares its spare process


def seconds_for(address: str, **body: Any) -> float:
    started = time.perf_counter()
    urllib.request.urlopen(f"{address}/api/generate", json.dumps(body).encode()).read()
    return time.perf_counter() - started


def reading_seconds(model: str) -> float:
    """The time to read and check the target's packed file. Its drafter's is not counted."""
    target, pool = place_target(parse_config(model)), _native.Pool(physical_cores())
    started = time.perf_counter()
    backend = target.load(MemoryPlan(256, 16), pool)
    seconds = time.perf_counter() - started
    del backend
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    with listening([sys.executable, "-m", "forerun", "serve", *options.models]) as (address, _):
        for model in options.models:
            loads, reads = [], []
            for _ in range(options.rounds):
                seconds_for(address, model=model, keep_alive=0)
                time.sleep(_REST_SECONDS)
                reads.append(reading_seconds(model))
                loads.append(seconds_for(address, model=model))
            seconds_for(address, model=model, keep_alive=0)
            load, read = statistics.median(loads), statistics.median(reads)
            print(f"{model}: {load:.2f} s, {load - read:.2f} beyond reading its file", flush=True)
