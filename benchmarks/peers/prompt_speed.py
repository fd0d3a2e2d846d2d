"""This Forerun and another install read long prompts, in turns of a tenth of a second.

A whole prompt takes so long that a shared machine's speed would change between the two.
"""

import argparse
import random
import select
import signal
import sys
import time
from typing import Any

from forerun.config import DEFAULT_MODEL
from peers.releases import Side

_TURN_SECONDS = 0.1


def in_turns(sides: list[Side], request: dict[str, Any] | str) -> list[float]:
    """Each one's seconds. All but one of the processes are stopped at any time."""
    seconds, reading = dict.fromkeys(sides, 0.0), list(sides)
    for side in sides:
        side.process.send_signal(signal.SIGSTOP)
        side.send(request)
    while reading:
        for side in list(reading):
            assert side.process.stdout
            started = time.perf_counter()
            side.process.send_signal(signal.SIGCONT)
            done, _, _ = select.select([side.process.stdout], [], [], _TURN_SECONDS)
            seconds[side] += time.perf_counter() - started
            if done:
                side.process.stdout.readline()
                reading.remove(side)
            else:
                side.process.send_signal(signal.SIGSTOP)
    return list(seconds.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="that of the other install")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--prompts", type=int, default=2)
    options = parser.parse_args()

    common = {"model": options.model, "precision": options.precision, "draft": "none"}
    sides = [Side(python, common) for python in (sys.executable, options.python)]
    times = []
    try:
        for side in sides:
            side.advance({"prompt": [100], "params": {"max_tokens": 1}})
        for seed in range(options.prompts):
            prompt = random.Random(seed).choices(range(250, 5000), k=options.tokens)
            times.append(in_turns(sides, {"prompt": prompt, "params": {"max_tokens": 1}}))
    finally:
        for side in sides:
            side.process.kill()
    new, old = (options.tokens * options.prompts / sum(one) for one in zip(*times, strict=True))
    print(f"{new:.0f} over {old:.0f} tokens/s, {new / old:.2f}")
