"""What tests do differently on Windows."""

import ctypes
import os
import re
import signal
import subprocess
import sys

import pytest

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")
not_on_windows = pytest.mark.skipif(WINDOWS, reason="Windows has no such thing")
only_on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this")

# For `Popen`, so that `interrupt` reaches that process and no other.
INTERRUPTIBLE = (
    {"creationflags": subprocess.CREATE_NO_WINDOW}
    if WINDOWS
    else {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
)
STOP = signal.SIGINT if WINDOWS else signal.SIGTERM

_PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1])) and kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def interrupt(process, number=STOP):
    """Sends a signal. On Windows it presses Ctrl-C, for every process on that one's console."""
    if WINDOWS:
        subprocess.run([sys.executable, "-S", "-c", _PRESS_CTRL_C, str(process.pid)], check=True)
    else:
        process.send_signal(number)


def skip_the_launcher():
    """A virtual environment's python.exe runs the real one as its child, which has another pid."""
    if WINDOWS:
        os.environ["__PYVENV_LAUNCHER__"], sys.executable = sys.executable, sys._base_executable
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # children inherit a deaf ear


def is_private(path):
    """Whether nobody has access but the owner, and on Windows the system."""
    if not WINDOWS:
        return path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600)
    descriptor, size, text = ctypes.create_string_buffer(4096), ctypes.c_uint(), ctypes.c_wchar_p()
    security = ctypes.windll.advapi32
    assert security.GetFileSecurityW(str(path), 4, descriptor, 4096, ctypes.byref(size))
    assert security.ConvertSecurityDescriptorToStringSecurityDescriptorW(
        descriptor, 1, 4, ctypes.byref(text), None
    )
    return len(set(re.findall(r";([^;]+)\)", text.value)) - {"SY"}) == 1
