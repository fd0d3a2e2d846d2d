"""The part of a sequence that a draft model sees, when it cannot afford to prefill all of it."""

from typing import NamedTuple

# A window is mostly a message's opening, where instructions and the main facts tend to be. On
# summaries that was a fifth faster than a window that is mostly the end.
_ENDING_SHARE, SHORTEST_ENDING = 4, 36


class View(NamedTuple):
    """A window on a sequence: its tokens from `start` on, without those in a later `gap`."""

    start: int = 0
    gap: range = range(0)

    @classmethod
    def ending(cls, start: int) -> "View":
        return cls(start, range(start, start))

    @classmethod
    def window(cls, length: int, size: int, known: int, message: int) -> "View":
        """Of `size` unread tokens, if the first `known` are read already.

        `message` is where the last message begins. It counts for more than a long past.
        """
        start = 0
        if min(message, length - size) - known > SHORTEST_ENDING:
            start = known = min(message, length - size)
        opening = known + max(size - max(size // _ENDING_SHARE, SHORTEST_ENDING), 0)
        return cls(start, range(opening, opening + max(length - known - size, 0)))

    @property
    def skipped(self) -> int:
        return self.start + len(self.gap)

    def of(self, tokens: list[int], read: int = 0) -> list[int]:
        """What it shows of them, after the first `read`."""
        opening = tokens[self.start + read : self.gap.start]
        return opening + tokens[max(read + self.skipped, self.gap.stop) :]


WHOLE = View()
