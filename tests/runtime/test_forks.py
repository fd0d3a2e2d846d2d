"""An LLM in a forked process works, or says at once why it cannot."""

import multiprocessing
import subprocess
import sys
import threading

import pytest
import torch

from forerun import LLM, Drafter, ForerunError, SamplingParams
from forerun.backends.pytorch import forks
from forerun.runtime.runtime import Runtime
from systems import not_on_windows

pytestmark = not_on_windows
SHORT = SamplingParams(max_tokens=8)
PROMPT = "Long enough for every step to be shared among the threads."


def answer(llm):
    return llm.generate(PROMPT, SHORT).token_ids


def in_a_child(work):
    """Its result, or the message of its ForerunError."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run():
        try:
            theirs.send(work())
        except ForerunError as error:
            theirs.send(str(error))

    child = context.Process(target=run)
    child.start()
    try:
        child.join(30)
        assert child.exitcode == 0
        return ours.recv()
    finally:
        child.kill()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_idle_llm_and_a_new_one_work_in_the_child(tiny, tiny_sibling, backend):
    def load():
        return LLM(tiny, draft=tiny_sibling, backend=backend, threads=2)

    llm = load()
    expected = answer(llm)
    assert in_a_child(lambda: [answer(llm), answer(load())]) == [expected] * 2
    assert answer(llm) == expected


def test_the_child_gets_threads_of_its_own_and_exits_in_the_ordinary_way(tiny):
    program = """if True:
        import os, signal, sys, time, psutil
        from forerun import LLM, SamplingParams
        used, unused, dropped = (LLM(sys.argv[1], threads=3) for _ in range(3))
        time.sleep(0.05)  # the workers fall asleep
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        signal.alarm(30)
        del dropped
        before = psutil.Process().num_threads()
        used.generate("Hello", SamplingParams(max_tokens=4))
        print(psutil.Process().num_threads() - before)
    """
    run = subprocess.run([sys.executable, "-c", program, tiny], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "2\n"), run.stderr


def test_an_open_stream_goes_on_in_both(tiny):
    llm = LLM(tiny, threads=2)
    expected, stream = answer(llm), llm.stream(PROMPT, SHORT)
    next(stream)
    assert in_a_child(lambda: [chunk.token_id for chunk in stream]) == expected[1:]
    assert [chunk.token_id for chunk in stream] == expected[1:]


def test_a_fork_in_the_middle_of_another_threads_step(tiny):
    inside, forked, answers = threading.Event(), threading.Event(), []

    class Waiting(Drafter):
        def propose(self, requests):
            inside.set()
            forked.wait(60)
            return [[] for _ in requests]

    llm = LLM(tiny, draft=Waiting(), draft_tokens=1, threads=2)
    unread = llm.stream(PROMPT, SHORT)
    thread = threading.Thread(target=lambda: answers.append(answer(llm)))
    thread.start()
    assert inside.wait(30)
    refusals = in_a_child(lambda: answer(llm)), in_a_child(lambda: next(unread))
    anew = in_a_child(lambda: answer(LLM(tiny, threads=2)))
    forked.set()
    thread.join()
    assert all("forked while its LLM was generating" in refusal for refusal in refusals)
    assert answers == [anew]


def test_a_gpu_is_refused_in_the_child(tiny, monkeypatch):
    monkeypatch.setattr(Runtime, "survives_fork", False)
    monkeypatch.setattr(forks, "_used", {"cuda"})
    llm = LLM(tiny)
    assert "spawn" in in_a_child(lambda: answer(llm))
    assert "spawn" in in_a_child(lambda: forks.check_usable(torch.device("cuda:1")))
