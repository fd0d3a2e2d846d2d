"""What runs in a process of its own: compiling for real GPUs, and the benchmark."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from checkpoints import make_checkpoint

pytest.importorskip("triton")

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(tmp_path, capability):
    script = Path(__file__).with_name("ahead_of_time.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    out = subprocess.check_output(
        [sys.executable, script, str(capability)], env=environment, text=True
    )
    compiled = [line.split() for line in out.splitlines()]
    sources = "".join(path.read_text() for path in ROOT.glob("src/forerun/backends/triton/*.py"))
    assert {name for name, _ in compiled} == set(re.findall(r"def (\w+_kernel)\(", sources))
    # What a block may have on the smallest GPU of capability 8.
    assert capability > 80 or max(int(shared) for _, shared in compiled) <= 99 << 10


def test_every_launch_of_a_request_passes_tritons_launcher(tmp_path):
    model = make_checkpoint(tmp_path / "model", num_hidden_layers=1)
    environment = {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path),
        "FORERUN_TRITON": "1",
    }
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), "90", model]
    out = subprocess.check_output(command, env=os.environ | environment, text=True)
    assert {"chunk_kernel", "merge_kernel"} < set(out.split())


def test_the_benchmark_runs_at_a_tiny_size():
    program = "import quick_interpreter, gpus, gpu; gpus.hurry_the_interpreter(setattr); gpu.main()"
    command = [sys.executable, "-c", program, "--tiny"]
    paths = os.pathsep.join([str(ROOT / "benchmarks"), *sys.path])
    environment = os.environ | {"FORERUN_TRITON": "1", "HF_HUB_OFFLINE": "1", "PYTHONPATH": paths}
    out = subprocess.check_output(command, env=environment, text=True)
    for words in ("exact, sampled", "times transformers'", "SIMULATED", "16 rows", "2 clients"):
        assert words in out
