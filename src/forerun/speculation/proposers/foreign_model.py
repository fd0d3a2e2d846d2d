"""Grows drafts with a draft model whose tokenizer is not the target's, by guessing text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from forerun.backends.pass_result import PassResult
from forerun.speculation.draft import ROOT, Draft, Outcome, TokenSequence
from forerun.speculation.proposers.draft_model import DraftModelProposer
from forerun.speculation.proposers.text_tree import Completeness, Path, TextTree
from forerun.speculation.runners.draft_runner import DraftRunner, each_node
from forerun.speculation.runners.mirror import Mirror
from forerun.text.transcoder import Transcoder

_TOP_K = 10  # logits considered after each of the drafter's tokens
# A chain may read this many of the drafter's tokens for each of the target's, and for the tail.
_MAX_TOKENS_PER_GUESS = 6
# A chain takes one more step if its last token is less likely than this to be complete.
_MIN_COMPLETE_CHANCE = 0.85
# Guesses keep their chances until a confidence has changed by more than this.
_MIN_CONFIDENCE_CHANGE = 0.04


@dataclass
class _Round:
    """One round's text tree for a sequence, and what it has put into the draft."""

    tree: TextTree
    # For each node of the draft that the model has guessed below:
    rivals: dict[int, dict[int, float]] = field(default_factory=dict)  # other drafters' guesses
    applied: dict[int, dict[int, float]] = field(default_factory=dict)  # the last confidences


class ForeignModelProposer(DraftModelProposer):
    """The proposer for a draft model with another tokenizer.

    The runner works on a `Mirror` of each sequence, and on a tree of the drafter's own tokens.
    Guesses are never drawn: rejection sampling treats them like looked-up ones. Under that rule
    they must not be ranked by the shared noise, or the choice to draw elsewhere would depend on
    that noise.
    """

    def __init__(
        self,
        name: str,
        runner: DraftRunner,
        transcoder: Transcoder,
        target_vocabulary: int,
        draws: bool,
        trained_acceptance: float | None = None,
    ) -> None:
        super().__init__(name, runner, False, trained_acceptance)
        self._transcoder, self._target_vocabulary = transcoder, target_vocabulary
        self._uses_noise = not draws
        self._completeness = Completeness()
        self._mirrors: dict[TokenSequence, Mirror] = {}
        self._rounds: dict[TokenSequence, _Round] = {}

    def chain(self, drafts: Sequence[Draft]) -> None:
        ready = [
            draft
            for draft in self._caught_up(drafts)
            if self.runner.begin(
                self._runner_draft(draft), _MAX_TOKENS_PER_GUESS * (draft.max_depth + 1)
            )
        ]
        while wanted := {draft: paths for draft in ready if (paths := self._chain_tip(draft))}:
            self._read_paths(wanted)
        for draft in ready:
            *_, path = self._round(draft).tree.best_path()
            node = ROOT
            for token in path:
                if draft.can_extend(node):
                    node = draft.add(node, token, self.name)

    def commit(self, outcomes: Sequence[Outcome], result: PassResult) -> None:
        for draft, _, successors in outcomes:
            self.estimates.grade(draft, successors)
            last = self._rounds.get(draft.sequence)
            if last and last.tree.draft is draft and (guesses := last.tree.confidences(())):
                self.monitor.note(next(iter(guesses)) == successors.get(ROOT))

    def release(self, sequence: TokenSequence) -> None:
        if sequence in self._mirrors:
            self._advance(sequence)
            self.runner.release(self._mirrors.pop(sequence).sequence)

    def _runner_draft(self, draft: Draft) -> Draft:
        return self._round(draft).tree.runner_draft

    def _can_read(self, draft: Draft, node: int) -> bool:
        return self._round(draft).tree.can_read(tuple(draft.path(node)))

    def _has_read(self, draft: Draft, node: int) -> bool:
        return not self._can_read(draft, node)

    def _values(self, draft: Draft, values: Sequence[float]) -> Sequence[float]:
        """Raises the values of tokens that may be incomplete: reading one finds the whole token."""
        tree = self._round(draft).tree
        return [
            min(value / max(tree.complete_chance(tuple(draft.path(node))), 0.1), values[parent])
            if draft.origins[node] == self.name and node != ROOT
            else value
            for node, (value, parent) in enumerate(zip(values, draft.parents, strict=True))
        ]

    def _step(self, wanted: Mapping[Draft, Sequence[int]]) -> None:
        paths = {d: [tuple(d.path(node)) for node in nodes] for d, nodes in wanted.items()}
        for draft, changed in self._read_paths(paths).items():
            for path in sorted(changed, key=len):
                self._add_guesses(draft, path)

    def _round(self, draft: Draft) -> _Round:
        """The draft's round. The first call starts it, and brings the mirror up to date."""
        sequence = draft.sequence
        if (known := self._rounds.get(sequence)) and known.tree.draft is draft:
            return known
        if sequence in self._mirrors:
            self._advance(sequence)
            if self._mirrors[sequence].is_full:
                self.release(sequence)
        if sequence not in self._mirrors:
            context = self.runner.backend.context
            self._mirrors[sequence] = Mirror(sequence, self._transcoder, context)
        mirror = self._mirrors[sequence]
        tree = TextTree(
            *(draft, mirror.empty_draft(draft), mirror.tail, self._transcoder),
            *(self._completeness, self._target_vocabulary, self._uses_noise),
        )
        return self._rounds.setdefault(sequence, _Round(tree))

    def _advance(self, sequence: TokenSequence) -> None:
        """Advances the mirror, and keeps the KV of the tokens settled since the last round."""
        mirror, last = self._mirrors[sequence], self._rounds.pop(sequence, None)
        settled = mirror.advance()
        if last and settled:
            self.runner.commit(mirror.sequence, last.tree.runner_draft.follow(settled))
        self.runner.forget_tree(mirror.sequence)

    def _chain_tip(self, draft: Draft) -> list[Path]:
        """The next path to read along the best chain, or nothing if the chain is finished."""
        tree = self._round(draft).tree
        for path in tree.best_path():
            if len(path) > draft.max_depth or draft.sequence.end_tokens.intersection(path):
                break
            goes_on = (
                len(path) < draft.max_depth or tree.complete_chance(path) < _MIN_COMPLETE_CHANCE
            )
            if goes_on and tree.can_read(path):
                return [path]
        return []

    def _read_paths(self, wanted: Mapping[Draft, Iterable[Path]]) -> dict[Draft, set[Path]]:
        """Runs one draft pass, and returns the paths whose successors' weights have changed."""
        trees = {self._runner_draft(draft): self._round(draft).tree for draft in wanted}
        nodes = {
            mirrored: unread
            for mirrored, tree in trees.items()
            if (unread := tree.to_read(wanted[tree.draft], self.runner.room(mirrored.sequence)))
        }
        changed: dict[Draft, set[Path]] = {draft: set() for draft in wanted}
        if rows := each_node(nodes):
            with self.runner.reading(nodes) as result:
                rankings = result.top_k(range(len(rows)), _TOP_K)
            for (mirrored, node), ranking in zip(rows, rankings, strict=True):
                changed[trees[mirrored].draft].update(trees[mirrored].record(node, ranking))
        return changed

    def _add_guesses(self, draft: Draft, path: Path) -> None:
        """Puts the model's guesses after a path into the draft."""
        current, node = self._round(draft), ROOT
        for token in path:
            if (node := draft.children[node].get(token, -1)) < 0:
                return
        if not draft.can_extend(node) or current.tree.unread_share(path) > 0.5:
            return
        rivals = current.rivals.setdefault(node, draft.chances_below(node))
        confidences, applied = current.tree.confidences(path, rivals), current.applied.get(node)
        if applied is None or any(
            abs(c - applied.get(t, 0)) > _MIN_CONFIDENCE_CHANGE for t, c in confidences.items()
        ):
            current.applied[node] = confidences
            chances = self._guess_below(draft, node, confidences, rivals)
            if applied is None:
                self._estimator.note(chances)
