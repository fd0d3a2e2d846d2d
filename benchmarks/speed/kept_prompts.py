"""What the prefix cache saves after a restart and in a long chat, and what its writes cost."""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from common.prompts import news_of
from forerun import LLM, Completion, SamplingParams
from forerun.kv.disk.disk_store import prefix_folder
from forerun.utils.files import cache_folder
from peers.prompt_speed import in_turns
from peers.releases import Side

_QUESTIONS = ("Sum that up.", "Who is named most often?", "Where did it happen?")
_MOST_NEWS = 15_000  # tokens. A longer prompt repeats them


def _chat(options: dict[str, Any], turns: list[Any], questions: list[str]) -> list[Completion]:
    params = SamplingParams(max_tokens=24, logprobs=5, temperature=0)
    answers = []
    with LLM(**options, disk_cache=True) as llm:
        for question in questions:
            turns.append({"role": "user", "content": question})
            answers.append(llm.chat(turns, params))
            turns.append(answers[-1].message)
    return answers


def in_a_new_process(options: dict[str, Any], turns: list[Any], *asked: str) -> list[Completion]:
    """It finds none of the kept prompts' files in the system's page cache."""
    for path in prefix_folder().glob("*"):
        with path.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_chat, options, turns, list(asked)).result()


def restart(options: dict[str, Any], opening: list[Any]) -> None:
    cold, known = (in_a_new_process(options, opening, _QUESTIONS[0])[0] for _ in range(2))
    slow, fast = cold.stats.prefill_seconds, known.stats.prefill_seconds
    size = sum(path.stat().st_size for path in prefix_folder().iterdir())
    print(f"{cold.stats.prompt_tokens} tokens in {size / 2**20:.0f} MB")
    print(f"first token: {fast:.2f} s against {slow:.1f}, {slow / fast:.0f} times as soon")
    print(f"the same logprobs: {known.logprobs == cold.logprobs}")


def long_chat(options: dict[str, Any], opening: list[Any]) -> None:
    """The last turn comes after a restart."""
    answers, turns = in_a_new_process(options, opening, *_QUESTIONS[:-1]), list(opening)
    for question, answer in zip(_QUESTIONS, answers, strict=False):
        turns += [{"role": "user", "content": question}, answer.message]
    known = 0
    for answer in answers + in_a_new_process(options, turns, _QUESTIONS[-1]):
        stats = answer.stats
        new, read = stats.prompt_tokens - known, stats.prompt_tokens - stats.cached_tokens
        print(
            f"{stats.prompt_tokens} tokens, {new} new: read {read} in {stats.prefill_seconds:.1f} s"
        )
        known = stats.prompt_tokens + stats.completion_tokens


def cost(options: dict[str, Any], tokens: int, prompts: int) -> None:
    """A prompt's pages are written while its answer streams."""
    each = (options | {"draft": "none", "disk_cache": keeps} for keeps in (True, False))
    sides, times = [Side(sys.executable, one) for one in each], []
    try:
        for side in sides:
            side.advance({"prompt": [100], "params": {"max_tokens": 1}})
        for seed in range(prompts):
            prompt = random.Random(seed).choices(range(250, 5000), k=tokens)
            request = {"prompt": prompt, "params": {"max_tokens": 64, "ignore_eos": True}}
            times.append(in_turns(sides, request) + in_turns(sides, "rest"))
    finally:
        for side in sides:
            side.process.kill()
    reading, plain_reading, streaming, plain_streaming = map(sum, zip(*times, strict=True))
    whole = (reading + streaming) / (plain_reading + plain_streaming)
    print(f"time over that with no disk cache: whole requests {whole:.3f}")
    print(f"streams while pages are written: {streaming / plain_streaming:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="as for speculation.py")
    parser.add_argument("measure", choices=["restart", "chat", "cost"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--tokens", type=int, default=8500, help="of the prompt, roughly")
    parser.add_argument("--prompts", type=int, default=4, help="for the cost")
    given = parser.parse_args()

    options = {"model": given.model, "precision": given.precision}
    copies = -(-given.tokens // _MOST_NEWS)
    news = news_of(given.questions, given.tokens // copies)
    opening = [{"role": "system", "content": "\n\n".join([news] * copies)}]
    LLM(**options).close()  # packs it
    # On the same disk, with the packed models but no kept prompt.
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        for packed in cache_folder().glob("*.packed"):
            Path(folder, packed.name).symlink_to(packed.absolute())
        os.environ["FORERUN_CACHE"] = folder
        if given.measure == "cost":
            cost(options, given.tokens, given.prompts)
        else:
            (restart if given.measure == "restart" else long_chat)(options, opening)
