"""`forerun generate --input --output`."""

import json
import shutil
import subprocess
import sys

import psutil
import pytest

from checkpoints import edit_json
from forerun import LLM, SamplingParams
from forerun.cli.answer_file import AnswerFile
from forerun.cli.app import run
from forerun.system.file_access import try_to_lock
from serving import PARROT
from systems import WINDOWS, is_private
from tools import OK
from waiting import until

PROMPTS = [f"Prompt {number} {'é' * (number % 7)}".strip() for number in range(100)]
FLAGS = ["--max-tokens=30", "--temperature=1", "--seed=4", "--logit-bias=257=2"]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(PROMPTS), "utf-8")
    return tmp_path / "in.txt", tmp_path / "out.jsonl"


@pytest.fixture
def generate(tiny, files, capsys):
    def call(*flags):
        where = ["-m", tiny, "--input", files[0], "--output", files[1]]
        return run(["generate", *map(str, [*where, *FLAGS, *flags])]), capsys.readouterr().err

    return call


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def texts(path):
    return [(record["index"], record["prompt"], record["text"]) for record in records(path)]


def test_answers_come_in_the_order_of_their_prompts(generate, files, tiny):
    assert generate()[0] == 0
    params = SamplingParams(max_tokens=30, temperature=1, seed=4, logit_bias={257: 2})
    expected = LLM(tiny, draft="none").generate(PROMPTS, params)
    assert len({len(answer.token_ids) for answer in expected}) > 1
    assert texts(files[1]) == [(i, PROMPTS[i], answer.text) for i, answer in enumerate(expected)]


@pytest.mark.parametrize("named", [True, False])
def test_a_file_that_was_begun_on_pytorch_goes_on_there(generate, files, checkpoint_of, named):
    files[0].write_text("One\nTwo")
    model = "-m", checkpoint_of("mixtral"), "--max-tokens=3"
    assert "native" in generate(*model)[1]
    files[1].unlink()
    generate(*model, "--backend=torch")
    whole, first = texts(files[1]), records(files[1])[0]
    line = {key: value for key, value in first.items() if named or key != "backend"}
    files[1].write_text(json.dumps(line) + "\n")
    status, err = generate(*model)
    assert (status, "1 of 2" in err, "native" in err, texts(files[1])) == (0, True, False, whole)


@pytest.mark.parametrize("extra", [0, 1, 50, -1])
def test_a_file_that_was_cut_anywhere_is_completed(generate, files, extra):
    generate()
    whole, lines = texts(files[1]), files[1].read_bytes().splitlines(keepends=True)
    kept = b"".join(lines[:40])
    files[1].write_bytes(kept + lines[40][:extra])
    status, err = generate("--draft=none")
    assert (status, "40 of 100" in err) == (0, True)
    assert files[1].read_bytes().startswith(kept)
    assert texts(files[1]) == whole


def test_a_killed_run_goes_on_where_it_was(generate, files, tiny):
    files[0].write_text("\n".join(PROMPTS * 4), "utf-8")
    where = ["-m", tiny, "--input", files[0], "--output", files[1], "--threads=1"]
    with subprocess.Popen([sys.executable, "-m", "forerun", "generate", *where, *FLAGS]) as process:
        until(lambda: files[1].exists() and files[1].stat().st_size > 2000)
        process.kill()
    assert files[1].read_bytes().count(b"\n") < 400
    assert generate()[0] == 0
    answers = texts(files[1])
    assert answers == [(index, *answers[index % 100][1:]) for index in range(400)]


def test_a_file_of_other_work_is_left_alone(generate, files):
    def assert_refused(cause, *flags):
        before = files[1].read_bytes()
        status, err = generate(*flags)
        assert (status, cause in err, files[1].read_bytes()) == (2, True, before)

    generate()
    assert_refused("line 1 answers another prompt", "--seed=5")
    assert_refused("line 1 is not an answer", "--output", files[0])
    with files[1].open() as held:
        if WINDOWS:
            assert try_to_lock(held.fileno())
        else:  # the lock that earlier releases take
            import fcntl

            fcntl.flock(held, fcntl.LOCK_EX)
        assert_refused("another run")
    files[0].write_text("\n".join(PROMPTS[:50]), "utf-8")
    assert_refused("line 51 answers another prompt")
    files[1].write_text("my notes")
    assert_refused("line 1 is not an answer")


@pytest.fixture
def stopped(generate, files, tiny, tmp_path):
    """The model x/final, which has answered one of two prompts."""
    model = shutil.copytree(tiny, tmp_path / "x" / "final")
    files[0].write_text("One")
    assert generate("-m", model)[0] == 0
    files[0].write_text("One\nTwo")
    return model


def test_another_model_of_the_same_name_is_refused(generate, files, stopped, tiny, tiny_sibling):
    before = files[1].read_bytes()

    def assert_refused(model):
        status, err = generate("-m", model)
        assert (status, "with another model" in err, files[1].read_bytes()) == (2, True, before)
        shutil.copytree(tiny, stopped, dirs_exist_ok=True)

    assert_refused(shutil.copytree(tiny_sibling, stopped.parents[1] / "y" / "final"))
    assert_refused(shutil.copytree(tiny_sibling, stopped, dirs_exist_ok=True))
    weights = bytearray((stopped / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (stopped / "model.safetensors").write_bytes(weights)
    assert_refused(stopped)
    for name, change in {
        "config.json": {"rms_norm_eps": 0.1},
        "generation_config.json": {"repetition_penalty": 2},
        "tokenizer_config.json": {"chat_template": "{{ messages[0].content }}"},
    }.items():
        edit_json(stopped / name, **change)
        assert_refused(stopped)
    assert generate("-m", stopped)[0] == 0


def test_the_same_model_goes_on_under_any_name(generate, files, stopped, tmp_path, monkeypatch):
    edit_json(stopped / "config.json", transformers_version="9")
    stopped.rename(tmp_path / "best")
    monkeypatch.chdir(tmp_path)
    assert "1 of 2 answers" in generate("-m", "./x/../best/")[1]
    assert [record["model"] for record in records(files[1])] == ["final", "best"]
    assert "2 of 2 answers" in generate("-m", tmp_path / "best")[1]


def test_a_report_without_a_last_newline_is_not_taken_for_a_cut_answer(generate, files):
    files[1].write_text('{"format_version": 1, "sampling": {}}')
    assert (generate()[0], records(files[1])) == (2, [{"format_version": 1, "sampling": {}}])


def test_a_table_gives_answers_with_its_ids(generate, files):
    files[0].write_text('ID;Prompt\n007;"One;\ntwo"\n;\nb;Three\n', "utf-16")
    assert generate()[0] == 0
    found = [(record["id"], record["prompt"]) for record in records(files[1])]
    assert found == [("007", "One;\ntwo"), ("b", "Three")]


def test_a_first_version_file_is_continued(generate, files, tiny, tmp_path):
    """Fingerprints are part of the format."""
    model = tmp_path / "model"
    shutil.copytree(tiny, model)
    files[1].write_text('{"format_version": 1, "index": 0, "fingerprint": "7fc20a3948d7b237"}\n')
    assert generate("-m", tiny)[0] == 2
    status, err = generate("-m", model)
    assert (status, "only by its name" in err) == (0, True)
    assert [record["index"] for record in records(files[1])] == list(range(100))


def test_a_prompt_that_cannot_run_is_refused_before_any_work(generate, files):
    files[0].write_text("Fine\n" + "x" * 300, "utf-8")
    status, err = generate()
    assert (status, "in.txt, line 2" in err, files[1].read_bytes()) == (2, True, b"")


def test_one_failure_does_not_stop_the_rest(tiny, files):
    entries = [
        {"id": "a", "prompt": "NaN"},
        {"id": 7, "messages": [{"role": "user", "content": "Hi"}]},
    ]
    files[0].write_text("\n".join(map(json.dumps, entries)), "utf-8")
    command = [sys.executable, *PARROT, "generate", "-m", tiny, "--input", files[0], "--system=S"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    failed, fine = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, failed["id"], "not finite" in failed["error"]) == (1, "a", True)
    assert (fine["id"], fine["text"], fine["prompt"][0]["content"]) == (7, "Hi", "S")


def test_a_larger_limit_redoes_only_the_answers_that_were_cut(generate, files):
    generate("--max-tokens=40")
    whole = texts(files[1])
    for smaller in ("--max-tokens=8", "--context=42"):
        files[1].unlink()
        status, err = generate("--max-tokens=40", smaller)
        ended = [one for one in records(files[1]) if one["finish_reason"] == "stop"]
        assert (status, f"{100 - len(ended)} answers were cut off" in err) == (0, True)
        assert f"holds {len(ended)} of 100" in generate("--max-tokens=40")[1]
        assert texts(files[1]) == whole
        assert all(one in records(files[1]) for one in ended)
    assert "100 of 100" in generate("--max-tokens=40")[1]


def test_lines_that_record_no_options_go_on_with_a_larger_limit(generate, files):
    generate()
    whole = texts(files[1])
    files[1].unlink()
    generate("--max-tokens=8")
    lines = [
        json.dumps({k: v for k, v in one.items() if k != "options"}) for one in records(files[1])
    ]
    files[1].write_text("\n".join(lines) + "\n", "utf-8")
    assert (generate()[0], texts(files[1])) == (0, whole)


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--verify=rejection", "--verify was not given, and is rejection now"),
        ("--seed=5", "--seed was 4, and is 5 now"),
        ("--precision=q4", "--precision was q8"),
        ("--max-tokens=2", "more than --max-tokens"),
        ("--context=36", "more than --context"),
        ("--system=Hi", "another prompt than"),
        ("ids", "has the id 1, and"),
    ],
)
def test_a_refusal_names_what_differs(generate, files, flag, named):
    def write(first):
        files[0].write_text(
            "\n".join(json.dumps({"id": first + n, "prompt": PROMPTS[n]}) for n in range(9)),
            "utf-8",
        )

    write(1)
    generate()
    before = files[1].read_bytes()
    write(1 + (flag == "ids"))
    status, err = generate(*[flag] * (flag != "ids"))
    assert (status, named in err, files[1].read_bytes()) == (2, True, before), err


def test_failed_rows_are_tried_again(generate, files):
    generate()
    whole, lines = texts(files[1]), records(files[1])
    lines[7] = {k: v for k, v in lines[7].items() if k not in ("text", "finish_reason")} | {
        "error": "x"
    }
    # As a run leaves it that is killed while it answers prompts again.
    files[1].write_text("".join(json.dumps(one) + "\n" for one in [*lines, lines[3]]), "utf-8")
    files[1].chmod(0o600)
    status, err = generate()
    assert (status, "99 of 100" in err, texts(files[1])) == (0, True, whole)
    assert WINDOWS or is_private(files[1])


def test_no_row_fails_with_the_grammars_worker(generate, files, monkeypatch):
    schema = f"--json-schema={json.dumps(OK)}", "--max-tokens=60"
    assert generate(*schema)[0] == 0
    whole, add = texts(files[1]), AnswerFile.add
    files[1].unlink()

    def add_and_kill(answers, index, outcome):
        add(answers, index, outcome)
        for server in psutil.Process().children() if index == 2 else ():
            for worker in server.children():
                worker.kill()

    monkeypatch.setattr(AnswerFile, "add", add_and_kill)
    assert (generate(*schema)[0], texts(files[1])) == (0, whole)


def test_a_batch_of_cut_json_is_no_success(generate, files):
    schema = f"--json-schema={json.dumps(OK)}"
    for _ in range(2):
        status, err = generate(schema, "--max-tokens=3")
        assert (status, "100 answers were cut off" in err) == (1, True)
    assert generate(schema, "--max-tokens=60")[0] == 0
    assert all("ok" in json.loads(record["text"]) for record in records(files[1]))
