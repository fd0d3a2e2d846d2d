"""Loads a model for a benchmark, or starts a server for one."""

import contextlib
import socket
import subprocess
import time
import urllib.request
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from forerun import Completion, SamplingParams
from forerun.backends.native.native_backend import NativeBackend
from forerun.bench.race import race
from forerun.chat.messages import Prompt
from forerun.chat.query import Query
from forerun.config import DEFAULT_MODEL, parse_config, parse_drafters
from forerun.engine.blocking_driver import BlockingDriver
from forerun.engine.engine import Engine
from forerun.engine.request import Request, RequestOptions
from forerun.runtime.runtime import load_runtime
from forerun.speculation.proposers.shared_lookup import SharedLookupProposer
from forerun.speculation.speculator import Speculator
from forerun.speculation.verifiers import coupled

_START_SECONDS = 180
_WITHOUT_THINKING = SamplingParams(chat_template_kwargs={"enable_thinking": False})


@contextlib.contextmanager
def listening(
    command: list[str], log: IO[str] | int = subprocess.DEVNULL
) -> Iterator[tuple[str, int]]:
    """Runs a server that takes --port, and yields its address and process id once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, command = f"http://127.0.0.1:{port}", [*command, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log) as process:
        try:
            _await_health(address, process)
            yield address, process.pid
        finally:
            process.terminate()


def _await_health(address: str, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{address}/health"):
            return
        time.sleep(0.5)
    raise SystemExit(f"the server did not start: {process.args!r}")


class Rig:
    """One loaded model that decodes under several speculators, taking turns pass by pass.

    Drafters meet each request as if they had seen no other.
    """

    def __init__(self, model: str | Path = DEFAULT_MODEL, **options: Any) -> None:
        """Takes the arguments of `LLM`."""
        self.runtime = load_runtime(parse_config(model, **options))
        self.target = self.runtime.target
        self.shared = object()  # the scope of engines that reuse each other's prefixes

    @property
    def native(self) -> NativeBackend:
        assert isinstance(self.target, NativeBackend)
        return self.target

    def encode(self, prompt: str, system: str = "") -> list[int]:
        """A chat prompt's tokens, with thinking off."""
        messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
        chat = messages if system else messages[1:]
        return self.runtime.chat.request(chat, _WITHOUT_THINKING).sequence.tokens

    @cached_property
    def _driver(self) -> BlockingDriver:
        return BlockingDriver(self.runtime.engine())

    def generate(self, prompts: Sequence[Prompt], params: SamplingParams) -> list[Completion]:
        """Answers prompts as `LLM` does, each in a scope of its own."""
        requests = [self.runtime.chat.request(one, params) for one in prompts]
        for request in requests:
            request.sequence.isolate()
        return [chunk.completion for chunk in self._driver.run(requests) if chunk.completion]

    def speculator(
        self, draft: object, length: int | None = None, shared_lookup: bool = True
    ) -> Speculator:
        """Builds a speculator from some of the loaded drafters, named as for `LLM`."""
        speculator = self.runtime.speculator(parse_drafters(draft), length)
        speculator.proposers = [
            one
            for one in speculator.proposers
            if shared_lookup or not isinstance(one, SharedLookupProposer)
        ]
        return speculator

    def engine(self, speculator: Speculator, prefix_scope: Hashable = None) -> Engine:
        return Engine(self.target, speculator, coupled, prefix_scope=prefix_scope)

    def request(self, prompt: list[int], params: SamplingParams) -> Request:
        """A request whose drafter prefills as much as if the target had found nothing cached."""
        cold = RequestOptions(ignores_cache_hits=True)
        return self.runtime.chat.prepare(Query(prompts=[prompt], params=params, options=cold))[
            0
        ].request

    def prefill(self, prompt: list[int]) -> float:
        """Prefills all but the last token, for the shared scope. Returns the seconds."""
        opening = self.runtime.chat.request(prompt[:-1], SamplingParams(max_tokens=1))
        race([(self.engine(self.runtime.speculator(()), self.shared), opening)])
        return opening.stats.prefill_seconds

    def race(
        self,
        speculators: Sequence[Speculator],
        prompt: list[int],
        params: SamplingParams,
        share_prompt: bool = True,
    ) -> list[Request]:
        """Answers once with each speculator, in turns. Only the target's prefill is shared."""
        if shared := self.shared if share_prompt else None:
            self.prefill(prompt)
        requests = [self.request(prompt, params) for _ in speculators]
        engines = [self.engine(speculator, shared) for speculator in speculators]
        race(list(zip(engines, requests, strict=True)))
        return requests
