import io
import json

import pytest

from forerun import ForerunError
from forerun.bench.comparison import BUILT_IN_PROMPTS
from forerun.prompt_files.prompt_entries import interleave_categories, read_prompts
from forerun.utils.files import read_lines, read_stream

USER = {"role": "user", "content": "añ\u2028b"}
RECORDS = [
    {"question_id": 1, "category": "qa", "turns": ["One?", "Later?"]},
    {"prompt": "Two?", "category": 7},
    {"messages": [USER | {"name": None}, {"role": "assistant", "content": "Old."}]},
    [USER],
    "Five?",
]
EXPECTED = [("qa", "One?"), ("7", "Two?"), *[("prompts", [USER])] * 2, ("prompts", "Five?")]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


def read(tmp_path, content, name="prompts.txt"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(entry.category, entry.prompt) for entry in read_prompts(path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    def saved(text):
        return f"\n{text}\n\n".replace("\n", newline).encode(encoding)

    assert read(tmp_path, saved(LINES)) == EXPECTED
    assert read(tmp_path, saved(json.dumps(RECORDS, indent=1))) == EXPECTED
    assert read(tmp_path, saved(json.dumps([USER], indent=1))) == [("prompts", [USER])]
    plain = ["[1] is a list?", "{braces}", '"Quoted" añ']
    assert read(tmp_path, saved(" \n".join(plain))) == [("prompts", line) for line in plain]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (" \n\n", "holds no prompts"),
        ('{"prompt": "a"}\n\n{"prompt": "b"', "line 3: not valid JSON"),
        ('{"prompt": "a"\n{"prompt": "b"}', "line 1: not valid JSON"),
        ('{"prompt": "a"}\n{"question": "b"}', 'line 2: .*"prompt", "messages" or'),
        ('{"turns": []}', "line 1: .*turns"),
        ('{"turns": "abc"}', "line 1: .*turns"),
        ('{"prompt": 5}', "line 1: the prompt must be text"),
        ('{"prompt": " "}', "line 1: the prompt is empty"),
        ('{"messages": [{"role": "user"}]}', "line 1: message 1 must be"),
        ('{"messages": []}', "line 1: messages must be"),
        ('[{"prompt": "a"}, 5]', "item 2"),
        pytest.param('{"prompt": ' + "[" * 100_000, "nests too deeply", id="deep"),
        (b"fine\ncaf\xe9\n", "line 2: not UTF-8"),
        (b"PK\x03\x04\x00\x00abcdefgh", "line 1: .*NUL"),
    ],
)
def test_a_malformed_file_names_the_line_and_the_cause(tmp_path, content, reason):
    with pytest.raises(ForerunError, match=reason):
        read(tmp_path, content)


def test_half_a_character_becomes_the_replacement_character(tmp_path):
    half = {"role": "user", "content": "\ud83d"}
    records = [{"prompt": "a\udc00😀", "category": "\ud800", "id": "\udfff"}, [half], "\udc00"]
    assert read(tmp_path, "\n".join(map(json.dumps, records))) == [
        ("\ufffd", "a\ufffd😀"),
        ("prompts", [half | {"content": "\ufffd"}]),
        ("prompts", "\ufffd"),
    ]
    assert read_prompts(tmp_path / "prompts.txt")[0].id == "\ufffd"


def test_an_id_or_category_that_is_not_a_number_is_missing(tmp_path):
    assert read(tmp_path, '{"id": NaN, "category": NaN, "prompt": "A"}') == [("prompts", "A")]
    assert read_prompts(tmp_path / "prompts.txt")[0].id is None


def test_roles_in_another_case(tmp_path):
    messages = [USER | {"role": " User"}, {"role": "ASSISTANT", "content": "Old."}]
    assert read(tmp_path, json.dumps(messages)) == [("prompts", [USER])]


def test_a_markdown_fence_is_not_read(tmp_path):
    assert read(tmp_path, f"```json\n{LINES}\n```\n", "q.jsonl") == EXPECTED
    assert read(tmp_path, "```\nprompt\nA\n```", "q.csv") == [("prompts", "A")]


def test_a_missing_file(tmp_path):
    with pytest.raises(ForerunError, match=r"cannot read .*No such file"):
        read_prompts(tmp_path / "none.txt")


def test_any_first_few_cover_the_categories():
    entries = sorted(read_prompts(BUILT_IN_PROMPTS), key=lambda entry: entry.category)
    categories = {entry.category for entry in entries}
    assert {
        entry.category for entry in interleave_categories(entries)[: len(categories)]
    } == categories
    assert len(interleave_categories(entries)) == len(entries)


@pytest.mark.parametrize("content", [None, ""])
def test_calls_and_their_results_are_kept(tmp_path, content):
    calls = [{"id": "a", "function": {"name": "f", "arguments": {"x": 1}}}]
    asked = {"role": "assistant", "content": content, "tool_calls": calls}
    result = {"role": "tool", "content": "2", "tool_call_id": "a"}
    [(_, messages)] = read(tmp_path, json.dumps({"messages": [USER, asked, result]}))
    assert messages == [USER, asked | {"content": ""}, result]


def test_a_system_prompt_is_read_and_what_is_not_is_named(tmp_path, caplog):
    record = {"system": "Be brief.", "prompt": "Hi", "messages": [USER], "tools": [{}]}
    [(_, messages)] = read(tmp_path, json.dumps(record))
    assert [message["content"] for message in messages] == ["Be brief.", "Hi"]
    assert 'not read: "messages" beside a prompt, "tools"' in caplog.text


def test_fields_are_read_in_any_case_or_named(tmp_path, caplog):
    system = [{"type": "text", "text": "Be brief."}]
    records = [
        {"ID": 7, "System": system, "Prompt": "Hi", "input": "A text", "max_tokens": 5, "x": None},
        {"Messages": [{"Role": "user", "Content": "Hi"}]},
    ]
    (path := tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, records)), "utf-8")
    first, second = read_prompts(path)
    assert (first.id, [message["content"] for message in first.prompt]) == (7, ["Be brief.", "Hi"])
    assert second.prompt == [{"role": "user", "content": "Hi"}]
    assert caplog.text.endswith('not read: "input", "max_tokens"\n')


@pytest.mark.parametrize("text", ["Привет мир", "Привет", "مرحبا", "नमस्ते दुनिया", "Γειά", "你好"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_utf_16_without_a_mark_is_read_or_refused(tmp_path, text, encoding):
    try:
        found = read(tmp_path, f"{text}\n".encode(encoding))
    except ForerunError as error:
        found = "UTF-8" in str(error)
    assert found in (True, [("prompts", text)])


def test_piped_utf_16_without_a_mark_is_refused_with_the_cause():
    for reader in (read_stream, lambda *given: list(read_lines(*given))):
        with pytest.raises(ForerunError, match="UTF-16 without a byte order mark"):
            reader(io.BufferedReader(io.BytesIO("Привет".encode("utf-16-le"))), "standard input")
