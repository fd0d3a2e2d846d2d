"""Compares a drafter's recent acceptance with the acceptance that was measured in training."""

from collections import deque

_RECENT_CHECKS = 400  # the window that acceptance is averaged over
_MIN_CHECKS = 100  # before a drafter can count as degraded
# Fractions of the trained acceptance. Other prompts, lower precision and rounds that start after a
# miss take up to a third off that figure. The gap between the two keeps `degraded` from flickering.
_DEGRADED_BELOW = 0.55
_RECOVERED_FROM = 0.7


class AcceptanceMonitor:
    """Tracks how often a drafter's first choice is the target's, and flags a large drop.

    The choices are compared by raw logits, before any sampling option, as in training.
    """

    def __init__(self, trained: float | None = None) -> None:
        self.trained = trained
        self.degraded = False
        self.checks = self.hits = 0
        self._hits: deque[bool] = deque(maxlen=_RECENT_CHECKS)

    @property
    def recent(self) -> float | None:
        return self._hits.count(True) / len(self._hits) if self._hits else None

    def note(self, hit: bool) -> None:
        self._hits.append(hit)
        self.checks += 1
        self.hits += hit
        if self.trained and self.checks >= _MIN_CHECKS:
            share = _RECOVERED_FROM if self.degraded else _DEGRADED_BELOW
            self.degraded = (self.recent or 0) < share * self.trained
