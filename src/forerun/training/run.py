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
from forerun.runtime.memory_plan import TRAINING_BYTES_PER_WEIGHT
from forerun.runtime.model import Model
from forerun.runtime.provenance import Provenance, tokenizer_fingerprint, weights_fingerprint
from forerun.runtime.runtime import Runtime
from forerun.runtime.trained_drafters import Trained, enlist, withdraw
from forerun.training.data_generation import LABEL_TOP_K, DataGenerator, import_answers
from forerun.training.dataset import Splits
from forerun.training.distillation import Student
from forerun.training.head_learner import HeadLearner
from forerun.training.learner import Learner
from forerun.training.questions import Question, invented_questions, user_questions
from forerun.training.trainer import Trainer, has_training_checkpoint
from forerun.training.verdict import Verdict, compare
from forerun.training.workspace import MODEL_FILES_KEY, Workspace
from forerun.utils.progress import progress_bar
from forerun.utils.sizes import format_size
from forerun.weights.checkpoint import RECORD
from forerun.weights.safetensors.folder import WEIGHTS

_MAX_DATA_BYTES = 32 << 30
_MIN_DATA_BYTES = 256 << 20  # with room for less, training is refused
_DISK_SHARE = 0.8  # of the free disk, which the data may take

_VERDICT_SHARE = 0.05  # of the run's time, kept for the final race
_MAX_VERDICT_SECONDS = 120
_ROUNDING_SHARE = 0.025  # of the run's time, kept for rounding to q4
_MAX_ROUNDING_SECONDS = 120
_RUN_SECONDS_PER_CALIBRATION_BATCH = 120  # a longer run calibrates its rounding on more text
_MAX_CALIBRATION_BATCHES = 64
# An old and a new copy of the weights and moments, and of the drafter itself.
_DISK_BYTES_PER_WEIGHT = 28
# Pads the estimate of the data's size: prefill is faster than decoding, and speed drifts.
_RATE_MARGIN = 1.5
# Each token of an answer that the user supplies saves its own row, and a share of its prompt's.
_ROWS_SAVED_PER_LABEL = 1.5
# Importing such answers may take this share of the time for data. The held-out prompts get at
# least as much again.
_IMPORT_SHARE = 0.1
_REPORTS = 5  # log lines while data are generated
# If so many tokens give no answer to learn from, more will not either.
_MAX_TOKENS_WITHOUT_EXAMPLE = 100_000

_log = logging.getLogger("forerun")


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """What `forerun train` was asked to do."""

    kind: str
    target: TargetLoader
    config: EngineConfig  # its drafters are the baseline that the new one is compared with
    student: Model | None
    # The `model_fingerprint` of the target, and of the student if there is one.
    fingerprints: Sequence[str]
    entries: Sequence[PromptEntry]
    output: Path
    seconds: float
    started: float  # by time.monotonic


class TrainingResult(NamedTuple):
    initial_acceptance: float
    acceptance: float
    verdict: Verdict
    enlisted: bool  # whether the drafter is listed as a candidate for `--draft auto`


def _disk_bytes_per_token(learner: Learner) -> int:
    return learner.hidden_state_bytes + 8 * (LABEL_TOP_K + 2)


def _tokens_per_second(runtime: Runtime) -> float:
    """Measures the target's throughput in a full batch."""
    rows = min(MAX_RUNNING, runtime.target.context - 1)
    return rows / pass_seconds(runtime.target, [rows], 1, repeats=3)[rows]


class TrainingRun:
    """The stages of a job: generate data, train, and compare."""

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
            MODEL_FILES_KEY: " ".join(job.fingerprints),
        }
        self._workspace = Workspace(job.output, recipe, job.started)
        self._device = devices.named_device(job.config.device)
        torch.set_num_threads(job.config.threads)

    def complete(self) -> TrainingResult:
        job, workspace = self._job, self._workspace
        without_drafters = dataclasses.replace(job.config, drafters=())
        check_drafters(job.target, job.config)
        runtime = Runtime(job.target, without_drafters)
        learner = self._learner(runtime)
        # A draft head needs the target's hidden states, which supplied answers lack.
        fingerprint = job.fingerprints[0] if job.student else ""
        questions = (
            user_questions(runtime, job.entries, fingerprint)
            if job.entries
            else invented_questions(runtime)
        )
        self._check_memory(learner)
        with workspace.locked(), progress_bar("training", job.seconds) as show:
            withdraw(str(job.output.resolve()))  # the folder's earlier drafter is gone
            if workspace.resumed:
                _log.info("resuming after %.1f min", workspace.seconds / 60)
            data = Splits(workspace)
            rate = _tokens_per_second(runtime)
            room = self._plan_disk(rate, learner, data)
            if not has_training_checkpoint(workspace):
                deadline, questions = self._import_answers(questions, data, learner, room, rate)
                generator = DataGenerator(runtime, questions, data, learner.taps)
                self._generate_data(generator, data, learner, room, deadline, show)
                del generator
                data = Splits(workspace)  # in the order in which a resumed run will find them
            del runtime, questions
            gc.collect()
            initial_acceptance, best_acceptance = self._fit(learner, data, show)
            del learner
            gc.collect()
            verdict = self._compare(data)
            enlisted = verdict.better and self._enlist(verdict)
        workspace.finish()  # outside the lock, whose open file Windows would not remove
        return TrainingResult(initial_acceptance, best_acceptance, verdict, enlisted)

    def _enlist(self, verdict: Verdict) -> bool:
        speedup = verdict.speedup(verdict.after)
        lead = speedup / verdict.speedup(verdict.before)
        return enlist(Trained(str(self._job.output.resolve()), speedup, verdict.rival, lead))

    def _learner(self, runtime: Runtime) -> Learner:
        if self._job.student:
            return Student(self._job.student, self._job.target.model)
        return HeadLearner(runtime)

    def _check_memory(self, learner: Learner) -> None:
        need, free = TRAINING_BYTES_PER_WEIGHT * learner.weights, devices.free_memory(self._device)
        if need > min(free, self._job.config.memory or free):
            raise ResourceError(
                f"training this drafter needs {format_size(need)} of memory on {self._device}, "
                "which is more than is free or allowed; use a smaller model, or a GPU"
            )

    def _plan_disk(self, rate: float, learner: Learner, data: Splits) -> int:
        """Returns the bytes that the data may take."""
        tokens = _RATE_MARGIN * rate * learner.data_share * self._job.seconds
        wanted = min(int(tokens * _disk_bytes_per_token(learner)), _MAX_DATA_BYTES)
        wanted = data.bytes if has_training_checkpoint(self._workspace) else max(wanted, data.bytes)
        minimum = max(min(wanted, _MIN_DATA_BYTES), data.bytes)
        weights = _DISK_BYTES_PER_WEIGHT * learner.weights
        spare = self._workspace.spare_bytes(minimum + weights)
        room = min(wanted, minimum + int(_DISK_SHARE * spare))
        _log.info(
            "training on %s needs up to %s of disk in %s",
            *(self._device, format_size(room + weights), self._workspace.folder),
        )
        if room < wanted:
            _log.warning(
                "with %s more of disk, it could learn from more data", format_size(wanted - room)
            )
        return room

    def _import_answers(
        self, questions: Iterator[Question], data: Splits, learner: Learner, room: int, rate: float
    ) -> tuple[float, Iterator[Question]]:
        """Imports supplied answers. Returns the deadline and questions for generating the rest."""
        starting = learner.start_operations / devices.measure_flops(self._device)
        deadline = learner.data_share * max(self._job.seconds - starting, 1)
        until = self._workspace.seconds + _IMPORT_SHARE * deadline
        tokens, questions = import_answers(
            questions, data, lambda: self._workspace.seconds < until and data.bytes < room
        )
        return max(
            deadline - _ROWS_SAVED_PER_LABEL * tokens / rate, 2 * _IMPORT_SHARE * deadline
        ), questions

    def _generate_data(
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
            return data.bytes + generator.tokens_in_flight * _disk_bytes_per_token(learner) < room

        while not generator.has_enough() or (workspace.seconds < deadline and has_room()):
            generator.step()
            show(workspace.seconds)
            rounds += 1
            if rounds * MAX_RUNNING > _MAX_TOKENS_WITHOUT_EXAMPLE and not generator.has_enough():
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
        """Trains, and rounds a student. Returns the initial and the best held-out acceptance."""
        job, workspace = self._job, self._workspace

        def publish(acceptance: float) -> None:
            workspace.write_tensors(job.output / WEIGHTS, learner.tensors())
            tokenizer = tokenizer_fingerprint(job.target.model)
            record = Provenance(job.kind, job.target.name, self._weights, tokenizer, acceptance)
            for name, text in {RECORD: record.to_json(), **learner.texts()}.items():
                workspace.write_text(job.output / name, text)

        deadline = job.seconds - min(_VERDICT_SHARE * job.seconds, _MAX_VERDICT_SECONDS)
        # Only the native backend runs a draft model at q4.
        will_round = isinstance(job.target, NativeLoader) and job.student
        deadline -= min(_ROUNDING_SHARE * job.seconds, _MAX_ROUNDING_SECONDS) if will_round else 0
        try:
            trainer = Trainer(learner, data, workspace, self._device, publish)
            trainer.run(deadline, lambda: show(workspace.seconds))
            if will_round and isinstance(learner, Student):
                count = min(
                    max(int(job.seconds / _RUN_SECONDS_PER_CALIBRATION_BATCH), 1),
                    _MAX_CALIBRATION_BATCHES,
                )
                batches = itertools.islice(trainer.shuffled_batches(), count)
                learner.round_to_q4(workspace.read_tensors(job.output / WEIGHTS), batches)
                publish(trainer.best_acceptance)
        except torch.OutOfMemoryError:
            raise ResourceError(
                f"{self._device} ran out of memory; free some, and run the same command again"
            ) from None
        return trainer.initial_acceptance, trainer.best_acceptance

    def _compare(self, data: Splits) -> Verdict:
        job, held_out = self._job, data.held_out
        baseline = job.config.drafters
        if job.student and LOOKUP not in baseline:
            baseline = (LOOKUP, *baseline)
        return compare(
            job.target,
            job.config,
            (baseline, parse_drafters([LOOKUP.name, job.output.resolve()])),
            [held_out[index].prompt for index in range(len(held_out))],
            lambda: job.seconds - self._workspace.seconds,
        )
