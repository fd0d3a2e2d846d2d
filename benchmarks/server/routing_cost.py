"""What routing adds to a short request: in the server's own process, and in a child."""

import argparse
import contextlib
import json
import statistics
import sys
import time
import urllib.request

from common.harness import listening

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # its passes are short, so a fixed cost shows
OTHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SERVE = ["-m", "forerun", "serve", "-m", SMALL, "--draft=none"]


def seconds_for(address: str, number: int) -> float:
    messages = [{"role": "user", "content": f"{number} is a number. Say something of it."}]
    body = {"model": "any", "messages": messages, "max_tokens": 16, "stream": True}
    data, started = json.dumps(body | {"ignore_eos": True}).encode(), time.perf_counter()
    urllib.request.urlopen(f"{address}/v1/chat/completions", data).read()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="that of another install, as for `releases`")
    parser.add_argument("--requests", type=int, default=40, help="to each process")
    parser.add_argument("--starts", type=int, default=4, help="since processes differ in speed")
    options = parser.parse_args()

    commands = {"the other install": [options.python, *SERVE]} if options.python else {}
    commands["one model"] = [sys.executable, *SERVE]
    commands["one of several"] = [sys.executable, *SERVE, "-m", OTHER]
    medians: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(options.starts):
        with contextlib.ExitStack() as stack:
            addresses = [stack.enter_context(listening(one))[0] for one in commands.values()]
            time.sleep(3)
            rounds = [[seconds_for(one, n) for one in addresses] for n in range(options.requests)]
        for name, seconds in zip(commands, zip(*rounds, strict=True), strict=True):
            medians[name].append(statistics.median(seconds))
    first = statistics.mean(next(iter(medians.values())))
    for name, values in medians.items():
        each = ", ".join(f"{1000 * value:.1f}" for value in values)
        print(f"{name}: {each} ms, {statistics.mean(values) / first:.3f} of the first")
