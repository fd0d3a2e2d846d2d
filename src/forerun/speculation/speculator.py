"""Fills each round's drafts."""

from collections.abc import Sequence

from forerun.errors import GenerationError
from forerun.speculation.draft import ROOT, Draft, Text
from forerun.speculation.draft_model import DraftModel
from forerun.tree import Floats


class Speculator:
    """Drafts a chain of `length` from a small model. Without one, every draft stays empty."""

    def __init__(self, model: DraftModel | None, length: int, draws: bool) -> None:
        self.model = model
        self.length = length if model else 0
        self._draws = draws

    @property
    def models(self) -> list[DraftModel]:
        return [self.model] if self.model else []

    def fill(self, drafts: Sequence[Draft]) -> None:
        if self.model is None:
            return
        room = {draft: self.model.begin(draft) for draft in drafts if draft.can_extend(ROOT)}
        tips = dict.fromkeys(room, ROOT)
        for depth in range(self.length):
            wanted = {d: [n] for d, n in tips.items() if depth <= room[d] and d.can_extend(n)}
            if not wanted:
                break
            tips = {}
            for (draft, [tip]), logits in zip(wanted.items(), self.model.read(wanted), strict=True):
                try:
                    tips[draft] = draft.add(tip, self._guess(draft, tip, logits))
                except GenerationError:  # a drafter's failure must not end the request
                    continue

    def commit(self, draft: Draft, accepted: Sequence[int]) -> None:
        if self.model:
            self.model.commit(draft, accepted)

    def release(self, text: Text) -> None:
        if self.model:
            self.model.release(text)

    def _guess(self, draft: Draft, node: int, logits: Floats) -> int:
        sampler, path = draft.text.sampler, draft.path(node)
        if sampler.greedy or not self._draws:
            return sampler.rank(logits, 1, path)[0][0]
        q = sampler.distribution(logits, path)
        token = sampler.draw(q)
        draft.drawn[node] = token, q
        return token
