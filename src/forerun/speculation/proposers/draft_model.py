"""Grows drafts with a small model: which nodes to read next, and what to make of its logits."""

import contextlib
import math
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import median

from forerun.errors import GenerationError
from forerun.speculation.draft import ROOT, Draft, TokenSequence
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
from forerun.speculation.proposers.base import Checked, Proposer
from forerun.speculation.runners.draft_runner import DraftRunner, each_node
from forerun.utils.arrays import Logits

# Confidence is the softmax over this many of the best scores, and the first few become guesses.
_RANKED, _GUESSES = 8, 3
_MOST_NODES_READ = 64
# Rows that need logits cost more than those of a prompt; a pass of this many shows how much.
_SEVERAL = 8
_TIMINGS = 15


def _calibrator(constant: float, slope: float) -> Calibrator:
    """Constant, log-odds of the confidence, guessed before, log-odds of that, rivals' chance."""
    return Calibrator((constant, slope, 1.1, 0.3, -0.3), (0.4, 0.15, 0.4, 0.15, 0.5))


def _best_chance(draft: Draft, node: int) -> float:
    return max((draft.chances[child] for child in draft.children[node].values()), default=0)


class DraftModelProposer(Proposer):
    """With `draws`, a sampled request gets one chain that is drawn, as rejection sampling needs."""

    def __init__(
        self, name: str, model: DraftRunner, draws: bool, trained_acceptance: float | None = None
    ) -> None:
        self._reliability = Reliability()
        super().__init__(name, PendingEstimates(self._reliability))
        self.model = model
        self.monitor: AcceptanceMonitor = AcceptanceMonitor(trained_acceptance)
        self._favourites: dict[TokenSequence, int] = {}  # after the root, this round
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

    def chain(self, drafts: Sequence[Draft]) -> None:
        tips = {draft: ROOT for draft in drafts if self.model.begin(draft, draft.max_depth)}
        while tips := {
            d: n for d, n in tips.items() if d.can_extend(n) and self.model.room(d.sequence)
        }:
            rows = self._read({draft: [tip] for draft, tip in tips.items()})
            for (draft, tip), logits in zip(list(tips.items()), rows, strict=True):
                del tips[draft]
                with contextlib.suppress(GenerationError):  # it must not end the request
                    tips[draft] = draft.add(tip, self._first_choice(draft, tip, logits), self.name)

    def extend(self, drafts: Sequence[Draft], controller: Controller) -> None:
        step_seconds = self._step_seconds(drafts, len(drafts))
        [gain] = self._estimator.gains(
            [self._reliability.level], controller.row_price(len(drafts) // 2)
        )
        profit = gain - controller.price * step_seconds / len(drafts)
        undrawn = [draft for draft in drafts if not draft.drawn]
        primed = [d for d in undrawn if profit > 0 and prime(self.model, d, controller, profit)]
        if primed:
            self._probes.pays()
            ready = [draft for draft in primed if self.model.begin(draft, _MOST_NODES_READ)]
            self._grow(ready, drafts, controller)
        elif undrawn:
            self._probe(undrawn[0], controller)

    def commit(self, draft: Draft, successors: Mapping[int, int], checked: Checked) -> None:
        super().commit(draft, successors, checked)
        self.model.commit(draft.sequence, successors)
        if (favourite := self._favourites.pop(draft.sequence, None)) is not None:
            self.monitor.note(favourite == int(checked(ROOT).argmax()))

    def release(self, sequence: TokenSequence) -> None:
        self.model.release(sequence)
        self._favourites.pop(sequence, None)

    def _read(self, wanted: Mapping[Draft, Sequence[int]]) -> list[Logits]:
        rows = self.model.read(wanted)
        for (draft, node), logits in zip(each_node(wanted), rows, strict=True):
            if node == ROOT:
                self._favourites[draft.sequence] = int(logits.argmax())
        return rows

    def _grow(
        self, ready: Sequence[Draft], drafts: Sequence[Draft], controller: Controller
    ) -> None:
        model, nodes = self.model, 0
        started = model.clock() - model.pass_seconds
        while wanted := self._worth_reading(ready, drafts, controller):
            self._step(wanted)
            nodes += sum(map(len, wanted.values()))
        if nodes:
            seconds = (model.clock() - model.pass_seconds - started) / nodes
            self._node_seconds.append(seconds)

    def _probe(self, draft: Draft, controller: Controller) -> None:
        resuming = prefill_seconds(
            self.model.costs, min(self.model.backlog(draft.sequence), SMALLEST_WINDOW)
        )
        step_seconds = self._step_seconds([draft], 1)
        if self._probes.allows(controller.plain_seconds, step_seconds, resuming):
            prime_for_probe(self.model, draft.sequence)
            if self.model.begin(draft, _MOST_NODES_READ):
                self._step({draft: [ROOT]})

    def _is_drawn(self, draft: Draft) -> bool:
        return self._draws and not draft.sequence.sampler.greedy

    def _step_seconds(self, drafts: Sequence[Draft], rows: int) -> float:
        kv_tokens = sum(self.model.visible(draft.sequence) for draft in drafts)
        return self.model.costs.seconds(rows, kv_tokens) + rows * median(self._node_seconds)

    def _worth_reading(
        self, ready: Sequence[Draft], drafts: Sequence[Draft], controller: Controller
    ) -> dict[Draft, list[int]]:
        """The nodes of the next pass, or none if it would cost more than it is likely to bring."""
        selection = Selection(drafts, controller)
        row_price = controller.price * self.model.costs.seconds(_SEVERAL) / _SEVERAL
        wanted, total = {}, 0.0
        for draft in ready:
            gains = self._gains(draft, selection, controller)
            nodes: set[int] = set()
            for node in sorted(gains, key=gains.__getitem__, reverse=True):
                unread = self._unread_ancestry(draft, node) - nodes
                affordable = gains[node] > row_price * len(unread) * bool(nodes)
                if affordable and len(nodes | unread) <= self.model.room(draft.sequence):
                    nodes |= unread
            if nodes:
                wanted[draft] = sorted(nodes)
                total += sum(gains.get(node, 0) for node in nodes)
            if ROOT in nodes:
                # Catching up is a cost only while another drafter could carry on without it.
                behind = (self.model.backlog(draft.sequence) - 1) * _best_chance(draft, ROOT) ** 4
                total -= controller.price * prefill_seconds(self.model.costs, behind)
        rows = sum(map(len, wanted.values()))
        pays = rows and total > controller.price * self._step_seconds(list(wanted), rows)
        return wanted if pays else {}

    def _gains(
        self, draft: Draft, selection: Selection, controller: Controller
    ) -> dict[int, float]:
        """The expected profit from reading each node that might be worth it."""
        values, threshold = selection.values[draft], selection.plan.threshold
        drawn = self._is_drawn(draft)
        nodes = [
            node
            for node in ([ROOT, *draft.drawn_nodes()][-1:] if drawn else range(len(values)))
            if values[node] > threshold
            and draft.can_extend(node)
            and self.model.can_read(draft, node)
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
        while node >= ROOT and not self.model.has_read(draft, node):
            nodes.add(node)
            node = draft.parents[node]
        return nodes

    def _step(self, wanted: Mapping[Draft, Sequence[int]]) -> None:
        for (draft, node), logits in zip(each_node(wanted), self._read(wanted), strict=True):
            try:
                (self._draw_below if self._is_drawn(draft) else self._rank_below)(
                    draft, node, logits
                )
            except GenerationError:  # its logits are not finite
                self._estimator.note([])

    def _first_choice(self, draft: Draft, node: int, logits: Logits) -> int:
        sampler, path = draft.sequence.sampler, draft.path(node)
        if not self._is_drawn(draft):
            return sampler.rank(logits, 1, path)[0][0]
        q = sampler.distribution(logits, path)
        draft.drawn[node] = sampler.draw(q), q
        return draft.drawn[node][0]

    def _draw_below(self, draft: Draft, node: int, logits: Logits) -> None:
        token = self._first_choice(draft, node, logits)
        features = (1, log_odds(draft.drawn[node][1][token]))
        chance = self.estimates.estimate(draft, node, token, self._drawn_calibrator, features)
        self._estimator.note([chance])
        draft.add(node, token, self.name, chance * self._reliability.level)

    def _rank_below(self, draft: Draft, node: int, logits: Logits) -> None:
        """Adds the model's best guesses, and gives a second opinion on those already there."""
        sampler, reliability = draft.sequence.sampler, self._reliability.level
        ranked = sampler.rank(logits, _RANKED, draft.path(node))
        weights = {token: math.exp(score - ranked[0][1]) for token, score in ranked}
        total = sum(weights.values())
        own = [token for token, _ in ranked[:_GUESSES]]
        earlier = {token: draft.chances[child] for token, child in draft.children[node].items()}
        calibrator = self.greedy_calibrator if sampler.greedy else self.sampled_calibrator
        chances = {}
        for token in dict.fromkeys([*own, *earlier]):
            before = earlier.get(token, 0)
            features = (
                1,
                log_odds(weights.get(token, 0) / total),
                token in earlier,
                log_odds(before) if token in earlier else 0,
                sum(earlier.values()) - before,
            )
            chances[token] = self.estimates.estimate(
                draft, node, token, calibrator, features, own=token in own
            )
        scale = 1 / max(sum(chances.values()), 1)
        self._estimator.note([chances[token] * scale for token in own])
        for token, chance in chances.items():
            child = draft.add(node, token, self.name)
            draft.chances[child] = reliability * chance * scale + (1 - reliability) * earlier.get(
                token, 0
            )
