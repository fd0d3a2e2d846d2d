"""What the benchmark scripts share."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from forerun import LLM, Completion, SamplingParams, Stats
from forerun.backends.native import NativeBackend
from forerun.backends.pages import PagePool
from forerun.speculation.speculator import Speculator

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


def decode_speed(runs: Iterable[Stats]) -> float:
    stats = list(runs)
    return sum(s.completion_tokens - 1 for s in stats) / sum(s.decode_seconds for s in stats)


class Rig:
    """One loaded model that decodes under any speculator, and reads each prompt only once.

    A lone request always gets the same pages, so the target's KV for the last prompt is still
    there if released pages are not wiped. Drafters get no such help.
    """

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        target = llm._engine.target
        assert isinstance(target, NativeBackend)
        self.target = target
        target.pages = PagePool(target.pages.total, target.pages.slots_per_page, lambda _: None)
        llm._engine.scheduler._pages = target.pages
        self._last_prompt: Sequence[int] = ()

    def encode(self, prompt: str) -> list[int]:
        return self.llm._model.tokenizer.encode_chat([{"role": "user", "content": prompt}])

    def run(self, speculator: Speculator, prompt: list[int], params: SamplingParams) -> Completion:
        self.llm._engine.speculator = speculator
        request = self.llm._request(prompt, params, raw=True)
        if prompt == self._last_prompt:
            request.computed = len(prompt) - 1
        self._last_prompt = prompt
        *_, last = self.llm._driver.run([request])
        assert last.completion
        return last.completion

    def forget_prompt(self) -> None:
        self._last_prompt = ()
