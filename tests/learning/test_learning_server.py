"""`forerun serve --learn`, in real processes."""

import json
import shutil
from pathlib import Path

import psutil
import pytest

from checkpoints import make_checkpoint
from forerun import LLM
from forerun.cli import serve as serve_command
from forerun.cli.app import run
from forerun.learning.learnt_folder import LearntFolder
from serving import put, serving, state
from waiting import has_ended, until

pytest.importorskip("torch")  # which the server's runs import

QUICK = [str(Path(__file__).parents[1] / "support" / "quick_learner.py")]
ANSWER = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}

pytestmark = pytest.mark.usefixtures("cache")


def learner(target, student, *flags):
    drafts = ["--draft=lookup", f"--draft={student}"]
    return serving(target, "--learn", *drafts, "--admin-key=root", *flags, program=QUICK)


def talk(server, count=60, **fields):
    prompts = [f"Question {number**3}?" for number in range(count)]
    return [choice.text for choice in server.complete(prompts, **ANSWER | fields).choices]


def learning(server):
    return state(server)["learning"]


def has_swapped_to(server, drafter):
    """A swap is not over until the old drafter is freed, and until then another gets 409."""
    now = state(server)
    return (now["draft"], now["loading"]) == (["lookup", str(drafter)], None)


def trainer_of(server):
    def find():
        for child in psutil.Process(server.process.pid).children(recursive=True):
            if child.status() != "zombie" and "forerun.learning.run_process" in child.cmdline():
                return child
        return None

    assert until(lambda: find() or "failed" in server.log) is not True, server.log
    return find()


def assert_paused_during_a_request(server, trainer, **fields):
    until(lambda: trainer.status() != "stopped")
    body = {"prompt": "Go on", "max_tokens": 200, "ignore_eos": True, **fields}
    with server.send("/v1/completions", body, length=9999):  # the rest of the body never comes
        until(lambda: trainer.status() == "stopped")
    until(lambda: trainer.status() != "stopped")


def test_it_learns_swaps_and_remembers_until_the_weights_change(tmp_path, cache):
    target = make_checkpoint(tmp_path / "target", edit=lambda model: model.lm_head.weight.mul_(4))
    student, folder = make_checkpoint(tmp_path / "small", noise=0.02), LearntFolder.of(str(target))
    with learner(target, student) as server:
        talk(server, cache_salt="secret")
        talk(server, cache_prompt=False)
        for private in ({"cache_salt": "secret"}, {"cache_prompt": False, "store": True}):
            turn = {"input": "Hi", "max_output_tokens": 40, "ignore_eos": True}
            first = json.loads(server.fetch("/v1/responses", turn | private).text)
            then = server.fetch("/v1/responses", turn | {"previous_response_id": first["id"]})
            assert then.status == 200
        talk(server, 1)
        until(lambda: folder.log.newest(1) or folder.log.newest(1, held_out=True))
        assert learning(server)["new_tokens"] <= 40
        texts = talk(server)
        assert_paused_during_a_request(server, trainer_of(server))
        assert talk(server) == texts
        until(
            lambda: (
                not folder.scratch.exists() and (state(server)["swaps"] or "failed" in server.log)
            ),
            180,
        )
        assert "failed" not in server.log
        assert state(server)["draft"] == ["lookup", str(folder.drafter(1))]
        assert talk(server) == texts
        assert learning(server) == {
            "state": "waiting",
            "new_tokens": 0,
            "runs": 1,
            "swaps": 1,
            "speedup": 1.5,
        }
        assert server.metric("learning_speedup") == 1.5
        assert "it takes over" in server.log
    stored = [*folder.path.parent.rglob("*"), *cache.glob("learnt-1-*.packed")]
    assert {path.name for path in stored} >= {"answers.sqlite", "model.safetensors"}
    assert not folder.scratch.exists()
    for path in (folder.path.parent, *cache.glob("learnt-1-*.packed")):
        assert path.stat().st_mode & 0o077 == 0

    assert list(LLM(target)._runtime.drafters.backends()) == ["learnt-1"]
    with learner(target, student) as server:
        until(lambda: has_swapped_to(server, folder.drafter(1)))
        assert put(server, "lookup")[1]["learning"]["state"] == "off"
        assert put(server, ["lookup", str(folder.drafter(1))])[0] == 200
        shutil.copytree(cache, tmp_path / "before")
        assert run(["cache", "clear"]) == 0
        until(lambda: has_swapped_to(server, student))
        assert not [*cache.glob("learning/*/*"), *cache.glob("learnt*.packed")]

    shutil.copytree(tmp_path / "before", cache, dirs_exist_ok=True)
    with learner(target, make_checkpoint(tmp_path / "other", noise=0.03)) as server:
        assert (learning(server)["state"], learning(server)["runs"]) == ("off", 1)
        assert f"start with --draft {student}, or delete" in server.log
    shutil.rmtree(folder.student(1))
    assert (folder.read().drafter, folder.read().student) == (1, 0)
    make_checkpoint(target, noise=0.01)
    with learner(target, student) as server:
        assert "weights have changed" in server.log
        assert (learning(server)["runs"], folder.drafter(1).exists()) == (0, False)
        assert not folder.log.sample_learnt(1)


def test_a_killed_run_harms_nothing(tiny, tiny_sibling):
    with learner(tiny, tiny_sibling) as server:
        texts = talk(server)
        trainer_of(server).kill()
        until(lambda: "learning has failed (its process ended with -9)" in server.log)
        assert talk(server) == texts
        assert (learning(server)["runs"], state(server)["swaps"]) == (0, 0)


def test_any_models_request_pauses_a_run_which_dies_with_the_server(tiny, tiny_sibling, roomy):
    with learner(tiny, tiny_sibling, "-m", roomy) as server:
        talk(server)
        trainer = trainer_of(server)
        assert_paused_during_a_request(server, trainer, model=str(roomy))
        with server.send("/v1/completions", {}, length=9999):
            until(lambda: trainer.status() == "stopped")
            psutil.Process(trainer.ppid()).kill()
            until(lambda: has_ended(trainer))
        assert (
            server.fetch("/v1/completions", {"prompt": "Hi", "model": str(roomy), **ANSWER}).status
            == 200
        )
        assert "has no draft model that --learn could train" in server.log


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--draft=lookup"], "has none; name one"),
        (["--replicas=2"], "leave out --replicas"),
        (["--memory=100MB"], "is for --learn, but the memory limit is"),
    ],
)
def test_what_cannot_learn_is_refused_at_the_start(tiny, tiny_sibling, capsys, flags, reason):
    draft = [f"--draft={tiny_sibling}"] * ("--draft=lookup" not in flags)
    assert run(["serve", "-m", str(tiny), "--port=0", "--learn", *draft, *flags])
    assert reason in capsys.readouterr().err


def test_it_needs_the_extra(tiny, capsys, monkeypatch):
    monkeypatch.setattr(serve_command, "has_torch", lambda: False)
    assert run(["serve", "-m", str(tiny), "--learn"])
    assert "pip install '.[train]'" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", json.dumps({"format_version": 2}), '{"format_version": 1}'])
def test_a_state_that_cannot_be_read_is_left_alone(tiny, tiny_sibling, capsys, text):
    (folder := LearntFolder.of(str(tiny)).path).mkdir(parents=True)
    (folder / "state.json").write_text(text)
    assert run(["serve", "-m", str(tiny), "--port=0", "--learn", f"--draft={tiny_sibling}"])
    assert f"delete {folder} to begin anew" in capsys.readouterr().err
    assert (folder / "state.json").read_text() == text
