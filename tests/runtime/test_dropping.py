"""What an LLM holds is given back when it is dropped."""

import gc
import sys
import weakref

import psutil
import pytest

from forerun import LLM, SamplingParams
from forerun.system.file_access import open_file_count
from heads import make_head

SHORT = SamplingParams(max_tokens=4)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_threads_files_and_mappings_return(roomy, tiny_sibling, tmp_path, no_collector):
    process, drafters = psutil.Process(), [tiny_sibling, make_head(tmp_path), "self", "lookup"]

    def held_after(times):
        for _ in range(times):
            LLM(roomy, draft=drafters, threads=3).generate("Hello", SHORT)
        return process.num_threads(), open_file_count(), process.memory_info()

    threads, files, memory = held_after(2)
    later_threads, later_files, later = held_after(10)
    assert later_threads <= threads
    assert later_files <= files
    assert later.rss - memory.rss < 8 << 20
    assert later.vms - memory.vms < 256 << 20  # each maps over 300 MB for KV


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_weights_go_with_the_last_open_stream(tiny, backend, no_collector):
    llm = LLM(tiny, backend=backend)
    target, stream = llm._runtime.target, llm.stream("Hello", SHORT)
    weights = weakref.ref(target.weights if backend == "native" else target._network)
    del llm, target
    assert len(list(stream)) == 4
    assert weights() is None


def test_an_open_stream_in_a_cycle_is_collected_quietly(tiny, monkeypatch):
    faults = []
    monkeypatch.setattr(sys, "unraisablehook", faults.append)
    cycle = [LLM(tiny).stream("Hello", SamplingParams(max_tokens=99, ignore_eos=True))]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    assert faults == []
