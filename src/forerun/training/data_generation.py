"""Has the engine answer questions in full batches, and keeps what a drafter can learn from."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from forerun.backends.pass_result import PassResult, Ranking
from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.errors import PromptTooLong
from forerun.kv.hidden_states import Span
from forerun.runtime.runtime import Runtime
from forerun.speculation.draft import Outcome, TokenSequence
from forerun.speculation.verifiers import coupled
from forerun.training.dataset import Example, Splits
from forerun.training.questions import Question
from forerun.utils.arrays import Array

CHOICES = 16
# Tokens. A full batch of long prompts would take more memory than the training does.
_MOST_UNDER_WAY = 16384

_log = logging.getLogger("forerun")


@dataclass
class _Notes:
    """What has been recorded of one answer so far."""

    question: Question
    positions: list[int] = field(default_factory=list)
    choices: list[list[tuple[int, float]]] = field(default_factory=list)
    taps: list[torch.Tensor] = field(default_factory=list)
    tapped: int = 0
    finals: list[torch.Tensor] = field(default_factory=list)

    def example(self, sequence: TokenSequence) -> Example:
        def states(parts: list[torch.Tensor]) -> torch.Tensor:
            return torch.cat(parts or [torch.zeros((0, 0), dtype=torch.bfloat16)])

        choices = np.array(self.choices)
        return Example(
            tokens=torch.tensor(sequence.tokens),
            prompt_length=torch.tensor(sequence.prompt_length),
            positions=torch.tensor(self.positions),
            choices=torch.from_numpy(choices[:, :, 0]).int(),
            chances=torch.from_numpy(choices[:, :, 1]).exp().float(),
            taps=states(self.taps),
            finals=states(self.finals),
        )


def _stored(states: Array) -> torch.Tensor:
    return torch.as_tensor(states).to("cpu", torch.bfloat16)


class _Recorder:
    """Takes the target's likeliest tokens and hidden states from each round."""

    def __init__(self, runtime: Runtime, taps: tuple[int, ...]) -> None:
        self.notes: dict[TokenSequence, _Notes] = {}
        hidden = runtime.target.kv.hidden
        self._taps = hidden.subscribe(taps)
        self._finals = hidden.subscribe([runtime.loader.layers] if taps else [])

    def observe(self, outcomes: Sequence[Outcome], result: PassResult) -> None:
        logprobs = result.logprobs({outcome.root_row: 0 for outcome in outcomes}, CHOICES)
        for outcome in outcomes:
            self._note(outcome.draft.sequence, logprobs(outcome.root_row).top)

    def _note(self, sequence: TokenSequence, best: Ranking) -> None:
        notes, end = self.notes[sequence], len(sequence.tokens) - 1
        notes.positions.append(end - 1)
        notes.choices.append(best + [(0, -np.inf)] * (CHOICES - len(best)))
        if self._taps.taps:
            notes.taps.append(
                _stored(self._taps.read([Span(sequence.id, range(notes.tapped, end))]))
            )
            notes.finals.append(
                _stored(self._finals.read([Span(sequence.id, range(end - 1, end))]))
            )
            notes.tapped = end


class DataGenerator:
    """Fills the datasets with the target's answers, and its hidden states at `taps`, if any."""

    def __init__(
        self, runtime: Runtime, questions: Iterator[Question], data: Splits, taps: tuple[int, ...]
    ) -> None:
        done = {*data.training.numbers, *data.held_out.numbers}
        self._questions = (question for question in questions if question.number not in done)
        self._data, self._chat = data, runtime.chat
        self._recorder = _Recorder(runtime, taps)
        self._requests: list[Request] = []
        # In a full batch, rows that hold guesses cost more than they bring.
        plain = runtime.speculator(())
        self._engine = Engine(runtime.target, plain, coupled, observer=self._recorder.observe)

    @property
    def labels(self) -> int:
        begun = sum(len(notes.positions) for notes in self._recorder.notes.values())
        return sum(self._data.training.labels) + sum(self._data.held_out.labels) + begun

    @property
    def tokens_under_way(self) -> int:
        return sum(len(request.sequence.tokens) for request in self._requests)

    def step(self) -> None:
        for _ in range(self._engine.max_running - len(self._requests)):
            if self.tokens_under_way < _MOST_UNDER_WAY:
                self._ask(_Notes(next(self._questions)), [])
        self._engine.step()
        for request in [request for request in self._requests if request.ended]:
            if isinstance(error := request.events[-1], Exception):
                raise error
            self._requests.remove(request)
            sequence, notes = request.sequence, self._recorder.notes.pop(request.sequence)
            if notes.question.then:
                notes.question = notes.question.then
                self._ask(notes, sequence.tokens)
            else:
                self._keep(sequence, notes)

    def has_enough(self) -> bool:
        """Whether stopping now would leave something to learn from and something to judge by."""
        kinds = {n.question.held_out for t, n in self._recorder.notes.items() if _answers(t, n)}
        return bool(
            (self._data.training or False in kinds) and (self._data.held_out or True in kinds)
        )

    def stop(self) -> None:
        """Keeps the answers that are under way, as far as they have come."""
        for sequence, notes in self._recorder.notes.items():
            self._keep(sequence, notes)

    def _ask(self, notes: _Notes, opening: list[int]) -> None:
        tokens = list(notes.question.tokens)
        if opening[-1:] == tokens[:1]:  # the model has ended its turn itself
            del tokens[:1]
        try:
            request = self._chat.request(opening + tokens, notes.question.params)
        except PromptTooLong:
            return
        self._recorder.notes[request.sequence] = notes
        self._requests.append(request)
        self._engine.add_request(request)

    def _keep(self, sequence: TokenSequence, notes: _Notes) -> None:
        if _answers(sequence, notes):
            dataset = self._data.held_out if notes.question.held_out else self._data.training
            dataset.add(notes.question.number, notes.example(sequence))


def _answers(sequence: TokenSequence, notes: _Notes) -> bool:
    """An answer's first token is never guessed, so it takes two to be of use."""
    return not notes.question.then and len(sequence.tokens) >= sequence.prompt_length + 2


def take_answers(
    questions: Iterator[Question], data: Splits, may_go_on: Callable[[], bool]
) -> tuple[int, Iterator[Question]]:
    """Keeps the leading questions' own answers. Returns their tokens, and the other questions.

    Each token is its own label, so the target does not run. A student learnt as much from those
    as from the target's 16 best.
    """
    done, taken, given, tokens = set(data.training.numbers), 0, 0, 0
    while (question := next(questions)).answer:
        given += 1
        if question.number not in done:
            if not may_go_on():
                continue
            data.training.add(question.number, _as_given(question))
        taken, tokens = taken + 1, tokens + len(question.answer)
    if given:
        more = "; more --minutes would use more" * (taken < given)
        _log.info("learning from %d of %d answers in --prompts%s", taken, given, more)
    return tokens, itertools.chain([question], questions)


def _as_given(question: Question) -> Example:
    start, answer = len(question.tokens), torch.tensor(question.answer)
    padding = 0, CHOICES - 1
    return Example(
        tokens=torch.cat([torch.tensor(question.tokens), answer]),
        prompt_length=torch.tensor(start),
        positions=torch.arange(len(answer)) + start - 1,
        choices=torch.nn.functional.pad(answer[:, None].int(), padding),
        chances=torch.nn.functional.pad(torch.ones(len(answer), 1), padding),
        taps=torch.zeros((0, 0), dtype=torch.bfloat16),
        finals=torch.zeros((0, 0), dtype=torch.bfloat16),
    )
