"""A checkpoint or a head that was changed at random runs, or is refused with a ForerunError."""

import json
import shutil
import struct

import pytest

from checkpoints import TEMPLATE, make_checkpoint
from families import FAMILIES, LATER_FAMILIES, LLAMA3_ROPE, LONGROPE, YARN
from file_fuzzing import change_bytes, change_tree, fuzz, odd_value
from forerun.runtime.model import Model
from forerun.runtime.provenance import Provenance, tokenizer_fingerprint
from heads import TAPS, as_specforge, make_head

# Entries that these files lack, but that are read.
EXTRAS = {
    "config.json": {
        **{key: value for family in FAMILIES.values() for key, value in family.items()},
        "rope_scaling": YARN,
        "rope_parameters": LLAMA3_ROPE,
        "rope_theta": 1e4,
        "rope_local_base_freq": 1e4,
        "partial_rotary_factor": 0.5,
        "layer_types": ["sliding_attention", "full_attention"],
        "no_rope_layers": [1, 0],
        "sliding_window_pattern": 2,
        "text_config": {"hidden_size": 64},
        "eagle_config": {TAPS: [0, 0, 0], "use_aux_hidden_state": True},
        "target_hidden_size": 64,
        **dict.fromkeys(["fc_norm", "norm_before_fc", "norm_before_residual"], True),
    },
    "generation_config.json": {
        "do_sample": True,
        "eos_token_id": [257, 3],
        **dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], 0.5),
        "top_k": 5,
    },
    "tokenizer.json": {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": ""},
        "decoder": {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    },
    "tokenizer_config.json": {
        "bos_token": {"content": "<|im_start|>"},
        "chat_template": [{"name": "default", "template": TEMPLATE}],
    },
}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("sharded"), shard="100KB")


@pytest.fixture(scope="module")
def heads(tiny, tmp_path_factory):
    head = make_head(tmp_path_factory.mktemp("head"), taps=(1, 1, 1))
    both = head, as_specforge(head, tmp_path_factory.mktemp("specforge"))
    record = Provenance("head", "tiny", "", tokenizer_fingerprint(Model.open(tiny)), 0.5)
    for folder in both:
        (folder / "forerun.json").write_text(record.to_json())
        (folder / "frequent_tokens.json").write_text('{"tokens": [1, 2, 3]}')
    return both


def changed_json(rng, data, extras=None):
    if rng.random() < 0.1:
        return change_bytes(rng, data, len(data))
    tree = json.loads(data)
    if extras and "model_type" in tree and rng.random() < 0.5:
        tree["model_type"] = rng.choice(list(FAMILIES))
        tree["rope_parameters"] = json.loads(json.dumps(rng.choice([LONGROPE, YARN, LLAMA3_ROPE])))
    for _ in range(rng.randint(1, 3)):
        change_tree(rng, tree, extras)
    return json.dumps(odd_value(rng) if rng.random() < 0.02 else tree).encode()


def changed_safetensors(rng, data):
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    entry = header[rng.choice([name for name in header if name != "__metadata__"])]
    # The library checks that sizes add up, so only changes that keep them reach our own checks.
    match rng.randrange(5):
        case 0:
            return change_bytes(rng, data, rng.choice([end, len(data)]))
        case 1:
            entry["dtype"] = rng.choice(["F16", "I16", "U16", "F64", "U64"])
        case 2:
            entry["shape"] = rng.choice([entry["shape"][::-1], [1, *entry["shape"]]])
        case 3:
            name = rng.choice(list(header))
            header[rng.choice(["language_model.", "x"]) + name] = header.pop(name)
        case _:
            change_tree(rng, header)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data[end:]


def changed_copy(rng, source, folder, pattern):
    shutil.rmtree(folder, ignore_errors=True)
    path = rng.choice(sorted(shutil.copytree(source, folder).glob(pattern)))
    if path.suffix == ".json":
        path.write_bytes(changed_json(rng, path.read_bytes(), EXTRAS.get(path.name)))
    else:
        path.write_bytes(changed_safetensors(rng, path.read_bytes()))
    return folder


@pytest.mark.parametrize(
    ("pattern", "cases"),
    [
        ("config.json", 60),
        ("generation_config.json", 15),
        ("tokenizer*.json", 40),
        ("*.index.json", 15),
        ("*.safetensors", 30),
    ],
)
def test_a_changed_model(sharded, tmp_path, pattern, cases):
    fuzz(cases, lambda rng: {"model": changed_copy(rng, sharded, tmp_path / "model", pattern)})


@pytest.mark.parametrize(
    ("pattern", "cases"), [("config.json", 30), ("f*.json", 15), ("*.safetensors", 20)]
)
def test_a_changed_head(tiny, heads, tmp_path, pattern, cases):
    def write(rng):
        head = changed_copy(rng, rng.choice(heads), tmp_path / "head", pattern)
        return {"model": tiny, "draft": head, "draft_tokens": 2}

    fuzz(cases, write)


@pytest.mark.parametrize("role", ["drafter", "on PyTorch"])
def test_a_changed_model_in_another_role(tiny, sharded, tmp_path, role):
    def write(rng):
        model = changed_copy(rng, sharded, tmp_path / "model", rng.choice(["config.json", "*"]))
        if role == "drafter":
            return {"model": tiny, "draft": model, "draft_tokens": 2}
        return {"model": model, "backend": "torch"}

    fuzz(8, write)


@pytest.mark.parametrize(("pattern", "cases"), [("config.json", 150), ("*.safetensors", 40)])
def test_a_changed_model_of_a_later_family(checkpoint_of, tmp_path, pattern, cases):
    def write(rng):
        source = checkpoint_of(rng.choice(list(LATER_FAMILIES)))
        return {"model": changed_copy(rng, source, tmp_path / "model", pattern)}

    fuzz(cases, write)
