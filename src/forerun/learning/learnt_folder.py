"""The folder in the cache that holds what a server has learnt for one target."""

import contextlib
import json
import os
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from forerun.errors import InputError
from forerun.learning.answer_log import AnswerLog
from forerun.runtime.trained_drafters import withdraw
from forerun.system.file_access import restrict
from forerun.utils.checks import check_integer, check_number, check_text
from forerun.utils.files import atomic_path, cache_folder, parse_json, read_text
from forerun.weights.packed.packed_cache import file_id, file_label
from forerun.weights.packed.packed_models import packed_models

FORMAT_VERSION = 1

_STATE = "state.json"
_DRAFTER, _STUDENT = "learnt", "student"


@dataclass(frozen=True)
class LearntState:
    """How far learning has come. The names of these fields are stored."""

    target_weights: str  # their fingerprint
    original: str  # the draft model that it began from
    runs: int = 0
    swaps: int = 0
    drafter: int = 0  # the run whose drafter serves; 0 is the original
    student: int = 0  # the run from whose unrounded weights the next goes on; 0 is the original
    speedup: float = 1  # of the drafter that serves over the original, in the last race


def learning_root() -> Path:
    return cache_folder().resolve() / "learning"


class LearntFolder:
    """One target's answers, drafters and state. Writing the state is what commits a run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = AnswerLog(path / "answers.sqlite")
        self.general = path / "general"  # the target's answers to prompts of its own invention
        self.scratch = path / "run"

    @classmethod
    def of(cls, identity: str) -> "LearntFolder":
        return cls(learning_root() / f"{file_label(identity)}-{file_id(identity)}")

    def drafter(self, run: int) -> Path:
        return self.path / f"{_DRAFTER}-{run}"

    def student(self, run: int) -> Path:
        return self.path / f"{_STUDENT}-{run}"

    def read(self) -> LearntState | None:
        """None if there is no state. Raises InputError for one that is damaged or newer."""
        if not (path := self.path / _STATE).exists():
            return None
        state = parse_json(read_text(path), str(path))
        if not isinstance(state, dict) or state.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{path} is not of this version of Forerun")
        texts = (check_text(key, state.get(key)) for key in ("target_weights", "original"))
        counts = ("runs", "swaps", "drafter", "student")
        found = LearntState(
            next(texts),
            next(texts),
            **{key: check_integer(f"{key} in {path}", state.get(key, -1), 0) for key in counts},
            speedup=check_number(f"speedup in {path}", state.get("speedup", -1), 0, 1e3),
        )
        if not self.drafter(found.drafter).is_dir():  # its owner may have moved it
            found = replace(found, drafter=0, speedup=1)
        return found if self.student(found.student).is_dir() else replace(found, student=0)

    def create(self, state: LearntState) -> None:
        self.path.parent.parent.mkdir(parents=True, exist_ok=True)
        for folder in (self.path.parent, self.path):
            folder.mkdir(0o700, exist_ok=True)
            restrict(folder)
        self.write(state)

    def write(self, state: LearntState) -> None:
        with atomic_path(self.path / _STATE) as partial, partial.open("w") as stream:
            json.dump({"format_version": FORMAT_VERSION, **asdict(state)}, stream)
            stream.flush()
            os.fsync(stream.fileno())

    def tidy(self, state: LearntState | None) -> None:
        """Removes the models that `state` does not name, and what a run has left."""
        kept = (self.drafter(state.drafter), self.student(state.student)) if state else ()
        for folder in self._models():
            if folder not in kept:
                _remove_model(folder)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def size(self) -> int:
        size = 0
        for path in self.path.rglob("*"):
            with contextlib.suppress(OSError):  # a run may delete it
                size += path.stat().st_size
        return size

    def remove(self) -> None:
        models = self._models()
        with contextlib.suppress(FileNotFoundError):  # renamed first, so that a run adds nothing
            shutil.rmtree(self.path.rename(f"{self.path}.{os.getpid()}"))
        for folder in models:
            _remove_model(folder)

    def _models(self) -> list[Path]:
        return [*self.path.glob(f"{_DRAFTER}-*"), *self.path.glob(f"{_STUDENT}-*")]


def _remove_model(folder: Path) -> None:
    withdraw(str(folder))
    for packed in packed_models():
        if packed.id == file_id(str(folder)):
            packed.remove()
    shutil.rmtree(folder, ignore_errors=True)


def learnt_folders() -> list[LearntFolder]:
    return [LearntFolder(path) for path in sorted(learning_root().glob("*")) if path.is_dir()]
