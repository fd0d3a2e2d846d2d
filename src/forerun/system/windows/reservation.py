"""Memory on Windows, which counts against the page file from when it is committed, used or not."""

import ctypes
import sys
import weakref

from forerun.system.windows.win32 import function

assert sys.platform == "win32"

_COMMIT, _RESERVE, _DECOMMIT, _RELEASE, _READ_AND_WRITE = 0x1000, 0x2000, 0x4000, 0x8000, 4

_allocate = function("kernel32.VirtualAlloc", "ppznn")
_free = function("kernel32.VirtualFree", "npzn")


class Reservation:
    """Addresses, of which only the claimed ones may be touched."""

    def __init__(self, size: int) -> None:
        self._address = _allocate(None, size, _RESERVE, _READ_AND_WRITE)
        array = (ctypes.c_uint8 * size).from_address(self._address)
        self.buffer = memoryview(array)
        weakref.finalize(array, _free, self._address, 0, _RELEASE).atexit = False

    def claim(self, start: int, size: int) -> None:
        _allocate(self._address + start, size, _COMMIT, _READ_AND_WRITE)

    def discard(self, start: int, size: int) -> None:
        _free(self._address + start, size, _DECOMMIT)
