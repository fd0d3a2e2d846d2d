"""The part of a sequence that a draft model sees, when it cannot afford to prefill all of it."""

from typing import NamedTuple

# A window is mostly a message's start, where instructions and the main facts tend to be, and only a
# quarter its end. On summaries that was a fifth faster than a window that is mostly the end.
_SUFFIX_DIVISOR = 4
MIN_SUFFIX_TOKENS = 36


class View(NamedTuple):
    """A window on a sequence: its tokens from `start` on, without those in a later `gap`."""

    start: int = 0
    gap: range = range(0)

    @classmethod
    def suffix(cls, start: int) -> "View":
        return cls(start, range(start, start))

    @classmethod
    def window(cls, length: int, size: int, cached: int, message_start: int) -> "View":
        """A view with `size` tokens to prefill, given that the first `cached` are in the cache.

        It skips a long uncached history before `message_start`, and then the middle of the rest.
        """
        start = 0
        if min(message_start, length - size) - cached > MIN_SUFFIX_TOKENS:
            start = cached = min(message_start, length - size)
        gap_start = cached + max(size - max(size // _SUFFIX_DIVISOR, MIN_SUFFIX_TOKENS), 0)
        return cls(start, range(gap_start, gap_start + max(length - cached - size, 0)))

    @property
    def skipped(self) -> int:
        return self.start + len(self.gap)

    def of(self, tokens: list[int], read: int = 0) -> list[int]:
        """The visible tokens, without the first `read` of them."""
        before_gap = tokens[self.start + read : self.gap.start]
        return before_gap + tokens[max(read + self.skipped, self.gap.stop) :]


WHOLE = View()
