"""What `serve --learn` gains on requests that it has not seen, after each of its runs.

A new server gets a burst of one kind of traffic and then rests until it has raced, several times
over. Each drafter that it swapped in is then raced against the original, without shared lookup.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from common.harness import Rig, listening
from common.prompts import spec_bench
from common.traffic import KINDS, traffic
from forerun import SamplingParams
from forerun.bench.comparison import total
from forerun.config import DEFAULT_MODEL
from forerun.runtime.drafters.small_models import GENERAL

ADMIN_KEY = "root"
_CLIENTS, _MAX_TOKENS = 16, 160


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(url, data, {"Authorization": f"Bearer {ADMIN_KEY}"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def send_traffic(address: str, prompts: Iterator[str], tokens: int) -> int:
    """Sends prompts until the server has so many new tokens. Returns the answers' tokens."""

    def client(_: int) -> int:
        made = 0
        while call(f"{address}/admin/drafter")["learning"]["new_tokens"] < tokens:
            if (prompt := next(prompts, None)) is None:
                break
            chat = {"messages": [{"role": "user", "content": prompt}], "temperature": 0}
            reply = call(f"{address}/v1/chat/completions", chat | {"max_tokens": _MAX_TOKENS})
            made += reply["usage"]["completion_tokens"]
        return made

    with ThreadPoolExecutor(_CLIENTS) as pool:
        return sum(pool.map(client, range(_CLIENTS)))


def rest(address: str, runs: int) -> Any:
    """Waits until so many runs have raced, and returns the server's report on its drafter."""
    while True:
        report = call(f"{address}/admin/drafter")
        if report["learning"]["runs"] >= runs and report["learning"]["state"] == "waiting":
            return report
        time.sleep(2)


def gains(rig: Rig, drafters: list[str], prompts: list[str], tokens: int) -> list[float]:
    """Each drafter's decoding speed over the first's."""
    distinct = list(dict.fromkeys(drafters))
    sides = [rig.speculator(["lookup", one], shared_lookup=False) for one in distinct]
    params = SamplingParams(max_tokens=tokens, temperature=0)
    races = [rig.race(sides, rig.encode(prompt), params) for prompt in prompts]
    assert all(one.sequence.tokens == race[0].sequence.tokens for race in races for one in race)
    speeds = [total([r.stats for r in side]).tokens_per_second for side in zip(*races, strict=True)]
    return [speeds[distinct.index(one)] / speeds[0] for one in drafters]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--bursts", type=int, nargs="+", default=[20_000, 50_000], help="tokens")
    parser.add_argument("--unseen", type=int, default=32, help="prompts")
    parser.add_argument("--per-task", type=int, default=3, help="prompts of Spec-Bench")
    parser.add_argument("--keep", type=Path, help="a folder for the cache and the drafters")
    options = parser.parse_args()

    general = [text for _, text in spec_bench(options.questions, options.per_task)]
    served, unseen = traffic(options.questions, options.kind, set(general))
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        os.environ["FORERUN_CACHE"] = str(folder / "cache")
        drafters, stages, prompts = [GENERAL.chat], list[dict[str, float]](), iter(served)
        serve = [sys.executable, "-m", "forerun", "serve", "-m", DEFAULT_MODEL, "--learn"]
        with listening([*serve, "--admin-key", ADMIN_KEY], log=sys.stderr) as (address, _):
            started, tokens, rested = time.monotonic(), 0, 0.0
            for runs, burst in enumerate(options.bursts, 1):
                tokens += send_traffic(address, prompts, burst)
                resting = time.monotonic()
                serving = Path(rest(address, runs)["draft"][-1])
                rested += time.monotonic() - resting
                if serving.is_absolute():
                    shutil.copytree(serving, folder / serving.name, dirs_exist_ok=True)
                drafters.append(
                    str(folder / serving.name) if serving.is_absolute() else drafters[0]
                )
                hours = (time.monotonic() - started) / 3600
                stages.append({"tokens": tokens, "minutes_of_rest": rested / 60, "hours": hours})
        rig = Rig(draft=["lookup", *dict.fromkeys(drafters)])
        own = gains(rig, drafters, unseen[: options.unseen], _MAX_TOKENS)
        for stage, gain in zip(stages, own[1:], strict=True):
            stage["gain"] = gain
        _, on_general = gains(rig, [drafters[0], drafters[-1]], general, 128)
    print(json.dumps({"kind": options.kind, "stages": stages, "spec_bench": on_general}))
