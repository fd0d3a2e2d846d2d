"""A real server process, and clients for it."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path

import anthropic
import ollama
import openai
from prometheus_client.parser import text_string_to_metric_families

from systems import INTERRUPTIBLE
from waiting import until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ROUTE, ADMIN = "/admin/drafter", {"Authorization": "Bearer root"}
PARROT = [str(Path(__file__).with_name("parrot.py"))]


def user(text):
    return [{"role": "user", "content": text}]


class Server:
    def __init__(self, process, log, key):
        self.process, self._log, self._key = process, log, key
        self._headers = {"Authorization": f"Bearer {key}"}
        until(lambda: "serving" in self.log or process.poll() is not None, 180)
        found = re.search(r"http://(?:127.0.0.1|0.0.0.0):(\d+)", self.log)
        assert found, self.log
        self.url, self.port = f"http://127.0.0.1:{found[1]}", int(found[1])

    # Each client loads the system's certificates, so it is made only when wanted.
    @cached_property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._key, max_retries=0)

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key=self._key, max_retries=0)

    @cached_property
    def ollama(self):
        return ollama.Client(self.url, headers=self._headers)

    @property
    def log(self):
        return self._log.read_text("utf-8")

    def chat(self, messages="Hello", **fields):
        messages = user(messages) if isinstance(messages, str) else messages
        stream = fields.pop("stream", False)
        return self.client.chat.completions.create(
            model="any", messages=messages, stream=stream, extra_body=fields
        )

    def complete(self, prompt="Hello", **fields):
        stream = fields.pop("stream", False)
        return self.client.completions.create(
            model="any", prompt=prompt, stream=stream, extra_body=fields
        )

    def fetch(self, path, body=None, headers=None, method=None):
        """The response, with its content as `text`."""
        body = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            method = method or ("GET" if body is None else "POST")
            connection.request(method, path, body, self._headers if headers is None else headers)
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def send(self, path, body, length=None):
        """Returns the socket without reading from it."""
        data = json.dumps(body).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.port))
        head = (
            f"POST {path} HTTP/1.1\r\nHost: here\r\nContent-Length: {length or len(data)}\r\n\r\n"
        )
        connection.sendall(head.encode() + data)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"forerun_{name}" and labels.items() <= sample.labels.items()
        )

    def await_idle(self):
        busy = ("requests_running", "requests_waiting", "kv_usage_ratio")
        until(lambda: not any(map(self.metric, busy)), 10)


@contextlib.contextmanager
def serving(model, *flags, program=("-m", "forerun"), key=None):
    named = [] if model is None else ["-m", model]
    command = [sys.executable, *program, "serve", *named, "--port", 0, "--threads", 1, *flags]
    environment = os.environ | ({"FORERUN_API_KEY": key} if key else {})
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        Path(folder, "log").open("wb") as log,
        subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=environment, **INTERRUPTIBLE
        ) as process,
    ):
        try:
            server = Server(process, Path(log.name), key or "none")
            yield server
            assert "Traceback" not in server.log
            assert "bug in Forerun" not in server.log
        finally:
            process.kill()


def named_events(text):
    """Those of a stream in which each has its type as its name."""
    found = re.findall(r"^event: (.*)\ndata: (.*)\n\n", text, re.MULTILINE)
    events = [json.loads(data) for _, data in found]
    assert [event["type"] for event in events] == [name for name, _ in found]
    return events


def put(server, draft):
    reply = server.fetch(ROUTE, {"draft": draft}, ADMIN, "PUT")
    return reply.status, json.loads(reply.text)


def state(server):
    return json.loads(server.fetch(ROUTE, headers=ADMIN).text)
