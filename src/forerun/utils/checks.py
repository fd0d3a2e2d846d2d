"""Checks on values that come from users."""

import reprlib
from collections.abc import Collection, Sequence
from numbers import Integral, Real

import numpy as np

from forerun.errors import InputError


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def is_list(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def refuse(name: str, expected: str, value: object) -> InputError:
    """Builds the error for an invalid value. The caller raises it."""
    return InputError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def check_integer(name: str, value: int, lowest: int, highest: int | None = None) -> int:
    if not is_integer(value) or value < lowest or (highest is not None and value > highest):
        span = f"of {lowest} or more" if highest is None else f"from {lowest} to {highest}"
        raise refuse(name, f"a whole number {span}", value)
    return int(value)


def check_number(name: str, value: float, lowest: float, highest: float) -> float:
    if not is_number(value) or not lowest <= value <= highest:
        raise refuse(name, f"a number from {lowest:g} to {highest:g}", value)
    return float(value)


def check_choice(name: str, value: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refuse(name, f"one of {', '.join(choices)}", value)
    return value


def check_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise refuse(name, "text", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} is not valid Unicode at character {error.start + 1}; pass it as UTF-8"
        ) from None
    return value


def replace_lone_surrogates(text: str) -> str:
    """Replaces lone surrogates, which a client leaves when it cuts UTF-16 text, with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
