"""The program of one training run: distil on the log, round, check on general text, and race."""

import dataclasses
import itertools
import logging
import os
import statistics
import threading
import time
import warnings
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from forerun.backends.base import PAGE_SLOTS
from forerun.bench.replay import Recording, agreement
from forerun.config import LOOKUP, DrafterKind, DrafterSpec, DrafterSpecs
from forerun.engine.results import Completion, Stats
from forerun.errors import ForerunError, TrainingError
from forerun.learning.learnt_folder import LearntFolder
from forerun.learning.run_plan import RunPlan, RunReport
from forerun.runtime.memory_plan import LEARNING_KV_TOKENS
from forerun.runtime.model import Model
from forerun.runtime.placement import place_target
from forerun.runtime.provenance import Provenance, tokenizer_fingerprint
from forerun.runtime.runtime import Runtime
from forerun.sampling.params import SamplingParams
from forerun.system.memory import release_freed_memory
from forerun.system.processes import parent_socket
from forerun.training.data_generation import DataGenerator, example_from_answer
from forerun.training.dataset import Example, Splits
from forerun.training.distillation import Student
from forerun.training.questions import invented_questions
from forerun.training.trainer import Trainer
from forerun.training.verdict import race_drafters
from forerun.training.workspace import Workspace
from forerun.utils.bugs import describe_bug
from forerun.weights.checkpoint import RECORD
from forerun.weights.hub import hub_client
from forerun.weights.safetensors.folder import WEIGHTS

# Each as a share of the new answers' tokens. They keep the student from forgetting.
_EARLIER_SHARE = 0.15
_GENERAL_SHARE = 0.3
_MAX_GENERAL_TOKENS = 60_000  # that the target writes over all runs
_GENERAL_HELD_OUT = 32  # answers
_MIN_GENERAL_HELD_OUT = 4  # however long they take
_HELD_OUT_TOKENS = 2500  # of the log, on which training chooses its best weights and then races
_CALIBRATION_BATCHES = 12
_TICK_SECONDS = 0.05
_PAUSE_SECONDS = 2  # a longer gap between ticks means that the process was paused


class RestClock:
    """A clock that stands still while this process is paused."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last, self._paused = time.perf_counter(), 0.0

    def __call__(self) -> float:
        with self._lock:
            now = time.perf_counter()
            if now - self._last > _PAUSE_SECONDS:
                self._paused += now - self._last - _TICK_SECONDS / 2
            self._last = now
            return now - self._paused


class BackgroundRun:
    """Leaves a student and a drafter in the folder. The server decides whether they are kept."""

    def __init__(self, plan: RunPlan, clock: RestClock) -> None:
        self._plan, self._clock = plan, clock
        self._folder, self._number = LearntFolder(plan.folder), plan.state.runs + 1
        self._target = place_target(plan.config)
        self._general = Workspace(self._folder.general, {}, clock(), clock)
        torch.set_num_threads(plan.config.threads)

    def complete(self) -> RunReport:
        with self._general.locked():
            self._write_general_text()
        release_freed_memory()
        log = self._folder.log
        new = log.newest(self._plan.budget.tokens)
        tokens = sum(len(answer.tokens) for answer in new.values())
        workspace = Workspace(self._folder.scratch, {}, self._clock(), self._clock)
        with workspace.locked():
            data = Splits(workspace)
            for id, answer in (new | log.sample_learnt(int(_EARLIER_SHARE * tokens))).items():
                data.training.add(id, example_from_answer(*answer))
            for id, answer in log.newest(_HELD_OUT_TOKENS, held_out=True).items():
                data.held_out.add(id, example_from_answer(*answer))
            data.training.include(Splits(self._general).training, int(_GENERAL_SHARE * tokens))
            self._train(workspace, data)
            release_freed_memory()
            prompts = [data.held_out[index].prompt for index in range(len(data.held_out))]
            return RunReport(list(new), tokens, *self._measure(prompts))

    def _load(self, drafters: DrafterSpecs) -> Runtime:
        """Loads the target and some drafters, within the memory that the server has planned."""
        target, config = self._target, self._plan.config
        config = dataclasses.replace(config, drafters=drafters)
        return Runtime(target, config, self._clock, max_pages=LEARNING_KV_TOKENS // PAGE_SLOTS)

    def _write_general_text(self) -> None:
        data, deadline = Splits(self._general), self._clock() + self._plan.budget.general_seconds
        if sum(data.training.labels) >= _MAX_GENERAL_TOKENS:
            return
        runtime = self._load(())
        questions = invented_questions(runtime, lambda n: n % 3 == 0 and n < 3 * _GENERAL_HELD_OUT)
        generator = DataGenerator(runtime, questions, data, ())
        while self._clock() < deadline or len(data.held_out) < _MIN_GENERAL_HELD_OUT:
            generator.step()
            if generator.labels > 2 * _MAX_GENERAL_TOKENS:
                raise TrainingError("the model's answers end within two tokens")
            if sum(data.training.labels) >= _MAX_GENERAL_TOKENS:
                break
        generator.stop()

    def _train(self, workspace: Workspace, data: Splits) -> None:
        state, folder, target = self._plan.state, self._folder, self._target.model
        start = folder.student(state.student) if state.student else state.original
        student = Student(Model.open(start), target)

        def save(into: Path, acceptance: float) -> None:
            into.mkdir(exist_ok=True)
            workspace.write_tensors(into / WEIGHTS, student.tensors())
            prints = state.target_weights, tokenizer_fingerprint(target)
            record = Provenance("distill", target.name, *prints, acceptance)
            for name, text in {RECORD: record.to_json(), **student.texts()}.items():
                workspace.write_text(into / name, text)

        unrounded = folder.student(self._number)
        deadline = workspace.seconds + self._plan.budget.training_seconds
        cpu = torch.device("cpu")
        trainer = Trainer(student, data, workspace, cpu, partial(save, unrounded), can_resume=False)
        trainer.run(deadline, lambda: None)
        batches = list(itertools.islice(trainer.shuffled_batches(), _CALIBRATION_BATCHES))
        acceptance = trainer.best_acceptance
        del trainer  # the optimiser's memory is needed for rounding
        student.round_to_q4(workspace.read_tensors(unrounded / WEIGHTS), batches)
        save(folder.drafter(self._number), acceptance)

    def _measure(self, prompts: list[list[int]]) -> tuple[float, float, float, float]:
        state, folder = self._plan.state, self._folder
        names = state.original, folder.drafter(state.drafter) if state.drafter else state.original
        original, serving, new = (
            DrafterSpec(DrafterKind.CHECKPOINT, str(name))
            for name in (*names, folder.drafter(self._number))
        )
        racers = list(dict.fromkeys([original, serving, new]))
        runtime = self._load((LOOKUP, *racers))
        held_out = Splits(self._general).held_out
        recordings = [_recording(held_out[index]) for index in range(len(held_out))]
        ours, theirs = (
            statistics.mean(
                [hit for one in recordings for hit in agreement(runtime, spec, one).hits] or [0]
            )
            for spec in (new, original)
        )
        deadline = self._clock() + self._plan.budget.race_seconds
        sides = [(LOOKUP, racer) for racer in racers]
        _, totals = race_drafters(
            runtime, sides, prompts, lambda: deadline - self._clock(), self._clock
        )
        seconds = {one: side.decode_seconds for one, side in zip(racers, totals, strict=True)}
        gains = [seconds[original] / seconds[one] if seconds[one] else 1 for one in (new, serving)]
        return gains[0], gains[1], ours, theirs


def _recording(example: Example) -> Recording:
    prompt = example.prompt
    tokens = example.tokens.tolist()[len(prompt) :]
    params = SamplingParams(max_tokens=len(tokens), temperature=0)
    stats = Stats(prompt_tokens=len(prompt))
    answer = Completion(
        text="", token_ids=tokens, finish_reason="length", logprobs=None, stats=stats
    )
    return Recording(prompt, params, answer)


def main() -> None:
    server, clock = Connection(parent_socket().detach()), RestClock()
    plan = server.recv()  # from our own parent

    def tick_until_the_server_ends() -> None:
        while not server.poll(_TICK_SECONDS):
            clock()
        os._exit(0)

    (ticking := threading.Thread(target=tick_until_the_server_ends, daemon=True)).start()
    warnings.simplefilter("ignore")
    logging.getLogger("forerun").addHandler(logging.NullHandler())
    outcome: RunReport | str
    try:
        with hub_client.offline():
            outcome = BackgroundRun(plan, clock).complete()
    except (ForerunError, OSError) as error:
        outcome = str(error).partition(";")[0]  # its advice is for `forerun train`
    except Exception as error:
        outcome = "out of memory" if isinstance(error, MemoryError) else describe_bug(error)
    server.send(outcome)
    ticking.join()  # on Windows, ending now would discard what the server has not read
