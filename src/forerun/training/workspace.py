"""The output folder: the best drafter so far, and beside it what an unfinished run resumes from."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from forerun.errors import InputError, ResourceError
from forerun.utils.checks import check_number
from forerun.utils.files import parse_json, read_text, replacing_path
from forerun.utils.sizes import format_size
from forerun.weights.checkpoint import RECORD

FORMAT_VERSION = 1
# An entry of the recipe that runs of release 0.1.0 do not have.
MODEL_FILES = "model, config or tokenizer"

_WORK, _RUN = "unfinished", "run.json"
# What file browsers leave in any folder that they show.
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


class Workspace:
    """A run's folder and clock. `recipe` is what it must share with an earlier run to resume it."""

    def __init__(self, folder: Path, recipe: Mapping[str, str], started: float) -> None:
        self.folder, self.work = folder, folder / _WORK
        self.caution = 1.0  # scales the learning rate; a run that diverges lowers it
        self._recipe, self._started = recipe, started
        self._earlier_seconds = 0.0
        self.resumed = self._take_up()

    @property
    def seconds(self) -> float:
        """Spent on this drafter, by earlier runs too."""
        return self._earlier_seconds + time.monotonic() - self._started

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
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

    def room_beyond(self, need: int) -> int:
        """The free bytes that would be left if the folder grew to `need`."""
        held = sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
        if (free := shutil.disk_usage(self.folder).free) < need - held:
            raise ResourceError(
                f"training needs at least {format_size(need)} of disk, but {self.folder} has "
                f"{format_size(free)} free; free some, or choose another --output"
            )
        return free + held - need

    def save_clock(self) -> None:
        run = {"format_version": FORMAT_VERSION, "seconds": self.seconds, "caution": self.caution}
        self.write_text(self.work / _RUN, json.dumps(run | {"recipe": self._recipe}))

    def write_text(self, path: Path, text: str) -> None:
        with self._writing(), replacing_path(path) as partial:
            partial.write_text(text, encoding="utf-8")

    def write_tensors(self, path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
        on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        with self._writing(), replacing_path(path) as partial:
            partial.touch()
            mode = partial.stat().st_mode
            save_file(on_host, partial, {"format": "pt"})
            partial.chmod(mode)  # safetensors would keep it from other users
            with partial.open("rb") as stream:
                os.fsync(stream.fileno())

    def read_tensors(self, path: Path) -> dict[str, torch.Tensor]:
        try:
            return load_file(path)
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

    def _take_up(self) -> bool:
        if (self.work / _RUN).is_file() and any(self.work.glob("*.safetensors")):
            self._resume(parse_json(read_text(self.work / _RUN), str(self.work / _RUN)))
            return True
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is a file; give --output a new or empty folder")
        names = {path.name for path in self.folder.glob("*")} - _LITTER
        if all(
            path.name in ("lock", _RUN) or path.suffix == ".part" for path in self.work.glob("*")
        ):
            names.discard(_WORK)  # a run that stopped before it had made anything
        if names:
            content = "a finished drafter" if RECORD in names else min(names)
            raise InputError(f"{self.folder} holds {content}; give --output a new or empty folder")
        return False

    def _resume(self, run: Any) -> None:
        start_over = f"choose another --output, or delete {self.folder} to start again"
        if not isinstance(run, dict) or run.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{self.work / _RUN} is not of this version of Forerun; {start_over}")
        recipe = run["recipe"] if isinstance(run.get("recipe"), dict) else {}
        for option, value in self._recipe.items():
            if recipe.get(option, value if option == MODEL_FILES else None) != value:
                raise InputError(
                    f"{self.folder} holds an unfinished run with another {option}; repeat its "
                    f"command, {start_over}"
                )
        self._earlier_seconds = check_number(f"seconds in {_RUN}", run.get("seconds", -1), 0, 1e9)
        self.caution = check_number(f"caution in {_RUN}", run.get("caution", -1), 0, 1)
