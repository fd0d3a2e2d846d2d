"""`forerun`, with a `--learn` that begins after a few tokens and a moment of rest.

A race is run, but its outcome depends on the clock, so the new drafter is then said to have won.
"""

from dataclasses import replace

from forerun import __main__
from forerun.learning import learning_loop
from forerun.learning.run_plan import Budget, Schedule
from forerun.server import process

if __name__ == "__main__":
    judged, serve = learning_loop.judged, process.serve
    learning_loop.judged = lambda state, report: judged(
        state, report._replace(speedup=1.5, serving_speedup=1, original_general_acceptance=0)
    )
    quick = Schedule(1500, 0.3, Budget(10_000, 0, 600, 0))
    process.serve = lambda names, config, ours: serve(names, config, replace(ours, learning=quick))
    __main__.main()
