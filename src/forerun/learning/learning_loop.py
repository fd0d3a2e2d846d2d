"""Keeps a server's answers, starts a training run when the server rests, and judges its result."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from forerun.config import AUTO, LOOKUP, DrafterKind, DrafterSpec, DrafterSpecs
from forerun.errors import ForerunError, InputError, ModelError
from forerun.learning.answer_log import Answer
from forerun.learning.learnt_folder import LearntFolder, LearntState, learning_root
from forerun.learning.run_plan import RunPlan, RunReport, Schedule
from forerun.learning.run_process import RunProcess
from forerun.runtime.drafters.base import DrafterLoader
from forerun.runtime.memory_plan import student_among
from forerun.runtime.provenance import MIN_GAIN, weights_fingerprint
from forerun.runtime.runtime import Runtime
from forerun.runtime.trained_drafters import Trained, enlist
from forerun.speculation.draft import TokenSequence
from forerun.utils.bugs import describe_bug

# A point of acceptance is about 2% of speed, and the check on general text is as precise as that.
_MAX_GENERAL_LOSS = 0.01
_TICK_SECONDS = 0.25
_RETRY_SECONDS = 600  # after a failure, and twice as long after each further one
_MAX_UNSAVED_ANSWERS = 64  # while requests come, saving waits for so many

_log = logging.getLogger("forerun")


def judged(state: LearntState, report: RunReport) -> tuple[LearntState, str]:
    """The state after a run, and in words what has become of its drafter."""
    run, serving = state.runs + 1, max(report.serving_speedup, 1)
    state = replace(state, runs=run, speedup=report.serving_speedup)
    if report.serving_speedup * MIN_GAIN < 1:  # the traffic has changed
        state = replace(state, drafter=0, speedup=1)
    if report.general_acceptance < report.original_general_acceptance - _MAX_GENERAL_LOSS:
        return state, "it is dropped, as it has become worse on general text"
    if report.speedup * MIN_GAIN < serving:
        return state, "it is dropped, as it is slower"
    if report.speedup < MIN_GAIN * serving:
        return replace(state, student=run), "that is too little for a swap, so training goes on"
    state = replace(state, student=run, drafter=run, swaps=state.swaps + 1, speedup=report.speedup)
    return state, "it takes over"


def student_of(runtime: Runtime) -> DrafterLoader | None:
    drafters = {one.weights: one for one in runtime.drafters.loaders() if one.weights}
    student = student_among(runtime.loader, list(drafters))
    return drafters[student] if student else None


class LearningLoop:
    """Runs on a thread of its own. `swap` replaces the server's drafters, and waits for that.

    Any thread may call `keep`, `set_busy`, `status` and `stop`.
    """

    def __init__(
        self, runtime: Runtime, schedule: Schedule, swap: Callable[[DrafterSpecs], None]
    ) -> None:
        if not (student := student_of(runtime)):
            raise ModelError(
                f"--learn trains one small draft model on the CPU, and {runtime.model.name} has "
                "none; name one in safetensors with --draft, or leave out --learn"
            )
        self._runtime, self._schedule, self._swap = runtime, schedule, swap
        self._folder = LearntFolder.of(runtime.loader.identity)
        self._state = self._restored(_identity(student))
        if not self._is_in_charge():
            _log.warning(
                "learning is off, as it began from another draft model; start with --draft %s, or "
                "delete %s to begin anew",
                *(self._state.original, self._folder.path),
            )
        self._is_swap_due = True
        self._unsaved: deque[Answer] = deque(maxlen=16 * _MAX_UNSAVED_ANSWERS)
        self._new_tokens = 0
        self._guard = threading.Lock()  # over `_busy` and `_run`
        self._busy, self._idle_since = False, time.monotonic()
        self._run: RunProcess | None = None
        self._only_run = FileLock(learning_root() / "lock", thread_local=False)  # on this machine
        self._failures, self._retry_at = 0, 0.0
        self._stopped = threading.Event()
        threading.Thread(target=self._loop, daemon=True).start()

    def keep(self, sequence: TokenSequence) -> None:
        if len(sequence.tokens) > sequence.prompt_length + 1:  # the first token is never guessed
            self._unsaved.append(Answer.shortened(sequence.tokens, sequence.prompt_length))

    def set_busy(self, busy: bool) -> None:
        """Starts the time of rest anew, and pauses any run before it returns."""
        with self._guard:
            self._busy, self._idle_since = busy, time.monotonic()
            if self._run:
                self._run.pause(True)

    def status(self) -> dict[str, Any]:
        run, state = self._run, self._state
        activity = "waiting" if self._is_in_charge() else "off"
        return {
            "state": ("paused" if run.is_paused else "training") if run else activity,
            "new_tokens": self._new_tokens,
            "runs": state.runs,
            "swaps": state.swaps,
            "speedup": state.speedup,
        }

    def stop(self) -> None:
        """Ends any run, and saves the answers that are still in memory."""
        self._stopped.set()
        self._end_run()
        with contextlib.suppress(OSError):
            self._save_answers()

    def _restored(self, in_use: str) -> LearntState:
        """The stored state, unless it is for other weights."""
        folder, weights = self._folder, weights_fingerprint(self._runtime.model.checkpoint)
        try:
            if state := folder.read():
                if state.target_weights != weights:
                    _log.info("the model's weights have changed, so what was learnt is dropped")
                    folder.remove()
                elif state.runs:
                    return state
            folder.create(state := LearntState(weights, in_use))
        except InputError as error:
            raise InputError(
                f"--learn cannot go on: {error}; delete {folder.path} to begin anew"
            ) from None
        except OSError as error:
            raise InputError(
                f"--learn cannot write in {folder.path} ({error.strerror}); free some disk, or "
                "set FORERUN_CACHE to another folder"
            ) from None
        return state

    def _loop(self) -> None:
        try:
            self._serve_best()
            self._new_tokens = self._folder.log.new_tokens()
        except (ForerunError, OSError) as error:
            self._fail(error)
        while not self._stopped.wait(_TICK_SECONDS):
            try:
                self._tick()
            except Exception as error:  # the server goes on, and so does this loop
                self._fail(error)

    def _tick(self) -> None:
        if self._busy and len(self._unsaved) < _MAX_UNSAVED_ANSWERS:
            return
        if not self._folder.path.exists():  # `forerun cache clear`
            self._end_run()
            self._state = LearntState(self._state.target_weights, self._state.original)
            self._new_tokens = 0
            self._serve_best()
            if self._unsaved:
                self._folder.create(self._state)
        if self._is_swap_due and time.monotonic() >= self._retry_at:
            self._serve_best()
        self._save_answers()
        with self._guard:
            if not self._is_resting():
                return
            if run := self._run:
                run.pause(False)
        if not run:
            self._begin_run()
        elif isinstance(outcome := run.outcome(), str):
            raise ForerunError(outcome)
        elif outcome:
            self._finish_run(outcome)

    def _save_answers(self) -> None:
        if answers := [self._unsaved.popleft() for _ in range(len(self._unsaved))]:
            self._folder.log.add(answers)
            self._new_tokens = self._folder.log.new_tokens()

    def _begin_run(self) -> None:
        folder, schedule, config = self._folder, self._schedule, self._runtime.config
        is_due = self._new_tokens >= schedule.new_tokens and time.monotonic() >= self._retry_at
        if not (is_due and self._is_in_charge()):
            return
        try:
            self._only_run.acquire(timeout=0)
        except Timeout:
            return
        # Another server of this model may have learnt meanwhile.
        self._state, self._new_tokens = folder.read() or self._state, folder.log.new_tokens()
        if self._new_tokens < schedule.new_tokens or not folder.log.newest(1, held_out=True):
            self._new_tokens = min(self._new_tokens, schedule.new_tokens - 1)  # until more come
            self._end_run()
            return
        folder.tidy(self._state)
        budget = schedule.later_runs if self._state.runs else schedule.first_run
        config = replace(
            config, drafters=(), memory=None, disk_cache="off", max_running=None, learns=False
        )
        _log.info(
            "learning from %d new tokens, until the next request",
            min(self._new_tokens, budget.tokens),
        )
        run = RunProcess(RunPlan(config, folder.path, self._state, budget))
        with self._guard:
            self._run = run
            run.pause(not self._is_resting())

    def _finish_run(self, report: RunReport) -> None:
        state, fate = judged(self._state, report)
        self._folder.write(state)
        self._state, self._failures, self._is_swap_due = state, 0, True
        self._folder.log.mark_learnt(report.learnt_ids)
        self._new_tokens = self._folder.log.new_tokens()
        _log.info(
            "a drafter that has learnt from %d more tokens decodes %.2f times as fast as the "
            "original, where the one in use has %.2f, and guesses %.1f%% of general text against "
            "%.1f%%; %s",
            *(report.tokens, report.speedup, report.serving_speedup),
            *(100 * report.general_acceptance, 100 * report.original_general_acceptance, fate),
        )
        self._serve_best()
        self._end_run()

    def _serve_best(self) -> None:
        """Swaps in the drafter that the state names, and lists it for `auto`."""
        state, student = self._state, student_of(self._runtime)
        best = str(self._folder.drafter(state.drafter)) if state.drafter else state.original
        if state.drafter:
            enlist(Trained(best, state.speedup, state.original, state.speedup))
        if student and self._is_in_charge() and _identity(student) != best:
            specs = self._runtime.drafters.specs
            others = (LOOKUP if spec == AUTO else spec for spec in specs if spec != student.spec)
            self._swap((*dict.fromkeys(others), DrafterSpec(DrafterKind.CHECKPOINT, best)))
        self._is_swap_due = False

    def _is_resting(self) -> bool:
        return not self._busy and time.monotonic() - self._idle_since >= self._schedule.rest_seconds

    def _is_in_charge(self) -> bool:
        """False while the server's operator has put in a drafter of their own choice."""
        in_use = _identity(student) if (student := student_of(self._runtime)) else ""
        return in_use == self._state.original or Path(in_use).parent == self._folder.path

    def _end_run(self) -> None:
        """Stops the run's process, and removes what it has made and the state does not name."""
        with self._guard:
            run, self._run = self._run, None
        if run:
            run.close()
        if run and not self._stopped.is_set():  # `stop` may come in the midst of a commit
            with contextlib.suppress(ForerunError, OSError):
                self._folder.tidy(self._folder.read())
        self._only_run.release(force=True)

    def _fail(self, error: Exception) -> None:
        self._end_run()
        is_news = time.monotonic() >= self._retry_at and not self._stopped.is_set()
        if is_news and self._folder.path.exists():
            reason = error if isinstance(error, ForerunError | OSError) else describe_bug(error)
            wait, self._failures = _RETRY_SECONDS * 2**self._failures, self._failures + 1
            self._retry_at = time.monotonic() + wait
            _log.warning("learning has failed (%s); it tries again in %g min", reason, wait / 60)


def _identity(student: DrafterLoader) -> str:
    assert student.weights
    return student.weights.identity
