"""What the benchmark scripts share."""

import json
from collections.abc import Sequence
from pathlib import Path

from forerun import LLM, SamplingParams
from forerun.backends.prefixes import PrefixCache
from forerun.bench.race import race
from forerun.engine.loop import Engine
from forerun.engine.request import Request
from forerun.speculation.speculator import Speculator
from forerun.speculation.verifiers import coupled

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


class Rig:
    """One loaded model that decodes under several speculators, taking turns pass by pass."""

    def __init__(self, llm: LLM) -> None:
        self.assembly = llm._assembly
        self.target = self.assembly.target

    def encode(self, prompt: str) -> list[int]:
        return self.assembly.model.tokenizer.encode_chat([{"role": "user", "content": prompt}])

    def engine(self, speculator: Speculator, prefixes: PrefixCache | None = None) -> Engine:
        return Engine(self.target, speculator, coupled, prefixes)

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
        self.assembly.forget_prefixes()
        shared = PrefixCache(self.target) if share_prompt else None
        opening = self.assembly.intake.request(prompt[:-1], SamplingParams(max_tokens=1))
        if shared:
            race([(self.engine(self.assembly.speculator([]), shared), opening)])
        requests = [self.assembly.intake.request(prompt, params) for _ in speculators]
        for request in requests:
            request.preempted = True  # so a drafter may read as much as if there were no cache
        engines = [self.engine(speculator, shared) for speculator in speculators]
        race(list(zip(engines, requests, strict=True)))
        requests[0].stats.prefill_seconds += opening.stats.prefill_seconds
        return requests
