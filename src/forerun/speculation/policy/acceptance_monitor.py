"""How often a drafter's first choice has lately been the target's, beside how often it once was."""

from collections import deque

_RECENT, _FEWEST = 400, 100
# Other prompts, lower precision and rounds that start after a miss take up to a third off the
# figure from training. The gap between the two shares keeps the verdict from flickering.
_FALLEN, _RECOVERED = 0.55, 0.7


class AcceptanceMonitor:
    """Watches a drafter's acceptance, and says when it has fallen well below the trained one.

    It compares logits before any sampling option, as training does.
    """

    def __init__(self, trained: float | None = None) -> None:
        self.trained = trained
        self.degraded = False
        self.checks = 0
        self._hits: deque[bool] = deque(maxlen=_RECENT)

    @property
    def recent(self) -> float | None:
        return self._hits.count(True) / len(self._hits) if self._hits else None

    def note(self, hit: bool) -> None:
        self._hits.append(hit)
        self.checks += 1
        if self.trained and self.checks >= _FEWEST:
            share = _RECOVERED if self.degraded else _FALLEN
            self.degraded = (self.recent or 0) < share * self.trained
