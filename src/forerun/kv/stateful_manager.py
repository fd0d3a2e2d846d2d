"""KV pages together with a state for each sequence: a recurrent one, or the KV of its windows.

A state cannot be shortened. So a prefix is reused only up to a checkpoint: a copy of a state as it
was at the end of a page. States are charged to the pool as pages that nobody touches, which puts
them under its budget, and has checkpoints evicted as idle pages are.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

from forerun import _native
from forerun.kv.checkpoints import Checkpoints
from forerun.kv.disk.entries import Entry
from forerun.kv.manager import KvManager
from forerun.kv.pages import PagePool, SequenceId, SlotPairs

# A chat's next turn may spell so many of the last tokens of this turn's prompt differently.
_UNSETTLED_TOKENS = 16
# Of an answer, the latest so many pages have a checkpoint.
_ROLLING = 2
# Any text has one this often, for a later one that leaves it at an unforeseen place.
_INTERVAL = 1024


@dataclass
class _Running:
    state: _native.State
    charge: list[int] = field(default_factory=list)
    fork: int = 0  # where it leaves a text whose pages are known
    saved: int = 0  # its length when its prefix was last saved
    answering: bool = False
    is_loaded: bool = False  # its state has just come from the disk
    rolling: deque[int] = field(default_factory=deque)  # pages


class StatefulKvManager(KvManager):
    def __init__(
        self,
        pool: PagePool,
        copy: Callable[[SlotPairs], None],
        model: _native.Model,
        state_pages: int,
    ) -> None:
        super().__init__(pool, copy)
        self._model, self._state_pages = model, state_pages
        self._state_slots = state_pages * pool.slots_per_page
        self._running: dict[SequenceId, _Running] = {}
        self._checkpoints = Checkpoints(pool, self._state_slots)

    def state(self, sequence: SequenceId) -> _native.State:
        return self._of(sequence).state

    def length(self, sequence: SequenceId) -> int:
        # The state's own count, so that no interrupt can part the two.
        return self._running[sequence].state.length if sequence in self._running else 0

    def pages_for(self, slots: int) -> int:
        return super().pages_for(slots) + self._state_pages

    def own_pages(self, sequence: SequenceId) -> int:
        running = self._running.get(sequence)
        return super().own_pages(sequence) + (len(running.charge) if running else 0)

    def reserve(self, sequence: SequenceId, slots: int) -> int:
        charged = self.pool.grow(self._of(sequence).charge, self._state_slots) >= self._state_slots
        return super().reserve(sequence, slots if charged else 0)

    def commit(self, sequence: SequenceId, kept: Sequence[int]) -> None:
        super().commit(sequence, kept)
        self.state(sequence).commit(kept)

    def release(self, sequence: SequenceId) -> None:
        if running := self._running.pop(sequence, None):
            self.pool.shrink(running.charge)
        super().release(sequence)

    def is_due(self, sequence: SequenceId) -> bool:
        running = self._running.get(sequence)
        return bool(running and self._new_page_ends(running))

    def save_prefix(self, sequence: SequenceId, tokens: Sequence[int], scope: Hashable) -> None:
        super().save_prefix(sequence, tokens, scope)
        if not (running := self._running.get(sequence)):
            return
        size, length = self.pool.slots_per_page, running.state.length
        if running.is_loaded:
            running.is_loaded, page = False, self._pages[sequence][length // size - 1]
            if page not in self._checkpoints:
                self._checkpoints.add(page, partial(self._model.checkpoint, running.state, 0))
        for end in self._new_page_ends(running):
            page, left = self._pages[sequence][end // size - 1], len(tokens) - end
            ends_prompt = not running.answering and 0 < left - _UNSETTLED_TOKENS <= size
            lasts = ends_prompt or end == running.fork or end % _INTERVAL == 0
            rolls = not lasts and left <= (_ROLLING * size if running.answering else size)
            if (lasts or rolls) and page not in self._checkpoints:
                if rolls and len(running.rolling) == _ROLLING:
                    self._checkpoints.drop(running.rolling.popleft())
                self._checkpoints.add(
                    page, partial(self._model.checkpoint, running.state, length - end)
                )
                running.rolling.extend([page] * rolls)
        running.saved, running.answering = length, length >= len(tokens) - 1
        if running.state.recent > size:  # so many rows may be larger than the state that is charged
            self._model.settle(running.state)

    def saved_length(self, tokens: Sequence[int], scope: Hashable) -> int:
        return self._last_checkpoint(self._prefixes.whole_pages(scope, tokens))

    def reuse_prefix(self, sequence: SequenceId, tokens: Sequence[int], scope: Hashable) -> None:
        running, known = self._of(sequence), self._prefixes.whole_pages(scope, tokens)
        size, length = self.pool.slots_per_page, self._last_checkpoint(known)
        running.fork = max(running.fork, len(known) * size)
        if length <= running.state.length:
            self._pages.setdefault(sequence, [])
            return
        state = self._model.checkpoint(self._checkpoints.use(known[length // size - 1]), 0)
        super().reuse_prefix(sequence, tokens[:length], scope)
        running.state, running.saved = state, length

    def can_load(self, sequence: SequenceId, tokens: Sequence[int], scope: str | None) -> bool:
        running, stored = self._of(sequence), self._stored(tokens, scope, 0)
        running.fork = max(running.fork, len(stored) * self.pool.slots_per_page)
        return self._usable(stored) * self.pool.slots_per_page > running.state.length

    def _usable(self, entries: Sequence[Entry]) -> int:
        counts, disk = range(len(entries), 0, -1), self.disk
        return next((n for n in counts if disk and disk.has_checkpoint(entries[n - 1])), 0)

    def _loaded(self, sequence: SequenceId, entries: Sequence[Entry], count: int) -> None:
        running, size = self._of(sequence), self.pool.slots_per_page
        while self.disk and (count := self._usable(entries[:count])) * size > running.state.length:
            state = self._model.new_state(count * size)
            if self.disk.read_checkpoint(entries[count - 1], state):
                running.state, running.saved, running.is_loaded = state, state.length, True
            count -= 1

    def _checkpoint(self, page: int) -> _native.State | None:
        return self._checkpoints.get(page)

    def _of(self, sequence: SequenceId) -> _Running:
        if sequence not in self._running:
            self._running[sequence] = _Running(self._model.new_state())
        return self._running[sequence]

    def _new_page_ends(self, running: _Running) -> range:
        """Those to which its state can still go back."""
        size, state = self.pool.slots_per_page, running.state
        after = max(running.saved, state.length - state.recent)
        return range(after - after % size + size, state.length + 1, size)

    def _last_checkpoint(self, pages: Sequence[int]) -> int:
        counts = (count for count, page in enumerate(pages, 1) if page in self._checkpoints)
        return max(counts, default=0) * self.pool.slots_per_page
