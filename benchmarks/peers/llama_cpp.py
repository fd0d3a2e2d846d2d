"""llama.cpp as a peer. `launcher` is text that a tool's name completes, such as `build/bin/`."""

import contextlib
import json
import shlex
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

from common.harness import listening
from forerun import Stats
from forerun.system.cores import physical_cores


def _command(launcher: str, tool: str, gguf: Path, *arguments: object) -> list[str]:
    common = ["--model", gguf, "--threads", physical_cores()]
    return [*shlex.split(launcher + tool), *map(str, [*common, *arguments])]


def server_command(launcher: str, gguf: Path, flags: str, slots: int = 1) -> list[str]:
    options = ["--host", "127.0.0.1", "--ctx-size", max(4096, 256 * slots), "--parallel", slots]
    return _command(launcher, "llama-server", gguf, *options, *shlex.split(flags))


@contextlib.contextmanager
def server(
    launcher: str, gguf: Path, flags: str, caches: bool = False
) -> Iterator[Callable[[list[int], int], Stats]]:
    """Yields a function that decodes a number of tokens greedily, timed by llama.cpp itself."""

    def complete(prompt: list[int], tokens: int) -> Stats:
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "top_k": 1}
        body |= {"cache_prompt": caches, "ignore_eos": True}
        with urllib.request.urlopen(f"{address}/completion", json.dumps(body).encode()) as reply:
            timings = json.load(reply)["timings"]
        return Stats(
            prompt_tokens=timings["prompt_n"],
            completion_tokens=timings["predicted_n"],
            prefill_seconds=timings["prompt_ms"] / 1000,
            decode_seconds=timings["predicted_ms"] / 1000,
        )

    with listening(server_command(launcher, gguf, flags)) as (address, _):
        yield complete
