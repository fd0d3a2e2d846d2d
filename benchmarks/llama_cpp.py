"""llama.cpp as a peer. `launcher` is text that a tool's name completes, such as `build/bin/`."""

import contextlib
import json
import re
import shlex
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

from forerun import Stats
from forerun.machine import physical_cores

_START_SECONDS = 180


def _command(launcher: str, tool: str, gguf: Path, *arguments: object) -> list[str]:
    common = ["--model", gguf, "--threads", physical_cores()]
    return [*shlex.split(launcher + tool), *map(str, [*common, *arguments])]


@contextlib.contextmanager
def server(launcher: str, gguf: Path, flags: str) -> Iterator[Callable[[list[int], int], Stats]]:
    """Yields a function that decodes a number of tokens greedily, timed by llama.cpp itself."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    options = ["--host", "127.0.0.1", "--port", port, "--ctx-size", 4096, "--parallel", 1]
    command = _command(launcher, "llama-server", gguf, *options, *shlex.split(flags))

    def complete(prompt: list[int], tokens: int) -> Stats:
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "top_k": 1}
        body |= {"cache_prompt": False, "ignore_eos": True}
        with urllib.request.urlopen(f"{address}/completion", json.dumps(body).encode()) as reply:
            timings = json.load(reply)["timings"]
        return Stats(
            prompt_tokens=timings["prompt_n"],
            completion_tokens=timings["predicted_n"],
            prefill_seconds=timings["prompt_ms"] / 1000,
            decode_seconds=timings["predicted_ms"] / 1000,
        )

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            _await_health(address, process)
            complete([1, 2, 3], 4)
            yield complete
        finally:
            process.terminate()


def _await_health(address: str, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{address}/health"):
            return
        time.sleep(0.5)
    raise SystemExit(f"llama-server did not start: {process.args!r}")


def perplexity(launcher: str, gguf: Path, text: Path, window: int, windows: int) -> float:
    options = ["--file", text, "--no-escape", "--ctx-size", window, "--chunks", windows]
    command = _command(launcher, "llama-perplexity", gguf, *options)
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[0])
