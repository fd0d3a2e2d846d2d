"""What editors send: `/infill`, `suffix`, and a new request at each keystroke."""

import json
from types import SimpleNamespace

import pytest

from forerun import LLM, SamplingParams, Stats
from forerun.server.apis.llama_cpp.infilling import InfillWriter, Limits
from serving import serving
from waiting import until

GAP = {"input_prefix": "def f():\n", "prompt": "    x", "input_suffix": "\nf()", "n_predict": 12}


@pytest.fixture(scope="module")
def server(coder):
    with serving(coder) as server:
        yield server


def infill(server, **fields):
    reply = server.fetch("/infill", GAP | fields)
    assert (reply.status, reply.headers["X-Forerun-Ignored"]) == (200, None), reply.text
    return json.loads(reply.text)


def test_every_route_gives_the_librarys_text(server, coder):
    llm, params = LLM(coder), SamplingParams(max_tokens=12, temperature=0)
    prefix, suffix = "def f():\n    x", "\nf()"
    expected = llm.infill(prefix, suffix, params).text
    assert infill(server, samplers=["top_k", "infill"], t_max_prompt_ms=500)["content"] == expected
    reply = server.complete(prefix, suffix=suffix, max_tokens=12, temperature=0)
    options = {"num_predict": 12, "temperature": 0}
    parts = server.ollama.generate("any", prefix, suffix, raw=True, options=options, stream=True)
    assert reply.choices[0].text == "".join(part.response for part in parts) == expected
    events = server.fetch("/infill", GAP | {"stream": True}).text.split("data: ")[1:]
    assert "".join(json.loads(event)["content"] for event in events) == expected
    with_file = infill(server, input_extra=[{"filename": "a.py", "text": "y = 1"}])["content"]
    assert with_file == llm.infill(prefix, suffix, params, files={"a.py": "y = 1"}).text != expected


def test_editors_learn_that_the_model_can_fill_in(server):
    shown = json.loads(server.fetch("/api/show", {"name": "any"}).text)
    assert (".Suffix" in shown["template"], "insert" in shown["capabilities"]) == (True, True)
    assert json.loads(server.fetch("/props").text)["default_generation_settings"]["n_ctx"] == 8192


def test_other_files_can_be_read_ahead(server):
    files = [{"text": "import os\n" * 30}]
    ahead = infill(
        server, input_prefix="", prompt="", input_suffix="", input_extra=files, n_predict=0
    )
    assert (ahead["content"], ahead["tokens_predicted"]) == ("", 0)
    assert infill(server, input_extra=files)["timings"]["cache_n"] > 300


def test_a_cancelled_request_ends_and_keeps_its_prefix(server):
    typed, made = {"input_prefix": "x = 1\n" * 200}, server.metric("generation_tokens_total")
    with server.send(
        "/infill", GAP | typed | {"n_predict": -1, "ignore_eos": True, "cache_salt": "s"}
    ):
        until(lambda: server.metric("generation_tokens_total") > made)
    server.await_idle()
    assert server.metric("requests_total", outcome="cancelled") == 1
    timings = infill(server, **typed, prompt="    xy", cache_salt="s")["timings"]
    assert (timings["cache_n"], timings["prompt_n"]) == (1206, 7)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        (Limits(False, 4, 0), "a\n\n     b\n  "),
        (Limits(False, 2, 0), "a\n\n     b\n  c\n"),
        (Limits(False, 0, 0.5), "a"),
        (Limits(False, 0, 2), "a\n\n     b\n  c\nd"),
    ],
)
@pytest.mark.parametrize("size", [1, 3, 99])
def test_an_answer_ends_at_less_indent_or_at_a_lines_end_once_it_is_late(limits, expected, size):
    text = "a\n\n     b\n  c\nd"
    request = SimpleNamespace(stats=Stats(prompt_tokens=1, decode_seconds=1), stop_string=None)
    writer = InfillWriter(
        "m", limits, SimpleNamespace(context=9), [SimpleNamespace(request=request)]
    )
    for start in range(0, len(text), size):
        writer.push(0, SimpleNamespace(text=text[start : start + size], completion=None))
    assert json.loads(b"".join(writer.whole()))["content"] == expected


def test_such_an_end_frees_the_engine(server):
    reply = infill(server, n_indent=2, n_predict=-1, guided_regex=r"ab\nc[a-z]{5000}")
    server.await_idle()
    assert (reply["content"], reply["tokens_predicted"] < 5000) == ("ab\n", True)
