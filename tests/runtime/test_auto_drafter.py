"""What `--draft auto` takes, says, and does when that fails."""

import json
import logging
import shutil

import pytest

from checkpoints import SMALL, edit_json, make_checkpoint
from forerun import LLM, SamplingParams
from forerun.cli.app import run
from forerun.config import parse_config
from forerun.errors import ModelError
from forerun.runtime.drafters import drafter_set
from forerun.runtime.drafters.offers import Offer, announcement, offers_for
from forerun.runtime.model import Model
from forerun.runtime.placement import place_target
from forerun.runtime.provenance import Provenance, tokenizer_fingerprint, weights_fingerprint
from forerun.runtime.trained_drafters import Trained, enlist
from forerun.weights.hub import hub_client
from loaded import Loaded

PARAMS = SamplingParams(max_tokens=20, ignore_eos=True)
LLAMA = "meta-llama/Llama-3.2-1B-Instruct"
SMOLLM3 = ("smollm3", 128256, 2048, 11008, 36, 16, 4)


def shaped(tiny, folder, family, *sizes):
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    shape = dict(zip((*keys, "num_attention_heads", "num_key_value_heads"), sizes, strict=True))
    shutil.copytree(tiny, folder)
    edit_json(folder / "config.json", model_type=family, head_dim=None, **shape)
    return place_target(parse_config(folder, device="cpu"))


def offering(monkeypatch, *names):
    offers = [Offer(str(name), "it is on offer", 2 - 0.1 * i) for i, name in enumerate(names)]
    monkeypatch.setattr(drafter_set, "offers_for", lambda target: offers)


def trained(folder, target, speedup=1.5, rival="", lead=1.1):
    model = Model.open(target)
    prints = weights_fingerprint(model.checkpoint), tokenizer_fingerprint(model)
    make_checkpoint(folder, num_hidden_layers=1)
    (folder / "forerun.json").write_text(Provenance("distill", "m", *prints, 0.5).to_json())
    assert enlist(Trained(str(folder), speedup, rival, lead))
    return folder


def models_of(loaded):
    return list(loaded.runtime.drafters.backends())


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (("llama", 49152, 2048, 8192, 24, 32, 32), [SMALL]),
        (("llama", 49152, 576, 1536, 30, 9, 3), []),
        (SMOLLM3, [SMALL, LLAMA]),
        (("llama", 128256, 8192, 28672, 80, 64, 8), [LLAMA, SMALL]),
        (("qwen2", 152064, 3584, 18944, 28, 28, 4), ["Qwen/Qwen2.5-0.5B-Instruct", SMALL]),
        (("qwen3", 151936, 4096, 12288, 36, 32, 8), ["Qwen/Qwen3-0.6B", SMALL]),
        (("gemma3_text", 262208, 2560, 10240, 34, 8, 4), ["google/gemma-3-270m-it", SMALL]),
        (("mistral", 32768, 4096, 14336, 32, 32, 8), [SMALL]),
    ],
)
def test_offers_are_ranked_by_shape(tiny, tmp_path, cache, shape, expected):
    assert [one.name for one in offers_for(shaped(tiny, tmp_path / "m", *shape))] == expected


def test_one_line_names_the_choice_its_reason_and_a_download(tiny, tmp_path, cache, monkeypatch):
    first, *others = offers_for(shaped(tiny, tmp_path / "m", *SMOLLM3))
    for is_there in (False, True):
        monkeypatch.setattr(hub_client, "has", lambda *_, is_there=is_there: is_there)
        [line] = announcement(first, others).splitlines()
        assert all(words in line for words in (SMALL, "general small model", "Llama-3.2-1B"))
        assert ("a download of 257.5 MB" in line) != is_there


def test_it_is_announced_before_its_weights_are_read(tiny, tmp_path, monkeypatch, caplog):
    (make_checkpoint(tmp_path) / "model.safetensors").write_bytes(b"torn")
    offering(monkeypatch, tmp_path)
    with caplog.at_level(logging.INFO, "forerun"):
        loaded = Loaded(tiny)
    said = [line.split(str(tmp_path))[0] for line in caplog.messages if str(tmp_path) in line]
    assert (said[0], said[-1]) == ("drafting with ", "going on without ")
    assert loaded.engine.speculator.proposers[-1].name == "shared-lookup"


def test_the_next_is_taken_after_one_that_is_gated_missing_or_unfit(
    tiny, tiny_sibling, speakers, monkeypatch, caplog
):
    def gated(repo, *_):
        raise ModelError(f"{repo} is gated")

    monkeypatch.setattr(hub_client, "fetch", gated)
    offering(monkeypatch, "some/gated", "/no/such/folder", speakers["words"], tiny_sibling, SMALL)
    loaded = Loaded(tiny)
    assert models_of(loaded) == [tiny_sibling.name]
    reasons = ["is gated", "neither a folder", "do not spell"]
    notices = [line for line in caplog.messages if line.startswith("going on without")]
    assert all(reason in line for reason, line in zip(reasons, notices, strict=True))
    assert loaded.generate("Hi", PARAMS).text == LLM(tiny, draft="none").generate("Hi", PARAMS).text


def test_it_runs_once_if_it_is_also_named(tiny, tiny_sibling, monkeypatch):
    offering(monkeypatch, tiny_sibling)
    loaded = Loaded(tiny, draft=["auto", tiny_sibling])
    names = [proposer.name for proposer in loaded.engine.speculator.proposers]
    assert names == ["grammar", "lookup", "shared-lookup", tiny_sibling.name]
    assert list(loaded.runtime.pools()) == [tiny_sibling.name, "target"]


def test_check_ranks_every_offer_and_lookup_alone(
    roomy, tiny_sibling, speakers, monkeypatch, capsys
):
    offering(monkeypatch, speakers["pieces"], tiny_sibling)
    assert run(["check", "-m", str(roomy), "--max-tokens=12", "--json"]) == 0
    names = {one["draft"] for one in json.loads(capsys.readouterr().out)["drafters"]}
    assert names == {"lookup", *(f"lookup + {m.name}" for m in (speakers["pieces"], tiny_sibling))}


def test_a_trained_drafter_serves_only_its_own_target(tiny, tiny_sibling, tmp_path, cache):
    trained(tmp_path / "mine", tiny)
    assert models_of(Loaded(shutil.copytree(tiny, tmp_path / "moved"))) == ["mine"]
    assert models_of(Loaded(tiny_sibling)) == []


def test_one_that_beat_another_comes_before_it(tiny, tmp_path, cache):
    old = trained(tmp_path / "old", tiny, speedup=3)  # on easier prompts
    trained(tmp_path / "new", tiny, speedup=1.4, rival=str(old))
    assert models_of(Loaded(tiny)) == ["new"]
    shutil.rmtree(tmp_path / "new")
    assert models_of(Loaded(tiny)) == ["old"]


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format_version": 1}', '{"format_version": 2}', "\0\xff", '{"a": ' * 9999]
)
def test_a_damaged_entry_is_passed_over(tiny, tmp_path, cache, text):
    trained(tmp_path / "mine", tiny)
    (cache / "trained" / "other.json").write_text(text)
    assert models_of(Loaded(tiny)) == ["mine"]
