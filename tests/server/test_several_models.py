"""One server with several models, each in a child process."""

import base64
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import edit_json
from forerun import LLM, SamplingParams
from forerun.server.http.peeking import _read as routing_fields
from serving import ADMIN, CHAT, ROUTE, serving, user
from special_models import put_in_cache
from systems import interrupt
from waiting import has_ended, until

ENDLESS = {"messages": user("Go on"), "ignore_eos": True, "stream": True, "n": 20}


@pytest.fixture(scope="module")
def server(roomy, coder, embedder):
    with serving(roomy, "-m", embedder, coder, "--admin-key", "root", key="secret") as server:
        yield server


def ask(server, model, text="Hello", **fields):
    fields = {"max_tokens": 12, "temperature": 0} | fields
    return server.client.chat.completions.create(model=str(model), messages=user(text), **fields)


def loaded(server):
    return {model.model for model in server.ollama.ps().models}


def test_a_name_chooses_its_model_and_any_other_the_first(server, roomy, coder):
    assert loaded(server) == {str(coder)}
    params = SamplingParams(max_tokens=12, temperature=0)
    texts = {model: LLM(model).generate("Hello", params).text for model in (roomy, coder)}
    assert len(set(texts.values())) == 2
    names = [
        (roomy, roomy),
        (f"{roomy.name.upper()}:latest", roomy),
        ("gpt-4o", coder),
        ("/etc", coder),
    ]
    for name, model in names:
        reply = ask(server, name)
        assert (reply.model, reply.choices[0].message.content) == (str(model), texts[model])
    parts = ask(server, roomy, stream=True)
    assert "".join(part.choices[0].delta.content or "" for part in parts) == texts[roomy]
    assert len(server.client.models.list().data) == len(server.ollama.list().models) == 3
    assert server.fetch(CHAT, {"model": str(roomy), "messages": user("Hi")}, {}).status == 401


@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_an_unknown_name_gets_the_embedding_model(server, embedder, encoding):
    texts = [f"Text {number}" for number in range(400)]  # more than the queue holds
    reply = server.client.embeddings.create(
        model="text-embedding-3-small", input=texts, dimensions=8, encoding_format=encoding
    )
    vectors = [item.embedding for item in reply.data]
    if encoding == "base64":
        vectors = [np.frombuffer(base64.b64decode(vector), "<f4") for vector in vectors]
    assert np.array_equal(np.float32(vectors), LLM(embedder).embed(texts, dimensions=8))
    assert reply.usage.prompt_tokens == sum(len(text) + 1 for text in texts)


def test_ollamas_embeddings_and_those_that_are_refused(server, embedder, roomy):
    expected = LLM(embedder).embed(["a", "b" * 999], truncate=True)
    assert np.allclose(server.ollama.embed("nomic", ["a", "b" * 999]).embeddings, expected)
    assert np.allclose(server.ollama.embeddings("nomic", "a").embedding, expected[0])
    for model, given_input, message in [
        ("any", [[1, 2]], "check_embedding_ctx_length=False"),
        ("any", "b" * 999, "limit of 200 tokens"),
        (str(roomy), "a", "not an embedding model"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            server.client.embeddings.create(model=model, input=given_input)
    with pytest.raises(openai.BadRequestError, match="is an embedding model"):
        ask(server, embedder)


def test_a_swap_and_a_stored_response_outlast_their_process(server, roomy, coder):
    swap = {"model": roomy.name, "draft": "none"}
    assert server.fetch(ROUTE, swap, ADMIN, "PUT").status == 200
    assert server.fetch(ROUTE, swap | {"model": "typo"}, ADMIN, "PUT").status == 404
    first = server.client.responses.create(model=str(roomy), input="Hi", max_output_tokens=16)
    assert server.ollama.generate(str(roomy), keep_alive=0).done_reason == "unload"
    assert str(roomy) not in loaded(server)
    assert server.client.responses.retrieve(first.id).output_text == first.output_text
    for model in (roomy, coder):
        second = server.client.responses.create(
            model=str(model), input="On", max_output_tokens=16, previous_response_id=first.id
        )
        assert second.usage.input_tokens > first.usage.input_tokens + 16
    drafts = [
        json.loads(server.fetch(f"{ROUTE}?model={m.name}", None, ADMIN).text)
        for m in (roomy, coder)
    ]
    assert [one["draft"] for one in drafts] == [["none"], ["auto"]]


def test_a_model_leaves_when_its_keep_alive_has_passed(server, roomy):
    server.ollama.generate(str(roomy), "Hi", options={"num_predict": 2}, keep_alive="10ms")
    until(lambda: str(roomy) not in loaded(server))


def test_metrics_and_the_log_are_by_model_and_hold_no_text(server, coder):
    before = server.metric("generation_tokens_total", model_name=str(coder))
    reply = ask(server, coder, "A private matter", extra_body={"ignore_eos": True})
    assert server.metric("generation_tokens_total", model_name=str(coder)) == before + 12
    assert server.metric("model_loaded") == len(loaded(server))
    timings = reply.model_extra["timings"]
    assert (timings["prompt_n"] + timings["cache_n"], timings["predicted_n"]) == (
        reply.usage.prompt_tokens,
        12,
    )
    counts = f"read {timings['prompt_n']} tokens at .*, cached {timings['cache_n']}, made 12 at"
    until(
        lambda: re.search(rf"\d\d:\d\d:\d\d {CHAT} {coder}: {counts} .* a pass, done", server.log)
    )
    assert "private" not in server.log


def test_a_crash_fails_only_its_own_requests(roomy, coder):
    with serving(roomy, "-m", coder) as server:
        children = psutil.Process(server.process.pid).children()
        doomed = [child for child in children if "model_process" in str(child.cmdline())]
        expected = ask(server, roomy).choices
        streams = [
            ask(server, m, max_tokens=8000, stream=True, extra_body={"ignore_eos": True})
            for m in (roomy, coder)
        ]
        min(doomed, key=lambda child: (child.create_time(), child.pid)).kill()
        with pytest.raises(openai.APIError, match="process has stopped"):
            list(streams[0])
        assert list(streams[1])[-1].choices[0].finish_reason == "length"
        assert ask(server, roomy).choices == expected
        children = psutil.Process(server.process.pid).children(recursive=True)
        interrupt(server.process)
        assert server.process.wait(60) == 0
        until(lambda: all(map(has_ended, children)))


def test_the_idle_model_makes_way_and_a_busy_one_finishes_first(roomy, tmp_path):
    """Each takes 4.2 MB for its context, so two fit."""
    a, b, c = (shutil.copytree(roomy, tmp_path / name) for name in "abc")
    with serving(a, "-m", b, "-m", c, "--memory", "9MB", "--context", 8192) as server:
        long = "word " * 300
        for model, text in ((b, long), (a, "Hi"), (c, "Hi")):
            ask(server, model, text)
        assert loaded(server) == {str(a), str(c)}
        with (
            ThreadPoolExecutor() as pool,
            server.send(CHAT, ENDLESS | {"model": "a"}) as first,
            server.send(CHAT, ENDLESS | {"model": "c"}),
        ):
            until(lambda: all(server.metric("requests_running", model_name=str(m)) for m in (a, c)))
            waiting = pool.submit(ask, server, b, long)
            until(lambda: "waits for" in server.log)
            assert loaded(server) == {str(a), str(c)}
            first.close()
            assert waiting.result().usage.prompt_tokens_details.cached_tokens > 1400  # from disk
            assert loaded(server) == {str(b), str(c)}


def test_with_no_name_all_that_is_pulled_is_offered(
    hub_cache, roomy, coder, embedder, tmp_path, monkeypatch
):
    put_in_cache(hub_cache, "some/chat", roomy)
    encoder = shutil.copytree(embedder, tmp_path / "bert")
    edit_json(encoder / "config.json", model_type="bert")
    put_in_cache(hub_cache, "some/bert", encoder)
    put_in_cache(hub_cache, "some/half", roomy / "config.json")
    monkeypatch.setenv("FORERUN_LOG_LEVEL", "warning")
    monkeypatch.setenv("FORERUN_MAX_TOKENS", "3")
    with serving(None) as server:
        assert [model.id for model in server.client.models.list()] == ["some/chat"]
        assert server.chat(ignore_eos=True).usage.completion_tokens == 3
        put_in_cache(hub_cache, "other/coder", coder)
        assert (
            json.loads(server.fetch("/infill", {"input_prefix": "", "input_suffix": ""}).text)[
                "model"
            ]
            == "other/coder"
        )
        assert ask(server, "hf.co/Other/Coder:latest").model == "other/coder"
        for name in ("some/bert", "half"):
            with pytest.raises(openai.NotFoundError, match="cannot run it"):
                ask(server, name)
        assert "a pass" not in server.log


def test_a_model_on_disk_that_is_not_served_gets_404(hub_cache, roomy):
    put_in_cache(hub_cache, "some/chat", roomy)
    with serving(roomy) as server:
        with pytest.raises(openai.NotFoundError, match="serve -m"):
            ask(server, "some/chat")
        assert ask(server, "some/other").model == str(roomy)


TRICKY = st.sampled_from(
    ["model", '"model": "x"', "\\", '\\"', "{", "}", "[", "]", ",", "é森🦉", "\ud83d"]
)
TEXT = st.lists(TRICKY, max_size=3).map("".join)
VALUE = st.recursive(
    TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8
)


@given(
    st.dictionaries(TEXT, VALUE), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans()
)
def test_the_model_is_found_where_a_json_parser_finds_it(body, encoding, indents):
    data = json.dumps(body, indent=indents or None).encode(encoding)
    expected = body.get("model") if isinstance(body.get("model"), str) else None
    assert routing_fields(data).get("model") == expected
