"""Grows drafts with a small model whose tokenizer is not the target's. It guesses text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from forerun.backends.pass_result import PassResult
from forerun.speculation.draft import ROOT, Draft, Outcome, TokenSequence
from forerun.speculation.proposers.draft_model import DraftModelProposer
from forerun.speculation.proposers.text_tree import Completeness, Path, TextTree
from forerun.speculation.runners.draft_runner import DraftRunner, each_node
from forerun.speculation.runners.mirror import Mirror
from forerun.text.transcoder import Transcoder

_RANKED = 10
# A chain may take so many of the model's tokens for each of the target's, and for the tail.
_TOKENS_A_GUESS = 6
# A chain's last token takes one more step if it is less likely than this to be whole.
_WHOLE = 0.85
# Guesses keep their chances until their confidence has moved by this much.
_MOVED = 0.04


@dataclass
class _Round:
    tree: TextTree
    # For each node of the draft that the model has guessed below:
    rivals: dict[int, dict[int, float]] = field(default_factory=dict)  # others' guesses before that
    told: dict[int, dict[int, float]] = field(default_factory=dict)  # its last confidences


class ForeignModelProposer(DraftModelProposer):
    """The runner works on a mirror of each sequence, and on a tree of the model's own tokens.

    Its guesses are never drawn: rejection sampling takes them as it takes looked-up ones. It must
    not rank by the shared noise then, or the choice to draw elsewhere would depend on that noise.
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
        self._transcoder, self._width, self._uses_noise = transcoder, target_vocabulary, not draws
        self._completeness = Completeness()
        self._mirrors: dict[TokenSequence, Mirror] = {}
        self._rounds: dict[TokenSequence, _Round] = {}

    def chain(self, drafts: Sequence[Draft]) -> None:
        ready = [
            draft
            for draft in self._caught_up(drafts)
            if self.runner.begin(self._own(draft), _TOKENS_A_GUESS * (draft.max_depth + 1))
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

    def _own(self, draft: Draft) -> Draft:
        return self._round(draft).tree.own

    def _can_read(self, draft: Draft, node: int) -> bool:
        return self._round(draft).tree.can_read(tuple(draft.path(node)))

    def _has_read(self, draft: Draft, node: int) -> bool:
        return not self._can_read(draft, node)

    def _values(self, draft: Draft, values: Sequence[float]) -> Sequence[float]:
        """Reading a token that is not whole finds the one that is."""
        tree = self._round(draft).tree
        return [
            min(value / max(tree.wholeness(tuple(draft.path(node))), 0.1), values[parent])
            if draft.origins[node] == self.name and node != ROOT
            else value
            for node, (value, parent) in enumerate(zip(values, draft.parents, strict=True))
        ]

    def _step(self, wanted: Mapping[Draft, Sequence[int]]) -> None:
        paths = {d: [tuple(d.path(node)) for node in nodes] for d, nodes in wanted.items()}
        for draft, changed in self._read_paths(paths).items():
            for path in sorted(changed, key=len):
                self._tell(draft, path)

    def _round(self, draft: Draft) -> _Round:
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
            *(self._completeness, self._width, self._uses_noise),
        )
        return self._rounds.setdefault(sequence, _Round(tree))

    def _advance(self, sequence: TokenSequence) -> None:
        """Keeps the KV of what has become settled since the model's last round."""
        mirror, last = self._mirrors[sequence], self._rounds.pop(sequence, None)
        settled = mirror.advance()
        if last and settled:
            self.runner.commit(mirror.sequence, last.tree.own.follow(settled))
        self.runner.forget_tree(mirror.sequence)

    def _chain_tip(self, draft: Draft) -> list[Path]:
        tree = self._round(draft).tree
        for path in tree.best_path():
            if len(path) > draft.max_depth or draft.sequence.end_tokens.intersection(path):
                break
            goes_on = len(path) < draft.max_depth or tree.wholeness(path) < _WHOLE
            if goes_on and tree.can_read(path):
                return [path]
        return []

    def _read_paths(self, wanted: Mapping[Draft, Iterable[Path]]) -> dict[Draft, set[Path]]:
        """One pass. Returns the paths after which the model now thinks otherwise."""
        trees = {self._own(draft): self._round(draft).tree for draft in wanted}
        nodes = {
            own: some
            for own, tree in trees.items()
            if (some := tree.to_read(wanted[tree.draft], self.runner.room(own.sequence)))
        }
        changed: dict[Draft, set[Path]] = {draft: set() for draft in wanted}
        if rows := each_node(nodes):
            with self.runner.reading(nodes) as result:
                rankings = result.top_k(range(len(rows)), _RANKED)
            for (own, node), ranking in zip(rows, rankings, strict=True):
                changed[trees[own].draft].update(trees[own].take(node, ranking))
        return changed

    def _tell(self, draft: Draft, path: Path) -> None:
        """Puts the model's guesses after a path into the draft."""
        state, node = self._round(draft), ROOT
        for token in path:
            if (node := draft.children[node].get(token, -1)) < 0:
                return
        if not draft.can_extend(node) or state.tree.unread_share(path) > 0.5:
            return
        rivals = state.rivals.setdefault(node, draft.chances_below(node))
        confidences, told = state.tree.confidences(path, rivals), state.told.get(node)
        if told is None or any(abs(c - told.get(t, 0)) > _MOVED for t, c in confidences.items()):
            state.told[node] = confidences
            chances = self._guess_below(draft, node, confidences, rivals)
            if told is None:
                self._estimator.note(chances)
