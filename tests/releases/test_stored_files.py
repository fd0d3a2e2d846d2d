"""What a release stored opens whole."""

import json

import pytest
import torch
from record import ANSWERING, DRAFTING, MEASURING, MODEL, REPORTS, TRAINING, TYPED
from safetensors.torch import load_file
from surface import shape
from torch.optim.optimizer import register_optimizer_step_pre_hook

from forerun import _native
from forerun.cli.app import run
from forerun.cli.chat_input import _history
from forerun.runtime.model import Model
from forerun.runtime.trained_drafters import Trained, trained_for


@pytest.fixture
def command(release, capsys):
    def call(name, *flags):
        status, (out, err) = run([name, "-m", MODEL, *flags]), capsys.readouterr()
        assert status == 0, err
        return out, err

    return call


def answers(path):
    lines = map(json.loads, path.read_text().splitlines())
    return [line | {"stats": sorted(line["stats"])} for line in lines]


def test_an_answers_file_is_continued(release, command):
    path = release / "answers.jsonl"
    whole, kept = answers(path), b"".join(path.read_bytes().splitlines(keepends=True)[:2])
    assert "3 of 3 answers" in command("generate", *ANSWERING)[1]
    path.write_bytes(kept)
    assert "2 of 3 answers" in command("generate", *ANSWERING)[1]
    assert path.read_bytes().startswith(kept)
    assert answers(path)[2]["token_ids"] == whole[2]["token_ids"]
    assert shape(whole[2]) <= shape(answers(path)[2])


def test_packed_weights_give_the_same_answers(release, command):
    """They may be rebuilt, but only a new layout is a reason to."""
    path, [packed] = release / "answers.jsonl", release.glob("packed/*-bf16.packed")
    expected, before = answers(path), packed.stat().st_mtime_ns
    path.unlink()
    command("generate", *ANSWERING)
    assert [one["token_ids"] for one in answers(path)] == [one["token_ids"] for one in expected]
    assert list(release.glob("packed/*-bf16.packed")) == [packed]
    assert (packed.stat().st_mtime_ns == before) == (_native.LAYOUT_VERSION == 1)


def test_packing_removes_the_files_of_earlier_layouts_and_no_others(release, command):
    [packed] = release.glob("packed/*-bf16.packed")
    old = packed.read_bytes()
    newer = old[:8] + (_native.LAYOUT_VERSION + 1).to_bytes(4, "little") + old[12:]
    others = {"old": old, "newer": newer, "foreign": bytes(len(old)), "short": old[:20]}
    for name, content in others.items():
        packed.with_name(f"{name}.packed").write_bytes(content)
    (release / "answers.jsonl").unlink()
    command("generate", *ANSWERING)
    left = {path.stem for path in release.glob("packed/*.packed")}
    left -= {path.stem for path in release.glob("packed/head-*")}  # if `auto` has taken it
    assert left == {packed.stem, "newer", "foreign", "short"}


def test_a_trained_head_makes_the_same_guesses(release, command):
    expected = json.loads((release / "drafted.json").read_text())
    assert 0 < expected["stats"]["accepted_tokens"] < expected["stats"]["drafted_tokens"]
    out, err = command("generate", *DRAFTING)
    assert json.loads(out)["explain"] == expected["explain"]
    assert "other weights" not in err
    natively = json.loads(command("generate", *DRAFTING, "--backend=native")[0])
    assert natively["stats"]["accepted_tokens"] > 0


def test_an_unfinished_run_goes_on_from_its_weights_and_moments(release, command):
    stored = load_file(release / "run" / "unfinished" / "state.safetensors")
    stored = {name: tensor.clone() for name, tensor in stored.items()}
    at_first, found = stored.pop("figures")[2], []

    def note(optimiser, *_):
        for weights, moments in () if found else optimiser.state.items():
            found.extend(one.detach().clone() for one in (weights, *moments.values()))

    threads = torch.get_num_threads()
    with register_optimizer_step_pre_hook(note):
        out, log = command("train", *TRAINING, "--output=run", "--minutes=0.5")
    torch.set_num_threads(threads)
    assert ("resuming after" in log, "made" in log) == (True, False)
    assert f"went from {at_first:.1%}" in out
    assert len(found) == len(stored)
    assert [name for name, one in stored.items() if not any(map(one.equal, found))] == []


def test_the_chats_history_and_the_list_of_drafters_are_read(release):
    if not (release / "state").exists():
        pytest.skip("this release stored neither")
    assert list(_history().load_history_strings()) == TYPED[::-1]
    assert [one for one, _ in trained_for(Model.open(MODEL))] == [Trained("head", 9, "", 1)]


@pytest.mark.parametrize("name", REPORTS)
def test_reports_keep_their_fields(release, command, name):
    """Forerun never reads them, but users' programs do."""
    stored = json.loads((release / name).read_text())
    now = json.loads(command(*REPORTS[name], *MEASURING)[0])
    for report in (stored, now):  # it is null where no size is compute-bound
        report.pop("compute_bound_from_rows", None)
    assert now["format_version"] == stored["format_version"]
    assert shape(stored) - shape(now) == set()
