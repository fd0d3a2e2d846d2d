"""The answers that a server keeps to learn from, as token ids in SQLite."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from forerun.system.file_access import open_private

MAX_TOKENS = 2_000_000  # of prompts and answers together: 8 MB. The oldest answers go first
# Training reads a prompt without learning from it, so only its opening and its end are kept.
_OPENING_TOKENS, _ENDING_TOKENS = 32, 480
_MAX_ANSWER_TOKENS = 768
_HOLD_OUT_EVERY = 12  # prompts
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS answers (id INTEGER PRIMARY KEY, digest BLOB UNIQUE,"
    " prompt BLOB, answer BLOB, held_out INTEGER, learnt INTEGER DEFAULT 0)"
)
_TOKEN_TYPE, _TOKEN_BYTES = "<i4", 4


class Answer(NamedTuple):
    """An answer's tokens, and those of its prompt."""

    prompt: list[int]
    tokens: list[int]

    @classmethod
    def shortened(cls, text: Sequence[int], prompt_length: int) -> Self:
        cut = max(prompt_length - _ENDING_TOKENS, 0)
        prompt = [*text[: min(_OPENING_TOKENS, cut)], *text[cut:prompt_length]]
        return cls(prompt, list(text[prompt_length : prompt_length + _MAX_ANSWER_TOKENS]))


class AnswerLog:
    """One target's log. Each call opens the file anew, since it may be cleared at any time."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, answers: Iterable[Answer]) -> None:
        """A repeated answer is kept once. All answers to one prompt are held out, or none is."""
        with self._transaction() as log:
            for answer in answers:
                prompt, tokens = (np.array(part, _TOKEN_TYPE).tobytes() for part in answer)
                held_out = int.from_bytes(hashlib.sha256(prompt).digest()) % _HOLD_OUT_EVERY == 0
                log.execute(
                    "INSERT OR IGNORE INTO answers (digest, prompt, answer, held_out)"
                    " VALUES (?, ?, ?, ?)",
                    (hashlib.sha256(prompt + tokens).digest(), prompt, tokens, held_out),
                )
            log.execute(
                "DELETE FROM answers WHERE id IN (SELECT id FROM (SELECT id, sum(length(prompt)"
                " + length(answer)) OVER (ORDER BY id DESC) AS size FROM answers) WHERE size > ?)",
                [MAX_TOKENS * _TOKEN_BYTES],
            )

    def new_tokens(self) -> int:
        """The answer tokens that no run has trained on, held-out ones apart."""
        query = "SELECT total(length(answer)) FROM answers WHERE NOT held_out AND NOT learnt"
        with self._transaction() as log:
            return int(log.execute(query).fetchone()[0]) // _TOKEN_BYTES

    def newest(self, tokens: int, held_out: bool = False) -> dict[int, Answer]:
        """The newest answers that no run has trained on, by id, up to about so many tokens."""
        return self._first(tokens, held_out, False, "id DESC")

    def sample_learnt(self, tokens: int) -> dict[int, Answer]:
        return self._first(tokens, False, True, "random()")

    def mark_learnt(self, ids: Iterable[int]) -> None:
        with self._transaction() as log:
            log.executemany("UPDATE answers SET learnt = 1 WHERE id = ?", zip(ids))

    def _first(self, tokens: int, held_out: bool, learnt: bool, order: str) -> dict[int, Answer]:
        found: dict[int, Answer] = {}
        query = "SELECT id, prompt, answer FROM answers WHERE held_out = ? AND learnt = ?"
        with self._transaction() as log:
            for id, *parts in log.execute(f"{query} ORDER BY {order}", (held_out, learnt)):
                if tokens <= 0:
                    break
                found[id] = Answer(*(np.frombuffer(part, _TOKEN_TYPE).tolist() for part in parts))
                tokens -= len(found[id].tokens)
        return found

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """A damaged file is deleted, so that the next call begins a new log."""
        os.close(open_private(self._path))
        try:
            with contextlib.closing(sqlite3.connect(self._path)) as log, log:
                log.execute("PRAGMA auto_vacuum = FULL")
                log.execute("PRAGMA secure_delete = ON")
                log.execute(_SCHEMA)
                yield log
        except sqlite3.Error as error:
            if error.sqlite_errorname in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                self._path.unlink(missing_ok=True)
            raise OSError(f"{self._path}: {error}") from None
