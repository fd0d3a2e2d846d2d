"""Work that crashes, stalls or fills the memory costs only its own process."""

import contextvars
import faulthandler
import os
import signal
import time

import psutil
import pytest

from forerun import LLM, SamplingParams
from forerun.errors import InputError, LimitExceeded, WorkerLost
from forerun.system.workers import spawned, worker
from forerun.system.workers.worker import Workers
from forerun.utils.bugs import WorkerBug
from systems import WINDOWS, only_on_linux
from waiting import until

TOTAL = contextvars.ContextVar("total", default=0)


class Resident:
    warm = False

    def preload(self):
        self.warm = True

    def about(self, value):
        return self.warm, value, os.getpid(), psutil.Process().ppid()

    def add(self, number):
        TOTAL.set(TOTAL.get() + number)
        return TOTAL.get()

    def spin(self):
        while True:
            pass

    def crash(self):
        faulthandler._read_null()

    def hoard(self):
        return len(b"a" * (2 << 30)), time.sleep(60)

    def keep(self):
        self.kept = b"a" * (200 << 20)

    def refuse(self):
        raise InputError("no")

    def stumble(self):
        raise KeyError("a private matter")

    def escape_the_kernel(self):
        """Leaves only the limits that the parent watches, as on Windows."""
        if not WINDOWS:
            import resource

            signal.signal(signal.SIGPROF, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_AS, [resource.getrlimit(resource.RLIMIT_AS)[1]] * 2)


class Stillborn:
    def preload(self):
        os._exit(7)


@pytest.fixture(scope="module", params=list(dict.fromkeys([worker.DefaultSource, spawned.Spawner])))
def workers(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "DefaultSource", request.param)
        yield Workers(Resident())


@pytest.fixture
def spawning(monkeypatch):
    monkeypatch.setattr(worker, "DefaultSource", spawned.Spawner)
    monkeypatch.setattr(spawned, "MAX_SHARED", 1)
    return Workers(Resident())


def pid_of(one):
    return one.call(Resident.about, 0, seconds=5)[2]


@pytest.mark.parametrize(
    ("work", "seconds", "cause"),
    [
        (Resident.spin, 0.1, "the job passed its limit of 0.1 s"),
        (Resident.crash, 30, "crashed"),
        (Resident.hoard, 30, "limit is 1.00 GB"),
    ],
)
def test_a_limit_ends_one_worker_and_is_named(workers, work, seconds, cause):
    neighbour, one = workers.new("another"), workers.new("the job")
    if worker.DefaultSource is spawned.Spawner:
        one.call(Resident.escape_the_kernel, seconds=5)
    with pytest.raises(LimitExceeded, match=cause):
        one.call(work, seconds=seconds)
    assert not one.usable
    assert neighbour.call(Resident.about, 7, seconds=5)[:2] == (True, 7)


def test_an_error_leaves_the_worker_usable_and_a_bug_quotes_nothing(workers):
    one = workers.new("the job")
    with pytest.raises(InputError, match="no"):
        one.call(Resident.refuse, seconds=5)
    with pytest.raises(WorkerBug, match=r"^KeyError at .*test_workers.py:\d+$"):
        one.call(Resident.stumble, seconds=5)
    assert one.usable


@pytest.mark.parametrize("closed", [False, True])
def test_closing_or_dropping_a_worker_ends_its_work(workers, closed):
    process = psutil.Process(pid_of(one := workers.new("the job")))
    idle = process.cpu_times().user
    one.send(Resident.spin, seconds=1000)
    until(lambda: process.cpu_times().user > idle + 0.05)
    one = one.close() if closed else None
    until(lambda: not psutil.pid_exists(process.pid), 10)


def test_a_worker_that_is_killed_is_lost_and_another_can_be_had(workers):
    process = psutil.Process(pid_of(one := workers.new("the job")))
    idle = process.cpu_times().user
    one.send(Resident.spin, seconds=1000)
    until(lambda: process.cpu_times().user > idle + 0.05)
    process.kill()
    with pytest.raises(WorkerLost, match="try again"):
        one.receive()
    assert pid_of(workers.new("the job")) != process.pid


@only_on_linux
def test_the_fork_server_starts_again_if_it_is_killed(monkeypatch):
    from forerun.system.workers.forked import ForkServer

    monkeypatch.setattr(worker, "DefaultSource", ForkServer)
    workers = Workers(Resident())
    parent = psutil.Process(workers.new("the job").call(Resident.about, 0, seconds=5)[3])
    parent.kill()
    until(lambda: parent.status() == psutil.STATUS_ZOMBIE)
    assert workers.new("the job").call(Resident.about, 0, seconds=5)[3] != parent.pid


def test_a_spawned_process_serves_the_next_worker_without_the_last_ones_state(spawning):
    first = spawning.new("one", lasting=True)
    pid = pid_of(first)
    assert first.call(Resident.add, 5, seconds=5) == 5
    first.close()
    second = spawning.new("another", lasting=True)
    assert (pid_of(second), second.call(Resident.add, 1, seconds=5)) == (pid, 1)


def test_workers_that_share_a_process_keep_their_state_when_one_ends_it(spawning):
    *others, culprit = shared = [spawning.new("the job", lasting=True) for _ in range(3)]
    assert len(set(map(pid_of, shared))) == 1
    assert pid_of(spawning.new("a body")) != pid_of(culprit)
    for number, one in enumerate(others, 1):
        one.call(Resident.add, number, seconds=5)
    culprit.send(Resident.crash, seconds=30)
    for one in shared:
        one.send(Resident.add, 10, seconds=5)
    assert [one.receive() for one in others] == [11, 12]
    for _ in range(2):
        with pytest.raises(LimitExceeded, match="crashed"):
            culprit.receive()


def test_a_history_that_is_too_long_to_repeat_loses_its_worker(spawning, monkeypatch):
    monkeypatch.setattr(spawned, "_MAX_HISTORY", 2)
    one, culprit = (spawning.new("the job", lasting=True) for _ in range(2))
    assert [one.call(Resident.add, 1, seconds=5) for _ in range(3)] == [1, 2, 3]
    with pytest.raises(LimitExceeded):
        culprit.call(Resident.crash, seconds=30)
    with pytest.raises(WorkerLost):
        one.call(Resident.add, 1, seconds=5)


def test_spawned_processes_end_with_their_workers(monkeypatch):
    monkeypatch.setattr(worker, "DefaultSource", spawned.Spawner)
    pid = pid_of(Workers(Resident()).new("the job"))
    until(lambda: not psutil.pid_exists(pid), 10)


def test_a_process_that_has_grown_is_replaced_for_the_next_worker(spawning):
    pid = pid_of(first := spawning.new("a large body"))
    first.call(Resident.keep, seconds=30)
    first.close()
    assert pid_of(spawning.new("another")) != pid


def test_a_start_that_fails_is_not_blamed_on_the_call(monkeypatch):
    monkeypatch.setattr(worker, "DefaultSource", spawned.Spawner)
    with pytest.raises(WorkerLost, match=r"no process could be started for the job .*status 7"):
        pid_of(Workers(Stillborn()).new("the job"))


def test_grammars_that_share_a_process_give_the_same_tokens_though_it_is_ended(tiny, spawning):
    def stream(llm, pattern):
        return llm.stream("Hi", SamplingParams(regex=pattern, temperature=1, seed=1, logprobs=1))

    patterns = ["[a-f]{12}", "[0-9]{12}"]
    with LLM(tiny, draft="none") as plain:
        alone = [list(stream(plain, one))[-1].completion.logprobs for one in patterns]
    with LLM(tiny, draft=tiny, draft_tokens=3) as llm:
        streams = [stream(llm, one) for one in patterns]
        for one in streams:
            next(one)
        culprit = llm._runtime.chat.workers.new("the grammar", lasting=True)
        with pytest.raises(LimitExceeded, match="crashed"):
            culprit.call(Resident.crash, seconds=60)
        assert [list(one)[-1].completion.logprobs for one in streams] == alone
