"""What `--draft auto` takes, says, and does when that fails."""

import json
import logging
import shutil
from dataclasses import replace

import pytest

from block_drafters import copying_drafter, cycle, make_cycling_target
from checkpoints import SMALL, edit_json, make_checkpoint
from forerun import LLM, SamplingParams
from forerun.bench import forecast
from forerun.cli.app import run
from forerun.config import parse_config
from forerun.errors import ModelError, ResourceError
from forerun.models.families import FAMILIES
from forerun.runtime.drafters import drafter_set
from forerun.runtime.drafters.measurements import Measurements
from forerun.runtime.drafters.offers import Offer, announcement, offers_for
from forerun.runtime.drafters.published import all_published
from forerun.runtime.model import Model
from forerun.runtime.placement import place_target
from forerun.runtime.provenance import Provenance, tokenizer_fingerprint, weights_fingerprint
from forerun.runtime.runtime import Runtime
from forerun.runtime.trained_drafters import Trained, enlist
from forerun.weights.gguf.companions import companions
from forerun.weights.hub import hub_client
from forerun.weights.location import locate
from gguf_files import write_gguf
from loaded import Loaded

PARAMS = SamplingParams(max_tokens=20, ignore_eos=True)
LLAMA = "meta-llama/Llama-3.2-1B-Instruct"
QWEN3_8B, DSPARK_8B = (
    ("qwen3", 151936, 4096, 12288, 36, 32, 8),
    "deepseek-ai/dspark_qwen3_8b_block7",
)
LLAMA_8B = ("llama", 128256, 4096, 14336, 32, 32, 8)
SMOLLM3 = ("smollm3", 128256, 2048, 11008, 36, 16, 4)


def shaped(tiny, folder, family, *sizes):
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    shape = dict(zip((*keys, "num_attention_heads", "num_key_value_heads"), sizes, strict=True))
    shutil.copytree(tiny, folder)
    edit_json(folder / "config.json", model_type=family, head_dim=None, **shape)
    return place_target(parse_config(folder, device="cpu"))


def offering(monkeypatch, *names, **fields):
    offers = [
        Offer(str(name), "it is on offer", 2 - 0.1 * i, **fields) for i, name in enumerate(names)
    ]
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
        (QWEN3_8B, [DSPARK_8B, "Qwen/Qwen3-0.6B", SMALL]),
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
        assert ("a download of about 257.5 MB" in line) != is_there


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
    roomy, tiny_sibling, speakers, monkeypatch, capsys, cache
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


def test_each_published_drafter_has_a_source_and_a_target_that_runs():
    entries = all_published()
    assert len(entries) > 20
    for entry in entries:
        assert entry.source.startswith("https://")
        assert entry.target[0] in FAMILIES
        assert (entry.block > 1) == (entry.kind == "block")


def test_a_models_own_drafter_comes_before_the_others(tiny, tmp_path, cache):
    target = shaped(tiny, tmp_path / "m", "gemma4_text", 262144, 5376, 21504, 60, 32, 16)
    first, *others = (offer.name for offer in offers_for(target))
    assert first == "google/gemma-4-31B-it-assistant"
    assert "z-lab/gemma-4-31B-it-DFlash" in others


@pytest.mark.parametrize(
    ("name", "count"), [("Meta-Llama-3.1-8B", 2), ("llama_3.1 tuned", 2), ("Llama-3-8B", 0)]
)
def test_a_name_tells_generations_of_one_shape_apart(tiny, tmp_path, cache, name, count):
    offers = offers_for(shaped(tiny, tmp_path / name, *LLAMA_8B))
    made_for_it = [offer for offer in offers if offer.reason == "it was made for this model"]
    assert len(made_for_it) == count
    assert made_for_it[:1] in ([], offers[:1])


def test_a_size_is_said_before_the_hub_is_asked(tiny, tmp_path, cache, monkeypatch, caplog):
    def refuse(repo, *_):
        assert "a download of about 4.41 GB" in caplog.text
        raise ModelError(f"{repo} is missing")

    offers = offers_for(shaped(tiny, tmp_path / "m", *QWEN3_8B))
    monkeypatch.setattr(drafter_set, "offers_for", lambda target: offers[:1])
    monkeypatch.setattr(hub_client, "fetch", refuse)
    assert models_of(Loaded(tiny)) == []
    assert f"going on without {DSPARK_8B}" in caplog.text


@pytest.mark.parametrize(
    ("model", "beside", "taken"),
    [
        ("Qwen3.5-4B-UD-Q4_K_XL", ["mtp-Qwen3.5-4B-BF16", "mtp-Qwen3.5-4B-Q8_0"], [1]),
        ("LFM2.5-2.6B-Q4_0", ["dflash-LFM2.5-2.6B", "LFM2.5-2.6B-DSpark-F16"], [1, 0]),
        ("Qwen3-14B-Q8_0", ["dflash-Qwen3-1-Q8_0", "mtp-Qwen3-8B", "Qwen3-14B-MTP-Q4_0"], []),
        ("Qwen3-4B-DFlash-Q8_0", ["Qwen3-4B-DFlash-F16"], []),
        ("model", ["mtp-model", "mmproj-model"], [0]),
    ],
)
def test_only_a_models_own_files_count_as_its_drafters(tmp_path, model, beside, taken):
    for name in (model, *beside):
        (tmp_path / f"{name}.gguf").touch()
    found = [name for name, _ in companions(locate(f"{tmp_path}/{model}.gguf"))]
    assert found == [f"{tmp_path}/{beside[index]}.gguf" for index in taken]


def test_a_file_beside_a_gguf_model_is_taken(tiny, tmp_path, cache):
    model = write_gguf(tiny, tmp_path / "tiny-F32.gguf")
    assert models_of(Loaded(model)) == []
    shutil.copy(model, tmp_path / "dflash-tiny-F32.gguf")
    assert models_of(Loaded(model)) == ["dflash-tiny-F32.gguf"]


@pytest.fixture
def wrong_then_right(tmp_path, cache, monkeypatch):
    """A target whose first candidate always guesses one place late."""
    target = make_cycling_target(tmp_path / "target")
    folders = [
        copying_drafter("z-lab", target, late).write(tmp_path / name)
        for late, name in ((1, "wrong"), (0, "right"))
    ]
    offering(monkeypatch, *folders, acceptance=0.8)
    return target


def test_one_that_guesses_far_worse_than_expected_is_replaced(wrong_then_right, caplog):
    params = SamplingParams(max_tokens=300)
    llm = LLM(wrong_then_right, draft_tokens=4)
    assert llm.generate(cycle(40), params).token_ids == cycle(300, 40)
    assert list(llm._runtime.drafters.backends()) == ["right"]
    assert caplog.text.count("wrong has guessed right 0 times in 32, where 80% was expected") == 1
    assert "right has guessed" not in caplog.text
    assert models_of(Loaded(wrong_then_right)) == ["right"]


def test_short_runs_add_up_to_a_trial(wrong_then_right):
    used = []
    for _ in range(5):
        llm = LLM(wrong_then_right, draft_tokens=1)
        used += llm._runtime.drafters.backends()
        llm.generate(cycle(40), SamplingParams(max_tokens=14))
    assert (used[0], used[-1]) == ("wrong", "right")


def test_check_saves_its_winner_for_auto(wrong_then_right, tmp_path, monkeypatch, capsys):
    """The acceptances are measured, and stand in for the speed-ups, which depend on the clock."""

    def by_acceptance(*arguments):
        found = evaluate(*arguments)
        return found | {"speedup": 1 + found["acceptance"] * ("+" in found["draft"])}

    evaluate = forecast._evaluate_drafter
    monkeypatch.setattr(forecast, "_evaluate_drafter", by_acceptance)
    (tmp_path / "prompts.txt").write_text("One\n")
    assert models_of(Loaded(wrong_then_right)) == ["wrong"]
    flags = [f"--prompts={tmp_path}/prompts.txt", "--max-tokens=100"]
    assert run(["check", "-m", str(wrong_then_right), *flags]) == 0
    assert "--draft auto follows this ranking" in capsys.readouterr().err
    assert models_of(Loaded(wrong_then_right)) == ["right"]


def test_measured_offers_swap_places_and_newer_ones_keep_theirs(tiny, cache):
    target = place_target(parse_config(tiny))
    Measurements(target).save_check(
        {"a": 1.5, "b": 2, "c": 1.1, "lookup": 1.2, "o/withdrawn": 3, "o/named": 1.8}, "o/named"
    )
    offers = [Offer(name, "", 9) for name in ("new", "a", "b", "c")]
    assert [one.name for one in Measurements(target).applied_to(offers)] == [
        "new",
        "b",
        "o/named",
        "a",
    ]


def test_a_trial_does_not_undo_a_later_check(tiny, cache):
    target, offers = place_target(parse_config(tiny)), [Offer("a", "", 2), Offer("b", "", 1.5)]
    running = Measurements(target)
    Measurements(target).save_check({"a": 1, "b": 2, "/gone": 3}, "/gone")
    running.add_to_tally(offers[0], 3, 4)
    assert [one.name for one in Measurements(target).applied_to(offers)] == ["b", "a"]


def test_no_room_to_learn_is_not_solved_by_dropping_the_drafter(tiny, tiny_sibling, monkeypatch):
    offering(monkeypatch, tiny_sibling)
    config = replace(parse_config(tiny, memory="100MB"), learns=True)
    with pytest.raises(ResourceError, match=r"is for --learn.*or no --learn"):
        Runtime(place_target(config), config)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"format_version": 2}',
        '{"format_version": 1, "speedups": {"a": "b"}, "entrant": "", "hits": {}, "guesses": {}}',
    ],
)
def test_damaged_measurements_are_passed_over(tiny, cache, text):
    target, offers = place_target(parse_config(tiny)), [Offer("a", "", 2), Offer("b", "", 1.5)]
    Measurements(target).save_check({"a": 1, "b": 2})
    Measurements(target).path.write_text(text)
    assert Measurements(target).applied_to(offers) == offers
