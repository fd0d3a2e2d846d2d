"""Tries drafters on answers that the target has already given, without running the target again."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from forerun.backends.host_result import HostResult
from forerun.backends.pass_result import ByRow, PassResult
from forerun.backends.segments import Segment, pass_size
from forerun.bench.probes import seconds_for
from forerun.config import DrafterSpec, DrafterSpecs
from forerun.engine.blocking_driver import BlockingDriver
from forerun.engine.engine import Engine
from forerun.engine.results import Completion, Stats
from forerun.kv.manager import KvManager
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.runtime.runtime import Runtime
from forerun.sampling.params import SamplingParams
from forerun.speculation.draft import ROOT, Draft
from forerun.speculation.speculator import BatchLoad, Speculator
from forerun.utils.arrays import Floats

# Seconds for a pass, from its rows and the cached tokens that it reads.
PassCost = Callable[[int, int], float]
# Top logprobs recorded per token: as many as a drafter that learns from the target's logits reads.
ALTERNATIVES = 4


@dataclass(frozen=True)
class Recording:
    """A prompt and the target's answer, to be replayed."""

    entry: PromptEntry | Sequence[int]
    params: SamplingParams  # with the seed that was used
    answer: Completion  # with logprobs


class _RecordedTarget:
    """A backend that replays a recorded answer. A pass advances its clock by the modelled cost."""

    def __init__(self, runtime: Runtime, specs: DrafterSpecs, cost: PassCost) -> None:
        self.vocabulary, self.context = runtime.target.vocabulary, runtime.target.context
        self.chunk_tokens = runtime.target.chunk_tokens
        self.description, self.bytes_per_pass, self.kv_share = "a recording", 0, 0.0
        drafters = runtime.drafters.loaders(specs)
        # A drafter that reads the target's KV has to write that KV in the target's stead.
        borrowers = (
            loader.backend
            for loader in drafters
            if loader.backend and loader.backend.kv is runtime.target.kv
        )
        self._kv_writer = next(borrowers, None)
        # Hidden states can come only from the target itself.
        if any(loader.reads_hidden_states for loader in drafters):
            self._kv_writer = runtime.target
        unwritten = KvManager(runtime.target.kv.pool, lambda _pairs: None)
        self.kv = runtime.target.kv if self._kv_writer else unwritten
        self.exact, self.padded_sizes = True, runtime.target.padded_sizes
        self._chat = runtime.chat
        self._cost = cost
        self._offset = 0.0  # seconds that `clock` is ahead of real time
        self._answer: Completion

    def clock(self) -> float:
        return time.perf_counter() + self._offset

    def play(self, speculator: Speculator, recording: Recording) -> Stats:
        self._answer = recording.answer
        entry, params = recording.entry, recording.params
        if isinstance(entry, PromptEntry):
            request = entry.request(self._chat, params)
        else:
            request = self._chat.request(entry, params)
        request.sequence.isolate()
        driver = BlockingDriver(Engine(self, speculator, self._verify))
        times = [self.clock() for _ in driver.run([request])]
        return replace(request.stats, decode_seconds=times[-1] - times[0])

    def forward(self, segments: Sequence[Segment]) -> PassResult:
        started = time.perf_counter()
        if self._kv_writer:
            self._kv_writer.forward([segment._replace(outputs=0) for segment in segments]).wait()
        [segment] = segments
        logits = self._logits(segment)
        self._offset += self._cost(*pass_size(self.kv, segments)) - (time.perf_counter() - started)
        return HostResult(logits)

    def _logits(self, segment: Segment) -> Floats:
        """The recorded top logprobs for nodes on the answer's path. All other logits are -inf."""
        sequence, (tokens, parents), outputs, _ = segment
        start = self.kv.length(sequence)
        root, answer = len(tokens) - outputs, self._answer
        logits = np.full((outputs, self.vocabulary), -np.inf, np.float32)
        # For each node on that path, its successor's position in the answer.
        positions = {root: start + root + 1 - answer.stats.prompt_tokens} if outputs else {}
        for node in range(root + 1, len(tokens)):
            position = positions.get(parents[node])
            if position is not None and answer.token_ids[position : position + 1] == [tokens[node]]:
                positions[node] = position + 1
        for node, position in positions.items():
            for entry in (answer.logprobs or [])[position : position + 1]:
                ids = [choice.token_id for choice in entry.top]
                logits[node - root, ids] = [choice.logprob for choice in entry.top]
        return logits

    def _verify(self, nodes: Mapping[int, tuple[Draft, int]], _result: PassResult) -> ByRow[int]:
        def successor(row: int) -> int:
            draft, node = nodes[row]
            position = (
                len(draft.sequence.tokens) - draft.sequence.prompt_length + draft.depths[node]
            )
            # A draft token may run past the stop string that ended the answer.
            return self._answer.token_ids[min(position, len(self._answer.token_ids) - 1)]

        return successor


def replay(
    runtime: Runtime,
    specs: DrafterSpecs,
    recordings: Sequence[Recording],
    cost: PassCost,
    length: int | None = None,
) -> list[Stats]:
    """Runs the real loop, controller and drafters, with the target's passes charged at `cost`."""
    target = _RecordedTarget(runtime, specs, cost)
    speculator = runtime.speculator(specs, length, target.clock)
    return [target.play(speculator, recording) for recording in recordings]


@dataclass(frozen=True)
class Agreement:
    """Whether a drafter's first choice was right, wherever it could draft in one answer."""

    hits: list[bool]
    seconds: list[float]  # each step's drafting time; the first includes the prefill
    stats: Stats


class _FirstChoices(Speculator):
    """A speculator that records its first choice at every position, and submits no draft."""

    def __init__(self, original: Speculator, answer: Completion) -> None:
        super().__init__(original.proposers, original.controller, length=1)
        self._truth = answer.token_ids
        self.agreement = Agreement([], [], answer.stats)

    def fill(self, drafts: Sequence[Draft], load: BatchLoad) -> None:
        seconds = seconds_for(super().fill, drafts, load)
        for draft in drafts:
            draft.select([])
            if draft.can_extend(ROOT):
                token = self._truth[len(draft.sequence.tokens) - draft.sequence.prompt_length]
                self.agreement.hits.append(token in draft.children[ROOT])
                self.agreement.seconds.append(seconds)


def agreement(runtime: Runtime, spec: DrafterSpec, recording: Recording) -> Agreement:
    recorder = _FirstChoices(runtime.speculator((spec,)), recording.answer)
    _RecordedTarget(runtime, (spec,), lambda _rows, _kv_tokens: 0).play(recorder, recording)
    return recorder.agreement
