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
from forerun.system.workers.worker import Worker

_MAX_MASK_SECONDS = 0.5  # of processor time, for one token's mask
_MAX_WAIT_SECONDS = 0.1  # for all the masks of one round
# More unanswered calls could fill the socket, and then sending would block on the worker.
_MAX_IN_FLIGHT = 16


class Grammar:
    """One compiled grammar, shared by a request's choices. Only the engine's thread uses it.

    The engine waits for masks only within the budget set by `allow`, and then goes on without them.
    """

    def __init__(
        self, worker: Worker, first_mask: Mask, vocabulary: int, relaxed: Sequence[str]
    ) -> None:
        self.vocabulary = vocabulary
        self.relaxed = relaxed  # schema keywords that are not enforced
        self.is_shared = False  # by several prompts: one's costly text is not the others' fault
        self._worker, self._first_mask = worker, first_mask
        self._numbers = itertools.count(1)
        # By parent and token, so that choices which go the same way share their masks.
        self._handles = weakref.WeakValueDictionary[tuple[int, int], _WorkerState]()
        # Each entry keeps its parent alive, so that the worker does not drop it before using it.
        self._unsent: deque[tuple[_WorkerState, _WorkerState, int]] = deque()
        self._sent: deque[_WorkerState] = deque()
        self._dropped: deque[int] = deque()
        self._failure: Mask | None = None
        self._wait_budget, self._allowed_at = 0.0, -np.inf

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def start(self) -> "GrammarState":
        """A fresh start state for each choice. States keep their successors, so sharing leaks."""
        return GrammarState(self, _WorkerState(0, self._first_mask))

    def allow(self, share: float) -> None:
        """Lets waiting for masks take `share` of the engine's time. Call it before each round."""
        now = time.perf_counter()
        earned = self._wait_budget + share * (now - self._allowed_at)
        self._wait_budget, self._allowed_at = min(earned, share * _MAX_WAIT_SECONDS), now

    def successor(self, parent: "_WorkerState", token: int) -> "_WorkerState":
        """The worker's state after a token. The worker starts on a new state's mask at once."""
        if (handle := self._handles.get((parent.number, token))) is None:
            handle = self._handles[parent.number, token] = _WorkerState(next(self._numbers))
            weakref.finalize(handle, self._dropped.append, handle.number).atexit = False
            self._unsent.append((handle, parent, token))
            self._send()
        return handle

    def mask(self, handle: "_WorkerState") -> Mask | None:
        """A state's mask, or None if it is not ready when the waiting budget runs out."""
        while not (mask := handle.mask or self._failure):
            started = time.perf_counter()
            if answered := self._worker.answers_within(max(self._wait_budget, 0)):
                self._receive()
            self._wait_budget -= time.perf_counter() - started
            if not answered:
                return None
        return mask

    def _send(self) -> None:
        while self._unsent and len(self._sent) < _MAX_IN_FLIGHT:
            handle, parent, token = self._unsent.popleft()
            dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
            self._worker.send(
                advance, handle.number, parent.number, token, dropped, seconds=_MAX_MASK_SECONDS
            )
            self._sent.append(handle)

    def _receive(self) -> None:
        handle = self._sent.popleft()
        try:
            handle.mask = self._worker.receive()
        except (LimitExceeded, WorkerLost) as error:
            reason = str(error).removesuffix("; simplify it")
            if not self._failure:
                handle.mask = Mask(b"", (), reason, is_lost=isinstance(error, WorkerLost))
                self._failure = handle.mask._replace(is_lost=handle.mask.is_lost or self.is_shared)
        self._send()


class _WorkerState:
    """A handle on one of the worker's grammar states, which is freed when the handle is dropped."""

    def __init__(self, number: int, mask: Mask | None = None) -> None:
        self.number, self.mask = number, mask


class GrammarState:
    """A state of a grammar. It is immutable, so a rejected guess leaves no trace."""

    def __init__(self, grammar: Grammar, handle: _WorkerState) -> None:
        self.grammar, self._handle = grammar, handle
        self._next: dict[int, GrammarState] = {}

    @property
    def ready(self) -> bool:
        return self.grammar.mask(self._handle) is not None

    def forbidden(self, width: int) -> NDArray[np.bool_]:
        if (mask := self.grammar.mask(self._handle)) is None:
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
                state._next[token] = GrammarState(grammar, grammar.successor(state._handle, token))
            state = state._next[token]
        return state

    def forced(self) -> list[int]:
        """The tokens that must come next, as far as they are known and the model has them."""
        tokens = self._handle.mask.forced if self._handle.mask else ()
        return list(itertools.takewhile(lambda token: token < self.grammar.vocabulary, tokens))
