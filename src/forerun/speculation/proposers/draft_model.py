"""Grows drafts with a small model: which nodes to read next, and what to make of its logits."""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from forerun.backends.pass_result import ByRow, Draw, Lottery, PassResult, Ranking, Scorer, softmax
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
    SMALLEST_WINDOW,
    prefill_seconds,
    prime,
    prime_for_probe,
)
from forerun.speculation.policy.selection import Selection
from forerun.speculation.proposers.base import Proposer
from forerun.speculation.runners.draft_runner import DraftRunner, each_node

# Confidence is the softmax over this many of the best scores, and the first few become guesses.
# Where twenty rows are free, a fifth guess still gains nothing.
_RANKED, _GUESSES = 8, 4
_MOST_NODES_READ = 64
# Rows that need logits cost more than those of a prompt; a pass of this many shows how much.
_SEVERAL = 8
_TIMINGS = 15


def _calibrator(constant: float, slope: float) -> Calibrator:
    """Constant, log-odds of the confidence, guessed before, log-odds of that, rivals' chance."""
    return Calibrator((constant, slope, 1.1, 0.3, -0.3), (0.4, 0.15, 0.4, 0.15, 0.5))


def _best_chance(draft: Draft, node: int) -> float:
    return max(draft.chances_below(node).values(), default=0)


_CATCH_UP_CHUNKS = 4  # in a round, for all the requests that fix their own length


class _Guesses(NamedTuple):
    """By the rows of a draft pass: a draw where rejection sampling needs one, or else a ranking."""

    ranking: ByRow[Ranking]
    draw: ByRow[Draw]


class DraftModelProposer(Proposer):
    """The proposer for anything that gives logits: a draft model, a head, or the target at q4.

    With `draws`, a sampled request gets one chain that is drawn, as rejection sampling needs.
    """

    def __init__(
        self, name: str, runner: DraftRunner, draws: bool, trained_acceptance: float | None = None
    ) -> None:
        self._reliability = Reliability()
        super().__init__(name, PendingEstimates(self._reliability))
        self.runner = runner
        self.monitor: AcceptanceMonitor = AcceptanceMonitor(trained_acceptance)
        self._favourites: dict[TokenSequence, Ranking] = {}  # after the root, this round
        # Choosing and ranking a node, outside its pass. For a head, that is a third of the cost.
        self._node_seconds = deque([0.0], maxlen=_TIMINGS)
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
                with contextlib.suppress(GenerationError):  # it must not end the request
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
            if prime(self.runner, self._own(draft), controller, profit)
        ]
        if primed:
            self._probes.pays()
            ready = [d for d in primed if self.runner.begin(self._own(d), _MOST_NODES_READ)]
            self._grow(ready, drafts, controller)
        elif undrawn:
            self._probe(undrawn[0], controller)

    def commit(self, outcomes: Sequence[Outcome], result: PassResult) -> None:
        super().commit(outcomes, result)
        favourites = {}
        for draft, root, successors in outcomes:
            self.runner.commit(draft.sequence, successors)
            if draft.sequence in self._favourites:
                favourites[root] = self._favourites.pop(draft.sequence)
        for ours, theirs in zip(favourites.values(), result.top_k([*favourites], 1), strict=True):
            self.monitor.note(bool(ours and theirs) and ours[0][0] == theirs[0][0])

    def release(self, sequence: TokenSequence) -> None:
        self.runner.release(sequence)
        self._favourites.pop(sequence, None)

    def close(self) -> None:
        self.runner.close()

    def _own(self, draft: Draft) -> Draft:
        """The draft that the runner works on."""
        return draft

    def _can_read(self, draft: Draft, node: int) -> bool:
        return self.runner.can_read(draft, node)

    def _has_read(self, draft: Draft, node: int) -> bool:
        return self.runner.has_read(draft, node)

    def _values(self, draft: Draft, values: Sequence[float]) -> Sequence[float]:
        """For each node, the chance that the guesses from reading it are reached."""
        return values

    def _caught_up(self, drafts: Sequence[Draft]) -> Iterator[Draft]:
        """A request that fixes its own length may not hold up the others with a long prompt."""
        runner, chunks = self.runner, _CATCH_UP_CHUNKS
        for draft in drafts:
            sequence, size = self._own(draft).sequence, runner.backend.chunk_tokens
            if sequence.draft_tokens is not None:
                runner.meet(sequence)
                while chunks and runner.backlog(sequence) > size:
                    runner.read_ahead(sequence)
                    chunks -= 1
                if runner.backlog(sequence) > size + draft.max_depth:
                    continue
            yield draft

    def _read(self, wanted: Mapping[Draft, Sequence[int]], count: int) -> _Guesses:
        roots: dict[int, TokenSequence] = {}
        ranked: dict[int, Scorer] = {}
        drawn: dict[int, Lottery] = {}
        with self.runner.reading(wanted) as result:
            for row, (draft, node) in enumerate(each_node(wanted)):
                if node == ROOT:
                    roots[row] = draft.sequence
                if self._is_drawn(draft):
                    drawn[row] = draft.lottery(node)
                else:
                    ranked[row] = draft.scorer(node)
            guesses = _Guesses(result.rank(ranked, count), result.draw(drawn))
        self._favourites.update(zip(roots.values(), result.top_k([*roots], 1), strict=True))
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
        own = self._own(draft)
        resuming = prefill_seconds(
            self.runner.costs, min(self.runner.backlog(own.sequence), SMALLEST_WINDOW)
        )
        step_seconds = self._step_seconds([draft], 1)
        if self._probes.allows(controller.plain_seconds, step_seconds, resuming):
            prime_for_probe(self.runner, own.sequence)
            if self.runner.begin(own, _MOST_NODES_READ):
                self._step({draft: [ROOT]})

    def _is_drawn(self, draft: Draft) -> bool:
        return self._draws and not draft.sequence.sampler.greedy

    def _step_seconds(self, drafts: Sequence[Draft], rows: int) -> float:
        kv_tokens = sum(self.runner.visible(self._own(draft).sequence) for draft in drafts)
        return self.runner.costs.seconds(rows, kv_tokens) + rows * median(self._node_seconds)

    def _worth_reading(
        self, ready: Sequence[Draft], drafts: Sequence[Draft], controller: Controller
    ) -> dict[Draft, list[int]]:
        """The nodes of the next pass, or none if it would cost more than it is likely to bring."""
        selection = Selection(drafts, controller)
        row_price = controller.price * self.runner.costs.seconds(_SEVERAL) / _SEVERAL
        wanted, total = {}, 0.0
        for draft in ready:
            gains = self._gains(draft, selection, controller)
            sequence = self._own(draft).sequence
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
        if drawn:  # whatever is drawn gets a row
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
        """Where there is a guess already, the model confirms it or else offers its own."""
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
        guesses = self._read(wanted, _RANKED)
        for row, (draft, node) in enumerate(each_node(wanted)):
            try:
                if self._is_drawn(draft):
                    self._draw_below(draft, node, guesses.draw(row))
                else:
                    confidences, earlier = softmax(guesses.ranking(row)), draft.chances_below(node)
                    self._estimator.note(self._guess_below(draft, node, confidences, earlier))
            except GenerationError:  # its logits are not finite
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
        """Adds the model's best guesses, which come first, and returns their chances.

        It also gives a second opinion on the `earlier` guesses of other drafters.
        """
        sampler, reliability = draft.sequence.sampler, self._reliability.level
        own = list(confidences)[:_GUESSES]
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
        for token, chance in chances.items():
            child, before = draft.add(node, token, self.name), earlier.get(token, 0)
            draft.chances[child] = reliability * chance * scale + (1 - reliability) * before
        return [chances[token] * scale for token in own]
