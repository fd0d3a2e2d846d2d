"""The disk cache's index in SQLite: the size and last use of every process's files.

Only writers need the index. A file is listed before it is written, so none escapes the cap.
"""

import contextlib
import os
import shutil
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path

from forerun.kv.disk.entries import PARTIAL
from forerun.system.file_access import open_private
from forerun.utils.files import when_closed

_DEFAULT_CAP_BYTES = 10 << 30
_INDEX = "index.sqlite"
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, model TEXT, size INTEGER,"
    " used INTEGER, place INTEGER) WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value INTEGER) WITHOUT ROWID",
)
_DISK_BLOCK_BYTES = 4096  # a file takes whole blocks of the file system
_ROW_BYTES = 512  # charged for a file's row in the index
_EMPTY_BYTES = 16384  # charged for an empty cache
_DEFAULT_SHARE = 1 / 4  # of the free disk: limits the default cap
_MAX_SHARE = 9 / 10  # of the free disk: limits any cap
_LOCK_TIMEOUT_SECONDS = 30


def admit(folder: Path, model: str, sizes: Mapping[str, int | None], cap: int | None) -> set[str]:
    """Marks a prefix's files as the most recently used, and evicts files to stay under the cap.

    `sizes` lists the files in prefix order. A file without a size is not added, only marked if it
    is listed. Returns the names of the files that fit.
    """
    try:
        return _admit(folder, model, sizes, cap)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname not in ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR"):
            raise
    (folder / _INDEX).unlink(missing_ok=True)
    return _admit(folder, model, sizes, cap)


def cap_of(folder: Path, given: int | None, used: float = 0, last_given: float = 0) -> int:
    """The cache's size limit in bytes.

    The last cap that a user gave raises the default, or a command run without one would shrink a
    server's cache.
    """
    room = shutil.disk_usage(folder).free + used
    default = max(min(_DEFAULT_CAP_BYTES, room * _DEFAULT_SHARE), last_given)
    return int(min(given or default, room * _MAX_SHARE))


def sizes_by_model(folder: Path) -> dict[str, int]:
    if not (folder / _INDEX).is_file():
        return {}
    with contextlib.suppress(sqlite3.Error), _transaction(folder) as index:
        return dict(index.execute("SELECT model, sum(size) FROM files GROUP BY model"))
    return {}


def remove_model(folder: Path, model: str) -> None:
    """Removes one model's files. A running process only misses them."""
    with _transaction(folder) as index:
        rows = index.execute("SELECT name FROM files WHERE model = ?", [model]).fetchall()
        _remove(index, folder, [name for (name,) in rows])


@contextlib.contextmanager
def _transaction(folder: Path) -> Iterator[sqlite3.Connection]:
    os.close(open_private(folder / _INDEX))
    with (
        contextlib.closing(sqlite3.connect(folder / _INDEX, _LOCK_TIMEOUT_SECONDS)) as index,
        index,
    ):
        # Without syncing, a kill is still safe. An index torn by a power cut is started afresh.
        index.execute("PRAGMA synchronous = OFF")
        index.execute("PRAGMA auto_vacuum = FULL")
        index.execute("BEGIN IMMEDIATE")
        for statement in _SCHEMA:
            index.execute(statement)
        yield index


def _admit(folder: Path, model: str, sizes: Mapping[str, int | None], cap: int | None) -> set[str]:
    with _transaction(folder) as index:
        before, latest = index.execute("SELECT total(size), max(used) FROM files").fetchone()
        if not before:  # a new index, so remove the files that an earlier one listed
            for path in folder.glob("?" * 40 + "*"):
                path.unlink(missing_ok=True)
        now = (latest or 0) + 1
        index.executemany(
            "INSERT OR IGNORE INTO files VALUES (?, ?, ?, 0, 0)",
            ((name, model, _disk_bytes(size)) for name, size in sizes.items() if size),
        )
        index.executemany(
            "UPDATE files SET used = ?, place = ? WHERE name = ?",
            ((now, position, name) for position, name in enumerate(sizes)),
        )
        _evict(index, folder, cap_of(folder, cap, before, _last_given_cap(index, cap)))
        kept = index.execute("SELECT name FROM files WHERE used = ?", [now])
        return {name for (name,) in kept}


def _disk_bytes(size: int) -> int:
    return size + -size % _DISK_BLOCK_BYTES + _ROW_BYTES


def _last_given_cap(index: sqlite3.Connection, cap: int | None) -> float:
    if cap:
        index.execute("REPLACE INTO settings VALUES ('cap', ?)", [float(cap)])
    return float(
        index.execute("SELECT total(value) FROM settings WHERE name = 'cap'").fetchone()[0]
    )


def _evict(index: sqlite3.Connection, folder: Path, cap: int) -> None:
    """Removes files down to the cap: least recently used first, and a prefix from its end."""
    [total] = index.execute("SELECT total(size) FROM files").fetchone()
    if (excess := total + _EMPTY_BYTES - cap) <= 0:
        return
    oldest = index.execute("SELECT name, size FROM files ORDER BY used, place DESC")
    names = []
    while excess > 0 and (row := oldest.fetchone()):
        names.append(row[0])
        excess -= row[1]
    oldest.close()
    _remove(index, folder, names)


def _remove(index: sqlite3.Connection, folder: Path, names: list[str]) -> None:
    for name in names:
        for ending in ("", PARTIAL):
            when_closed((folder / (Path(name).name + ending)).unlink, True)
    index.executemany("DELETE FROM files WHERE name = ?", zip(names))
