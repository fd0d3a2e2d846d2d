"""What speculation costs when it cannot win, what Python costs, and how lookup scales."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.harness import Rig
from common.prompts import articles, spec_bench
from forerun import Drafter, DraftRequest, SamplingParams
from forerun.backends.host_result import HostResult
from forerun.backends.segments import Segment
from forerun.config import DEFAULT_MODEL
from forerun.speculation.draft import Draft, Outcome
from forerun.speculation.proposers.draft_model import DraftModelProposer
from forerun.speculation.speculator import BatchLoad, Speculator


class Junk(Drafter):
    def propose(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        return [[40000] * 8 for _ in requests]


JUNK = Junk()


class Garbled:
    """A real draft model, as costly and as confident as ever, whose ids are all shifted."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def forward(self, segments: Sequence[Segment]) -> HostResult:
        result = self._backend.forward(segments)
        return HostResult(np.roll(result.logits, 20000, 1))


class Timed:
    """Adds up the time inside a native model's passes."""

    seconds = 0.0

    def __init__(self, model: Any) -> None:
        self._forward = model.forward

    def forward(self, *arguments: Any) -> Any:
        started = time.perf_counter()
        result = self._forward(*arguments)
        Timed.seconds += time.perf_counter() - started
        return result


def hopeless(rig: Rig) -> dict[str, Speculator]:
    """New ones, with no lookup to make up for the loss."""
    wrong = rig.speculator(["auto"])
    drafter = wrong.proposers[-1]
    assert isinstance(drafter, DraftModelProposer)
    drafter.runner.backend = Garbled(drafter.runner.backend)
    wrong.proposers = [drafter]
    return {
        "an always-wrong model": wrong,
        "an always-wrong Drafter": rig.speculator(JUNK),
        "a drafter as slow as the target": rig.speculator([DEFAULT_MODEL]),
    }


def whole_requests(
    rig: Rig, speculators: dict[str, Speculator], prompt: list[int], tokens: int
) -> dict[str, float]:
    """Each one's speed, over plain decoding's."""
    params = SamplingParams(max_tokens=tokens, ignore_eos=True)
    everyone = [rig.speculator(()), *speculators.values()]
    requests = rig.race(everyone, prompt, params, share_prompt=False)
    plain, *others = (r.stats.prefill_seconds + r.stats.decode_seconds for r in requests)
    return {name: plain / seconds for name, seconds in zip(speculators, others, strict=True)}


def python_share(rig: Rig, prompts: list[list[int]], temperature: float) -> None:
    speculator, inside, everything = rig.speculator(["auto"]), 0.0, 0.0
    for prompt in prompts:
        params = SamplingParams(max_tokens=64, temperature=temperature, top_p=0.9, seed=0)
        request = rig.runtime.chat.request(prompt, params)
        request.sequence.isolate()
        engine = rig.engine(speculator)
        engine.add_request(request)
        while not request.decoding and not request.ended:
            engine.step()
        Timed.seconds, started = 0.0, time.perf_counter()
        while not request.ended:
            engine.step()
        inside, everything = inside + Timed.seconds, everything + time.perf_counter() - started
    print(f"outside passes, at temperature {temperature}: {1 - inside / everything:.1%} of a round")


def lookup_cost(rig: Rig, tokens: list[int]) -> None:
    """Both lengths go through the same 400 tokens, in turn."""
    speculator = rig.speculator("lookup")
    seconds, texts = dict.fromkeys((800, 8000), 0.0), {}
    for length in seconds:
        texts[length] = rig.runtime.chat.request(tokens[8000 - length : 8000], None).sequence
        speculator.fill([Draft(texts[length], 31, 31)], BatchLoad(1, 1, length))
    result = HostResult(np.zeros((32, 1), np.float32))
    for token in tokens[8000:8400]:
        for length, sequence in texts.items():
            started = time.perf_counter()
            speculator.fill([draft := Draft(sequence, 31, 31)], BatchLoad(1, 1, 0))
            sequence.tokens.append(token)
            speculator.commit([Outcome(draft, 0, draft.follow([token]))], result)
            seconds[length] += time.perf_counter() - started
    for length, spent in seconds.items():
        print(f"lookup at {length} tokens: {spent / 400 * 1e6:.0f} microseconds a token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    questions = parser.parse_args().questions
    rig = Rig(draft=["auto", "lookup", DEFAULT_MODEL, JUNK])
    long_text = rig.runtime.model.encoder.encode([{"role": "user", "content": articles(questions)}])
    short = [rig.encode(text) for task, text in spec_bench(questions, 6) if task == "conversation"]

    runs = [whole_requests(rig, hopeless(rig), prompt, 128) for prompt in short]
    for name in runs[0]:
        speeds = [run[name] for run in runs]
        print(f"{name}: {np.mean(speeds):.3f} of plain speed, and {min(speeds):.3f} at worst")
    default = {"the default drafters": rig.speculator(["auto"])}
    [speed] = whole_requests(rig, default, long_text[:1995] + long_text[-5:], 5).values()
    print(f"2,000 + 5 tokens, the default drafters: {speed:.3f} of plain speed")
    lookup_cost(rig, long_text)
    backend: Any
    for backend in (rig.target, *rig.runtime.drafters.backends().values()):
        backend.model = Timed(backend.model)
    for temperature in (0, 0.7):
        python_share(rig, short, temperature)
