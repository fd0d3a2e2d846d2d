"""What each operating system does in its own way. These also run under Wine."""

import os
import subprocess
import sys
import threading

import psutil
import pytest

from forerun.runtime.catalogue import aliases
from forerun.system.file_access import is_own, open_private, restrict, try_to_lock
from forerun.system.processes import set_paused, start_module
from forerun.system.standard_streams import has_input, is_terminal
from forerun.utils import files
from systems import WINDOWS, is_private
from waiting import has_ended, until

only_on_windows = pytest.mark.skipif(not WINDOWS, reason="only Windows has this")
ECHO = """
from forerun.system.processes import become_background, parent_socket
parent = parent_socket()
become_background()
while data := parent.recv(1):
    parent.sendall(data)
"""


@pytest.fixture
def echo(tmp_path, monkeypatch):
    """A module for a child to run."""
    (tmp_path / "echo.py").write_text(ECHO)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_private_files_and_folders(tmp_path):
    restrict(tmp_path)
    with open(open_private(tmp_path / "é"), "wb") as stream:
        stream.write(b"a\nb")
        assert is_own(stream.fileno())
    assert (tmp_path / "é").read_bytes() == b"a\nb"
    assert is_private(tmp_path)
    assert is_private(tmp_path / "é")


def test_a_locked_file_can_be_read_but_not_locked_again(tmp_path):
    (path := tmp_path / "answers").write_bytes(b"some")
    with path.open("ab") as first, path.open("ab") as second:
        assert (try_to_lock(first.fileno()), try_to_lock(second.fileno())) == (True, False)
        assert path.read_bytes() == b"some"
        first.close()
        assert try_to_lock(second.fileno())


@only_on_windows
def test_a_file_that_is_open_is_waited_for_and_then_named(tmp_path, monkeypatch):
    def write():
        with files.atomic_write(path) as stream:
            stream.write(b"new")

    (path := tmp_path / "table.csv").write_bytes(b"old")
    with path.open("rb") as reader:
        with pytest.raises(PermissionError, match=r"another program.*table.csv"):
            write()
        assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
        monkeypatch.setattr(files.time, "sleep", lambda _: reader.close())
        write()
    assert path.read_bytes() == b"new"


@only_on_windows
def test_a_drive_is_no_repository():
    assert aliases(r"C:\models\Tiny-Q4_0.gguf") & {"c", "tiny-q4_0.gguf"} == {"tiny-q4_0.gguf"}


def test_a_pipe_has_input_when_it_is_written_to_or_closed():
    ends = os.pipe()
    with open(ends[0], "rb", 0) as reader, open(ends[1], "wb", 0) as writer:
        assert not has_input(reader, 0.01)
        threading.Timer(0.05, writer.write, [b"a"]).start()
        assert (has_input(reader, 60), reader.read(1), has_input(reader, 0)) == (True, b"a", False)
        writer.close()
        assert has_input(reader, 60)
    with open(os.devnull) as nothing:
        assert not is_terminal(nothing)


def test_a_background_child_is_paused_and_goes_on(echo):
    process, child = start_module("echo", {}, pausable=True)
    with process, child:
        child.sendall(b"a")
        assert child.recv(1) == b"a"
        assert psutil.Process(process.pid).nice() != psutil.Process().nice()
        set_paused(process, True)
        child.sendall(b"b")
        child.settimeout(0.3)
        with pytest.raises(TimeoutError):
            child.recv(1)
        set_paused(process, False)
        child.settimeout(60)
        assert child.recv(1) == b"b"


@only_on_windows
def test_a_paused_child_ends_when_its_parent_is_killed(echo):
    program = """if True:
        from forerun.system.processes import set_paused, start_module
        process, child = start_module("echo", {}, pausable=True)
        child.sendall(b"a"), child.recv(1), set_paused(process, True)
        input(f"{process.pid}\\n")
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=echo, **pipes) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    until(lambda: has_ended(child))
