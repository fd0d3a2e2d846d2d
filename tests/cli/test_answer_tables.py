"""`forerun generate TEMPLATE --input ROWS --output TABLE`, on a model that says its prompt back."""

import csv
import json
import os

import pytest

from forerun.cli.answer_file import AnswerFile
from forerun.cli.app import run
from forerun.runtime.loaders.native_loaders import NativeLoader
from parrot import load_parrot


@pytest.fixture
def generate(roomy, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(NativeLoader, "load", load_parrot)
    monkeypatch.chdir(tmp_path)

    def call(template, rows, *flags, source="in.csv", output="out.csv"):
        (tmp_path / source).write_text(rows, "utf-8")
        files = [f"--input={source}", f"--output={output}"]
        return run(
            ["generate", template, "-m", str(roomy), *files, *flags]
        ), capsys.readouterr().err

    return call


def table(delimiter=","):
    with open("out.csv", encoding="utf-8-sig", newline="") as stream:
        return list(csv.reader(stream, delimiter=delimiter))


def test_columns_fill_the_prompt_and_are_kept(generate):
    rows = 'Reviews, March\n\nid;Review text;answer\n007;"añ;\n""b"" {id}";x\n8;;\n'
    assert generate('{{id}} {"a": {"b": 1}} {review TEXT}!', rows)[0] == 0
    assert table(";") == [
        ["id", "Review text", "answer", "answer_answer"],
        ["007", 'añ;\n"b" {id}', "x", '{id} {"a": {"b": 1}} añ;\n"b" {id}!'],
        ["8", "", "", '{id} {"a": {"b": 1}} !'],
    ]


def test_formulas_stay_text_and_numbers_stay_numbers(generate):
    cells = ["=1+1", "@SUM(A1)", "-2+3", "+A1", "-4.5", "plain"]
    generate("{x}", "\n".join(["x", *cells]))
    assert table()[1:] == [2 * ["'" * (number < 4) + cell] for number, cell in enumerate(cells)]


def test_a_schemas_fields_become_columns(generate):
    schema = {
        "type": "object",
        "properties": {"mood": {"type": "string"}, "tags": {"type": "array"}},
    }
    rows = json.dumps({"n": 1, "text": '{"mood": "=glad", "tags": [1, "é"]}'})
    assert (
        generate("{text}", rows, f"--json-schema={json.dumps(schema)}", source="in.jsonl")[0] == 0
    )
    assert [[row[0], *row[2:]] for row in table()] == [
        ["n", "mood", "tags"],
        ["1", "'=glad", '[1, "é"]'],
    ]


def test_a_stopped_run_goes_on_and_redoes_what_was_cut_off(generate, monkeypatch):
    rows, add = "x\na\nbbbbbbbb\nc\n", AnswerFile.add

    def stop_at_the_third(answers, index, outcome):
        if index == 2:
            raise MemoryError
        add(answers, index, outcome)

    with monkeypatch.context() as patch:
        patch.setattr(AnswerFile, "add", stop_at_the_third)
        assert generate("{x}", rows, "--max-tokens=4")[0] == 1
    assert table()[1:] == [["a", "a", ""], ["bbbbbbbb", "bbbb", "cut off"], ["c", "", ""]]
    assert "holds 1 of 3" in generate("{x}", rows)[1]
    assert table() == [["x", "answer"], ["a", "a"], ["bbbbbbbb", "bbbbbbbb"], ["c", "c"]]
    assert "another prompt" in generate("Other {x}", rows)[1]


def test_no_table_of_the_users_is_overwritten(generate, tmp_path):
    assert generate("{x}", "x\na", output="in.csv")[0] == 2
    generate("{x}", "x\na")
    (tmp_path / "out.csv").write_text("my notes")
    os.utime("out.csv.jsonl", (1, 1))
    assert "has been changed" in generate("{x}", "x\na\nb")[1]
    assert table() == [["my notes"]]


def test_json_lines_keep_the_columns_and_go_on_under_any_name(generate, tmp_path):
    generate("{x}", "x,y\na,b", output="out.jsonl")
    (tmp_path / "out.jsonl").rename("out.csv")
    generate("{x}", "x,y\na,b\nc,d")
    lines = map(json.loads, (tmp_path / "out.csv").read_text("utf-8").splitlines())
    assert [line["columns"] for line in lines] == [{"x": "a", "y": "b"}, {"x": "c", "y": "d"}]


@pytest.mark.parametrize(
    ("template", "rows", "message"),
    [
        ("{reveiw}", "id,review\n1,a", "no column 'reveiw', only 'id', 'review'"),
        ("Classify", "id,review\n1,a", "must name a column"),
        ("{review}", "id,review\n", "no rows"),
        ("{review}", "id,review\n1,a,b", "line 2"),
        ("{a}", '{"a": 1}\n{"b": 2}', "line 2: there is no column 'a'"),
    ],
)
def test_bad_input_is_named_before_any_work(generate, tmp_path, template, rows, message):
    status, err = generate(template, rows)
    assert (status, message in err, list(tmp_path.glob("out*"))) == (2, True, []), err
