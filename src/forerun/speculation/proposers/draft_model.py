"""Grows drafts with a small model: chooses the nodes to read, and turns its logits into guesses."""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from forerun.backends.pass_result import (
    ByRow,
    Draw,
    PassResult,
    Ranking,
    RowSampler,
    Scorer,
    softmax,
)
from forerun.errors import GenerationError
from forerun.speculation.draft import ROOT, Draft, Outcome, TokenSequence
from forerun.speculation.policy.acceptance_monitor import AcceptanceMonitor
from forerun.speculation.policy.calibration import (
    Calibrator,
    PendingEstimates,
    Reliability,
    log_odds,
)
from forerun.speculation.policy.controller import Controller, GainEstimator, ProbeSchedule
from forerun.speculation.policy.priming import (
    MIN_WINDOW_TOKENS,
    prefill_seconds,
    prime,
    prime_for_probe,
)
from forerun.speculation.policy.selection import Selection
from forerun.speculation.proposers.base import Proposer
from forerun.speculation.runners.draft_runner import DraftRunner, each_node

_TOP_K = 8  # confidence is the softmax over this many of the best scores
_GUESSES_PER_NODE = 4  # even where twenty rows are free, a fifth guess gains nothing
_MAX_NODES_READ = 64  # per draft and round
# Rows that need logits cost more than a prompt's, so their price comes from a pass of this many.
# Other prices gained nothing (Zen 4).
_PRICING_ROWS = 8
_RECENT_TIMINGS = 15  # a node's host time is the median of this many
_MAX_CATCH_UP_CHUNKS = 4  # of prefill per round, shared by all requests with their own draft length


def _calibrator(constant: float, slope: float) -> Calibrator:
    """A calibrator for a model's ranked guesses.

    Features: constant, log-odds of the confidence, whether another drafter made the same guess,
    log-odds of that drafter's chance, total chance of rival guesses.
    """
    return Calibrator((constant, slope, 1.1, 0.3, -0.3), (0.4, 0.15, 0.4, 0.15, 0.5))


def _best_chance(draft: Draft, node: int) -> float:
    return max(draft.chances_below(node).values(), default=0)


class _Guesses(NamedTuple):
    """A draft pass's output by row: a draw if rejection sampling needs one, or else a ranking."""

    ranking: ByRow[Ranking]
    draw: ByRow[Draw]


class DraftModelProposer(Proposer):
    """The proposer for anything that gives logits: a draft model, draft head or the target at q4.

    With `draws`, a sampled request gets a single chain of drawn tokens, as rejection sampling
    needs.
    """

    def __init__(
        self, name: str, runner: DraftRunner, draws: bool, trained_acceptance: float | None = None
    ) -> None:
        self._reliability = Reliability()
        super().__init__(name, PendingEstimates(self._reliability))
        self.runner = runner
        self.monitor: AcceptanceMonitor = AcceptanceMonitor(trained_acceptance)
        self._top_choices: dict[TokenSequence, Ranking] = {}  # after the root, this round
        # Host time to choose and rank a node. For a draft head, that is a third of the cost.
        self._node_seconds = deque([0.0], maxlen=_RECENT_TIMINGS)
        self._draws = draws
        self._estimator = GainEstimator()
        self._probes = ProbeSchedule()
        self.greedy_calibrator, self.sampled_calibrator = (
            _calibrator(-0.3, 0.95),
            _calibrator(-0.6, 0.7),
        )
        self._drawn_calibrator = Calibrator((1.3, 0.4), (0.6, 0.2))

    @property
    def metered_seconds(self) -> float:
        return self.runner.pass_seconds

    def chain(self, drafts: Sequence[Draft]) -> None:
        tips = {
            draft: ROOT
            for draft in self._caught_up(drafts)
            if self.runner.begin(draft, draft.max_depth)
        }
        while tips := {
            d: n for d, n in tips.items() if d.can_extend(n) and self.runner.room(d.sequence)
        }:
            guesses = self._read({draft: [tip] for draft, tip in tips.items()}, 1)
            for row, (draft, tip) in enumerate(list(tips.items())):
                del tips[draft]
                with contextlib.suppress(GenerationError):  # a drafter must not fail the request
                    if self._is_drawn(draft):
                        token, _, _ = draft.drawn[tip] = guesses.draw(row)
                    else:
                        [(token, _)] = guesses.ranking(row)
                    tips[draft] = draft.add(tip, token, self.name)

    def extend(self, drafts: Sequence[Draft], controller: Controller) -> None:
        step_seconds = self._step_seconds(drafts, len(drafts))
        [gain] = self._estimator.gains(
            [self._reliability.level], controller.row_price(len(drafts) // 2)
        )
        profit = gain - controller.price * step_seconds / len(drafts)
        undrawn = [draft for draft in drafts if not draft.drawn]
        primed = [
            draft
            for draft in (undrawn if profit > 0 else ())
            if prime(self.runner, self._runner_draft(draft), controller, profit)
        ]
        if primed:
            self._probes.pays()
            ready = [d for d in primed if self.runner.begin(self._runner_draft(d), _MAX_NODES_READ)]
            self._grow(ready, drafts, controller)
        elif undrawn:
            self._probe(undrawn[0], controller)

    def commit(self, outcomes: Sequence[Outcome], result: PassResult) -> None:
        super().commit(outcomes, result)
        top_choices = {}
        for draft, root, successors in outcomes:
            self.runner.commit(draft.sequence, successors)
            if draft.sequence in self._top_choices:
                top_choices[root] = self._top_choices.pop(draft.sequence)
        for ours, theirs in zip(top_choices.values(), result.top_k([*top_choices], 1), strict=True):
            self.monitor.note(bool(ours and theirs) and ours[0][0] == theirs[0][0])

    def release(self, sequence: TokenSequence) -> None:
        self.runner.release(sequence)
        self._top_choices.pop(sequence, None)

    def close(self) -> None:
        self.runner.close()

    def _runner_draft(self, draft: Draft) -> Draft:
        """The draft that the runner works on: this one, unless the tokenizers differ."""
        return draft

    def _can_read(self, draft: Draft, node: int) -> bool:
        return self.runner.can_read(draft, node)

    def _has_read(self, draft: Draft, node: int) -> bool:
        return self.runner.has_read(draft, node)

    def _values(self, draft: Draft, values: Sequence[float]) -> Sequence[float]:
        """For each node, the chance that the guesses from reading it are reached."""
        return values

    def _caught_up(self, drafts: Sequence[Draft]) -> Iterator[Draft]:
        """Yields the drafts whose backlog is short enough to read in this round.

        A request with its own draft length prefills a few chunks per round, so that its long prompt
        does not hold up the others.
        """
        runner, chunks = self.runner, _MAX_CATCH_UP_CHUNKS
        for draft in drafts:
            sequence, size = self._runner_draft(draft).sequence, runner.backend.chunk_tokens
            if sequence.draft_tokens is not None:
                runner.track(sequence)
                while chunks and runner.backlog(sequence) > size:
                    runner.prefill_chunk(sequence)
                    chunks -= 1
                if runner.backlog(sequence) > size + draft.max_depth:
                    continue
            yield draft

    def _read(self, wanted: Mapping[Draft, Sequence[int]], count: int) -> _Guesses:
        """Runs one draft pass, and draws a token or ranks the best `count` after each node."""
        roots: dict[int, TokenSequence] = {}
        ranked: dict[int, Scorer] = {}
        drawn: dict[int, RowSampler] = {}
        with self.runner.reading(wanted) as result:
            for row, (draft, node) in enumerate(each_node(wanted)):
                if node == ROOT:
                    roots[row] = draft.sequence
                if self._is_drawn(draft):
                    drawn[row] = draft.row_sampler(node)
                else:
                    ranked[row] = draft.scorer(node)
            guesses = _Guesses(result.rank(ranked, count), result.draw(drawn))
        self._top_choices.update(zip(roots.values(), result.top_k([*roots], 1), strict=True))
        return guesses

    def _grow(
        self, ready: Sequence[Draft], drafts: Sequence[Draft], controller: Controller
    ) -> None:
        runner, nodes = self.runner, 0
        started = runner.clock() - runner.pass_seconds
        while wanted := self._worth_reading(ready, drafts, controller):
            self._step(wanted)
            nodes += sum(map(len, wanted.values()))
        if nodes:
            seconds = (runner.clock() - runner.pass_seconds - started) / nodes
            self._node_seconds.append(seconds)

    def _probe(self, draft: Draft, controller: Controller) -> None:
        """Reads the root although that does not pay, if a probe is due."""
        runner_draft = self._runner_draft(draft)
        resume_seconds = prefill_seconds(
            self.runner.costs, min(self.runner.backlog(runner_draft.sequence), MIN_WINDOW_TOKENS)
        )
        step_seconds = self._step_seconds([draft], 1)
        if self._probes.allows(controller.plain_seconds, step_seconds, resume_seconds):
            prime_for_probe(self.runner, runner_draft.sequence)
            if self.runner.begin(runner_draft, _MAX_NODES_READ):
                self._step({draft: [ROOT]})

    def _is_drawn(self, draft: Draft) -> bool:
        return self._draws and not draft.sequence.sampler.greedy

    def _step_seconds(self, drafts: Sequence[Draft], rows: int) -> float:
        kv_tokens = sum(self.runner.visible(self._runner_draft(draft).sequence) for draft in drafts)
        return self.runner.costs.seconds(rows, kv_tokens) + rows * median(self._node_seconds)

    def _worth_reading(
        self, ready: Sequence[Draft], drafts: Sequence[Draft], controller: Controller
    ) -> dict[Draft, list[int]]:
        """The nodes of the next pass, or none if it would cost more than it is likely to gain."""
        selection = Selection(drafts, controller)
        row_price = controller.price * self.runner.costs.seconds(_PRICING_ROWS) / _PRICING_ROWS
        wanted, total = {}, 0.0
        for draft in ready:
            gains = self._gains(draft, selection, controller)
            sequence = self._runner_draft(draft).sequence
            nodes: set[int] = set()
            for node in sorted(gains, key=gains.__getitem__, reverse=True):
                unread = self._unread_ancestry(draft, node) - nodes
                affordable = gains[node] > row_price * len(unread) * bool(nodes)
                if affordable and len(nodes | unread) <= self.runner.room(sequence):
                    nodes |= unread
            if nodes:
                wanted[draft] = sorted(nodes)
                total += sum(gains.get(node, 0) for node in nodes)
            if ROOT in nodes:
                # Catching up is a cost only while another drafter could carry on without it.
                behind = (self.runner.backlog(sequence) - 1) * _best_chance(draft, ROOT) ** 4
                total -= controller.price * prefill_seconds(self.runner.costs, behind)
        rows = sum(map(len, wanted.values()))
        pays = rows and total > controller.price * self._step_seconds(list(wanted), rows)
        return wanted if pays else {}

    def _gains(
        self, draft: Draft, selection: Selection, controller: Controller
    ) -> dict[int, float]:
        """The expected profit from reading each node that might be worth it."""
        values, threshold = self._values(draft, selection.values[draft]), selection.plan.threshold
        drawn = self._is_drawn(draft)
        nodes = [
            node
            for node in ([ROOT, *draft.drawn_nodes()][-1:] if drawn else range(len(values)))
            if values[node] > threshold and draft.can_extend(node) and self._can_read(draft, node)
        ]
        reach = [values[node] * self._reliability.level for node in nodes]
        if drawn:  # a drawn token always gets a row
            price = controller.row_price(selection.forced)
            gains = [value * self._estimator.first_choice - price for value in reach]
        else:
            gains = self._estimator.gains(reach, threshold)
        return {
            node: self._net_gain(draft, node, values[node], gain, threshold)
            for node, gain in zip(nodes, gains, strict=True)
        }

    def _net_gain(
        self, draft: Draft, node: int, value: float, gain: float, threshold: float
    ) -> float:
        """The gain from reading a node, given that the model may only confirm an existing guess."""
        chance = _best_chance(draft, node)
        sharpened = chance * (value - threshold) - max(value * chance - threshold, 0)
        return (1 - chance) * gain + self._reliability.level * sharpened

    def _unread_ancestry(self, draft: Draft, node: int) -> set[int]:
        nodes = set()
        while node >= ROOT and not self._has_read(draft, node):
            nodes.add(node)
            node = draft.parents[node]
        return nodes

    def _step(self, wanted: Mapping[Draft, Sequence[int]]) -> None:
        guesses = self._read(wanted, _TOP_K)
        for row, (draft, node) in enumerate(each_node(wanted)):
            try:
                if self._is_drawn(draft):
                    self._draw_below(draft, node, guesses.draw(row))
                else:
                    confidences, earlier = softmax(guesses.ranking(row)), draft.chances_below(node)
                    self._estimator.note(self._guess_below(draft, node, confidences, earlier))
            except GenerationError:  # the drafter's logits are not finite
                self._estimator.note([])

    def _draw_below(self, draft: Draft, node: int, draw: Draw) -> None:
        token, _, _ = draft.drawn[node] = draw
        features = (1, log_odds(draw.chance))
        chance = self.estimates.estimate(draft, node, token, self._drawn_calibrator, features)
        self._estimator.note([chance])
        draft.add(node, token, self.name, chance * self._reliability.level)

    def _guess_below(
        self,
        draft: Draft,
        node: int,
        confidences: Mapping[int, float],
        earlier: Mapping[int, float],
    ) -> list[float]:
        """Adds the model's best guesses below a node, and returns their chances.

        `confidences` is ordered best first. The model also revises the chances of the `earlier`
        guesses of other drafters.
        """
        sampler, reliability = draft.sequence.sampler, self._reliability.level
        own = list(confidences)[:_GUESSES_PER_NODE]
        calibrator = self.greedy_calibrator if sampler.greedy else self.sampled_calibrator
        chances = {}
        for token in dict.fromkeys([*own, *draft.children[node]]):
            before = earlier.get(token, 0)
            features = (
                1,
                log_odds(confidences.get(token, 0)),
                token in earlier,
                log_odds(before) if token in earlier else 0,
                sum(earlier.values()) - before,
            )
            chances[token] = self.estimates.estimate(
                draft, node, token, calibrator, features, own=token in own
            )
        scale = 1 / max(sum(chances.values()), 1)
        # This may lower a looked-up guess's chance. Forbidding a draft head to do so took more
        # rows, and was no faster (Zen 3).
        for token, chance in chances.items():
            child, before = draft.add(node, token, self.name), earlier.get(token, 0)
            draft.chances[child] = reliability * chance * scale + (1 - reliability) * before
        return [chances[token] * scale for token in own]
