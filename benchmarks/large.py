"""Packs and decodes a random checkpoint of Llama 3 8B's shape at q4. It needs 21 GB of disk."""

import argparse
import json
import resource
import shutil
import statistics
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from forerun import SamplingParams
from forerun.bench.probes import read_bandwidth
from forerun.runtime.drafters.small_models import GENERAL
from forerun.runtime.model import Model
from forerun.weights.checkpoint import CONFIG, TOKENIZER
from forerun.weights.packed.layout import PRECISIONS, Layout
from forerun.weights.safetensors.folder import Folder
from forerun.weights.safetensors.safetensors_reader import SafetensorsReader
from harness import Rig
from shapes import LLAMA_3_8B


def write(folder: Path) -> None:
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(LLAMA_3_8B))
    shutil.copy(Folder(GENERAL.chat).folder / TOKENIZER, folder)
    spec, shards = Model.open(folder).spec, {}
    noise = np.random.default_rng(0).normal(0, 0.02, 10_000_019).astype(ml_dtypes.bfloat16)
    for number, tensor in enumerate(Layout(spec, PRECISIONS["q4"]).distinct_tensors):
        name = SafetensorsReader("", [], spec).place(tensor).name
        source = np.roll(noise, 997 * number) if tensor.format else np.ones(1, noise.dtype)
        shards[name] = f"{number}.safetensors"
        save_file({name: np.resize(source, tensor.shape)}, folder / shards[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["write", "run"])
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    if options.step == "write":
        write(options.folder)
        return
    started = time.perf_counter()
    rig = Rig(options.folder, precision="q4", draft="none")
    print(f"loaded in {time.perf_counter() - started:.0f} s")
    target, speeds, peaks = rig.native, [], []
    for first in range(4):
        [answer] = rig.generate([[first, 5, 6]], SamplingParams(max_tokens=12, ignore_eos=True))
        speeds.append(answer.stats.tokens_per_second)
        peaks.append(read_bandwidth(target.weights.data, target.pool, repeats=1))
    speed, peak = statistics.harmonic_mean(speeds), statistics.mean(peaks)
    print(
        f"{speed:.2f} tokens/s, {speed * target.bytes_per_pass / peak:.0%} of {peak / 1e9:.1f} GB/s"
    )
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(f"at most {resident / 2**30:.2f} GB resident")


if __name__ == "__main__":
    main()
