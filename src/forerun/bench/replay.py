"""Tries drafters on answers that the target has already given, without running the target again."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from forerun.assembly import Assembly
from forerun.backends.base import PassResult, Segment, pass_size
from forerun.backends.pages import PagePool
from forerun.bench.prompts import Entry
from forerun.engine.driver import Driver
from forerun.engine.loop import Engine
from forerun.engine.results import Completion, Stats
from forerun.sampling.params import SamplingParams
from forerun.settings import DraftChoice
from forerun.speculation.draft import ROOT, Draft
from forerun.tree import Floats

# Seconds for a pass, from its rows and the cached tokens that it reads.
PassCost = Callable[[int, int], float]
# As many alternatives as a drafter that learns from the target's logits looks at.
ALTERNATIVES = 4


@dataclass(frozen=True)
class Recording:
    entry: Entry
    params: SamplingParams  # with the seed that was used
    answer: Completion  # with logprobs


class _RecordedTarget:
    """A backend that knows one answer. Its passes take no time, but put its clock forward."""

    def __init__(self, assembly: Assembly, cost: PassCost) -> None:
        self.vocabulary, self.context = assembly.target.vocabulary, assembly.target.context
        self.pages = PagePool(self.context, 1, lambda _page: None)
        self._cost = cost
        self._skipped = 0.0
        self._answer: Completion
        self._places: list[int | None] = []

    def clock(self) -> float:
        return time.perf_counter() + self._skipped

    def play(self, answer: Completion) -> None:
        self._answer = answer

    def forward(self, segments: Sequence[Segment]) -> PassResult:
        self._skipped += self._cost(*pass_size(segments))
        [((tokens, parents), _, start, outputs, _)] = segments
        root, truth = len(tokens) - outputs, self._answer.token_ids
        # Where in the answer each row's successor is, or None off the true path.
        self._places = [start + root + 1 - self._answer.stats.prompt_tokens]
        for node in range(root + 1, len(tokens)):
            place = self._places[parents[node] - root]
            right = place is not None and truth[place : place + 1] == [tokens[node]]
            self._places.append(place + 1 if right and place is not None else None)
        return self

    def logits(self, row: int) -> Floats:
        logits, place = np.full(self.vocabulary, -np.inf, np.float32), self._places[row]
        if place is not None and self._answer.logprobs:
            for entry in self._answer.logprobs[place : place + 1]:
                logits[[one.token_id for one in entry.top]] = [one.logprob for one in entry.top]
        return logits

    def move(self, pages: Sequence[int], sources: Sequence[int], first: int) -> None:
        pass

    def verify(self, draft: Draft, node: int, logits: Floats) -> int:
        return self._answer.token_ids[len(draft.text.tokens) - draft.text.prompt_length]


def replay(
    assembly: Assembly,
    choices: Sequence[DraftChoice],
    recordings: Sequence[Recording],
    cost: PassCost,
    length: int | None = None,
) -> list[Stats]:
    """The real loop, controller and drafters, with the target's passes charged at `cost`."""
    target = _RecordedTarget(assembly, cost)
    driver = Driver(
        Engine(target, assembly.speculator(choices, length, target.clock), target.verify)
    )
    runs = []
    for recording in recordings:
        target.play(recording.answer)
        request = recording.entry.request(assembly.intake, recording.params)
        times = [target.clock() for _ in driver.run([request])]
        runs.append(replace(request.stats, decode_seconds=times[-1] - times[0]))
    return runs


@dataclass(frozen=True)
class Agreement:
    """A drafter's first choice at every place of one answer after its first token."""

    hits: list[bool]
    seconds: list[float]  # for each; the first includes reading the prompt
    prompt_tokens: int


def agreement(assembly: Assembly, choice: DraftChoice, recording: Recording) -> Agreement:
    speculator = assembly.speculator([choice], length=1)
    text = recording.entry.request(assembly.intake, recording.params).text
    unknown = np.full(1, -np.inf, np.float32)
    hits, seconds = [], []
    for place, token in enumerate(recording.answer.token_ids):
        draft = Draft(text, min(place, 1), 1)
        started = time.perf_counter()
        speculator.fill([draft], 1, len(text.tokens))
        seconds.append(time.perf_counter() - started)
        hits.append(token in draft.children[ROOT])
        text.tokens.append(token)
        text.sampler.commit(token)
        speculator.commit(draft, [token], lambda _node: unknown)
    speculator.release(text)
    return Agreement(hits[1:], seconds[1:], text.prompt_length)
