"""Work that crashes, stalls or fills the memory costs only its own process."""

import ctypes
import os

import psutil
import pytest

from forerun.errors import InputError, LimitExceeded
from forerun.system.workers import Workers
from forerun.utils.bugs import WorkerBug
from waiting import until


class Resident:
    warm = False

    def preload(self):
        self.warm = True

    def about(self, value):
        return self.warm, value, os.getpid(), os.getppid()

    def spin(self):
        while True:
            pass

    def crash(self):
        ctypes.string_at(0)

    def hoard(self):
        return bytearray(2 << 30)

    def refuse(self):
        raise InputError("no")

    def stumble(self):
        raise KeyError("a private matter")


@pytest.fixture(scope="module")
def workers():
    return Workers(Resident())


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (Resident.spin, "the job passed its limit of 0.1 s"),
        (Resident.crash, "crashed"),
        (Resident.hoard, "limit is 1.00 GB"),
    ],
)
def test_a_limit_ends_one_worker_and_is_named(workers, work, cause):
    neighbour, worker = workers.fork("another"), workers.fork("the job")
    with pytest.raises(LimitExceeded, match=cause):
        worker.call(work, seconds=0.1)
    assert not worker.usable
    assert neighbour.call(Resident.about, 7, seconds=5)[:2] == (True, 7)


def test_an_error_leaves_the_worker_usable_and_a_bug_quotes_nothing(workers):
    worker = workers.fork("the job")
    with pytest.raises(InputError, match="no"):
        worker.call(Resident.refuse, seconds=5)
    with pytest.raises(WorkerBug, match=r"^KeyError at .*test_workers.py:\d+$"):
        worker.call(Resident.stumble, seconds=5)
    assert worker.usable


@pytest.mark.parametrize("closed", [False, True])
def test_closing_or_dropping_a_worker_ends_its_work(workers, closed):
    worker = workers.fork("the job")
    pid = worker.call(Resident.about, 0, seconds=5)[2]
    worker.send(Resident.spin, seconds=1000)
    worker = worker.close() if closed else None
    until(lambda: not psutil.pid_exists(pid), 10)


def test_the_fork_server_starts_again_if_it_is_killed(workers):
    parent = psutil.Process(workers.fork("the job").call(Resident.about, 0, seconds=5)[3])
    parent.kill()
    until(lambda: parent.status() == psutil.STATUS_ZOMBIE)
    assert workers.fork("the job").call(Resident.about, 0, seconds=5)[3] != parent.pid
