"""Runs a chat template in Jinja's sandbox, set up as transformers does, and in a worker process.

Jinja's sandbox keeps a template from Python's internals. The worker bounds its time and memory.
"""

import contextlib
import functools
import json
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn, TypeVar

from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from forerun.errors import ForerunError, InputError, LimitExceeded, ModelError
from forerun.system.confinement import MEMORY_BYTES, is_confined, raising_after
from forerun.system.signals import after_fork
from forerun.system.workers.worker import Imports, MemoryExceeded, Worker, Workers
from forerun.utils.sizes import format_size

_Result = TypeVar("_Result")

MAX_SOURCE = 200_000  # characters
MAX_PROMPT = 2_000_000  # characters, besides what the conversation adds
_GROWTH = 16  # characters for each that is given: indented JSON is much longer than its values
_COMPILE_SECONDS = 5  # the longest source takes about two
_SECONDS = 0.4
# Most templates take 50 µs a message, but Mistral's are quadratic: 350 µs at 10,000 messages.
_SECONDS_PER_MESSAGE = 1e-3
_SECONDS_PER_CHARACTER = 1e-6
_MEMORY_LIMIT = f"{format_size(MEMORY_BYTES)} of memory"

_workers = Workers(Imports([__name__]))
_idle: list[Worker] = []
_holders: set[int] = set()
after_fork(_idle.clear)


class OverLimit(ModelError):
    """A template went past a limit. The message is only the limit."""


class TemplateFailure(ModelError):
    """A template raised an error. The arguments are that error's type and its message."""


class SandboxedTemplate:
    """A template that compiles. `names` are the variables that it reads."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE:
            raise OverLimit(f"{MAX_SOURCE:,} characters of source")
        self._source = source
        self.names = _in_worker(_names, source, seconds=_COMPILE_SECONDS)

    def render(self, variables: Mapping[str, Any]) -> str:
        size = len(repr(variables))
        seconds = _SECONDS + size * _SECONDS_PER_CHARACTER
        seconds += len(variables["messages"]) * _SECONDS_PER_MESSAGE
        longest = MAX_PROMPT + _GROWTH * size
        hard_limit = seconds + 1
        return _in_worker(_render, self._source, variables, seconds, longest, seconds=hard_limit)


def start_worker() -> None:
    """Lets the worker's start overlap with loading the model."""
    if not is_confined():
        with contextlib.suppress(OSError):  # the first rendering reports it
            _workers.start()


def stop_worker() -> None:
    """Frees the worker's memory, until the next rendering in this process."""
    _idle.clear()
    _workers.stop()


def hold_worker(holder: object) -> Callable[[], object]:
    """Returns a release, which the holder's end calls too. The last release stops the worker."""

    def release(key: int) -> None:
        _holders.discard(key)
        if not _holders:
            stop_worker()

    _holders.add(id(holder))
    finalizer = weakref.finalize(holder, release, id(holder))
    finalizer.atexit = False
    return finalizer


def _in_worker(function: Callable[..., _Result], *arguments: Any, seconds: float) -> _Result:
    if is_confined():  # as when a server prepares a request
        return function(None, *arguments)
    try:
        worker = _idle.pop()
    except IndexError:
        worker = None
    if not (worker and worker.usable):
        worker = _workers.new("the chat template")
    try:
        result = worker.call(function, *arguments, seconds=seconds)
    except MemoryExceeded:
        raise OverLimit(_MEMORY_LIMIT) from None
    except LimitExceeded:  # stuck in one native operation, which only a kill ends
        raise OverLimit(f"{seconds:.1f} s of processor time") from None
    except (InputError, TemplateFailure):
        _idle.append(worker)
        raise
    _idle.append(worker)
    return result


def _names(_resident: object, source: str) -> set[str]:
    return _compiled(source)[1]


def _render(
    _resident: object, source: str, variables: Mapping[str, Any], seconds: float, longest: int
) -> str:
    template, pieces, size = _compiled(source)[0], [], 0
    with _within_limits(seconds):
        for piece in template.generate(variables):
            pieces.append(piece)
            if (size := size + len(piece)) > longest:
                raise OverLimit(f"{longest:,} characters")
    return "".join(pieces)


@functools.lru_cache(16)
def _compiled(source: str) -> tuple[Template, set[str]]:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _refuse_messages,
        "strftime_now": _strftime_now,
    }
    # With these intercepted, Jinja leaves a constant such as 9 ** 99999999 to the rendering.
    environment.intercepted_binops = frozenset({"*", "**", "%"})
    with _within_limits(_COMPILE_SECONDS - 1):
        tree = environment.parse(source)
        names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
        return environment.from_string(tree), names


@contextlib.contextmanager
def _within_limits(seconds: float) -> Iterator[None]:
    """Turns whatever a template raises into an error that can leave the worker."""
    try:
        with raising_after(seconds, OverLimit(f"{seconds:.1f} s of processor time")):
            yield
    except ForerunError:
        raise
    except MemoryError:
        raise OverLimit(_MEMORY_LIMIT) from None
    except RecursionError:
        raise OverLimit("recursion") from None
    except Exception as error:
        raise TemplateFailure(type(error).__name__, _one_line(error)) from None


def _strftime_now(pattern: str) -> str:
    """Also on Windows, %-d is a number without its padding."""
    now = datetime.now()
    return now.strftime(
        re.sub(
            "%%|%-([dmHIMSj])",
            lambda m: str(int(now.strftime(f"%{m[1]}"))) if m[1] else m[0],
            pattern,
        )
    )


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse_messages(reason: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {_one_line(reason)}")


def _one_line(reason: object) -> str:
    return " ".join(str(reason)[:300].split())


class _GenerationTag(Extension):
    """{% generation %} marks text for training; here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
