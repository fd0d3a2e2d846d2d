"""Grows drafts from a block drafter's one pass, and decides when that pass pays."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from forerun.backends.pass_result import PassResult, Ranking
from forerun.errors import GenerationError
from forerun.speculation.draft import ROOT, Draft, Outcome, TokenSequence
from forerun.speculation.policy.acceptance_monitor import AcceptanceMonitor
from forerun.speculation.policy.block_gains import GUESSES, BlockGains
from forerun.speculation.policy.calibration import (
    Calibrator,
    PendingEstimates,
    Reliability,
    log_odds,
)
from forerun.speculation.policy.controller import Controller, ProbeSchedule
from forerun.speculation.policy.priming import (
    SMALLEST_WINDOW,
    prefill_seconds,
    prime,
    prime_for_probe,
)
from forerun.speculation.policy.selection import Selection
from forerun.speculation.proposers.base import NEGLIGIBLE, Proposer
from forerun.speculation.runners.block_runner import BlockRunner, Blocks
from forerun.speculation.runners.draft_runner import each_node

_RANKED = 8  # a guess's share is the softmax over so many of the best scores
_WIDTH = 3  # nodes of one depth that get guesses below them
_SUREST_LOG_ODDS = 6.0
_TIMINGS = 15
_CATCH_UP_CHUNKS = 16  # in a round, for all the requests that fix their own length
# Below this reliability, a probe that was right is followed by another at once.
_PROVEN = 0.9
# And it guesses only so deep: a whole block of wrong rows would cost a short answer 3%.
_DEPTH_IN_DOUBT = 8


def _calibrator(greedy: bool, first: bool, has_confidence: bool) -> Calibrator:
    """Constant, log-odds of the share, confidence head's log-odds, below the root, below another
    guess than its first choice, chance from other drafters, chance of their rival guesses.
    """
    constant, slope = (-0.3, 0.9) if greedy else (-0.6, 0.7)
    trust = 0.5 * (first and has_confidence)  # the head speaks of the first choice
    return Calibrator(
        (constant, slope * (1 - trust), trust, 0.0, -0.5, 2.0, -2.0),
        (0.4, 0.2, 0.2, 0.3, 0.5, 0.6, 0.6),
    )


class _Successors(NamedTuple):
    """What a block says of the token after a node."""

    draft: Draft
    node: int
    ranking: Ranking
    confidence: float  # log-odds


class BlockProposer(Proposer):
    """The proposer for DFlash and DSpark. Its guesses are ranked, never drawn.

    A block's row is for a depth, so it serves every node of that depth, other drafters' too.
    """

    def __init__(self, name: str, runner: BlockRunner) -> None:
        self._reliability = Reliability()
        super().__init__(name, PendingEstimates(self._reliability))
        self.runner = runner
        self.monitor: AcceptanceMonitor = AcceptanceMonitor()
        spec = runner.backend.spec
        self._gains = BlockGains(spec.depth)
        self._probes = ProbeSchedule()
        self._probed = self._probe_again = False
        self._growing_seconds = deque([0.0], maxlen=_TIMINGS)  # of one draft, after the pass
        self._favourites: dict[TokenSequence, Ranking] = {}  # after the root, this round
        self._calibrators = {
            (greedy, first): _calibrator(greedy, first, bool(spec.confidence_inputs))
            for greedy in (False, True)
            for first in (False, True)
        }

    @property
    def metered_seconds(self) -> float:
        return self.runner.pass_seconds

    def chain(self, drafts: Sequence[Draft]) -> None:
        for blocks in self.runner.blocks(self._not_far_behind(drafts)):
            tips = {draft: [ROOT] for draft in blocks.rows}
            while tips:
                found, tips = self._successors(blocks, tips, 1), {}
                for draft, node, [(token, _)], _ in found:
                    tips[draft] = [draft.add(node, token, self.name)]

    def extend(self, drafts: Sequence[Draft], controller: Controller) -> None:
        undrawn = [draft for draft in drafts if not draft.drawn]
        if not undrawn:
            return
        self._gains.begin_round()
        values = {draft: draft.values() for draft in drafts}
        chosen, profit = self._gains.worthwhile(
            undrawn, values, self._reliability.level, controller, self._seconds
        )
        if chosen := [draft for draft in chosen if prime(self.runner, draft, controller, profit)]:
            self._probes.pays()
        elif self._may_probe(undrawn[0], controller):
            chosen, self._probed = undrawn[:1], True
            prime_for_probe(self.runner, undrawn[0].sequence)
        for blocks in self.runner.blocks(chosen):
            started = self.runner.clock()
            self._grow(blocks, max(Selection(drafts, controller).plan.threshold, NEGLIGIBLE))
            self._growing_seconds.append((self.runner.clock() - started) / len(blocks.rows))

    def commit(self, outcomes: Sequence[Outcome], result: PassResult) -> None:
        before = self._reliability.level
        super().commit(outcomes, result)
        self._probe_again = self._probed and 2 * before < self._reliability.level < _PROVEN
        self._probed = False
        for draft, root, _ in outcomes:
            if ours := self._favourites.pop(draft.sequence, None):
                [theirs] = result.top_k([root], 1)
                self.monitor.note(bool(theirs) and ours[0][0] == theirs[0][0])

    def release(self, sequence: TokenSequence) -> None:
        self._favourites.pop(sequence, None)
        self.runner.release(sequence)

    def close(self) -> None:
        self.runner.close()

    def _seconds(self, drafts: Sequence[Draft]) -> float:
        return self.runner.seconds(drafts) + len(drafts) * median(self._growing_seconds)

    def _may_probe(self, draft: Draft, controller: Controller) -> bool:
        behind = min(self.runner.backlog(draft.sequence), SMALLEST_WINDOW)
        resuming = prefill_seconds(self.runner.costs, behind)
        due = self._probes.allows(controller.plain_seconds, self._seconds([draft]), resuming)
        return due or self._probe_again

    def _not_far_behind(self, drafts: Sequence[Draft]) -> list[Draft]:
        """A request that fixes its own length reads a long prompt over several rounds."""
        runner, waiting, size = self.runner, set(), self.runner.backend.chunk_tokens
        own = [draft for draft in drafts if draft.sequence.draft_tokens is not None]
        for draft in own:
            runner.meet(draft.sequence)
            needed = (runner.backlog(draft.sequence) - 1) // size
            if needed > (allowed := max(_CATCH_UP_CHUNKS // len(own), 1)):
                waiting.add(draft)
                for _ in range(allowed):
                    runner.read_ahead(draft.sequence)
        return [draft for draft in drafts if draft not in waiting]

    def _successors(
        self, blocks: Blocks, wanted: Mapping[Draft, Sequence[int]], count: int
    ) -> Iterator[_Successors]:
        """Of those of the nodes that the block and their drafts have room below."""
        nodes = [
            (draft, node)
            for draft, node in each_node(wanted)
            if draft.can_extend(node) and draft.depths[node] < len(blocks.rows[draft])
        ]
        if not nodes:
            return
        result, confidences = self.runner.backend.after(
            blocks.result,
            [blocks.rows[draft][draft.depths[node]] for draft, node in nodes],
            [draft.tokens[node] for draft, node in nodes],
        )
        ranking = result.rank({i: draft.scorer(n) for i, (draft, n) in enumerate(nodes)}, count)
        for row, (draft, node) in enumerate(nodes):
            if node == ROOT:
                [self._favourites[draft.sequence]] = result.top_k([row], 1)
            with contextlib.suppress(GenerationError):  # it must not end the request
                yield _Successors(draft, node, ranking(row), confidences[row])

    def _grow(self, blocks: Blocks, threshold: float) -> None:
        """A depth at a time, below the likeliest nodes whose children could be worth a row."""
        level = {draft: {ROOT: 1.0} for draft in blocks.rows}  # with their values
        tips = dict.fromkeys(blocks.rows, ROOT)  # of the first choices
        chances: dict[Draft, list[list[float]]] = {draft: [] for draft in blocks.rows}
        deepest = self.runner.backend.spec.depth
        for _ in range(deepest if self._reliability.level > _PROVEN else _DEPTH_IN_DOUBT):
            wanted = {
                draft: sorted(values, key=values.__getitem__, reverse=True)[:_WIDTH]
                for draft, values in level.items()
            }
            above, level = level, {draft: {} for draft in level}
            for found in self._successors(blocks, wanted, _RANKED):
                draft, node = found.draft, found.node
                added = self._add(found, aside=node != tips[draft])
                if node == tips[draft]:
                    tips[draft] = next(iter(added))
                    chances[draft].append(list(added.values()))
                for child in draft.children[node].values():
                    if (value := above[draft][node] * draft.chances[child]) > threshold:
                        level[draft][child] = value
        for some in chances.values():
            self._gains.note(some or [[]])

    def _add(self, found: _Successors, aside: bool) -> dict[int, float]:
        """Returns the new nodes, best first, with their chances if the drafter works."""
        draft, node, ranking, confidence = found
        confidence = min(max(confidence, -_SUREST_LOG_ODDS), _SUREST_LOG_ODDS)
        weights = [math.exp(score - ranking[0][1]) for _, score in ranking]
        others = {token: draft.chances[child] for token, child in draft.children[node].items()}
        chances = {}
        for rank, (token, _) in enumerate(ranking[:GUESSES]):
            share, before = weights[rank] / sum(weights), others.get(token, 0)
            rivals = sum(others.values()) - before
            features = (1, log_odds(share), confidence, node != ROOT, aside, before, rivals)
            calibrator = self._calibrators[draft.sequence.sampler.greedy, rank == 0]
            chances[token] = self.estimates.estimate(draft, node, token, calibrator, features)
        scale = 1 / max(sum(chances.values()), 1)
        # If a guess of its own is right, it works.
        level = 1 if draft.origins[node] == self.name else self._reliability.level
        return {
            draft.add(node, token, self.name, chance * scale * level): chance * scale
            for token, chance in chances.items()
        }
