"""What a grammar's worker costs if it is forked, and if it is spawned. It runs on Linux."""

import argparse
import time

import psutil

from common.harness import Rig
from forerun.config import DEFAULT_MODEL
from forerun.system.workers import worker
from forerun.system.workers.forked import ForkServer
from forerun.system.workers.spawned import MAX_SHARED, Spawner
from forerun.utils.sizes import format_size


def private_bytes() -> int:
    return sum(child.memory_full_info().uss for child in psutil.Process().children(recursive=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    chat, kept = Rig(parser.parse_args().model, draft="none").runtime.chat, []
    for source in (ForkServer, Spawner):
        setattr(worker, "DefaultSource", source)  # noqa: B010
        workers, marks = worker.Workers(chat), []
        for _ in range(MAX_SHARED):
            started = time.perf_counter()
            kept.append(workers.new("the grammar", warm=True, lasting=True))
            kept[-1].call(type(chat).warm_up, seconds=10)
            marks.append((time.perf_counter() - started, private_bytes()))
        (_, first), *others = marks
        seconds, size = sum(one for one, _ in others) / len(others), others[-1][1] - first
        print(f"{source.__name__}: {seconds:.3f} s and {format_size(size // len(others))} for each")
