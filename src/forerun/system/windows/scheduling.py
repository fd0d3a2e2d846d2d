"""Windows' cores, and the lives of its processes."""

import ctypes
import struct
import sys
from ctypes import byref, c_uint32
from functools import cache

from forerun.system.windows.win32 import function

assert sys.platform == "win32"

_OWN_PROCESS = -1
_MAX_CPU_SET_BYTES = 1 << 16
_POWER_THROTTLING, _EXECUTION_SPEED = 4, 1
_EXTENDED_LIMITS, _KILL_ON_CLOSE, _SET_QUOTA_AND_TERMINATE = 9, 0x2000, 0x101
_NO_FAULT_DIALOGS = 3


def cpu_sets() -> bytes:
    """A SYSTEM_CPU_SET_INFORMATION for each logical processor."""
    records, size = ctypes.create_string_buffer(_MAX_CPU_SET_BYTES), c_uint32()
    function("kernel32.GetSystemCpuSetInformation", "npnppn", None)(
        records, len(records), byref(size), _OWN_PROCESS, 0
    )
    return records.raw[: size.value]


def refuse_throttling() -> None:
    state = struct.pack("3L", 1, _EXECUTION_SPEED, 0)  # a version, what is set, and its value
    function("kernel32.SetProcessInformation", "npnpn", None)(
        _OWN_PROCESS, _POWER_THROTTLING, state, len(state)
    )


def crash_without_a_dialog() -> None:
    function("kernel32.SetErrorMode", "nn", None)(_NO_FAULT_DIALOGS)


def end_with_this_process(pid: int) -> None:
    """Has a child end when this process does, even if the child is paused or stuck."""
    child = function("kernel32.OpenProcess", "pnnn")(_SET_QUOTA_AND_TERMINATE, False, pid)
    # Whoever started us may forbid it. The child still ends when it finds its socket closed.
    function("kernel32.AssignProcessToJobObject", "npp", None)(_job(), child)
    function("kernel32.CloseHandle", "np")(child)


@cache
def _job() -> int:
    job: int = function("kernel32.CreateJobObjectW", "pps")(None, None)
    limits = struct.pack("16xL124x", _KILL_ON_CLOSE)  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
    function("kernel32.SetInformationJobObject", "npnpn")(
        job, _EXTENDED_LIMITS, limits, len(limits)
    )
    return job
