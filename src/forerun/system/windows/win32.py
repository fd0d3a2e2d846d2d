"""Declares functions of Windows' own libraries."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

_TYPES = {"p": ctypes.c_void_p, "n": ctypes.c_uint32, "z": ctypes.c_size_t, "s": ctypes.c_wchar_p}


@cache
def function(name: str, signature: str, failure: int | None = 0) -> Callable[..., Any]:
    """A function such as "kernel32.CloseHandle". It raises OSError if its result is `failure`.

    `signature` has a letter for the result, and then one for each argument: p for a pointer or a
    handle, n for a number of 32 bits, z for a size, and s for a string.
    """
    if sys.platform != "win32":
        raise NotImplementedError(name)
    library, _, symbol = name.partition(".")
    declared = ctypes.WINFUNCTYPE(*(_TYPES[letter] for letter in signature), use_last_error=True)
    raw = declared((symbol, ctypes.WinDLL(library)))

    def call(*arguments: object) -> Any:
        if (result := raw(*arguments) or 0) == failure:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    return call
