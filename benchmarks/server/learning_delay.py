"""The first token of a request that interrupts `serve --learn`'s training, beside a plain server's.

So that many can be timed, learning here begins after 2,000 tokens and three seconds of rest.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common.harness import listening
from common.traffic import traffic
from forerun.config import DEFAULT_MODEL
from server.learning import ADMIN_KEY, call, send_traffic

_QUICK = """
from dataclasses import replace
from forerun import __main__
from forerun.learning.run_plan import Schedule
from forerun.server import process
serve, quick = process.serve, Schedule(2000, 3)
process.serve = lambda names, config, ours: serve(names, config, replace(ours, learning=quick))
__main__.main()
"""


def first_token_seconds(address: str, prompt: str) -> float:
    body = {"messages": [{"role": "user", "content": prompt}], "cache_prompt": False}
    started = time.perf_counter()
    call(f"{address}/v1/chat/completions", body | {"max_tokens": 1})
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--requests", type=int, default=30)
    options = parser.parse_args()

    served, unseen = traffic(options.questions, "translation", set())
    serve = ["serve", "-m", DEFAULT_MODEL, "--admin-key", ADMIN_KEY]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FORERUN_CACHE"] = cache
        with (
            listening([sys.executable, "-m", "forerun", *serve]) as (plain, _),
            listening([sys.executable, "-c", _QUICK, *serve, "--learn"]) as (learner, _),
        ):
            send_traffic(learner, iter(served), 2000)
            pairs = []
            for prompt in unseen[: options.requests]:
                while call(f"{learner}/admin/drafter")["learning"]["state"] != "training":
                    time.sleep(0.2)
                time.sleep(1)
                interrupting = first_token_seconds(learner, prompt)
                time.sleep(0.5)  # the run stays paused for the plain server's turn
                pairs.append((interrupting, first_token_seconds(plain, prompt)))
    with_learning, without = (statistics.mean(side) for side in zip(*pairs, strict=True))
    print(f"{with_learning:.3f} s against {without:.3f}: {with_learning / without:.3f}")
