"""What the benchmark scripts share."""

import json
import time
from collections.abc import Sequence
from pathlib import Path

from forerun import LLM, SamplingParams
from forerun.backends.base import CHUNK_TOKENS, Segment
from forerun.backends.pages import PagePool
from forerun.bench.race import race
from forerun.engine.loop import Engine
from forerun.engine.request import Request
from forerun.speculation.speculator import Speculator
from forerun.speculation.verifiers import coupled
from forerun.tree import TokenTree

TASKS = ("conversation", "translation", "summarization", "qa", "maths", "rag")


def spec_bench(path: Path, per_task: int) -> list[tuple[str, str]]:
    """The first turns of evenly spaced questions of each task, as (task, prompt)."""
    by_task: dict[str, list[str]] = {task: [] for task in TASKS}
    for line in path.read_text(encoding="utf-8").splitlines():
        question = json.loads(line)
        by_task[TASKS[(question["question_id"] - 81) // 80]].append(question["turns"][0])
    return [
        (task, prompts[(2 * index + 1) * len(prompts) // (2 * per_task)])
        for index in range(per_task)
        for task, prompts in by_task.items()
    ]


class _LendingPool(PagePool):
    """Never takes a page back, so that several requests can read the same prompt pages."""

    def shrink(self, pages: list[int], slots: int = 0) -> None:
        del pages[self.pages_for(slots) :]


class Rig:
    """One loaded model that decodes under several speculators, taking turns pass by pass."""

    def __init__(self, llm: LLM) -> None:
        self.assembly = llm._assembly
        self.target = self.assembly.target

    def encode(self, prompt: str) -> list[int]:
        return self.assembly.model.tokenizer.encode_chat([{"role": "user", "content": prompt}])

    def engine(self, speculator: Speculator) -> Engine:
        return Engine(self.target, speculator, coupled)

    def race(
        self,
        speculators: Sequence[Speculator],
        prompt: list[int],
        params: SamplingParams,
        share_prompt: bool = True,
    ) -> list[Request]:
        """Sharing spares the target, never a drafter, from reading the prompt for each of them.

        The first request's prefill time then includes the shared part.
        """
        requests = [self.assembly.intake.request(prompt, params) for _ in speculators]
        pool = self.target.pages
        self.target.pages = _LendingPool(pool.total, pool.slots_per_page, lambda _: None)
        shared = (len(prompt) - 1) // pool.slots_per_page * pool.slots_per_page * share_prompt
        pages: list[int] = []
        self.target.pages.grow(pages, shared)
        started = time.perf_counter()
        for start in range(0, shared, CHUNK_TOKENS):
            chunk = TokenTree.chain(prompt[start : min(start + CHUNK_TOKENS, shared)])
            self.target.forward([Segment(chunk, pages, start, 0)])
        shared_seconds = time.perf_counter() - started
        for request in requests:
            request.pages += pages
            request.computed = shared
        race(list(zip(map(self.engine, speculators), requests, strict=True)))
        requests[0].stats.prefill_seconds += shared_seconds
        self.target.pages = pool
        return requests
