"""Downloads from a hub on loopback, which stumbles when it is told to."""

import hashlib
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

from forerun import LLM, ForerunError, SamplingParams
from forerun.cli.app import run
from forerun.errors import ModelError
from forerun.runtime.drafters.offers import Offer
from forerun.weights.hub import hub_client as client
from forerun.weights.hub.hub_names import hub_name
from gguf_files import write_gguf
from heads import make_head

WEIGHTS, DROP = "model.safetensors", "drop"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        hub.requests.append((self.command, name, start))
        faults = hub.faults.get((self.command, name))
        fault = faults.pop(0) if faults else None
        if fault == DROP and self.command == "HEAD":
            return None
        if isinstance(fault, int):
            return self.reply(fault, {"Retry-After": 7} if fault == 429 else {})
        if "/gone" in self.path:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if self.path.startswith("/api/"):
            files = [{"rfilename": path.name} for path in hub.folder.iterdir()]
            data = json.dumps({"id": "some/model", "siblings": files}).encode()
            self.reply(200, {"Content-Length": len(data)})
            return self.wfile.write(data)
        if not (hub.folder / name).is_file():
            return self.reply(404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound"})
        data = (hub.folder / name).read_bytes()
        headers = {"ETag": hashlib.sha1(data).hexdigest(), "Content-Length": len(data) - start}
        self.reply(206 if start else 200, headers)
        if self.command == "GET":
            self.wfile.write(data[start : len(data) // 2 if fault == DROP else None])
        return None

    do_HEAD = do_GET

    def reply(self, status, headers):
        self.send_response(status)
        commit = "b" * 40 if "/v2/" in self.path or "b" * 40 in self.path else "a" * 40
        for key, value in ({"X-Repo-Commit": commit, "Content-Length": 0} | headers).items():
            self.send_header(key, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.is_mirror = tiny, False
    server.faults, server.requests, server.pauses = {}, [], []
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "DOWNLOAD_CHUNK_SIZE": 1024,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(time, "sleep", server.pauses.append)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def answer(model, **options):
    return LLM(model, **options).generate("Hello", SamplingParams(max_tokens=4)).token_ids


@pytest.mark.parametrize("fault", [503, 502, 429, DROP])
def test_every_request_may_fail_once(hub, tiny, fault):
    names = [path.name for path in tiny.iterdir()]
    hub.faults = {(method, name): [fault] for method in ("HEAD", "GET") for name in names}
    hub.faults["HEAD", "chat_template.jinja"] = [fault]
    assert answer("some/model") == answer(tiny)
    assert not any(hub.faults.values())
    assert (min(hub.pauses) >= 7) == (fault == 429)


def test_a_dropped_download_resumes(hub, tiny):
    hub.faults = {("GET", WEIGHTS): [DROP]}
    data = (tiny / WEIGHTS).read_bytes()
    assert client.fetch("some/model", WEIGHTS).read_bytes() == data
    starts = [start for *request, start in hub.requests if request == ["GET", WEIGHTS]]
    assert starts == [0, pytest.approx(len(data) // 2, abs=1024)]


def test_a_hub_that_stays_down_is_given_up(hub):
    hub.faults = {("HEAD", "config.json"): [503] * 100}
    with pytest.raises(ForerunError, match=r"keeps failing.*HTTP 503.*later"):
        LLM("some/model")
    assert hub.pauses == [0.5, 1, 2, 4, 8]


@pytest.mark.parametrize("status", [401, 404])
def test_a_refusal_is_not_tried_again(hub, status):
    hub.faults = {("HEAD", "config.json"): [status]}
    with pytest.raises(ForerunError, match="no such model"):
        LLM("some/model")
    assert not hub.pauses


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_downloaded_head_needs_no_network(hub, tiny, tmp_path, is_mirror):
    hub.folder, hub.is_mirror = make_head(tmp_path / "head"), is_mirror
    (hub.folder / "frequent_tokens.json").write_text('{"tokens": [1, 2]}')
    expected = answer(tiny, draft="some/head")
    fetched = [name for method, name, _ in hub.requests if method == "GET"]
    assert fetched[-2:] == ["frequent_tokens.json", WEIGHTS]
    hub.requests.clear()
    assert (answer(tiny, draft="some/head"), hub.requests) == (expected, [])


def test_nor_does_a_model_without_tokenizer_settings(hub, tiny, tmp_path):
    hub.folder = shutil.copytree(tiny, tmp_path / "bare")
    (hub.folder / "tokenizer_config.json").unlink()
    expected = answer("some/model")
    hub.requests.clear()
    assert (answer("some/model"), hub.requests) == (expected, [])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("a/b:Q4_K_M", "a/b:Q4_K_M"),
        ("hf.co/a/b:latest", "a/b"),
        (" huggingface.co/a/b:q8_0 ", "a/b:q8_0"),
        ("hf.co/gpt2", "gpt2"),
        ("a/b@v1.0:Q8_0", "a/b:Q8_0@v1.0"),
        ("hf://a/b:Q8_0@refs/pr/3", "a/b:Q8_0@refs/pr/3"),
        ("https://huggingface.co/a/b/#usage", "a/b"),
        ("https://huggingface.co/a/b/tree/main", "a/b"),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F3", "a/b@refs/pr/3"),
        ("https://huggingface.co/a/b/tree/main/Q8_0", "a/b:Q8_0"),
        ("https://huggingface.co/a/b/blob/v2/config.json", "a/b@v2"),
        ("https://huggingface.co/a/b/resolve/main/c/d%20e.gguf?download=true", "a/b:c/d e.gguf"),
        ("https://huggingface.co/a/b?show_file_info=c.gguf", "a/b:c.gguf"),
        ("models/c.gguf", "None"),
        ("a/b@../..", "None"),
    ],
)
def test_names_as_people_copy_them(written, meant):
    assert str(hub_name(written)) == meant


@given(
    st.lists(st.sampled_from(["hf.co/", "a", "b/", "/", "..", "@", ":", "/blob/", "%2F", ".gguf"]))
)
def test_a_name_reads_back_and_never_climbs(parts):
    try:
        name = hub_name("hf.co/a/" + "".join(parts))
    except ModelError:
        return
    assert hub_name(f"hf://{name}") == name
    assert ".." not in f"{name.repo}/{name.revision}/{name.file}".split("/")


@pytest.fixture
def pull(hub, capsys):
    def call(*arguments):
        return run(["pull", *arguments]), *capsys.readouterr()

    return call


@pytest.fixture
def quantised(hub, tiny, tmp_path):
    hub.folder = tmp_path / "files"
    hub.folder.mkdir()
    first = write_gguf(tiny, hub.folder / "m-Q4_K_M.gguf")
    for name in ("m-BF16", "m-F16", "m.Q8_0", "mmproj-F16"):
        shutil.copy(first, hub.folder / f"{name}.gguf")
    return hub.folder


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("a/m", "m-Q4_K_M"),
        ("hf.co/a/m-GGUF", "m-Q4_K_M"),
        ("a/m:f16", "m-F16"),
        ("a/m:Q8_0@v2", "m.Q8_0"),
    ],
)
def test_a_gguf_file_is_pulled_and_then_needs_no_network(
    hub, quantised, pull, monkeypatch, name, file
):
    status, out, _ = pull(name)
    assert (status, out.endswith(f"{('b' if '@' in name else 'a') * 40}/{file}.gguf\n")) == (
        0,
        True,
    )
    assert [one for method, one, _ in hub.requests if method == "GET" and ".gguf" in one] == [
        f"{file}.gguf"
    ]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert answer(name) == answer(quantised / f"{file}.gguf")


def test_a_drafter_beside_a_gguf_file_is_fetched_with_it(hub, quantised, caplog):
    for name in ("dflash-m-BF16", "dflash-m-Q8_0"):
        shutil.copy(quantised / "m-BF16.gguf", quantised / f"{name}.gguf")
    first = answer("a/m-GGUF")
    assert "drafting with a/m-GGUF:dflash-m-Q8_0.gguf (a download of about" in caplog.text
    assert ("GET", "dflash-m-BF16.gguf", 0) not in hub.requests
    hub.requests.clear()
    llm = LLM("a/m-GGUF")
    assert list(llm._runtime.drafters.backends()) == ["m-GGUF:dflash-m-Q8_0.gguf"]
    assert (answer("a/m-GGUF"), hub.requests) == (first, [])


def test_a_config_beside_gguf_files_is_passed_over_and_they_can_be_listed(quantised, pull):
    (quantised / "config.json").write_text("{}")
    assert pull("a/m-GGUF")[1].endswith("m-Q4_K_M.gguf\n")
    assert pull("a/m", "--list")[1].split() == [
        f"a/m:m{one}.gguf" for one in ("-BF16", "-F16", "-Q4_K_M", ".Q8_0")
    ]


def test_revisions_are_kept_apart(hub, tiny, tiny_sibling, pull):
    assert pull("a/m")[0] == 0
    hub.folder = tiny_sibling
    assert pull("https://huggingface.co/a/m/tree/v2")[0] == 0
    hub.requests.clear()
    params = SamplingParams(max_tokens=1, logprobs=0)
    new, old, *local = (
        LLM(one).generate("Hi", params).logprobs for one in ("a/m@v2", "a/m", tiny_sibling, tiny)
    )
    assert ([new, old], new != old, hub.requests) == (local, True, [])


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("a/m:Q2_K", "one of BF16, F16, Q4_K_M, Q8_0"),
        ("a/m:x.gguf", "--list"),
        ("a/m@gone", "no branch, tag or commit gone"),
        ("https://example.org/a/m", "not a link to huggingface.co"),
        ("https://huggingface.co/datasets/a/m", "not a link to a model"),
    ],
)
def test_a_wrong_name_gets_the_cause_and_the_next_step(quantised, pull, name, said):
    status, _, err = pull(name)
    assert (status, len(err.splitlines()), said in err) == (1, 1, True)


def test_offline_is_said_to_be_the_cause(pull, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ["HF_HUB_OFFLINE" in pull(name)[2] for name in ("a/m", "a/m:Q8_0", "a/m-GGUF")] == [
        True
    ] * 3


def test_the_drafter_is_pulled_too(hub, pull, monkeypatch):
    monkeypatch.setattr(
        "forerun.runtime.downloading.offers_for", lambda _: [Offer("a/small", "", 2)]
    )
    assert pull("a/m", "--no-drafter")[0] == 0
    assert not client.has("a/small", WEIGHTS)
    assert pull("a/m")[0] == 0
    assert client.has("a/small", WEIGHTS)


@pytest.mark.parametrize("damage", ["cut", "changed"])
def test_a_damaged_download_is_fetched_again_and_its_pack_is_not_used(
    hub, tiny, pull, tmp_path, cache, damage
):
    expected = answer(tiny, draft="none")
    pull("some/model")
    [link] = tmp_path.glob("hub/*/snapshots/*/model.safetensors")
    data = link.read_bytes()
    link.resolve().write_bytes(data[:-9000] + bytes(9000 * (damage == "changed")))
    if damage == "cut":
        with pytest.raises(ForerunError, match="`forerun pull some/model` fetches it again"):
            answer("some/model", draft="none")
    else:
        assert answer("some/model", draft="none") != expected
    pull("some/model")
    assert (link.read_bytes(), answer("some/model", draft="none")) == (data, expected)
    hub.requests.clear()
    pull("some/model")
    assert hub.requests == []
