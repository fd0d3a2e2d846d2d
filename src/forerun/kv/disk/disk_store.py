"""The disk cache's folder, shared by all models of one runtime."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from forerun.kv.disk import entries, file_index
from forerun.kv.disk.entries import Entry, Pieces
from forerun.kv.disk.write_behind import Writer
from forerun.system.file_access import restrict
from forerun.utils.bugs import one_line
from forerun.utils.files import cache_folder
from forerun.utils.sizes import format_size

_log = logging.getLogger("forerun")


def prefix_folder() -> Path:
    return cache_folder().absolute() / f"prefixes-{entries.FORMAT_VERSION}"


class DiskStore:
    """Reads entries on the caller's thread, and writes them on a background thread.

    `cap` limits the folder's size in bytes. None means the default.
    """

    def __init__(self, cap: int | None, engine_is_busy: Callable[[], bool]) -> None:
        self._folder, self._cap = prefix_folder(), cap
        self._has_failed = False
        self.writer = Writer(engine_is_busy)

    def __contains__(self, entry: Entry) -> bool:
        return entries.exists(self._folder, entry)

    def read(self, entry: Entry, pieces: Pieces) -> bool:
        return entry in self and entries.read(self._folder, entry, pieces)

    def write(self, model: str, prefix: Iterable[tuple[Entry, Pieces]]) -> int:
        """Queues a prefix's entries, and returns the number of the writer's job.

        The pieces must not change until that job ends. An entry without pieces is not written, but
        is marked as used if it exists.
        """
        if not os.path.isdir(self._folder):
            self._create()
        return self.writer.submit(self._writing(model, prefix))

    def _create(self) -> None:
        """Creates the folder. On the writer's thread, the log line would interrupt an answer."""
        try:
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            _log.info(
                "long prompts are kept in %s, up to %s; --disk-cache off turns that off",
                *(self._folder, format_size(file_index.cap_of(self._folder, self._cap))),
            )
        except OSError as error:
            self._fail(error)

    def _writing(self, model: str, prefix: Iterable[tuple[Entry, Pieces]]) -> Iterator[None]:
        try:
            files = list(prefix)
            sizes = {
                entry.name: entry.file_size(pieces) if pieces else None for entry, pieces in files
            }
            restrict(self._folder)
            admitted = file_index.admit(self._folder, model, sizes, self._cap)
            yield
            for entry, pieces in files:
                if pieces and entry.name in admitted and entry not in self:
                    entries.write(self._folder, entry, pieces)
                    yield
        except Exception as error:  # no answer depends on the cache
            if os.path.isdir(self._folder):  # otherwise the cache was cleared meanwhile
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        if not self._has_failed:
            _log.warning(
                "a prompt could not be kept in %s (%s); free some disk, set FORERUN_CACHE to "
                "another folder, or give --disk-cache off",
                *(self._folder, getattr(error, "strerror", None) or one_line(error)),
            )
        self._has_failed = True
