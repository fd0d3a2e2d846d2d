"""A GGUF file that was changed at random runs, or is refused with a ForerunError."""

import copy

import pytest

from checkpoints import make_checkpoint
from families import FAMILIES
from file_fuzzing import change_bytes, change_tree, fuzz
from forerun.weights.gguf.header import read_header
from gguf_files import write_gguf
from gguf_headers import header_bytes, tensor_table

# Keys that these files lack, but that are read.
OWN = {
    "rope.freq_base": None,
    "rope.global.freq_base": 1e6,
    "rope.local.freq_base": 1e4,
    "rope.scale_linear": 2.0,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.yarn_beta_fast": 32.0,
    "attention.sliding_window_pattern": [True, False] * 3,
    "attention.causal": True,
    "expert_count": 0,
}
GENERAL = {
    "general.alignment": 32,
    "general.sampling.temp": 0.7,
    "general.sampling.top_k": 40,
    "split.no": 0,
    "split.count": 1,
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.scores": [0.0] * 258,
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": 256,
    "tokenizer.ggml.unknown_token_id": 0,
    "tokenizer.ggml.eos_token_ids": [257],
    "tokenizer.ggml.add_bos_token": True,
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    kinds, paths = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"], []
    for family in ("llama", "gemma3_text", "phi3"):
        folder = tmp_path_factory.mktemp(family)
        make_checkpoint(folder, family, **copy.deepcopy(FAMILIES[family]))
        paths.append(write_gguf(folder, folder / "m.gguf", lambda name: kinds[len(name) % 7]))
    return [(read_header(path), path.read_bytes()) for path in paths]


@pytest.mark.parametrize("part", ["metadata", "tensors", "header bytes", "any bytes"])
def test_a_changed_file(files, tmp_path, part):
    def write(rng):
        (metadata, stored), data = rng.choice(files)
        metadata, (start, tensors) = copy.deepcopy(metadata), tensor_table(stored)
        extras = {f"{metadata['general.architecture']}.{key}": v for key, v in OWN.items()}
        for _ in range(rng.randint(1, 3)):
            if part == "metadata":
                change_tree(rng, metadata, extras | GENERAL)
            elif part == "tensors":
                change_tree(rng, tensors)
            elif data:
                data = change_bytes(rng, data, start if part == "header bytes" else len(data))
        if "bytes" not in part:
            data = header_bytes(metadata, tensors) + data[start:]
        (tmp_path / "m.gguf").write_bytes(data)
        return {"model": tmp_path / "m.gguf", "precision": rng.choice(["auto", "auto", "q4"])}

    fuzz({"metadata": 80, "any bytes": 15}.get(part, 120), write)
