"""What runs inside a worker. As a program, it is a worker that was spawned and not forked."""

import contextlib
import gc
import logging
import logging.handlers
import os
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable
from contextvars import Context
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from forerun.errors import ForerunError
from forerun.system.confinement import confine, kill_after
from forerun.system.processes import parent_socket
from forerun.system.workers.base import OUT_OF_MEMORY, WARM_UP_SECONDS
from forerun.utils.bugs import WorkerBug, describe_bug


def load_resident() -> Any:
    """Preloads each object on standard input, and returns the last."""
    resident, objects = None, pickle.Unpickler(sys.stdin.buffer)  # written by our own parent
    with contextlib.suppress(EOFError):
        while True:
            warm_up((resident := objects.load()).preload)
    return resident


def warm_up(build: Callable[[], object]) -> None:
    confine()  # this may run the model's chat template
    kill_after(WARM_UP_SECONDS)
    build()
    kill_after(0)
    gc.freeze()  # or a collection would copy every page in every forked worker


def work(connection: Connection, resident: Any) -> NoReturn:
    """Answers calls. Each caller has its own context variables, until it names no function."""
    code = 1
    try:
        confine()
        contexts = defaultdict[int, Context](Context)
        notices = logging.handlers.BufferingHandler(sys.maxsize)
        logging.getLogger("forerun").addHandler(notices)
        while True:
            caller, function, arguments, seconds = connection.recv()
            kill_after(seconds)
            gc.disable()  # collecting would take ten times as long as the parsing of a nested body
            outcome = function and contexts[caller].run(_outcome, function, resident, arguments)
            connection.send((outcome, [record.getMessage() for record in notices.buffer]))
            kill_after(0)
            if not function:
                contexts.pop(caller, None)
            notices.flush()
            gc.enable()
    except MemoryError:
        code = OUT_OF_MEMORY
    finally:
        os._exit(code)


def _outcome(function: Any, resident: Any, arguments: tuple[Any, ...]) -> Any:
    try:
        return function(resident, *arguments)
    except MemoryError:
        raise
    except ForerunError as error:
        return error
    except Exception as error:
        return WorkerBug(describe_bug(error))


def main() -> None:
    connection, resident = Connection(parent_socket().detach()), load_resident()
    if hasattr(resident, "warm_up"):  # any caller may come next
        warm_up(resident.warm_up)
    work(connection, resident)


if __name__ == "__main__":
    main()
