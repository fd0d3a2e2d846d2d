"""Keeps a text within a grammar, by token masks that a worker process makes."""

import itertools
import time
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.errors import DeadEnd, LimitExceeded, MaskNotReady, WorkerLost
from forerun.sampling.grammar_compiler import Mask, advance
from forerun.system.workers import Worker

MASK_SECONDS = 0.5  # of processor time, for one token
_LONGEST_WAIT = 0.1  # of the engine, for all the masks of one round
# More unanswered calls could fill the socket, and then sending would wait for the worker.
_MOST_SENT = 16


class Grammar:
    """One compiled grammar, shared by a request's choices. Only the engine's thread uses it.

    The engine waits for masks only as long as it has allowed. Then it goes on without them.
    """

    def __init__(
        self, worker: Worker, first_mask: Mask, vocabulary: int, relaxed: Sequence[str]
    ) -> None:
        self.vocabulary = vocabulary
        self.relaxed = relaxed  # the keywords of its schemas that it does not enforce
        self.is_shared = False  # by several prompts, so one's costly text is no fault of the others
        self._worker, self._first_mask = worker, first_mask
        self._numbers = itertools.count(1)
        # By parent and token, so that choices which go the same way share their masks.
        self._places = weakref.WeakValueDictionary[tuple[int, int], _Place]()
        # Each holds its parent, which the worker must not forget before it has been used.
        self._unsent: deque[tuple[_Place, _Place, int]] = deque()
        self._sent: deque[_Place] = deque()
        self._dropped: deque[int] = deque()
        self._failure: Mask | None = None
        self._patience, self._allowed_at = 0.0, -np.inf

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def start(self) -> "GrammarState":
        """A new one for each choice: states remember their successors, so a shared one hoards."""
        return GrammarState(self, _Place(0, self._first_mask))

    def allow(self, share: float) -> None:
        """Before each round. Waiting for masks may take this share of the engine's time."""
        now = time.perf_counter()
        earned = self._patience + share * (now - self._allowed_at)
        self._patience, self._allowed_at = min(earned, share * _LONGEST_WAIT), now

    def successor(self, parent: "_Place", token: int) -> "_Place":
        """The worker begins on its mask at once."""
        if (place := self._places.get((parent.number, token))) is None:
            place = self._places[parent.number, token] = _Place(next(self._numbers))
            weakref.finalize(place, self._dropped.append, place.number).atexit = False
            self._unsent.append((place, parent, token))
            self._send()
        return place

    def mask(self, place: "_Place") -> Mask | None:
        """None if it is not ready, and there is no patience left."""
        while not (mask := place.mask or self._failure):
            started = time.perf_counter()
            if answered := self._worker.answers_within(max(self._patience, 0)):
                self._receive()
            self._patience -= time.perf_counter() - started
            if not answered:
                return None
        return mask

    def _send(self) -> None:
        while self._unsent and len(self._sent) < _MOST_SENT:
            place, parent, token = self._unsent.popleft()
            dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
            self._worker.send(
                advance, place.number, parent.number, token, dropped, seconds=MASK_SECONDS
            )
            self._sent.append(place)

    def _receive(self) -> None:
        place = self._sent.popleft()
        try:
            place.mask = self._worker.receive()
        except (LimitExceeded, WorkerLost) as error:
            reason = str(error).removesuffix("; simplify it")
            if not self._failure:
                place.mask = Mask(b"", (), reason, is_lost=isinstance(error, WorkerLost))
                self._failure = place.mask._replace(is_lost=place.mask.is_lost or self.is_shared)
        self._send()


class _Place:
    """One of the worker's states. It is forgotten there once it has been dropped here."""

    def __init__(self, number: int, mask: Mask | None = None) -> None:
        self.number, self.mask = number, mask


class GrammarState:
    """One place in a grammar. It never changes, so a refused guess leaves no trace."""

    def __init__(self, grammar: Grammar, place: _Place) -> None:
        self.grammar, self._place = grammar, place
        self._next: dict[int, GrammarState] = {}

    @property
    def ready(self) -> bool:
        return self.grammar.mask(self._place) is not None

    def forbidden(self, width: int) -> NDArray[np.bool_]:
        if (mask := self.grammar.mask(self._place)) is None:
            raise MaskNotReady
        if mask.is_lost:
            raise WorkerLost(mask.error)
        if mask.error:
            raise DeadEnd(f"the grammar gave up ({mask.error}); simplify it")
        bits = np.frombuffer(mask.bits, np.uint8)
        forbidden: NDArray[np.bool_] = np.unpackbits(bits, count=width, bitorder="little") == 0
        return forbidden

    def after(self, tokens: Sequence[int]) -> "GrammarState":
        state, grammar = self, self.grammar
        for token in tokens:
            if token not in state._next:
                state._next[token] = GrammarState(grammar, grammar.successor(state._place, token))
            state = state._next[token]
        return state

    def forced(self) -> list[int]:
        """The tokens that must come next, as far as they are known and the model has them."""
        tokens = self._place.mask.forced if self._place.mask else ()
        return list(itertools.takewhile(lambda token: token < self.grammar.vocabulary, tokens))
