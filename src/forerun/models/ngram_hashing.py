"""The constants of Qwen4's n-gram hash, derived from its config."""

import itertools
import math
from collections.abc import Iterator

_UINT64_RANGE = 1 << 64


def multipliers(seed: int, table: int, count: int, vocabulary: int) -> tuple[int, ...]:
    """Odd multipliers whose product with any token id fits 63 bits. `table` is a table's index."""
    choices = max((_UINT64_RANGE // 2 - 1) // vocabulary // 2, 1)
    # The generator's first number is not used.
    drawn = itertools.islice(_splitmix(seed + 10007 * table), 1, count + 1)
    return tuple(number % choices * 2 + 1 for number in drawn)


def sizes(min_size: int, table: int, heads: int) -> tuple[int, ...]:
    """The table size of each hash head: consecutive primes from `min_size`, across all tables."""
    primes = (
        number
        for number in itertools.count(max(min_size, 2))
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
    )
    return tuple(itertools.islice(primes, table * heads, (table + 1) * heads))


def _splitmix(state: int) -> Iterator[int]:
    """The SplitMix64 generator."""
    while True:
        number = state = (state + 0x9E3779B97F4A7C15) % _UINT64_RANGE
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            number = (number ^ number >> shift) * factor % _UINT64_RANGE
        yield number
