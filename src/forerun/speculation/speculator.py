"""Fills each round's drafts from the sources, and passes on what became of them."""

import time
from collections.abc import Sequence

from forerun.speculation.controller import Controller
from forerun.speculation.draft import ROOT, Draft, Text
from forerun.speculation.selection import Selection
from forerun.speculation.source import Checked, Clock, Source

# Beyond this, rows cost full price on any CPU, and one wrong guess wastes many.
_MOST_GUESSES = 31


class Speculator:
    """The controller decides, unless `length` is given. With no sources, drafts stay empty.

    Sources come cheapest first, so that dearer ones see what is already there. A chain of a fixed
    length comes from the last source that has one.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        controller: Controller,
        length: int | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.sources = sources
        self.controller = controller
        self.length = length
        self.clock = clock

    @property
    def most_guesses(self) -> int:
        if not self.sources:
            return 0
        return _MOST_GUESSES if self.length is None else self.length

    def fill(self, drafts: Sequence[Draft], rows: int, kv_tokens: int) -> None:
        """`rows` and `kv_tokens` describe the coming pass without any guesses."""
        drafts = [draft for draft in drafts if draft.can_extend(ROOT)]
        for source in self.sources:
            source.forecasts.clear()
        if drafts and self.length is None:
            self._fill_by_profit(drafts, rows, kv_tokens)
        elif drafts:
            for source in reversed(self.sources):
                if empty := [draft for draft in drafts if len(draft.tokens) == 1]:
                    source.chain(empty)
            for draft in drafts:
                draft.keep(range(1, len(draft.tokens)))

    def commit(self, draft: Draft, tokens: Sequence[int], checked: Checked) -> None:
        successors = draft.follow(tokens)
        for source in self.sources:
            source.commit(draft, successors, checked)

    def release(self, text: Text) -> None:
        for source in self.sources:
            source.release(text)

    def _fill_by_profit(self, drafts: Sequence[Draft], rows: int, kv_tokens: int) -> None:
        controller, started = self.controller, self.clock()
        controller.begin(len(drafts), rows, kv_tokens, sum(draft.max_kept for draft in drafts))
        for source in self.sources:
            source.extend(drafts, controller)
        selection = Selection(drafts, controller)
        for draft, nodes in selection.chosen.items():
            draft.keep(nodes)
        controller.end(selection.chosen_values(), self.clock() - started)
