"""`generate --output` as a table: the input's columns, and then the answer or a schema's fields."""

import contextlib
import csv
import io
import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from forerun.cli.answer_file import first_record
from forerun.errors import InputError
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.prompt_files.prompt_templates import as_text
from forerun.utils.files import atomic_path

_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")


def is_table(output: Path) -> bool:
    """A file of JSON lines goes on as such, whatever its name."""
    return output.suffix.lower() in (".csv", ".tsv") and "fingerprint" not in first_record(output)


class AnswerTable:
    """A table that is written anew from its `journal`, the JSON lines from which a run resumes."""

    def __init__(self, path: Path, delimiter: str, schema: Any) -> None:
        self.journal = path.with_name(f"{path.name}.jsonl")
        self._path = path
        self._delimiter = "\t" if path.suffix.lower() == ".tsv" else delimiter.replace("\t", ",")
        properties = schema.get("properties") if isinstance(schema, Mapping) else None
        self._fields = list(properties) if isinstance(properties, Mapping) else []
        # The table is given the journal's time, so a later time is somebody else's writing.
        written = self.journal.stat().st_mtime_ns if self.journal.is_file() else 0
        if path.exists() and path.stat().st_size and path.stat().st_mtime_ns > written:
            raise InputError(
                f"{path} was not written by Forerun, or has been changed since, and would be "
                "overwritten; move it away, or choose another --output"
            )

    def write(self, entries: Sequence[PromptEntry], records: Iterable[Mapping[str, Any]]) -> None:
        """A row that has no record yet gets empty cells."""
        given = [_columns(entry) for entry in entries]
        made = {record["index"]: self._answer(record) for record in records}
        problems = {index: problem for index, (_, problem) in made.items() if problem}
        inputs = list(dict.fromkeys(name for row in given for name in row))
        added = [*(self._fields or ["answer"]), *["error"] * bool(problems)]
        header = list(inputs)
        for name in added:
            while name in header:
                name = f"answer_{name}"
            header.append(name)
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self._delimiter)
        writer.writerow(map(_inert, header))
        for index, row in enumerate(given):
            cells, problem = made.get(index, ([], ""))
            cells += [""] * (max(len(self._fields), 1) - len(cells)) + [problem] * bool(problems)
            writer.writerow(map(_inert, [*map(row.get, inputs), *cells]))
        content, stamp = text.getvalue(), self.journal.stat().st_mtime_ns
        with atomic_path(self._path.resolve()) as partial:
            # Without a byte order mark, Excel misreads anything beyond ASCII.
            partial.write_bytes(
                content.encode("ascii" if content.isascii() else "utf-8-sig", "replace")
            )
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(self._path, partial)
            os.utime(partial, ns=(stamp, stamp))

    def _answer(self, record: Mapping[str, Any]) -> tuple[list[Any], str]:
        """A record's cells, and what went wrong with it."""
        if "error" in record:
            return [], record["error"]
        content = record.get("content", record["text"]).strip()
        problem = "cut off" * (record["finish_reason"] == "length")
        if not self._fields:
            return [content], problem
        with contextlib.suppress(ValueError, AttributeError):
            return list(map(json.loads(content).get, self._fields)), problem
        return [], problem or "not a JSON object"


def _columns(entry: PromptEntry) -> Mapping[str, Any]:
    return entry.columns or ({} if entry.id is None else {"id": entry.id}) | {
        "prompt": entry.prompt
    }


def _inert(value: Any) -> str:
    """A cell's text, with an apostrophe before what a spreadsheet would run as a formula."""
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
