"""Spreadsheets as prompt files."""

import io
import zipfile

import pytest

from forerun.errors import InputError
from forerun.prompt_files.prompt_entries import read_prompts

TABLE = 'id,prompt,category\n007,"One, and\n\n""two""; añ",qa\n,,\n\nb,Three?,\n'
EXPECTED = [("007", "qa", 'One, and\n\n"two"; añ'), ("b", "prompts", "Three?")]


@pytest.fixture
def read(tmp_path):
    def call(content, name="q.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(tmp_path / name)

    return call


def fields(entries):
    return [(entry.id, entry.category, entry.prompt) for entry in entries]


@pytest.mark.parametrize("name", ["q.csv", "Q.TSV", "q.txt"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_tables_as_spreadsheets_save_them(read, name, delimiter):
    table = TABLE.replace(",", delimiter).replace(f"One{delimiter}", "One,")
    titles = ["My list\n\n", "Prompts\n", "Questions, March\n", f"Saved{delimiter}today\n"]
    titles = [*titles, f"Prompt{delimiter * 2}\n"] * (name != "q.txt")
    for above in ("", f"sep={delimiter}\n", *titles):
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            saved = (above + table).replace("\n", "\r\n").encode(encoding)
            assert fields(read(saved, name)) == EXPECTED


@pytest.mark.parametrize(
    "header", ["ID,Prompt,CATEGORY", ' Question ID , "question", Category ', "id,Text:,category,"]
)
def test_headers_as_people_type_them(read, header):
    assert fields(read(TABLE.replace("id,prompt,category", header))) == EXPECTED


def test_tables_that_were_joined(read):
    assert fields(read(TABLE.encode("utf-8-sig") * 2)) == EXPECTED * 2


def test_a_row_is_known_by_the_line_where_it_starts(read):
    assert [entry.location[-6:] for entry in read("sep=,\n" + TABLE)] == ["line 3", "line 8"]


@pytest.mark.parametrize(
    ("content", "prompts", "notice"),
    [
        ('prompt\nHi, you\nA; b\n"C\nd"\n', ["Hi, you", "A; b", "C\nd"], ""),
        ("Prompt\nHi, you\nText, please\n", ["Hi, you", "Text, please"], ""),
        (",prompt\n0,A\n1,prompt\n", ["A", "prompt"], ""),
        ("My list\n\nprompt\nA\n", ["A"], "line 3 is the header"),
        ("text,prompt,system\na,b,c\n", ["b"], "not read: 'text', 'system'"),
        ('prompt,x\n"A\nid;prompt\n1;B",y\n', ["A\nid;prompt\n1;B"], "not read: 'x'"),
        ('Frage\n"A, b"\nC; d\n', ["Frage", "A, b", "C; d"], "'Frage' is a prompt too"),
        (
            "A\nName a colour, id, text\nB\n",
            ["A", "Name a colour, id, text", "B"],
            "'A' is a prompt too",
        ),
        (";A;\n;B, c;\n", ["A", "B, c"], "'A' is a prompt too"),
        pytest.param(f'id,prompt\n1,"{"x" * 200_000}"', ["x" * 200_000], "", id="long"),
    ],
)
def test_what_is_left_out_or_assumed_is_said(read, caplog, content, prompts, notice):
    caplog.set_level("INFO", "forerun")
    assert [entry.prompt for entry in read(content)] == prompts
    assert notice in caplog.text
    assert bool(notice) == bool(caplog.text)


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "Red, green"],
        ["Question, answer, repeat", "One, two, three"],
        ["prompt", '"Unclosed, quote'],
        ["Continue:", "question,answer", "a,b"],
        ["| id | prompt |", "a\tb"],
        ["Say hello", "Make a table with the columns name, id, text", "Say goodbye"],
        ["Make a table with the columns name, id, text", "Red, green, blue"],
        ["Make a table with the columns name,id,text", "Red,green,blue"],
        ["Write a file with this header:", "id,prompt,category", "Say goodbye"],
    ],
)
def test_text_with_commas_is_still_one_prompt_a_line(read, lines):
    assert [entry.prompt for entry in read("\n".join(lines), "q.txt")] == lines


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("nr;Frage;Thema\n1;A, b;c\n", "line 1: none of the columns 'nr', 'Frage', 'Thema'"),
        ("Title\n\nnr,Frage\n1,A\n", "line 3: none of the columns 'nr', 'Frage'"),
        ("Questions\nnr,Frage\n1,A\n", "line 2: none of the columns 'nr', 'Frage'"),
        ("kind,body\nquestion,A\nstory,B\n", "line 1: none of the columns 'kind', 'body'"),
        ("instruction,input\nA,b\n", "any of the columns 'instruction', 'input'"),
        ("prompt,Prompt\nA,b\n", "any of the columns 'prompt', 'Prompt'"),
        ("id,prompt\n1,A\n2,Hi, you\n", "line 3: the row has 3 cells and the header 2"),
        ('id,prompt\n1,"A\n2,B\n', "line 2: a quoted cell"),
        ('id,prompt\n1,"A" b\n', "line 2: a quoted cell"),
        ("id,prompt\n1,A\n2\n", "line 3: the prompt is empty"),
        ("id,prompt\n,\n", "holds no prompts"),
        ("", "holds no prompts"),
    ],
)
def test_an_unclear_table_is_refused_with_its_line(read, content, reason):
    with pytest.raises(InputError, match=reason):
        read(content)


@pytest.mark.parametrize("name", ["q.xlsx", "q.ODS", "renamed.csv"])
def test_a_workbook_is_refused_with_the_way_to_save_it(read, name):
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("content.xml", "<table/>")
    with pytest.raises(InputError, match=r"is a workbook.* as CSV"):
        read(saved.getvalue(), name)


def test_a_value_that_is_also_a_columns_name_is_no_header(read):
    prompts = [entry.prompt for entry in read('Prompts\nHi\nWhat is this?\n"text"\nBye')]
    assert prompts == ["Hi", "What is this?", "text", "Bye"]
    with pytest.raises(InputError, match="none of the columns 'No', 'Type', 'Message'"):
        read("No,Type,Message\n1,,Hello there\n2,question,Why?\n3,chat,Write a poem")


def test_the_rule_of_a_markdown_table_is_no_prompt(read):
    assert fields(read("| id | prompt |\n|---|:--|\n| 1 | Hi |")) == [("1", "prompts", "Hi")]
