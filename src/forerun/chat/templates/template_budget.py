"""How long one rendering of a chat template may take, and how much it may build."""

import time
from collections.abc import MappingView

from forerun.errors import ModelError

SECONDS = 0.4
CHARACTERS = 2_000_000
# An item of a list or an object counts as this many characters, besides its text.
ITEM = 16
# A plain message has five items. Most templates take 10 µs for each, but the latest Mistral's
# are quadratic, and take 70 µs at 10,000 messages.
_SECONDS_PER_ITEM = 200e-6
_SECONDS_PER_CHARACTER = 50e-9
_GROWTH = 16  # indented JSON is many times as long as its values
_INTEGER_BITS = 4096

CONTAINERS = (list, tuple, dict, set, MappingView)


class OverLimit(ModelError):
    """A template went past a limit. The message is only the limit."""


class SizedList(list[object]):
    """A list that knows its size, so that growing it item by item never measures it again."""

    __slots__ = ("_size",)
    _size: int


def _measure(value: object, most: float) -> tuple[int, int]:
    """Items and characters, as often as they would be printed. It stops counting past `most`."""
    items = characters = 0
    waiting = [value]
    while waiting and items * ITEM + characters <= most:
        one = waiting.pop()
        if isinstance(one, str | bytes):
            characters += len(one)
        elif isinstance(one, SizedList):
            characters += one._size
        elif isinstance(one, int):
            characters += one.bit_length() // 3
        elif isinstance(one, dict):
            items += 2 * len(one)
            waiting += one
            waiting += one.values()
        elif isinstance(one, CONTAINERS):
            items += len(one)
            waiting += one  # type: ignore[arg-type]
    return items, characters


class Budget:
    """The limits of one rendering, which grow with what the template is given."""

    def __init__(self, given: object) -> None:
        items, characters = _measure(given, float("inf"))
        self.characters = CHARACTERS + _GROWTH * (items * ITEM + characters)
        self._seconds = SECONDS + items * _SECONDS_PER_ITEM + characters * _SECONDS_PER_CHARACTER
        self._end = time.thread_time() + self._seconds
        self._next_look = time.monotonic() + self._seconds

    def check_time(self) -> None:
        # The thread's clock costs a system call, and cannot run faster than the wall's.
        if time.monotonic() > self._next_look:
            left = self._end - time.thread_time()
            if left <= 0:
                raise OverLimit(f"{self._seconds:.1f} s of processor time")
            self._next_look = time.monotonic() + left

    def check_size(self, characters: int) -> int:
        if characters > self.characters:
            raise OverLimit(f"{self.characters:,} characters")
        return characters

    def check_bits(self, bits: int) -> None:
        if bits > _INTEGER_BITS:
            raise OverLimit(f"{_INTEGER_BITS} bits in a number")

    def size(self, value: object) -> int:
        """About how long it is when printed, which must be within the limit."""
        if isinstance(value, str):
            return self.check_size(len(value))
        items, characters = _measure(value, self.characters)
        return self.check_size(items * ITEM + characters)

    def joined(self, left: list[object], right: list[object]) -> SizedList:
        size = self.check_size(self.size(left) + self.size(right))
        both = SizedList(left)
        both += right
        both._size = size
        return both
