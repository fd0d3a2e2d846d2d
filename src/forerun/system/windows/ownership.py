"""Private and locked files on Windows, where an access list takes the place of a mode."""

import ctypes
import msvcrt
import os
import struct
import sys
from ctypes import byref, c_uint32, c_void_p, c_wchar_p
from functools import cache
from pathlib import Path

from forerun.system.windows.win32 import function

assert sys.platform == "win32"

_OWN_TOKEN, _TOKEN_USER = -4, 1
_READ_AND_WRITE, _SHARE_ALL, _OPEN_ALWAYS = 0xC0000000, 7, 4
_INVALID_HANDLE, _LOCK_VIOLATION = 2**64 - 1, 33
_FILE_OBJECT, _OWNER, _ACCESS_LIST = 1, 1, 4


@cache
def _user() -> "ctypes.Array[c_void_p]":
    """This process's TOKEN_USER, which begins with a pointer to the user's id."""
    user = (c_void_p * 16)()
    function("advapi32.GetTokenInformation", "npnpnp")(
        _OWN_TOKEN, _TOKEN_USER, user, ctypes.sizeof(user), byref(c_uint32())
    )
    return user


@cache
def _private() -> int | None:
    """A security descriptor for this user and the system alone. A folder's files inherit it."""
    name, descriptor = c_wchar_p(), c_void_p()
    function("advapi32.ConvertSidToStringSidW", "npp")(_user()[0], byref(name))
    function("advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW", "nsnpp")(
        f"D:P(A;OICI;FA;;;{name.value})(A;OICI;FA;;;SY)", 1, byref(descriptor), None
    )
    return descriptor.value


def open_private(path: Path) -> int:
    security = struct.pack("LPL0P", struct.calcsize("LPL0P"), _private(), False)
    handle = function("kernel32.CreateFileW", "psnnpnnp", _INVALID_HANDLE)(
        str(path), _READ_AND_WRITE, _SHARE_ALL, security, _OPEN_ALWAYS, 0, None
    )
    return msvcrt.open_osfhandle(handle, os.O_RDWR | os.O_NOINHERIT)


def restrict(folder: Path) -> None:
    function("advapi32.SetFileSecurityW", "nsnp")(str(folder), _ACCESS_LIST, _private())


def is_own(descriptor: int) -> bool:
    """An administrator's files belong to that whole group, which counts too."""
    owner, security, is_member = c_void_p(), c_void_p(), c_uint32()
    if error := function("advapi32.GetSecurityInfo", "npnnppppp", None)(
        *(msvcrt.get_osfhandle(descriptor), _FILE_OBJECT, _OWNER),
        *(byref(owner), None, None, None, byref(security)),
    ):
        raise ctypes.WinError(error)
    try:
        function("advapi32.CheckTokenMembership", "nppp")(None, owner, byref(is_member))
        return bool(is_member or function("advapi32.EqualSid", "npp", None)(owner, _user()[0]))
    finally:
        function("kernel32.LocalFree", "pp", None)(security)


def try_to_lock(descriptor: int) -> bool:
    """Locks a byte far past the end, since nobody else could read a locked one."""
    try:
        function("kernel32.LockFile", "npnnnn")(msvcrt.get_osfhandle(descriptor), 0, 1 << 30, 1, 0)
    except OSError as error:
        return error.winerror != _LOCK_VIOLATION  # some shares have no locks
    return True
