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
from forerun.speculation.policy.block_gains import GUESSES_PER_NODE, BlockGains
from forerun.speculation.policy.calibration import (
    Calibrator,
    PendingEstimates,
    Reliability,
    log_odds,
)
from forerun.speculation.policy.controller import Controller, ProbeSchedule
from forerun.speculation.policy.priming import (
    MIN_WINDOW_TOKENS,
    prefill_seconds,
    prime,
    prime_for_probe,
)
from forerun.speculation.policy.selection import Selection
from forerun.speculation.proposers.base import MIN_NODE_VALUE, Proposer
from forerun.speculation.runners.block_runner import BlockRunner, Blocks
from forerun.speculation.runners.draft_runner import each_node

_TOP_K = 8  # a guess's share is the softmax over this many of the best scores
_MAX_PARENTS = 3  # nodes per depth that get guesses below them
_MAX_LOG_ODDS = 6.0  # clamps the confidence head's output
_RECENT_TIMINGS = 15  # the host time to grow a draft is the median of this many
_MAX_CATCH_UP_CHUNKS = (
    16  # of prefill per round, shared by all requests with their own draft length
)
# Below this reliability, a probe that was right is followed by another at once.
_PROVEN_RELIABILITY = 0.9
# The depth limit below that reliability: a whole block of wrong rows would cost a short answer 3%.
_MAX_UNPROVEN_DEPTH = 8


def _calibrator(greedy: bool, first: bool, has_confidence: bool) -> Calibrator:
    """A calibrator for a block drafter's first choices, or for its other guesses.

    Features: constant, log-odds of the share, the confidence head's log-odds, parent is not the
    root, parent is off the path of first choices, other drafters' chance for this guess, total
    chance of rival guesses.
    """
    constant, slope = (-0.3, 0.9) if greedy else (-0.6, 0.7)
    trust = 0.5 * (first and has_confidence)  # the confidence head rates only the first choice
    return Calibrator(
        (constant, slope * (1 - trust), trust, 0.0, -0.5, 2.0, -2.0),
        (0.4, 0.2, 0.2, 0.3, 0.5, 0.6, 0.6),
    )


class _Successors(NamedTuple):
    """A draft block's ranking of the tokens after a node."""

    draft: Draft
    node: int
    ranking: Ranking
    confidence: float  # log-odds


class BlockProposer(Proposer):
    """The proposer for DFlash and DSpark. Its guesses are ranked, never drawn.

    A draft block has one row per depth, which serves every node of that depth, including other
    drafters'.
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
        self._growing_seconds = deque([0.0], maxlen=_RECENT_TIMINGS)  # per draft, after the pass
        self._top_choices: dict[TokenSequence, Ranking] = {}  # after the root, this round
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
            self._grow(blocks, max(Selection(drafts, controller).plan.threshold, MIN_NODE_VALUE))
            self._growing_seconds.append((self.runner.clock() - started) / len(blocks.rows))

    def commit(self, outcomes: Sequence[Outcome], result: PassResult) -> None:
        before = self._reliability.level
        super().commit(outcomes, result)
        self._probe_again = (
            self._probed and 2 * before < self._reliability.level < _PROVEN_RELIABILITY
        )
        self._probed = False
        for draft, root, _ in outcomes:
            if ours := self._top_choices.pop(draft.sequence, None):
                [theirs] = result.top_k([root], 1)
                self.monitor.note(bool(theirs) and ours[0][0] == theirs[0][0])

    def release(self, sequence: TokenSequence) -> None:
        self._top_choices.pop(sequence, None)
        self.runner.release(sequence)

    def close(self) -> None:
        self.runner.close()

    def _seconds(self, drafts: Sequence[Draft]) -> float:
        return self.runner.seconds(drafts) + len(drafts) * median(self._growing_seconds)

    def _may_probe(self, draft: Draft, controller: Controller) -> bool:
        behind = min(self.runner.backlog(draft.sequence), MIN_WINDOW_TOKENS)
        resume_seconds = prefill_seconds(self.runner.costs, behind)
        due = self._probes.allows(controller.plain_seconds, self._seconds([draft]), resume_seconds)
        return due or self._probe_again

    def _not_far_behind(self, drafts: Sequence[Draft]) -> list[Draft]:
        """The drafts whose backlog is short enough to prefill in this round.

        A request with its own draft length prefills a long prompt over several rounds.
        """
        runner, waiting, size = self.runner, set(), self.runner.backend.chunk_tokens
        fixed = [draft for draft in drafts if draft.sequence.draft_tokens is not None]
        for draft in fixed:
            runner.track(draft.sequence)
            needed = (runner.backlog(draft.sequence) - 1) // size
            if needed > (allowed := max(_MAX_CATCH_UP_CHUNKS // len(fixed), 1)):
                waiting.add(draft)
                for _ in range(allowed):
                    runner.prefill_chunk(draft.sequence)
        return [draft for draft in drafts if draft not in waiting]

    def _successors(
        self, blocks: Blocks, wanted: Mapping[Draft, Sequence[int]], count: int
    ) -> Iterator[_Successors]:
        """Ranks the best `count` tokens after each node that its block and draft can extend."""
        nodes = [
            (draft, node)
            for draft, node in each_node(wanted)
            if draft.can_extend(node) and draft.depths[node] < len(blocks.rows[draft])
        ]
        if not nodes:
            return
        result, confidences = self.runner.backend.logits_after(
            blocks.result,
            [blocks.rows[draft][draft.depths[node]] for draft, node in nodes],
            [draft.tokens[node] for draft, node in nodes],
        )
        ranking = result.rank({i: draft.scorer(n) for i, (draft, n) in enumerate(nodes)}, count)
        for row, (draft, node) in enumerate(nodes):
            if node == ROOT:
                [self._top_choices[draft.sequence]] = result.top_k([row], 1)
            with contextlib.suppress(GenerationError):  # a drafter must not fail the request
                yield _Successors(draft, node, ranking(row), confidences[row])

    def _grow(self, blocks: Blocks, threshold: float) -> None:
        """Adds guesses a depth at a time, below the best nodes whose values exceed `threshold`."""
        level = {draft: {ROOT: 1.0} for draft in blocks.rows}  # with their values
        tips = dict.fromkeys(blocks.rows, ROOT)  # of the paths of first choices
        chances: dict[Draft, list[list[float]]] = {draft: [] for draft in blocks.rows}
        deepest = self.runner.backend.spec.depth
        for _ in range(
            deepest if self._reliability.level > _PROVEN_RELIABILITY else _MAX_UNPROVEN_DEPTH
        ):
            wanted = {
                draft: sorted(values, key=values.__getitem__, reverse=True)[:_MAX_PARENTS]
                for draft, values in level.items()
            }
            above, level = level, {draft: {} for draft in level}
            for found in self._successors(blocks, wanted, _TOP_K):
                draft, node = found.draft, found.node
                added = self._add(found, off_path=node != tips[draft])
                if node == tips[draft]:
                    tips[draft] = next(iter(added))
                    chances[draft].append(list(added.values()))
                for child in draft.children[node].values():
                    if (value := above[draft][node] * draft.chances[child]) > threshold:
                        level[draft][child] = value
        for by_depth in chances.values():
            self._gains.note(by_depth or [[]])

    def _add(self, found: _Successors, off_path: bool) -> dict[int, float]:
        """Adds a node's guesses. Returns them best first, with chances if the drafter works."""
        draft, node, ranking, confidence = found
        confidence = min(max(confidence, -_MAX_LOG_ODDS), _MAX_LOG_ODDS)
        weights = [math.exp(score - ranking[0][1]) for _, score in ranking]
        others = {token: draft.chances[child] for token, child in draft.children[node].items()}
        chances = {}
        for rank, (token, _) in enumerate(ranking[:GUESSES_PER_NODE]):
            share, before = weights[rank] / sum(weights), others.get(token, 0)
            rivals = sum(others.values()) - before
            features = (1, log_odds(share), confidence, node != ROOT, off_path, before, rivals)
            calibrator = self._calibrators[draft.sequence.sampler.greedy, rank == 0]
            chances[token] = self.estimates.estimate(draft, node, token, calibrator, features)
        scale = 1 / max(sum(chances.values()), 1)
        # If the parent is this drafter's own guess and is right, the drafter works.
        level = 1 if draft.origins[node] == self.name else self._reliability.level
        return {
            draft.add(node, token, self.name, chance * scale * level): chance * scale
            for token, chance in chances.items()
        }
