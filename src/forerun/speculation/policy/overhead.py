"""Keeps the host's work on guesses from slowing decoding down.

Beside a CPU's pass that work is nothing. On a GPU, or with a small model, merely looking for
guesses can take a tenth of a round, and more with every request in the batch.
"""

import sys

# In plain rounds: what may be lost in each, what may be lost at first, and the most that is saved.
_ALLOWANCE, _AT_FIRST, _MOST_SAVED = 0.008, 0.25, 4.0


class OverheadBudget:
    """An account of the time that guesses have saved, less the host's time in finding them.

    While it is overdrawn, no request gets guesses. Then one does, and twice as many after each
    round that pays.
    """

    def __init__(self) -> None:
        self._balance = _AT_FIRST
        self._width = sys.maxsize

    def begin_round(self) -> int:
        """How many requests may get guesses."""
        self._balance = min(self._balance + _ALLOWANCE, _MOST_SAVED)
        if self._balance >= 0:
            return self._width
        self._width = 1
        return 0

    def book(self, rounds: float) -> None:
        """Time that was saved, or if negative lost."""
        self._balance += rounds
        if rounds > 0:
            self._width = min(2 * self._width, sys.maxsize)

    def end_request(self) -> None:
        """What one request has saved is no licence to slow the next one down."""
        self._balance = min(self._balance, _AT_FIRST)
