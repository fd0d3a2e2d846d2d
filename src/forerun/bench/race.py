"""Times requests against each other a step at a time, so that a machine's drift hits all alike."""

import time
from collections.abc import Sequence

from forerun.engine.loop import Engine
from forerun.engine.request import Request


def race(runners: Sequence[tuple[Engine, Request]]) -> None:
    """Runs each request on its own engine. Its statistics then count only that engine's time."""
    pages = runners[0][0].target.pages
    needed = sum(
        pages.pages_for(request.max_length + engine.speculator.most_guesses(request.text))
        for engine, request in runners
    )
    for heat in [runners] if needed <= pages.free else [[runner] for runner in runners]:
        _run(heat)


def _run(runners: Sequence[tuple[Engine, Request]]) -> None:
    # By request: seconds until its first token, and seconds after it.
    spent = {request: [0.0, 0.0] for _, request in runners}
    for engine, request in runners:
        engine.scheduler.waiting.append(request)
    while running := [runner for runner in runners if not runner[1].ended]:
        engine, request = min(running, key=lambda runner: runner[1].computed)
        decoding = request.stats.completion_tokens > 0
        started = time.perf_counter()
        engine.step()
        spent[request][decoding] += time.perf_counter() - started
    for request, seconds in spent.items():
        if isinstance(error := request.events[-1], Exception):
            raise error
        request.stats.prefill_seconds, request.stats.decode_seconds = seconds
