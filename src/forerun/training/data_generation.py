"""Generates training data: the target answers prompts in full batches, and labels are recorded."""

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

LABEL_TOP_K = 16  # how many of the target's likeliest tokens a label holds
# A full batch of long prompts would take more memory than the training does.
_MAX_TOKENS_IN_FLIGHT = 16384

_log = logging.getLogger("forerun")


@dataclass
class _PartialExample:
    """The labels and hidden states recorded so far for an answer in progress."""

    question: Question
    positions: list[int] = field(default_factory=list)
    choices: list[list[tuple[int, float]]] = field(default_factory=list)
    taps: list[torch.Tensor] = field(default_factory=list)
    tapped: int = 0  # how many tokens `taps` covers
    finals: list[torch.Tensor] = field(default_factory=list)

    def example(self, sequence: TokenSequence) -> Example:
        def joined(parts: list[torch.Tensor]) -> torch.Tensor:
            return torch.cat(parts or [torch.zeros((0, 0), dtype=torch.bfloat16)])

        choices = np.array(self.choices)
        return Example(
            tokens=torch.tensor(sequence.tokens),
            prompt_length=torch.tensor(sequence.prompt_length),
            positions=torch.tensor(self.positions),
            choices=torch.from_numpy(choices[:, :, 0]).int(),
            chances=torch.from_numpy(choices[:, :, 1]).exp().float(),
            taps=joined(self.taps),
            finals=joined(self.finals),
        )


def _for_storage(states: Array) -> torch.Tensor:
    return torch.as_tensor(states).to("cpu", torch.bfloat16)


class _Recorder:
    """Records the target's likeliest tokens and hidden states after each round."""

    def __init__(self, runtime: Runtime, taps: tuple[int, ...]) -> None:
        self.partials: dict[TokenSequence, _PartialExample] = {}
        hidden = runtime.target.kv.hidden
        self._taps = hidden.subscribe(taps)
        self._finals = hidden.subscribe([runtime.loader.layers] if taps else [])

    def observe(self, outcomes: Sequence[Outcome], result: PassResult) -> None:
        logprobs = result.logprobs({outcome.root_row: 0 for outcome in outcomes}, LABEL_TOP_K)
        for outcome in outcomes:
            self._record(outcome.draft.sequence, logprobs(outcome.root_row).top)

    def _record(self, sequence: TokenSequence, best: Ranking) -> None:
        partial, end = self.partials[sequence], len(sequence.tokens) - 1
        partial.positions.append(end - 1)
        partial.choices.append(best + [(0, -np.inf)] * (LABEL_TOP_K - len(best)))
        if self._taps.taps:
            partial.taps.append(
                _for_storage(self._taps.read([Span(sequence.id, range(partial.tapped, end))]))
            )
            partial.finals.append(
                _for_storage(self._finals.read([Span(sequence.id, range(end - 1, end))]))
            )
            partial.tapped = end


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
        # In a full batch, draft tokens cost more than they gain.
        plain = runtime.speculator(())
        self._engine = Engine(runtime.target, plain, coupled, observer=self._recorder.observe)

    @property
    def labels(self) -> int:
        """The number of labels so far, including those of unfinished answers."""
        in_flight = sum(len(partial.positions) for partial in self._recorder.partials.values())
        return sum(self._data.training.labels) + sum(self._data.held_out.labels) + in_flight

    @property
    def tokens_in_flight(self) -> int:
        return sum(len(request.sequence.tokens) for request in self._requests)

    def step(self) -> None:
        for _ in range(self._engine.max_running - len(self._requests)):
            if self.tokens_in_flight < _MAX_TOKENS_IN_FLIGHT:
                self._submit(_PartialExample(next(self._questions)), [])
        self._engine.step()
        for request in [request for request in self._requests if request.ended]:
            if isinstance(error := request.events[-1], Exception):
                raise error
            self._requests.remove(request)
            sequence, partial = request.sequence, self._recorder.partials.pop(request.sequence)
            if partial.question.follow_up:
                partial.question = partial.question.follow_up
                self._submit(partial, sequence.tokens)
            else:
                self._save(sequence, partial)

    def has_enough(self) -> bool:
        """Whether stopping would leave both a training example and a held-out example."""
        kinds = {
            partial.question.held_out
            for sequence, partial in self._recorder.partials.items()
            if _is_usable_answer(sequence, partial)
        }
        return bool(
            (self._data.training or False in kinds) and (self._data.held_out or True in kinds)
        )

    def stop(self) -> None:
        """Saves the unfinished answers, as far as they have come."""
        for sequence, partial in self._recorder.partials.items():
            self._save(sequence, partial)

    def _submit(self, partial: _PartialExample, prefix: list[int]) -> None:
        tokens = list(partial.question.tokens)
        if prefix[-1:] == tokens[:1]:  # the model has ended its turn itself
            del tokens[:1]
        try:
            request = self._chat.request(prefix + tokens, partial.question.params)
        except PromptTooLong:
            return
        self._recorder.partials[request.sequence] = partial
        self._requests.append(request)
        self._engine.add_request(request)

    def _save(self, sequence: TokenSequence, partial: _PartialExample) -> None:
        if _is_usable_answer(sequence, partial):
            dataset = self._data.held_out if partial.question.held_out else self._data.training
            dataset.add(partial.question.number, partial.example(sequence))


def _is_usable_answer(sequence: TokenSequence, partial: _PartialExample) -> bool:
    """Whether this is an answer of two or more tokens: the first token is never drafted."""
    return not partial.question.follow_up and len(sequence.tokens) >= sequence.prompt_length + 2


def import_answers(
    questions: Iterator[Question], data: Splits, may_continue: Callable[[], bool]
) -> tuple[int, Iterator[Question]]:
    """Adds the answers that the user supplied, which come first in `questions`, to the data.

    Returns their token count and the remaining questions. Each token is its own label, so the
    target does not run. A student learnt as much from such labels as from the target's top 16.
    """
    done, taken, given, tokens = set(data.training.numbers), 0, 0, 0
    while (question := next(questions)).answer:
        given += 1
        if question.number not in done:
            if not may_continue():
                continue
            data.training.add(
                question.number, example_from_answer(question.tokens, question.answer)
            )
        taken, tokens = taken + 1, tokens + len(question.answer)
    if given:
        more = "; more --minutes would use more" * (taken < given)
        _log.info("learning from %d of %d answers in --prompts%s", taken, given, more)
    return tokens, itertools.chain([question], questions)


def example_from_answer(prompt: Sequence[int], answer_tokens: Sequence[int]) -> Example:
    start, answer = len(prompt), torch.tensor(answer_tokens)
    padding = 0, LABEL_TOP_K - 1
    return Example(
        tokens=torch.cat([torch.tensor(prompt), answer]),
        prompt_length=torch.tensor(start),
        positions=torch.arange(len(answer)) + start - 1,
        choices=torch.nn.functional.pad(answer[:, None].int(), padding),
        chances=torch.nn.functional.pad(torch.ones(len(answer), 1), padding),
        taps=torch.zeros((0, 0), dtype=torch.bfloat16),
        finals=torch.zeros((0, 0), dtype=torch.bfloat16),
    )
