"""The disk cache's index in SQLite: the size and last use of every process's files.

Only writers need it. A file is listed before it is written, so none escapes the cap.
"""

import contextlib
import os
import shutil
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path

from forerun.kv.disk.entries import PARTIAL
from forerun.system.file_access import open_private

_DEFAULT_CAP = 10 << 30
_INDEX = "index.sqlite"
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, model TEXT, size INTEGER,"
    " used INTEGER, place INTEGER) WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value INTEGER) WITHOUT ROWID",
)
# What a file takes of the disk: whole blocks, and its row here.
_BLOCK_BYTES, _ROW_BYTES, _EMPTY_BYTES = 4096, 512, 16384
_DEFAULT_SHARE, _LARGEST_SHARE = 1 / 4, 9 / 10  # of the free disk
_LOCK_SECONDS = 30


def admit(folder: Path, model: str, sizes: Mapping[str, int | None], cap: int | None) -> set[str]:
    """Marks a prefix's files, in order, as the latest used, and removes what then passes the cap.

    Returns the names of those that fit. A file without a size is only marked, if it is there.
    """
    try:
        return _admit(folder, model, sizes, cap)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname not in ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR"):
            raise
    (folder / _INDEX).unlink(missing_ok=True)
    return _admit(folder, model, sizes, cap)


def cap_of(folder: Path, given: int | None, used: float = 0, last_given: float = 0) -> int:
    """A cap that was given raises later defaults, or a command would shrink a server's cache."""
    room = shutil.disk_usage(folder).free + used
    default = max(min(_DEFAULT_CAP, room * _DEFAULT_SHARE), last_given)
    return int(min(given or default, room * _LARGEST_SHARE))


def sizes_by_model(folder: Path) -> dict[str, int]:
    if not (folder / _INDEX).is_file():
        return {}
    with contextlib.suppress(sqlite3.Error), _transaction(folder) as index:
        return dict(index.execute("SELECT model, sum(size) FROM files GROUP BY model"))
    return {}


@contextlib.contextmanager
def _transaction(folder: Path) -> Iterator[sqlite3.Connection]:
    os.close(open_private(folder / _INDEX))
    with contextlib.closing(sqlite3.connect(folder / _INDEX, _LOCK_SECONDS)) as index, index:
        # A kill is safe even so. An index that a power cut tears is begun anew.
        index.execute("PRAGMA synchronous = OFF")
        index.execute("PRAGMA auto_vacuum = FULL")
        index.execute("BEGIN IMMEDIATE")
        for statement in _SCHEMA:
            index.execute(statement)
        yield index


def _admit(folder: Path, model: str, sizes: Mapping[str, int | None], cap: int | None) -> set[str]:
    with _transaction(folder) as index:
        before, latest = index.execute("SELECT total(size), max(used) FROM files").fetchone()
        if not before:  # files that an earlier index has listed
            for path in folder.glob("?" * 40 + "*"):
                path.unlink(missing_ok=True)
        now = (latest or 0) + 1
        index.executemany(
            "INSERT OR IGNORE INTO files VALUES (?, ?, ?, 0, 0)",
            ((name, model, _charge(size)) for name, size in sizes.items() if size),
        )
        index.executemany(
            "UPDATE files SET used = ?, place = ? WHERE name = ?",
            ((now, place, name) for place, name in enumerate(sizes)),
        )
        _evict(index, folder, cap_of(folder, cap, before, _last_given(index, cap)))
        kept = index.execute("SELECT name FROM files WHERE used = ?", [now])
        return {name for (name,) in kept}


def _charge(size: int) -> int:
    return size + -size % _BLOCK_BYTES + _ROW_BYTES


def _last_given(index: sqlite3.Connection, cap: int | None) -> float:
    if cap:
        index.execute("REPLACE INTO settings VALUES ('cap', ?)", [float(cap)])
    return float(
        index.execute("SELECT total(value) FROM settings WHERE name = 'cap'").fetchone()[0]
    )


def _evict(index: sqlite3.Connection, folder: Path, cap: int) -> None:
    """The least recently used go first, and of one prefix its end."""
    [total] = index.execute("SELECT total(size) FROM files").fetchone()
    if (excess := total + _EMPTY_BYTES - cap) <= 0:
        return
    oldest = index.execute("SELECT name, size FROM files ORDER BY used, place DESC")
    names = []
    while excess > 0 and (row := oldest.fetchone()):
        names.append(row[0])
        excess -= row[1]
    oldest.close()
    for name in names:
        for ending in ("", PARTIAL):
            (folder / (Path(name).name + ending)).unlink(missing_ok=True)
    index.executemany("DELETE FROM files WHERE name = ?", zip(names))
