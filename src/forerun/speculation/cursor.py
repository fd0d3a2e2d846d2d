"""Follows a passage that an answer is copying, across small edits."""

from collections.abc import Sequence
from dataclasses import dataclass

NEARBY = 12
# A match this long that breaks is picked up again nearby, as an edit would leave it.
_FOLLOWED_MATCH = 4


@dataclass
class Cursor:
    place: int = -1  # of the passage's next token, if there is a passage
    matched: int = 0
    lost_for: int = 0

    @property
    def resumed(self) -> bool:
        return self.matched < _FOLLOWED_MATCH

    def offer(self, place: int, length: int) -> None:
        """Moves to a match that is better than its own."""
        if length >= max(_FOLLOWED_MATCH, self.matched + 1):
            self.place, self.matched, self.lost_for = place, length, 0

    def advance(self, token: int, nearby: Sequence[int]) -> None:
        """`nearby` is what the passage has from the place on."""
        if nearby and nearby[0] == token:
            self.place, self.matched, self.lost_for = self.place + 1, self.matched + 1, 0
            return
        self.matched, self.lost_for = 0, self.lost_for + 1
        if self.lost_for > NEARBY:
            self.place = -1
        elif token in nearby:  # something was left out
            self.place, self.matched = self.place + nearby.index(token) + 1, 1
        elif self.lost_for == 1:  # something is being replaced
            self.place += 1
