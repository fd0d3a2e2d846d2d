"""Puts load on any server of OpenAI's API, and times it from outside."""

import contextlib
import http.client
import json
import secrets
import time
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

from sseclient import SSEClient

from forerun.bench.load import LoadResult, RunSides
from forerun.engine.results import Stats
from forerun.errors import GenerationError
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.sampling.params import SamplingParams
from forerun.utils.checks import refuse
from forerun.utils.progress import say

_LIST_TIMEOUT_SECONDS = 20  # for /models
_READ_TIMEOUT_SECONDS = 1800  # without a byte of an answer
_MAX_EVENT_BYTES = 16 << 20
_MAX_EXCERPT_LENGTH = 300  # of a server's error, quoted in ours


class _BadRequest(GenerationError):
    """The server did not accept a request's body."""


class Remote:
    """A client of one server, for `model` if the server lists it, or else for its first model.

    Requests ask the server not to use its caches, until the server rejects those fields.
    """

    def __init__(self, url: str, model: str, key: str | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            raise refuse("--against", "a URL such as http://127.0.0.1:8000", url)
        self.name, self._isolates = url, True
        self._base = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {key}"} if key else {}
        with self._opened("/models", None, _LIST_TIMEOUT_SECONDS) as reply:
            listed = [str(card["id"]) for card in json.loads(reply.read(_MAX_EVENT_BYTES))["data"]]
        self.model = model if model in listed or not listed else listed[0]

    def run(
        self, entries: Sequence[PromptEntry], params: SamplingParams, clients: int, **fields: object
    ) -> LoadResult:
        started = time.perf_counter()
        with ThreadPool(clients) as pool:  # its threads do not hold up Ctrl-C
            done = list(pool.imap(lambda entry: self._ask_uncached(entry, params, fields), entries))
        seconds = time.perf_counter() - started
        return LoadResult(
            self.name, seconds, [stats for stats, _ in done], [text for _, text in done]
        )

    def _ask_uncached(
        self, entry: PromptEntry, params: SamplingParams, fields: dict[str, Any]
    ) -> tuple[Stats, dict[str, str]]:
        if self._isolates:
            # `cache_salt` is for Forerun and vLLM, and `cache_prompt` for llama.cpp.
            no_cache = {"cache_salt": secrets.token_hex(16), "cache_prompt": False}
            with contextlib.suppress(_BadRequest):
                return self._ask(entry, params, no_cache | fields)
        answer = self._ask(entry, params, fields)
        if self._isolates:
            self._isolates = False
            say(f"{self.name} refuses cache_salt or cache_prompt, so its caches may flatter it")
        return answer

    def _ask(
        self, entry: PromptEntry, params: SamplingParams, fields: dict[str, Any]
    ) -> tuple[Stats, dict[str, str]]:
        body = {name: value for name, value in vars(params).items() if value} | {
            "model": self.model,
            "messages": entry.messages,
            "temperature": params.temperature or 0,
            "seed": params.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        texts: dict[str, list[str]] = defaultdict(list)
        usage: dict[str, Any] = {}
        started, first, deltas = time.perf_counter(), 0.0, 0
        with self._opened("/chat/completions", body | fields, _READ_TIMEOUT_SECONDS) as reply:
            for event in _events(reply):
                if event.get("error"):
                    raise self._failure(f"broke off: {str(event['error'])[:_MAX_EXCERPT_LENGTH]}")
                usage = event.get("usage") or usage
                for choice in event["choices"] or ():
                    if pieces := _pieces(choice.get("delta") or {}):
                        deltas += 1
                        first = first or time.perf_counter() - started
                    for part, piece in pieces:
                        texts[part].append(piece)
            seconds = time.perf_counter() - started
            stats = Stats(
                prompt_tokens=int(usage.get("prompt_tokens") or 0),
                cached_tokens=int(
                    (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
                ),
                completion_tokens=int(usage.get("completion_tokens") or deltas),
                prefill_seconds=first or seconds,
                decode_seconds=seconds - (first or seconds),
            )
            return stats, {part: "".join(pieces) for part, pieces in texts.items()}

    @contextlib.contextmanager
    def _opened(
        self, path: str, body: object, seconds: float
    ) -> Iterator[http.client.HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self._base + path, data, self._headers)
            with urllib.request.urlopen(request, timeout=seconds) as reply:
                yield reply
        except urllib.error.HTTPError as error:
            excerpt = error.read(_MAX_EXCERPT_LENGTH).decode(errors="replace")
            kind = _BadRequest if error.code in (400, 422) else GenerationError
            raise self._failure(f"answered {path} with {error.code}: {excerpt}", kind) from None
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise self._failure(f"cannot be reached ({reason}); is it running?") from None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise self._failure(f"does not answer {path} as OpenAI's API does") from None

    def _failure(self, what: str, kind: type[GenerationError] = GenerationError) -> GenerationError:
        return kind(f"the server at {self.name} {what}")


def _pieces(delta: dict[str, Any]) -> list[tuple[str, str]]:
    """The texts in one delta, each with its part of the answer: reasoning, content or calls."""
    # Reasoning has two names, and some servers send it under both.
    pieces = [
        ("reasoning", delta.get("reasoning") or delta.get("reasoning_content")),
        ("content", delta.get("content") or delta.get("refusal")),
    ]
    for call in delta.get("tool_calls") or ():
        function = call.get("function") or {}
        pieces += [("calls", function.get("name")), ("calls", function.get("arguments"))]
    return [(part, piece) for part, piece in pieces if piece]


def _lines(reply: http.client.HTTPResponse) -> Iterator[bytes]:
    size = 0
    while line := reply.readline(_MAX_EVENT_BYTES):
        if (size := size + len(line) if line.strip() else 0) > _MAX_EVENT_BYTES:
            raise ValueError("an event has no end")
        yield line


def _events(reply: http.client.HTTPResponse) -> Iterator[Any]:
    for event in SSEClient(_lines(reply)).events():
        if event.data.strip() == "[DONE]":
            return
        if event.data.strip() and event.event != "ping":
            yield json.loads(event.data)
    raise ValueError("the stream has no end mark")


def remote_sides(remotes: Sequence[Remote], params: SamplingParams) -> RunSides:
    """A runner whose sides are the servers, measured one after another."""
    return lambda entries, clients: [remote.run(entries, params, clients) for remote in remotes]
