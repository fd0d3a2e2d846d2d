"""Works around the errors that llguidance makes by holding a schema's numbers as floats."""

import math
from collections.abc import Iterator
from typing import Any, TypeGuard

from forerun.errors import InputError

_MAX_BOUND = 10**18  # a bound of greater magnitude is not enforced
# Each keyword, and the direction in which moving its bound allows more values.
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_NUDGE_FRACTION = 1e-9  # of a narrow range, given up beside an excluded whole number


def check_literal(value: Any) -> None:
    """Refuses a const or enum value that would be written rounded."""
    stack = [value]
    while stack:
        item = stack.pop()
        stack += item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
        if isinstance(item, int) and not (abs(item) < 2**63 and float(item) == item):
            raise InputError(
                f"a const or enum value has too many digits to be enforced ({str(item)[:40]}); "
                "make it a string"
            )


def fit_bounds(node: dict[str, Any]) -> Iterator[str]:
    """Moves bounds inward where needed. Removes any that is too large, and yields its keyword."""
    for name, outward in _BOUNDS.items():
        if not _is_number(bound := node.get(name)):
            continue
        if abs(bound) > _MAX_BOUND:
            del node[name]
            yield name
        elif float(bound) != bound and (float(bound) > bound) == (outward > 0):
            node[name] = int(math.nextafter(bound, -outward * math.inf))
    _exclude_whole_number(node, "exclusiveMinimum", "minimum", 1)
    _exclude_whole_number(node, "exclusiveMaximum", "maximum", -1)


def _exclude_whole_number(node: dict[str, Any], name: str, inclusive: str, inward: int) -> None:
    """Replaces an exclusive whole-number bound with an inclusive bound just inside it.

    In a range narrower than 1, llguidance allows the excluded number if it has no decimal point.
    """
    if not _is_number(bound := node.get(name)) or bound % 1:
        return
    others = (node.get(other) for other, outward in _BOUNDS.items() if outward == inward)
    widths = [(other - bound) * inward for other in others if _is_number(other)]
    if widths and 0 < min(widths) < 1:
        step = max(10 ** math.floor(math.log10(min(widths) * _NUDGE_FRACTION)), 1e-14 * abs(bound))
        moved, given = bound + inward * step, node.get(inclusive)
        del node[name]
        if not _is_number(given) or (moved - given) * inward > 0:
            node[inclusive] = moved


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)
