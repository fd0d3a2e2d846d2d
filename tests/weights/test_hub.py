"""Downloads from a hub on loopback, which stumbles when it is told to."""

import hashlib
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from forerun import LLM, ForerunError, SamplingParams
from forerun.weights import hub as client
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
        for key, value in ({"X-Repo-Commit": "a" * 40, "Content-Length": 0} | headers).items():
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
