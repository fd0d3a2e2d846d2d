"""The cores and memory that are found, on imitations of /proc and /sys."""

import os
import struct
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from forerun.config import parse_config
from forerun.runtime.runtime import load_runtime
from forerun.system import cgroups, macos
from forerun.system import cores as counting
from forerun.system.cores import physical_cores
from forerun.system.memory import SYSTEM_PAGE, Memory, available_memory, map_file

MB = 1 << 20
V1 = "4:memory:/pod/app\n2:cpu,cpuacct:/pod/app\n1:cpuset:/other\n0::/\n"


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes files, for a machine of eight CPUs."""
    pytest.importorskip("resource")
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(counting, "_DEVICES", tmp_path)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".replace("$", str(tmp_path)))

    return write


def found():
    return physical_cores(), available_memory()


@pytest.mark.parametrize("limited", ["", "slice/", "slice/app/"])
def test_limits_at_any_level_of_version_2(system, limited):
    system({"cgroup": "0::/slice/app\n", "mountinfo": "1 0 0:1 / $/v2 rw shared:9 - cgroup2 c rw"})
    for group in ("", "slice/", "slice/app/"):
        system({f"v2/{group}cpu.max": "max 100000\n", f"v2/{group}memory.max": "max\n"})
    system({"v2/slice/neighbour/memory.max": MB})
    system({f"v2/{limited}cpu.max": "250000 100000\n", f"v2/{limited}memory.max": 90 * MB})
    assert found() == (3, 90 * MB)
    stat = f"anon {20 * MB}\nactive_file {10 * MB}\ninactive_file {30 * MB}\n"
    system({f"v2/{limited}memory.current": 60 * MB, f"v2/{limited}memory.stat": stat})
    assert found() == (3, 70 * MB)
    system({f"v2/{limited}memory.high": 50 * MB})
    assert found() == (3, 30 * MB)


@pytest.mark.parametrize(
    ("top", "limited"), [("/", "pod/"), ("/", "pod/app/"), ("/pod", "app/"), ("/pod/app", "")]
)
def test_limits_at_any_level_of_version_1(system, top, limited):
    mounts = (f"1 0 0:1 {top} $/{c} rw - cgroup c rw,{c}\n" for c in ("memory", "cpu,cpuacct"))
    system({"cgroup": V1, "mountinfo": "".join(mounts)})
    for group, quota, size in (("", -1, 2**63 - 4096), (limited, 50000, 90 * MB)):
        system(
            {
                f"cpu,cpuacct/{group}cpu.cfs_quota_us": quota,
                f"cpu,cpuacct/{group}cpu.cfs_period_us": 100000,
                f"memory/{group}memory.limit_in_bytes": size,
                f"memory/{group}memory.usage_in_bytes": 50 * MB,
                f"memory/{group}memory.stat": f"inactive_file 0\ntotal_inactive_file {40 * MB}\n",
            }
        )
    assert found() == (1, 80 * MB)


@pytest.mark.parametrize(("allowed", "cores"), [(range(8), 2), (range(2, 8), 1), (range(5, 8), 3)])
def test_intels_efficiency_cores_count_only_if_there_are_no_others(
    system, monkeypatch, allowed, cores
):
    system({"cpu_core/cpus": "0-2,3\n"})
    for cpu, siblings in enumerate(["0-1", "0-1", "2-3", "2-3", 4, 5, 6, 7]):
        system({f"system/cpu/cpu{cpu}/topology/thread_siblings_list": siblings})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert physical_cores() == cores


@pytest.mark.parametrize(
    ("capacities", "cores"),
    [
        ([414] * 4 + [1024] * 4, 4),
        ([160] * 4 + [498] * 2 + [1024] * 2, 4),
        ([718, 718, 731, 731, 997, 997, 1017, 1024], 4),
        ([950] * 6 + [1024] * 2, 8),
        ([1024] * 8, 8),
        ([], 8),
    ],
)
def test_arms_little_cores_are_left_out(system, capacities, cores):
    system({f"system/cpu/cpu{cpu}/cpu_capacity": size for cpu, size in enumerate(capacities)})
    assert physical_cores() == cores


@pytest.fixture
def mac(monkeypatch):
    """The numbers that sysctl gives."""
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(macos, "sysctl", (numbers := Counter()).__getitem__)
    return numbers


@pytest.mark.parametrize(("fast", "cores"), [(6, 6), (0, 10)])
def test_apples_performance_cores(mac, monkeypatch, fast, cores):
    monkeypatch.setattr(counting.psutil, "cpu_count", lambda logical: 10)
    mac["hw.perflevel0.physicalcpu"] = fast
    assert physical_cores() == cores


def test_a_macs_cached_files_count_as_available(system, mac, monkeypatch):
    monkeypatch.setattr(counting.psutil, "virtual_memory", lambda: SimpleNamespace(available=MB))
    assert available_memory() == MB
    mac.update({"vm.page_free_count": 100, "vm.page_pageable_external_count": 900})
    assert available_memory() == 1000 * SYSTEM_PAGE


@pytest.mark.parametrize(
    ("maker", "allowed", "cores"),
    [
        ("Intel64 Family 6 Model 154, GenuineIntel", range(8), 2),
        ("Intel64 Family 6 Model 154, GenuineIntel", range(2, 8), 1),
        ("Intel64 Family 6 Model 154, GenuineIntel", range(5, 8), 3),
        ("AMD64 Family 26 Model 36, AuthenticAMD", range(8), 6),
    ],
)
def test_efficiency_cores_on_windows(monkeypatch, maker, allowed, cores):
    monkeypatch.setenv("PROCESSOR_IDENTIFIER", maker)
    cpu_sets = b"".join(
        struct.pack("<IIIH6BIQ", 32, 0, 256 + cpu, 0, cpu, core, 0, 0, core < 4, 0, 0, 0)
        for cpu, core in enumerate([0, 0, 2, 2, 4, 5, 6, 7])
    )
    assert counting.windows_fast_cores(cpu_sets, allowed) == cores


def test_this_machines_own_cores_and_memory_are_found():
    cores, memory = found()
    assert 1 <= cores <= os.cpu_count()
    assert 0 < memory <= psutil.virtual_memory().total


def test_discarded_memory_goes_back_to_the_system_and_can_be_claimed_again():
    memory = Memory(4096 * MB, sparse=True)
    memory.claim(MB + 1, 200 * MB)
    memory.bytes[MB + 1 : 200 * MB] = 7
    before = psutil.Process().memory_info().rss
    memory.discard(MB + 2, 200 * MB - 1)
    if sys.platform != "darwin":  # there reusable pages count as resident until they are taken
        assert psutil.Process().memory_info().rss < before - 150 * MB
    assert memory.bytes[[MB + 1, 200 * MB - 1]].tolist() == [7, 7]
    memory.claim(2 * MB, 3 * MB)
    assert set(memory.bytes[2 * MB : 3 * MB].tolist()) <= {0, 7}


@pytest.mark.skipif(
    sys.platform != "linux" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="needs Linux's huge pages",
)
def test_a_mapped_file_asks_for_huge_pages(tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(4 * MB))
    with path.open("rb") as stream, map_file(stream.fileno()):
        entry = Path("/proc/self/smaps").read_text().split(str(path))[1]
    assert "hg" in entry.split("VmFlags:")[1].splitlines()[0].split()


def test_memory_is_planned_for_as_many_as_may_run(tiny):
    runtime = load_runtime(replace(parse_config(tiny, memory="1GB"), max_running=60))
    pool = runtime.target.kv.pool
    assert pool.total * pool.slots_per_page == 60 * runtime.target.context
    assert runtime.engine().max_running == 60
