"""Follows a passage that an answer is copying, across small edits."""

from collections.abc import Sequence
from dataclasses import dataclass

MAX_EDIT_TOKENS = 12  # the longest insertion or deletion that a cursor follows a passage across
# In tokens. When a match this long breaks, the cursor assumes an edit and looks just past it.
_MIN_FOLLOWED_MATCH = 4


@dataclass
class Cursor:
    """A position in the passage that is being copied."""

    position: int = -1  # of the passage's next token, or -1 if there is no passage
    matched: int = 0  # consecutive tokens that matched the passage
    mismatches: int = 0  # consecutive tokens that did not

    @property
    def resumed(self) -> bool:
        """Whether the match is still short, as it is just after an edit."""
        return self.matched < _MIN_FOLLOWED_MATCH

    def offer(self, position: int, length: int) -> None:
        """Moves the cursor to the given match, if that is long enough and beats the current one."""
        if length >= max(_MIN_FOLLOWED_MATCH, self.matched + 1):
            self.position, self.matched, self.mismatches = position, length, 0

    def advance(self, token: int, nearby: Sequence[int]) -> None:
        """Steps past a committed token. `nearby` is the passage's tokens from the cursor on."""
        if nearby and nearby[0] == token:
            self.position, self.matched, self.mismatches = self.position + 1, self.matched + 1, 0
            return
        self.matched, self.mismatches = 0, self.mismatches + 1
        if self.mismatches > MAX_EDIT_TOKENS:
            self.position = -1
        elif token in nearby:  # a deletion
            self.position, self.matched = self.position + nearby.index(token) + 1, 1
        elif self.mismatches == 1:  # a replacement
            self.position += 1
