"""Time to the first token and peak memory of `forerun generate`: packing first, then cached."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from forerun.backends.native.footprint import page_bytes
from forerun.config import DEFAULT_MODEL
from forerun.runtime.drafters.small_models import GENERAL
from forerun.runtime.model import Model

MB = 1 << 20


def start(cache: str, *arguments: str) -> tuple[float, bytes, int]:
    """Seconds to the first byte of output, all of the output, and the peak of resident bytes."""
    command = [sys.executable, "-m", "forerun", "generate", "Explain how tides work.", *arguments]
    started = time.perf_counter()
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"FORERUN_CACHE": cache},
    ) as process:
        assert process.stdout
        output = process.stdout.read(1)
        seconds = time.perf_counter() - started
        output += process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return seconds, output, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    names = (DEFAULT_MODEL, GENERAL.chat)
    kv_per_page = sum(page_bytes(Model.open(name).spec) for name in names)
    with tempfile.TemporaryDirectory() as cache:
        seconds, _, peak = start(cache, "--max-tokens=1")
        weights = sum(path.stat().st_size for path in Path(cache).iterdir())
        print(f"first start: {seconds:.1f} s, {(peak - weights) / MB:.0f} MB over the weights")
        times = [f"{start(cache, '--max-tokens=1')[0]:.2f}" for _ in range(5)]
        print(f"later starts: {', '.join(times)} s to the first token")
        _, output, peak = start(cache, "--max-tokens=128", "--json")
    stats = json.loads(output)["stats"]
    kv = (stats["prompt_tokens"] + stats["completion_tokens"]) / 32 * kv_per_page
    print(
        f"resident: {peak / MB:.0f} MB = weights {weights / MB:.0f} + KV {kv / MB:.0f} "
        f"+ {(peak - weights - kv) / MB:.0f}"
    )
