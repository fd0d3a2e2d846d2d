"""The output folder: the best drafter so far, and beside it what an unfinished run resumes from."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from forerun.errors import InputError, ResourceError
from forerun.system.file_access import OPEN_FILES_ARE_FIXED
from forerun.utils.checks import check_number
from forerun.utils.files import atomic_path, parse_json, read_text
from forerun.utils.sizes import format_size
from forerun.weights.checkpoint import RECORD

FORMAT_VERSION = 1
# A key of the recipe that runs of release 0.1.0 do not have.
MODEL_FILES_KEY = "model, config or tokenizer"

_WORK_FOLDER = "unfinished"
_RUN_FILE = "run.json"
# File browsers and file systems leave these in a folder that is otherwise empty.
_IGNORED_NAMES = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


class Workspace:
    """A run's folder and clock. An earlier run is resumed only if it had the same `recipe`."""

    def __init__(
        self,
        folder: Path,
        recipe: Mapping[str, str],
        started: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.folder, self.work = folder, folder / _WORK_FOLDER
        self.learning_rate_scale = 1.0  # halved whenever the run diverges
        self._recipe, self._started, self._clock = recipe, started, clock
        self._earlier_seconds = 0.0
        self.resumed = self._resume_or_check_empty()

    @property
    def seconds(self) -> float:
        """The time spent on this drafter, including that of the runs that this one resumes."""
        return self._earlier_seconds + self._clock() - self._started

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder against other runs, and deletes half-written files."""
        with self._writing():
            self.work.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.work / "lock")
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise InputError(
                    f"another run is training in {self.folder}; wait for it, or choose another "
                    "--output"
                ) from None
        try:
            for leftover in (*self.folder.glob("*.part"), *self.work.glob("*.part")):
                leftover.unlink()
            self.save_clock()
            yield
        finally:
            lock.release()

    def spare_bytes(self, need: int) -> int:
        """The free bytes left if the folder grew to `need` bytes. Raises if it could not."""
        held = sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
        if (free := shutil.disk_usage(self.folder).free) < need - held:
            raise ResourceError(
                f"training needs at least {format_size(need)} of disk, but {self.folder} has "
                f"{format_size(free)} free; free some, or choose another --output"
            )
        return free + held - need

    def save_clock(self) -> None:
        run = {
            "format_version": FORMAT_VERSION,
            "seconds": self.seconds,
            "caution": self.learning_rate_scale,
        }
        self.write_text(self.work / _RUN_FILE, json.dumps(run | {"recipe": self._recipe}))

    def write_text(self, path: Path, text: str) -> None:
        with self._writing(), atomic_path(path) as partial:
            partial.write_text(text, encoding="utf-8", newline="")

    def write_tensors(self, path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
        on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        with self._writing(), atomic_path(path) as partial:
            partial.touch()
            mode = partial.stat().st_mode
            save_file(on_host, partial, {"format": "pt"})
            partial.chmod(mode)  # safetensors makes the file unreadable to other users
            with partial.open("r+b") as stream:
                os.fsync(stream.fileno())

    def read_tensors(self, path: Path) -> dict[str, torch.Tensor]:
        try:
            tensors = load_file(path)
            # They map the file, which is replaced or removed later.
            return {n: t.clone() for n, t in tensors.items()} if OPEN_FILES_ARE_FIXED else tensors
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"{path} is damaged ({error}); delete it and run the same command again"
            ) from None

    def finish(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise ResourceError(
                f"cannot write in {self.folder} ({getattr(error, 'strerror', None) or error}); "
                "what was saved is kept, so free some disk and run the same command again"
            ) from None

    def _resume_or_check_empty(self) -> bool:
        """Resumes an unfinished run, and returns whether there was one. Refuses other content."""
        if (self.work / _RUN_FILE).is_file() and any(self.work.glob("*.safetensors")):
            self._resume(parse_json(read_text(self.work / _RUN_FILE), str(self.work / _RUN_FILE)))
            return True
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is a file; give --output a new or empty folder")
        names = {path.name for path in self.folder.glob("*")} - _IGNORED_NAMES
        if all(
            path.name in ("lock", _RUN_FILE) or path.suffix == ".part"
            for path in self.work.glob("*")
        ):
            names.discard(_WORK_FOLDER)  # a run that stopped before it had made anything
        if names:
            content = "a finished drafter" if RECORD in names else min(names)
            raise InputError(f"{self.folder} holds {content}; give --output a new or empty folder")
        return False

    def _resume(self, run: Any) -> None:
        start_over = f"choose another --output, or delete {self.folder} to start again"
        if not isinstance(run, dict) or run.get("format_version") != FORMAT_VERSION:
            raise InputError(
                f"{self.work / _RUN_FILE} is not of this version of Forerun; {start_over}"
            )
        recipe = run["recipe"] if isinstance(run.get("recipe"), dict) else {}
        for option, value in self._recipe.items():
            if recipe.get(option, value if option == MODEL_FILES_KEY else None) != value:
                raise InputError(
                    f"{self.folder} holds an unfinished run with another {option}; repeat its "
                    f"command, {start_over}"
                )
        self._earlier_seconds = check_number(
            f"seconds in {_RUN_FILE}", run.get("seconds", -1), 0, 1e9
        )
        self.learning_rate_scale = check_number(
            f"caution in {_RUN_FILE}", run.get("caution", -1), 0, 1
        )
