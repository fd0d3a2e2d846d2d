"""Runs a user's drafter, and trusts nothing that it does."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from forerun.backends.pass_result import PassResult
from forerun.drafter import Drafter, DraftRequest, Proposal
from forerun.speculation.draft import ROOT, Draft, Outcome, TokenSequence
from forerun.speculation.policy.calibration import (
    Calibrator,
    PendingEstimates,
    Reliability,
    log_odds,
)
from forerun.speculation.policy.controller import Controller, ProbeSchedule
from forerun.speculation.policy.selection import Selection
from forerun.speculation.proposers.base import Clock, Proposer
from forerun.utils.checks import check_integer, check_number

_MAX_PROPOSED_TOKENS = 256  # per proposal; any more are ignored
_DEFAULT_CHANCE = 0.6  # for a proposal that gives no chances
_MIN_STEP = 0.2  # of the moving averages of a call's profit and time
_TRIAL_CALLS = 2  # before the drafter can be paused

_log = logging.getLogger("forerun")

# Token, parent and chance.
_Node = tuple[int, int, float]


class PluginProposer(Proposer):
    """The proposer for a public `Drafter`. It checks proposals, and logs and ignores errors."""

    commits_every_round = True

    def __init__(self, drafter: Drafter, vocabulary: int, clock: Clock) -> None:
        self._reliability = Reliability()
        super().__init__(type(drafter).__name__, PendingEstimates(self._reliability))
        self._drafter = drafter
        self._vocabulary = vocabulary
        self._clock = clock
        self._told: dict[TokenSequence, int] = {}  # how many tokens the drafter has been told of
        self._warned = False
        # Features: constant, log-odds of the stated chance, whether it is below the first level.
        self._calibrator = Calibrator((0.0, 1.0, 0.0), (1.0, 0.3, 0.7))
        self._probes = ProbeSchedule()
        self._calls = 0
        self._profit = self._seconds = 0.0  # moving averages, per call
        self._total_seconds = 0.0

    @property
    def metered_seconds(self) -> float:
        return self._total_seconds

    def chain(self, drafts: Sequence[Draft]) -> None:
        for draft, nodes in zip(drafts, self._ask(drafts), strict=True):
            index, tip = -1, ROOT
            while draft.can_extend(tip) and (
                below := [i for i, (_, parent, _) in enumerate(nodes) if parent == index]
            ):
                index = max(below, key=lambda i: nodes[i][2])
                tip = draft.add(tip, nodes[index][0], self.name)

    def extend(self, drafts: Sequence[Draft], controller: Controller) -> None:
        if not self._should_ask(controller):
            return
        before = Selection(drafts, controller).plan.profit
        started = self._clock()
        proposals = self._ask(drafts)
        seconds = self._clock() - started
        self._total_seconds += seconds
        for draft, nodes in zip(drafts, proposals, strict=True):
            self._add(draft, nodes)
        profit = Selection(drafts, controller).plan.profit - before
        self._calls += 1
        weight = max(1 / self._calls, _MIN_STEP)
        self._profit += weight * (profit - self._profit)
        # A slow call may be a warm-up or a hiccup; a quick one shows the true cost.
        self._seconds = min(seconds, self._seconds + weight * (seconds - self._seconds))

    def commit(self, outcomes: Sequence[Outcome], result: PassResult) -> None:
        super().commit(outcomes, result)
        for sequence in (outcome.draft.sequence for outcome in outcomes):
            if (told := self._told.get(sequence)) is not None:
                self._told[sequence] = len(sequence.tokens)
                with self._guarded():
                    self._drafter.commit(sequence.id, sequence.tokens[told:])

    def release(self, sequence: TokenSequence) -> None:
        if self._told.pop(sequence, None):
            with self._guarded():
                self._drafter.finish(sequence.id)

    def _should_ask(self, controller: Controller) -> bool:
        # A drafter that is almost free is not worth pausing.
        price = controller.price * self._seconds - ProbeSchedule.TIME_SHARE / 2
        if self._calls < _TRIAL_CALLS or self._profit >= price:
            self._probes.pays()
            return True
        return self._probes.allows(controller.plain_seconds, self._seconds, 0)

    def _add(self, draft: Draft, nodes: Sequence[_Node]) -> None:
        placed = {-1: ROOT}
        for index, (token, parent, stated) in enumerate(nodes):
            if parent in placed and draft.can_extend(placed[parent]):
                features = (1, log_odds(stated), parent >= 0)
                chance = self.estimates.estimate(
                    draft, placed[parent], token, self._calibrator, features
                )
                chance *= self._reliability.level if parent < 0 else 1
                placed[index] = draft.add(placed[parent], token, self.name, chance)

    def _ask(self, drafts: Sequence[Draft]) -> list[list[_Node]]:
        requests = []
        for draft in drafts:
            sequence = draft.sequence
            self._told[sequence] = len(sequence.tokens)
            requests.append(
                DraftRequest(
                    id=sequence.id,
                    tokens=tuple(sequence.tokens),
                    prompt_length=sequence.prompt_length,
                    max_depth=draft.max_depth,
                )
            )
        proposals: list[list[_Node]] = [[] for _ in drafts]
        with self._guarded():
            answers = list(itertools.islice(self._drafter.propose(requests), len(drafts) + 1))
            if len(answers) != len(drafts):
                raise ValueError("propose must return a list with one answer for each request")
            for index, answer in enumerate(answers):
                with self._guarded():
                    proposals[index] = self._checked(answer)
        return proposals

    def _checked(self, answer: Any) -> list[_Node]:
        proposal = answer if isinstance(answer, Proposal) else Proposal(answer)
        tokens = list(itertools.islice(proposal.tokens, _MAX_PROPOSED_TOKENS))
        parents = range(-1, len(tokens) - 1) if proposal.parents is None else proposal.parents
        chances = [_DEFAULT_CHANCE] * len(tokens) if proposal.chances is None else proposal.chances
        return [
            (
                check_integer("a token", token, 0, self._vocabulary - 1),
                check_integer("a parent", parents[index], -1, index - 1),
                check_number("a chance", chances[index], 0, 1),
            )
            for index, token in enumerate(tokens)
        ]

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            level = logging.DEBUG if self._warned else logging.WARNING
            _log.log(
                level, "the drafter %s failed, and is ignored when it does: %r", self.name, error
            )
            self._warned = True
