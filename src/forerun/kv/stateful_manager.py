"""The KV cache of a model whose recurrent or sliding layers keep a state for each sequence.

A recurrent state cannot be shortened. So a prefix is reused only up to a snapshot: a copy of the
state as it was at the end of a page. States and snapshots are charged to the pool as pages that are
never touched. That puts them under the pool's budget, and lets snapshots be evicted like idle
pages.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

from forerun import _native
from forerun.kv.disk.entries import Entry
from forerun.kv.manager import KvManager
from forerun.kv.pages import PagePool, SequenceId, SlotPairs
from forerun.kv.snapshots import Snapshots

# A chat's next turn may change this many tokens at the end of this turn's prompt.
_UNSETTLED_TOKENS = 16
# This many of an answer's latest pages keep a snapshot.
_MAX_ROLLING_SNAPSHOTS = 2
# Tokens between regular snapshots, for later prompts that diverge at an unforeseen position.
_SNAPSHOT_INTERVAL = 1024


@dataclass
class _Running:
    """A running sequence's recurrent state, and what decides where its snapshots are taken."""

    state: _native.RecurrentState
    charge: list[int] = field(default_factory=list)  # pool pages that account for the state
    branch_point: int = 0  # the page boundary where the sequence diverges from a cached prefix
    saved: int = 0  # the sequence's length at the last `save_prefix`
    is_decoding: bool = False
    is_loaded: bool = False  # the state has just been read from the disk cache
    rolling: deque[int] = field(default_factory=deque)  # pages with a rolling snapshot


class StatefulKvManager(KvManager):
    """A `KvManager` that also keeps each sequence's recurrent state, and snapshots of it."""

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
        self._snapshots = Snapshots(pool, self._state_slots)

    def state(self, sequence: SequenceId) -> _native.RecurrentState:
        return self._running_for(sequence).state

    def length(self, sequence: SequenceId) -> int:
        # The state's own count, so that an interrupt cannot leave the two out of step.
        return self._running[sequence].state.length if sequence in self._running else 0

    def pages_for(self, slots: int) -> int:
        return super().pages_for(slots) + self._state_pages

    def own_pages(self, sequence: SequenceId) -> int:
        running = self._running.get(sequence)
        return super().own_pages(sequence) + (len(running.charge) if running else 0)

    def reserve(self, sequence: SequenceId, slots: int) -> int:
        """Charges the pool for the state, then reserves `slots`, or none if it won't fit."""
        charge = self._running_for(sequence).charge
        charged = self.pool.grow(charge, self._state_slots) >= self._state_slots
        return super().reserve(sequence, slots if charged else 0)

    def commit(self, sequence: SequenceId, accepted: Sequence[int]) -> None:
        super().commit(sequence, accepted)
        self.state(sequence).commit(accepted)

    def release(self, sequence: SequenceId) -> None:
        if running := self._running.pop(sequence, None):
            self.pool.shrink(running.charge)
        super().release(sequence)

    def must_save_prefix(self, sequence: SequenceId) -> bool:
        """Whether a page has ended whose snapshot can be taken only before the next pass."""
        running = self._running.get(sequence)
        return bool(running and self._new_page_ends(running))

    def save_prefix(self, sequence: SequenceId, tokens: Sequence[int], scope: Hashable) -> None:
        """Caches the prefix, and takes snapshots of the state at some of its pages' ends."""
        super().save_prefix(sequence, tokens, scope)
        if not (running := self._running.get(sequence)):
            return
        size, length = self.pool.slots_per_page, running.state.length
        if running.is_loaded:
            running.is_loaded, page = False, self._pages[sequence][length // size - 1]
            if page not in self._snapshots:
                self._snapshots.add(page, partial(self._model.snapshot, running.state, 0))
        for end in self._new_page_ends(running):
            page, remaining = self._pages[sequence][end // size - 1], len(tokens) - end
            ends_prompt = not running.is_decoding and 0 < remaining - _UNSETTLED_TOKENS <= size
            is_lasting = ends_prompt or end == running.branch_point or end % _SNAPSHOT_INTERVAL == 0
            rolling_tokens = _MAX_ROLLING_SNAPSHOTS * size if running.is_decoding else size
            is_rolling = not is_lasting and remaining <= rolling_tokens
            if (is_lasting or is_rolling) and page not in self._snapshots:
                if is_rolling and len(running.rolling) == _MAX_ROLLING_SNAPSHOTS:
                    self._snapshots.drop(running.rolling.popleft())
                self._snapshots.add(
                    page, partial(self._model.snapshot, running.state, length - end)
                )
                running.rolling.extend([page] * is_rolling)
        running.saved, running.is_decoding = length, length >= len(tokens) - 1
        # More than a page of pending rows may take more memory than the state is charged for.
        if running.state.recent > size:
            self._model.settle(running.state)

    def saved_length(self, tokens: Sequence[int], scope: Hashable) -> int:
        return self._resumable_length(self._prefixes.whole_pages(scope, tokens))

    def reuse_prefix(self, sequence: SequenceId, tokens: Sequence[int], scope: Hashable) -> None:
        running, known = self._running_for(sequence), self._prefixes.whole_pages(scope, tokens)
        size, length = self.pool.slots_per_page, self._resumable_length(known)
        running.branch_point = max(running.branch_point, len(known) * size)
        if length <= running.state.length:
            self._pages.setdefault(sequence, [])
            return
        state = self._model.snapshot(self._snapshots.use(known[length // size - 1]), 0)
        super().reuse_prefix(sequence, tokens[:length], scope)
        running.state, running.saved = state, length

    def can_load(self, sequence: SequenceId, tokens: Sequence[int], scope: str | None) -> bool:
        """Whether the disk has a snapshot beyond the state's length. Moves `branch_point`."""
        running, stored = self._running_for(sequence), self._stored(tokens, scope, 0)
        running.branch_point = max(running.branch_point, len(stored) * self.pool.slots_per_page)
        return self._usable(stored) * self.pool.slots_per_page > running.state.length

    def _usable(self, entries: Sequence[Entry]) -> int:
        counts, disk = range(len(entries), 0, -1), self.disk
        return next((n for n in counts if disk and disk.has_snapshot(entries[n - 1])), 0)

    def _loaded(self, sequence: SequenceId, entries: Sequence[Entry], count: int) -> None:
        """Restores the state from the last readable snapshot of the first `count` entries."""
        running, size = self._running_for(sequence), self.pool.slots_per_page
        while self.disk and (count := self._usable(entries[:count])) * size > running.state.length:
            state = self._model.new_state(count * size)
            if self.disk.read_snapshot(entries[count - 1], state):
                running.state, running.saved, running.is_loaded = state, state.length, True
            count -= 1

    def _snapshot(self, page: int) -> _native.RecurrentState | None:
        return self._snapshots.get(page)

    def _running_for(self, sequence: SequenceId) -> _Running:
        if sequence not in self._running:
            self._running[sequence] = _Running(self._model.new_state())
        return self._running[sequence]

    def _new_page_ends(self, running: _Running) -> range:
        """Page boundaries since the last save that the state can still be rewound to."""
        size, state = self.pool.slots_per_page, running.state
        after = max(running.saved, state.length - state.recent)
        return range(after - after % size + size, state.length + 1, size)

    def _resumable_length(self, pages: Sequence[int]) -> int:
        """The number of tokens up to the last of these pages that has a snapshot."""
        counts = (count for count, page in enumerate(pages, 1) if page in self._snapshots)
        return max(counts, default=0) * self.pool.slots_per_page
