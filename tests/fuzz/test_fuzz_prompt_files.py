"""Any bytes give prompts, or answers to go on from, or else an `InputError`."""

import csv
import io
import json
import random
import time

import pytest

from forerun import LLM, SamplingParams
from forerun.cli.answer_file import AnswerFile, appending
from forerun.cli.recipe import Recipe
from forerun.config import parse_config
from forerun.errors import InputError
from forerun.prompt_files.prompt_entries import PromptEntry, read_prompts
from forerun.runtime.placement import place_target
from fuzzing import SCALE

USER = {"role": "user", "content": "Hi"}
RECORDS = [{"id": 1, "category": "qa", "turns": ["A?"]}, {"prompt": "é"}, {"messages": [USER]}]
SAMPLES = [
    ("q.jsonl", "\n".join(map(json.dumps, [*RECORDS, [USER], "B"]))),
    ("q.json", json.dumps(RECORDS, indent=1)),
    ("q.csv", 'Title\n\nid,Prompt,category\n1,"A,\n""b""",qa\n,,\n2,C,\n'),
    ("q.csv", 'sep=;\nquestion\n"A;b"\nC\n'),
    ("q.tsv", "A\tb\nC\t\n"),
    ("q.txt", "One, two\n\nThree\n"),
]
PIECES = [
    *(character.encode() for character in '",;\t|\n\r\0 []{}:\\\ufeff\u2028\x1b\x85'),
    *(b"null", b"NaN", b"1e999", b"true", b"[]", b"{}", b'""', b"\\ud800", b"\\u0000", b"\xff"),
    *(b"prompt", b"id", b"role", b"sep=,\n", b"9" * 5000, b"[" * 2000, b"[" * 900 + b"]" * 900),
]
VALUES = [None, True, -1, float("nan"), "", " ", "\udc00", "\0", [], [[]], [None], {}, [USER], USER]
ENCODINGS = ["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32"]


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4, 12])):
        at, other = rng.randint(0, len(data)), rng.randint(0, len(data))
        pieces = [rng.choice(PIECES), rng.choice(PIECES), rng.randbytes(1), data[other:][:40], b""]
        data[at : at + rng.choice([0, 0, 1, 5, 50])] = rng.choice(pieces)
    return bytes(data[: rng.randint(0, len(data))] if rng.random() < 0.1 else data)


def with_other_values(rng, value):
    """Damage to bytes seldom leaves valid JSON."""
    if rng.random() < 0.15:
        return rng.choice(VALUES)
    if isinstance(value, dict):
        return {k: with_other_values(rng, v) for k, v in value.items() if rng.random() < 0.95}
    return [with_other_values(rng, one) for one in value] if isinstance(value, list) else value


def is_read(path, data):
    path.write_bytes(data)
    try:
        entries = read_prompts(path)
    except InputError as error:
        message = str(error)
    else:
        assert entries, data
        for entry in entries:
            assert (bool(entry.category), bool(entry.prompt)) == (True, True), data
            fields = [entry.prompt, entry.category, entry.id]
            assert json.dumps(fields, ensure_ascii=False, allow_nan=False).encode(), data
        return True
    assert (str(path) in message, "\n" in message) == (True, False), data
    return False


def test_damaged_prompt_files(tmp_path, caplog):
    caplog.set_level("ERROR", "forerun")
    rng, outcomes = random.Random(0), set()
    for _ in range(1500 * SCALE):
        name, text = rng.choice(SAMPLES)
        name = rng.choice(SAMPLES)[0] if rng.random() < 0.2 else name
        outcomes.add(is_read(tmp_path / name, mutated(rng, text.encode(rng.choice(ENCODINGS)))))
    assert outcomes == {True, False}


def test_records_with_values_of_any_type(tmp_path):
    rng = random.Random(0)
    records = (with_other_values(rng, rng.choice(RECORDS)) for _ in range(500 * SCALE))
    assert {is_read(tmp_path / "q.json", json.dumps(r).encode()) for r in records} == {True, False}


@pytest.mark.parametrize("name", ["q.csv", "q.txt", "q.json"])
def test_no_repeated_piece_is_slow(tmp_path, name):
    """At this size, work that grows with the square takes many seconds."""
    for piece in (b" ", b"\n", b'"', b",", b"[", b"prompt,", b"a_", b'"\n'):
        started = time.process_time()
        is_read(tmp_path / name, piece * (60_000 // len(piece)))
        assert time.process_time() - started < 2, piece


def test_any_dialect_gives_back_what_was_written(tmp_path):
    rng = random.Random(0)
    words = [*"ab ,;\t|\"\n'\\é森\u2028", "prompt", "id", "question", "sep=;"]

    def cell():
        return "".join(rng.choices(words, k=rng.randint(1, 8))).strip() or "x"

    for _ in range(400 * SCALE):
        header = ["prompt", *rng.sample(["id", "category", "notes"], rng.randint(1, 3))]
        rng.shuffle(header)
        rows = [{name: cell() for name in header} for _ in range(rng.randint(1, 5))]
        rows = [row for row in rows if list(row.values()) != header] or [dict.fromkeys(header, "x")]
        delimiter, newline = rng.choice(",;\t|"), rng.choice(["\n", "\r\n"])
        quoting, text = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), io.StringIO()
        writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
        text.write(rng.choice(["", f"sep={delimiter}{newline}"]))
        writer.writerows(rng.choice([[], [["My list"]], [["My list", ""], []]]))
        writer.writerow(map(rng.choice([str.lower, str.title, str.upper]), header))
        for row in rows:
            writer.writerows([row.values(), *rng.choice([[], [[]], [[""] * len(header)]])])
        (tmp_path / "q.csv").write_bytes(text.getvalue().encode(rng.choice(ENCODINGS)))
        found = [(one.prompt, one.id, one.category) for one in read_prompts(tmp_path / "q.csv")]
        expected = [(r["prompt"], r.get("id"), r.get("category", "prompts")) for r in rows]
        assert found == expected, text.getvalue()


def test_a_damaged_answer_file_is_continued_or_left_alone(tiny, tmp_path):
    config, written = parse_config(tiny), io.BytesIO()
    recipe = Recipe(place_target(config), config, SamplingParams(), raw=False)
    entries = [PromptEntry(prompt, "", "") for prompt in ("One", "añ", [USER])]
    for index in range(len(entries)):
        answer = LLM(tiny).generate("Hi", SamplingParams(choice=["a"]))
        AnswerFile(written, None, entries, recipe).add(index, answer)
    lines = written.getvalue().splitlines(keepends=True)
    rng, path, counts = random.Random(0), tmp_path / "answers.jsonl", set()
    for _ in range(600 * SCALE):
        retyped = json.dumps(with_other_values(rng, json.loads(lines[0]))).encode() + b"\n"
        data = rng.choice([mutated(rng, b"".join(lines)), retyped])
        path.write_bytes(data)
        try:
            with appending(path) as stream:
                to_do = AnswerFile(stream, path, entries, recipe).to_do
        except InputError:
            assert path.read_bytes() == data
            counts.add(None)
            continue
        kept = path.read_bytes()
        assert (data + b"\n").startswith(kept), data
        assert kept[-1:] in (b"", b"\n"), data
        marks = {json.loads(line)["fingerprint"] for line in kept.split(b"\n") if line.strip()}
        done = [json.loads(line)["fingerprint"] for n, line in enumerate(lines) if n not in to_do]
        assert set(done) <= marks <= {json.loads(line)["fingerprint"] for line in lines}, data
        counts.add(len(done))
    assert counts == {None, 0, 1, 2, 3}
