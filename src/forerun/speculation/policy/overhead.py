"""Keeps the host's work on drafting from slowing decoding down.

Beside a pass on a CPU, that work is negligible. On a GPU, or with a small model, merely looking for
guesses can take a tenth of a round, and more with every request in the batch.
"""

import sys

# All are times, as multiples of a plain decoding round.
_OVERHEAD_PER_ROUND = 0.008  # what each round may lose
_INITIAL_BALANCE = 0.25  # what may be lost before anything has been saved
_MAX_BALANCE = 4.0  # savings beyond this are not carried forward


class OverheadBudget:
    """An account of the time that guesses have saved, minus the host's time in finding them.

    While the account is overdrawn, no request gets guesses. Then one does, and twice as many after
    each round that pays.
    """

    def __init__(self) -> None:
        self._balance = _INITIAL_BALANCE
        self._max_requests = sys.maxsize

    def begin_round(self) -> int:
        """Adds the round's allowance, and returns how many requests may get guesses."""
        self._balance = min(self._balance + _OVERHEAD_PER_ROUND, _MAX_BALANCE)
        if self._balance >= 0:
            return self._max_requests
        self._max_requests = 1
        return 0

    def record(self, rounds: float) -> None:
        """Records time saved, in plain rounds. Time lost is negative."""
        self._balance += rounds
        if rounds > 0:
            self._max_requests = min(2 * self._max_requests, sys.maxsize)

    def end_request(self) -> None:
        """Drops the savings, so that one request's gain cannot be spent slowing the next."""
        self._balance = min(self._balance, _INITIAL_BALANCE)
