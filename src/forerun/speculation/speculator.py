"""Fills each round's drafts from the proposers, and reports the outcomes back to them."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from forerun.backends.pass_result import PassResult
from forerun.speculation.draft import ROOT, Draft, Outcome, TokenSequence
from forerun.speculation.policy.acceptance_monitor import AcceptanceMonitor
from forerun.speculation.policy.controller import Controller
from forerun.speculation.policy.overhead import OverheadBudget
from forerun.speculation.policy.selection import Selection
from forerun.speculation.proposers.base import Clock, Proposer

# Per request. Beyond this, rows cost full price on any CPU, and one wrong guess wastes many.
_MAX_DRAFT_TOKENS = 31


class BatchLoad(NamedTuple):
    """The size of the coming pass, before any draft tokens are added."""

    requests: int  # including those still in prefill, since they are about to decode
    rows: int
    kv_tokens: int


class Speculator:
    """An engine's proposers and their controller. With no proposers, drafts stay empty.

    The controller sizes each draft, unless the speculator or the sequence has a fixed draft length.
    Proposers are ordered cheapest first, so that costly ones see what is already drafted. A
    fixed-length chain comes from the last proposer that can offer one.
    """

    def __init__(
        self,
        proposers: Sequence[Proposer],
        controller: Controller,
        length: int | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.proposers = proposers
        self.controller = controller
        self.length = length
        self.clock = clock
        self._budget = OverheadBudget()
        self._skipped: set[Draft] = set()  # drafts that the overhead budget left empty this round
        self._round_seconds = 0.0  # of a plain round, or 0 if this round is outside the budget

    def max_draft_tokens(self, sequence: TokenSequence) -> int:
        if not self.proposers:
            return 0
        length = self._length(sequence)
        return _MAX_DRAFT_TOKENS if length is None else length

    def fill(self, drafts: Sequence[Draft], load: BatchLoad) -> None:
        """Has the proposers add tokens to the drafts, and selects the nodes to verify."""
        requests, rows, kv_tokens = load
        for proposer in self.proposers:
            proposer.estimates.clear()
        open_drafts = [draft for draft in drafts if draft.can_extend(ROOT)]
        fixed = [draft for draft in open_drafts if self._length(draft.sequence) is not None]
        for proposer in reversed(self.proposers):
            if empty := [draft for draft in fixed if len(draft.tokens) == 1]:
                proposer.chain(empty)
        for draft in fixed:
            draft.select(range(1, len(draft.tokens)))
            rows += len(draft.rows) - 1
        self._skipped.clear()
        self._round_seconds = 0.0
        if adaptive := [draft for draft in open_drafts if self._length(draft.sequence) is None]:
            max_requests = self._budget.begin_round()
            adaptive, self._skipped = adaptive[:max_requests], set(adaptive[max_requests:])
        if adaptive:
            max_guesses = sum(draft.max_selected for draft in adaptive)
            self.controller.begin(requests, rows, kv_tokens, max_guesses)
            self._round_seconds = self.controller.plain_seconds
            self._fill_by_profit(adaptive)

    def commit(self, outcomes: Sequence[Outcome], result: PassResult) -> None:
        started = self._unmetered_clock()
        offered = [outcome for outcome in outcomes if outcome.draft not in self._skipped]
        for proposer in self.proposers:
            if reported := outcomes if proposer.commits_every_round else offered:
                proposer.commit(reported, result)
        if self._round_seconds:
            self._budget.record((started - self._unmetered_clock()) / self._round_seconds)

    def release(self, sequence: TokenSequence) -> None:
        self._budget.end_request()
        for proposer in self.proposers:
            proposer.release(sequence)

    def close(self) -> None:
        for proposer in self.proposers:
            proposer.close()

    def monitors(self) -> dict[str, AcceptanceMonitor]:
        return {proposer.name: proposer.monitor for proposer in self.proposers if proposer.monitor}

    def _length(self, sequence: TokenSequence) -> int | None:
        return self.length if sequence.draft_tokens is None else sequence.draft_tokens

    def _fill_by_profit(self, drafts: Sequence[Draft]) -> None:
        controller, started, unmetered = self.controller, self.clock(), self._unmetered_clock()
        for proposer in () if controller.saturated else self.proposers:
            proposer.extend(drafts, controller)
        selection = Selection(drafts, controller)
        for draft, nodes in selection.chosen.items():
            draft.select(nodes)
        controller.end(selection.chosen_values(), self.clock() - started)
        saved = selection.plan.profit / controller.price - (self._unmetered_clock() - unmetered)
        self._budget.record(saved / controller.plain_seconds)

    def _unmetered_clock(self) -> float:
        """A clock that stops during work which the proposers price themselves."""
        return self.clock() - sum(proposer.metered_seconds for proposer in self.proposers)
