"""One run of `forerun train`, from its checks to its verdict, within the time that it was given."""

import dataclasses
import gc
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from forerun.backends.pytorch import devices
from forerun.bench.probes import pass_seconds
from forerun.config import LOOKUP, EngineConfig, parse_drafters
from forerun.engine.scheduler import MAX_RUNNING
from forerun.errors import ResourceError, TrainingError
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.runtime.drafters.drafter_set import check_drafters
from forerun.runtime.loaders.base import TargetLoader
from forerun.runtime.loaders.native_loaders import NativeLoader
from forerun.runtime.model import Model
from forerun.runtime.provenance import Provenance, tokenizer_fingerprint, weights_fingerprint
from forerun.runtime.runtime import Runtime
from forerun.runtime.trained_drafters import Trained, enlist, withdraw
from forerun.training.data_generation import CHOICES, DataGenerator, take_answers
from forerun.training.dataset import Splits
from forerun.training.distillation import Student
from forerun.training.head_learner import HeadLearner
from forerun.training.learner import Learner
from forerun.training.questions import Question, asked, invented
from forerun.training.trainer import Trainer, has_begun
from forerun.training.verdict import Verdict, compare
from forerun.training.workspace import MODEL_FILES, Workspace
from forerun.utils.progress import progress_bar
from forerun.utils.sizes import format_size
from forerun.weights.checkpoint import RECORD
from forerun.weights.safetensors.folder import WEIGHTS

MOST_DATA_BYTES = 32 << 30
# Data may take this share of the free disk. With room for less than the floor, training is refused.
_DISK_SHARE, _LEAST_DATA_BYTES = 0.8, 256 << 20

_VERDICT_SHARE, _MOST_VERDICT_SECONDS = 0.05, 120
_ROUNDING_SHARE, _MOST_ROUNDING_SECONDS = 0.025, 120
# Rounding reads a batch for so many of the run's seconds.
_SECONDS_A_BATCH, _MOST_BATCHES = 120, 64
# Weights, gradients and two moments in memory. On disk, an old and a new copy of the weights and
# moments, and of the drafter itself.
_MEMORY_A_WEIGHT, _DISK_A_WEIGHT = 16, 28
# Prompts are read faster than answers are written, and a machine's speed drifts.
_RATE_MARGIN = 1.5
# An answer that the user has saves its own rows and its prompt's. Copying such answers may take
# this share of the time for data, and the held-out prompts get at least as much again.
_ROWS_A_LABEL, _COPYING_SHARE = 1.5, 0.1
_REPORTS = 5
# If so many tokens give no answer to learn from, none will.
_PATIENCE_LABELS = 100_000

_log = logging.getLogger("forerun")


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """What `forerun train` was asked to do."""

    kind: str
    target: TargetLoader
    config: EngineConfig  # its drafters are what the user had
    student: Model | None
    # Of the target and any student, with their configs, tokenizers and templates.
    fingerprints: Sequence[str]
    entries: Sequence[PromptEntry]
    output: Path
    seconds: float
    started: float  # by time.monotonic


class TrainingResult(NamedTuple):
    acceptance_at_first: float
    acceptance: float
    verdict: Verdict
    enlisted: bool  # `--draft auto` knows of it


def _token_bytes(learner: Learner) -> int:
    return learner.state_bytes + 8 * (CHOICES + 2)


def _tokens_a_second(runtime: Runtime) -> float:
    """In a full batch."""
    rows = min(MAX_RUNNING, runtime.target.context - 1)
    return rows / pass_seconds(runtime.target, [rows], 1, repeats=3)[rows]


class TrainingRun:
    """The stages of a job: make data, train, and compare."""

    def __init__(self, job: TrainingJob) -> None:
        self._job = job
        self._weights = weights_fingerprint(job.target.model.checkpoint)
        answers = [entry.answer for entry in job.entries if entry.answer and job.student]
        prompts = json.dumps([entry.prompt for entry in job.entries] + list[Any](answers)).encode()
        recipe = {
            "--kind": job.kind,
            "--model": self._weights,
            "--draft": weights_fingerprint(job.student.checkpoint) if job.student else "",
            "--prompts": hashlib.sha256(prompts).hexdigest(),
            MODEL_FILES: " ".join(job.fingerprints),
        }
        self._workspace = Workspace(job.output, recipe, job.started)
        self._device = devices.named_device(job.config.device)
        torch.set_num_threads(job.config.threads)

    def complete(self) -> TrainingResult:
        job, workspace = self._job, self._workspace
        alone = dataclasses.replace(job.config, drafters=())
        check_drafters(job.target, job.config)
        runtime = Runtime(job.target, alone)
        learner = self._learner(runtime)
        # A head needs the target's states, which no answer has.
        author = job.fingerprints[0] if job.student else ""
        questions = asked(runtime, job.entries, author) if job.entries else invented(runtime)
        self._check_memory(learner)
        with workspace.claimed(), progress_bar("training", job.seconds) as show:
            withdraw(str(job.output.resolve()))  # what won there before is gone
            if workspace.resumed:
                _log.info("resuming after %.1f min", workspace.seconds / 60)
            data = Splits(workspace)
            rate = _tokens_a_second(runtime)
            room = self._plan_disk(rate, learner, data)
            if not has_begun(workspace):
                deadline, questions = self._use_answers(questions, data, learner, room, rate)
                generator = DataGenerator(runtime, questions, data, learner.taps)
                self._make_data(generator, data, learner, room, deadline, show)
                del generator
                data = Splits(workspace)  # in the order in which a resumed run will find them
            del runtime, questions
            gc.collect()
            at_first, best = self._fit(learner, data, show)
            del learner
            gc.collect()
            verdict = self._compare(data)
            enlisted = verdict.better and self._enlist(verdict)
            workspace.finish()
        return TrainingResult(at_first, best, verdict, enlisted)

    def _enlist(self, verdict: Verdict) -> bool:
        speedup = verdict.speedup(verdict.after)
        lead = speedup / verdict.speedup(verdict.before)
        return enlist(Trained(str(self._job.output.resolve()), speedup, verdict.rival, lead))

    def _learner(self, runtime: Runtime) -> Learner:
        if self._job.student:
            return Student(self._job.student, self._job.target.model)
        return HeadLearner(runtime)

    def _check_memory(self, learner: Learner) -> None:
        need, free = _MEMORY_A_WEIGHT * learner.weights, devices.free_memory(self._device)
        if need > min(free, self._job.config.memory or free):
            raise ResourceError(
                f"training this drafter needs {format_size(need)} of memory on {self._device}, "
                "which is more than is free or allowed; use a smaller model, or a GPU"
            )

    def _plan_disk(self, rate: float, learner: Learner, data: Splits) -> int:
        """Returns the bytes that the data may take."""
        tokens = _RATE_MARGIN * rate * learner.data_share * self._job.seconds
        wanted = min(int(tokens * _token_bytes(learner)), MOST_DATA_BYTES)
        wanted = data.bytes if has_begun(self._workspace) else max(wanted, data.bytes)
        least = max(min(wanted, _LEAST_DATA_BYTES), data.bytes)
        weights = _DISK_A_WEIGHT * learner.weights
        spare = self._workspace.room_beyond(least + weights)
        room = min(wanted, least + int(_DISK_SHARE * spare))
        _log.info(
            "training on %s needs up to %s of disk in %s",
            *(self._device, format_size(room + weights), self._workspace.folder),
        )
        if room < wanted:
            _log.warning(
                "with %s more of disk, it could learn from more data", format_size(wanted - room)
            )
        return room

    def _use_answers(
        self, questions: Iterator[Question], data: Splits, learner: Learner, room: int, rate: float
    ) -> tuple[float, Iterator[Question]]:
        """Returns until when more data are to be made, and the questions for that."""
        starting = learner.start_operations / devices.operations_a_second(self._device)
        deadline = learner.data_share * max(self._job.seconds - starting, 1)
        until = self._workspace.seconds + _COPYING_SHARE * deadline
        tokens, questions = take_answers(
            questions, data, lambda: self._workspace.seconds < until and data.bytes < room
        )
        return max(
            deadline - _ROWS_A_LABEL * tokens / rate, 2 * _COPYING_SHARE * deadline
        ), questions

    def _make_data(
        self,
        generator: DataGenerator,
        data: Splits,
        learner: Learner,
        room: int,
        deadline: float,
        show: Callable[[float], None],
    ) -> None:
        workspace, reports, saved, rounds = self._workspace, 0, data.bytes, 0

        def has_room() -> bool:
            return data.bytes + generator.tokens_under_way * _token_bytes(learner) < room

        while not generator.has_enough() or (workspace.seconds < deadline and has_room()):
            generator.step()
            show(workspace.seconds)
            rounds += 1
            if rounds * MAX_RUNNING > _PATIENCE_LABELS and not generator.has_enough():
                raise TrainingError(
                    "the answers end within two tokens, which leaves nothing to guess; give "
                    "--prompts with longer answers, or a longer --context"
                )
            if saved != (saved := data.bytes):
                workspace.save_clock()
            if reports < (reports := min(int(_REPORTS * workspace.seconds / deadline), _REPORTS)):
                _log.info("%.1f min: made %d tokens", workspace.seconds / 60, generator.labels)
        generator.stop()

    def _fit(
        self, learner: Learner, data: Splits, show: Callable[[float], None]
    ) -> tuple[float, float]:
        job, workspace = self._job, self._workspace

        def publish(acceptance: float) -> None:
            workspace.write_tensors(job.output / WEIGHTS, learner.tensors())
            tokenizer = tokenizer_fingerprint(job.target.model)
            record = Provenance(job.kind, job.target.name, self._weights, tokenizer, acceptance)
            for name, text in {RECORD: record.to_json(), **learner.texts()}.items():
                workspace.write_text(job.output / name, text)

        deadline = job.seconds - min(_VERDICT_SHARE * job.seconds, _MOST_VERDICT_SECONDS)
        # Only the native backend runs a draft model at q4.
        rounds = isinstance(job.target, NativeLoader) and job.student
        deadline -= min(_ROUNDING_SHARE * job.seconds, _MOST_ROUNDING_SECONDS) if rounds else 0
        try:
            trainer = Trainer(learner, data, workspace, self._device, publish)
            trainer.run(deadline, lambda: show(workspace.seconds))
            if rounds and isinstance(learner, Student):
                count = min(max(int(job.seconds / _SECONDS_A_BATCH), 1), _MOST_BATCHES)
                batches = itertools.islice(trainer.shuffled(), count)
                learner.round(workspace.read_tensors(job.output / WEIGHTS), batches)
                publish(trainer.best)
        except torch.OutOfMemoryError:
            raise ResourceError(
                f"{self._device} ran out of memory; free some, and run the same command again"
            ) from None
        return trainer.at_first, trainer.best

    def _compare(self, data: Splits) -> Verdict:
        job, held_out = self._job, data.held_out
        had = job.config.drafters
        if job.student and LOOKUP not in had:
            had = (LOOKUP, *had)
        return compare(
            job.target,
            job.config,
            (had, parse_drafters([LOOKUP.name, job.output.resolve()])),
            [held_out[index].prompt for index in range(len(held_out))],
            lambda: job.seconds - self._workspace.seconds,
        )
