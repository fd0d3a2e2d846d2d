"""The 135M model served under a memory cap, and a plain client for it."""

import contextlib
import http.client
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from huggingface_hub import hf_hub_download

from common.harness import listening
from server.costly_requests import ENDLESS_TEMPLATE, Call

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = ("config.json", "generation_config.json", "tokenizer.json", "model.safetensors")


class Outcome(NamedTuple):
    status: int | None  # None if the client left first
    seconds: float
    body: bytes


class CappedServer(NamedTuple):
    port: int
    process: psutil.Process

    def connect(self, patience: float) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=patience)

    def ask(self, call: Call, patience: float = 120) -> Outcome:
        """The client leaves when it has heard nothing for `patience` seconds."""
        started = time.perf_counter()
        with contextlib.closing(self.connect(120)) as connection:
            with contextlib.suppress(ConnectionError):  # a refusal may come before the body is out
                connection.request("POST" if call.body else "GET", call.path, call.body or None)
            connection.sock.settimeout(patience)
            try:
                response = connection.getresponse()
                body = response.read()
            except TimeoutError:
                return Outcome(None, time.perf_counter() - started, b"")
        return Outcome(response.status, time.perf_counter() - started, body)

    def memory(self) -> int:
        """Of all of its processes, with the pages that they share counted once."""
        total = 0
        for process in (self.process, *self.process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total


@contextlib.contextmanager
def capped_server(gigabytes: int = 4, files: int = 1024) -> Iterator[CappedServer]:
    """The cap is on each process's address space. Its template loops if it is told to `spin`."""
    with tempfile.TemporaryDirectory() as folder:
        for name in _FILES:
            Path(folder, name).symlink_to(hf_hub_download(SMALL, name))
        settings = json.loads(Path(hf_hub_download(SMALL, "tokenizer_config.json")).read_bytes())
        settings["chat_template"] = ENDLESS_TEMPLATE + settings["chat_template"]
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        limits = ["prlimit", f"--as={gigabytes << 30}", f"--nofile={files}"]
        command = [*limits, sys.executable, "-m", "forerun", "serve", "-m", folder]
        command.append("--disk-cache=off")
        with listening(command) as (address, pid):
            yield CappedServer(int(address.rpartition(":")[2]), psutil.Process(pid))
