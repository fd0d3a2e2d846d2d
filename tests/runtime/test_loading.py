"""Checkpoints, good and bad, the packed cache, and the memory budget."""

import errno
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import filelock
import psutil
import pytest

from checkpoints import SMALL, assert_idle, edit_json, make_checkpoint, random_tokens
from forerun import LLM, ForerunError, SamplingParams
from forerun.runtime import speculators
from forerun.runtime.drafters import drafter_set as drafters
from forerun.runtime.drafters.offers import Offer
from forerun.utils.sizes import parse_size
from forerun.weights.packed import packed_cache as cache_module
from forerun.weights.packed import packed_file
from loaded import Loaded
from systems import WINDOWS

SHORT = SamplingParams(max_tokens=8, logprobs=0)


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def packs(monkeypatch):
    """Counts how often weights are packed."""
    calls, pack = [], cache_module.pack
    monkeypatch.setattr(cache_module, "pack", lambda *args: calls.append(pack(*args)))
    return calls


def answer(folder, **options):
    return LLM(folder, **options).generate("Hello", SHORT).logprobs


def flip(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: flip(data, 0),
        lambda data: flip(data, 8),
        lambda data: flip(data, 20),
        lambda data: flip(data, len(data) // 2),
    ],
)
def test_a_damaged_cache_is_rebuilt(tiny, cache, packs, damage):
    expected = answer(tiny)
    assert (answer(tiny), len(packs)) == (expected, 1)
    [path] = cache.glob("*.packed")
    path.write_bytes(damage(path.read_bytes()))
    assert (answer(tiny), answer(tiny), len(packs)) == (expected, expected, 2)


def test_new_weights_or_a_new_layout_replace_the_cache(
    model, tiny_sibling, cache, packs, monkeypatch
):
    before = answer(model)
    shutil.copy2(tiny_sibling / "model.safetensors", model)
    after = answer(model)
    monkeypatch.setattr(packed_file, "FORMAT_VERSION", packed_file.FORMAT_VERSION + 1)
    assert answer(model) == after != before
    assert (len(packs), len(list(cache.glob("*.packed")))) == (3, 1)


def test_two_processes_pack_at_once(cache):
    command = [sys.executable, "-m", "forerun", "generate", "Hi", "-m", SMALL, "--max-tokens=8"]
    runs = [subprocess.Popen(command, stdout=-1, stderr=-1, text=True) for _ in range(2)]
    (first, notices), (second, more_notices) = (run.communicate() for run in runs)
    assert [run.returncode for run in runs] == [0, 0]
    assert first == second != "\n"
    assert (notices + more_notices).count("packing") == 1


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def test_an_interrupted_write_leaves_nothing(tiny, cache, monkeypatch):
    monkeypatch.setattr(Path, "replace", failing(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        LLM(tiny)
    assert list(cache.glob("*.packed*")) == []


def test_what_a_killed_process_left_is_removed(tiny, cache):
    LLM(tiny)
    [path] = cache.glob("*.packed")
    path.rename(f"{path}.123.part")
    LLM(tiny)
    assert list(cache.glob("*.packed*")) == [path]


# Permissions would not stop root, so the failures are put where the system would report them.
READ_ONLY = filelock.FileLock, "acquire", failing(OSError(errno.EROFS, "Read-only"))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (READ_ONLY, "Read-only"),
        ((Path, "replace", failing(OSError(errno.ENOSPC, "No space"))), "No space"),
        ((shutil, "disk_usage", lambda _: SimpleNamespace(free=1000)), "KB is needed"),
        (None, "already exists" if WINDOWS else "File exists"),
    ],
)
def test_a_cache_that_cannot_be_written(tiny, cache, packs, monkeypatch, caplog, fault, reason):
    expected = answer(tiny)
    shutil.rmtree(cache)
    if fault:
        monkeypatch.setattr(*fault)
    else:
        cache.touch()
    assert (answer(tiny), len(packs)) == (expected, 2)
    assert re.search(f"in memory.*{reason}.*FORERUN_CACHE", caplog.text)
    assert list(cache.glob("*.packed*")) == []


def test_a_read_only_cache_is_still_read(tiny, cache, packs, monkeypatch, caplog):
    expected = answer(tiny)
    monkeypatch.setattr(*READ_ONLY)
    assert (answer(tiny), len(packs), caplog.text) == (expected, 1, "")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba' keeps a state"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "twisted"}}, "RoPE scaling.*twisted"),
        ({"rope_parameters": 5}, "RoPE settings"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_key_value_heads": 3}, "divisor"),
        ({"num_hidden_layers": 3}, "layers.2.* is missing"),
        ({"num_hidden_layers": 1}, "layers.1.* beyond"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"intermediate_size": 97}, "has the shape"),
    ],
)
def test_a_config_that_cannot_run(model, changes, reason):
    edit_json(model / "config.json", **changes)
    with pytest.raises(ForerunError, match=reason):
        LLM(model, backend="native")


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
)
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_truncated_file_is_named(model, name, kept):
    LLM(model)
    data = (model / name).read_bytes()
    (model / name).write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(ForerunError, match=f"{name}.*download it again"):
        LLM(model)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_missing_file_is_named(model, name):
    (model / name).unlink()
    with pytest.raises(ForerunError, match=f"has no {name}"):
        LLM(model)


@pytest.mark.parametrize(
    "changes",
    [
        {"vocab": {"a": 2**31}},
        {"continuing_subword_prefix": "#####", "merges": [["a", "b"]]},  # the library panics
    ],
)
def test_a_tokenizer_that_would_break_its_library(model, changes):
    path = model / "tokenizer.json"
    edit_json(path, model=json.loads(path.read_text("utf-8"))["model"] | changes)
    with pytest.raises(ForerunError, match=r"tokenizer.json is truncated or damaged"):
        LLM(model)


def test_a_shard_index_cannot_point_elsewhere(tmp_path):
    make_checkpoint(tmp_path, shard="40KB")
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={"a": "../b.safetensors"})
    with pytest.raises(ForerunError, match="same folder"):
        LLM(tmp_path)


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"])
def test_weights_that_are_not_finite(tmp_path, name):
    make_checkpoint(tmp_path, edit=lambda m: m.get_parameter(name)[3].fill_(float("nan")))
    with pytest.raises(ForerunError, match=f"{name} holds NaN"):
        LLM(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_as_people_save_them(tiny, model, encoding):
    for path in model.glob("*.json"):
        text = json.dumps(json.loads(path.read_text("utf-8")), indent=1, ensure_ascii=False)
        path.write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert answer(model) == answer(tiny)


def test_end_tokens_and_sampling_defaults_come_from_the_checkpoint(model):
    greedy = LLM(model).generate("Hello", SHORT).token_ids
    edit_json(model / "generation_config.json", eos_token_id=[greedy[2]])
    assert LLM(model).generate("Hello").token_ids == greedy[: greedy.index(greedy[2]) + 1]

    edit_json(model / "generation_config.json", eos_token_id=None, do_sample=True, temperature=5)
    llm = LLM(model)
    assert llm.generate("Hello", SamplingParams(max_tokens=8, seed=1)).token_ids != greedy
    assert llm.generate("Hello", SamplingParams(max_tokens=8, temperature=0)).token_ids == greedy


def test_a_limit_that_fits_only_the_target(tiny, tiny_sibling, monkeypatch, caplog):
    with pytest.raises(ForerunError, match=r"needs \d+ KB.* memory limit is 100 KB"):
        LLM(tiny, memory="100KB")
    with pytest.raises(ForerunError, match=r"memory limit.*--draft none"):
        LLM(tiny, draft=tiny_sibling, memory="400KB")
    monkeypatch.setattr(drafters, "offers_for", lambda _: [Offer(str(tiny_sibling), "", 2)])
    assert answer(tiny, memory="400KB") == answer(tiny, draft="none")
    assert f"going on without {tiny_sibling}" in caplog.text


def test_memory_shortens_a_context_that_was_not_asked_for(model, caplog):
    edit_json(model / "config.json", max_position_embeddings=100_000)
    assert 1024 < LLM(model, memory="1MB").context < 2048  # 512 bytes a token
    assert "memory allows a context" in caplog.text
    with pytest.raises(ForerunError, match="100000 tokens of context"):
        LLM(model, memory="1MB", context=100_000)


def test_memory_levels_off(tiny, tiny_sibling):
    llm, resident = Loaded(tiny, draft=tiny_sibling, draft_tokens=4, prefix_cache="4MB"), []
    for number in range(400):
        llm.set_length(4 * (number % 2))
        llm.generate(random_tokens(1 + number % 100, number), SHORT)
        resident.append(psutil.Process().memory_info().rss)
    assert_idle(llm.engine)
    assert resident[-1] - resident[200] < 2 << 20


@pytest.mark.skipif(sys.platform == "darwin", reason="reusable pages count as resident there")
def test_kv_is_resident_only_while_it_is_used_or_cached():
    llm, process = Loaded(SMALL, precision="q4"), psutil.Process()
    stream = llm.stream([5] * 1000, SamplingParams(max_tokens=2))
    next(stream)
    busy = process.memory_info().rss
    stream.close()
    llm.runtime.forget_prefixes()
    assert busy - process.memory_info().rss > 20 << 20  # 22.5 KB a token


@pytest.mark.parametrize(
    ("text", "size"), [("512", 512), ("4GB", 4 << 30), ("1.5 gib", 3 << 29), ("300m", 300 << 20)]
)
def test_sizes(text, size):
    assert parse_size("memory", text) == size


def test_a_drafter_whose_warm_up_was_stalled_still_drafts(tiny, tiny_sibling, monkeypatch):
    def warm_up(backend, _clock):
        return {1: 0.08 if backend.weights.layout.precision.name == "q8" else 5.0}

    def guesses():
        llm = Loaded(tiny, draft=tiny_sibling)
        [drafter] = llm.runtime.drafters.backends().values()
        drafter.bytes_per_pass = llm.target.bytes_per_pass // 20
        llm.set_length(None)
        return llm.generate("Hello", SamplingParams(max_tokens=40, ignore_eos=True)).stats

    monkeypatch.setattr(speculators, "warm_up", warm_up)
    assert guesses().accepted_tokens > 5
    monkeypatch.setattr(speculators, "_MAX_OVER_BYTES", 1e9)
    assert guesses().accepted_tokens == 0
