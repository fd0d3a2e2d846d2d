"""Prompts in a spreadsheet that was saved as text: a header, and then a prompt in each row."""

import csv
import io
import itertools
import logging
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from forerun.errors import InputError
from forerun.utils.files import MAX_TEXT_BYTES

_PROMPT_NAMES = ("prompt", "question", "instruction", "query", "input", "text")
_PLURALS = ("prompts", "questions", "instructions", "queries", "inputs", "texts")
# The accepted column names for each field. The first name wins over the others.
_COLUMNS = {
    "prompt": (*_PROMPT_NAMES, *_PLURALS),
    "id": ("id", "question_id", "prompt_id"),
    "category": ("category",),
}
_DELIMITERS = ",;\t|"
# No text holds a NUL, so with this delimiter each row is one cell.
_NO_DELIMITER = "\0"
_DECLARATION = re.compile(r'"?sep=([,;:|\t])"?[,;\t ]*\n', re.IGNORECASE)
_RULE = re.compile(":?-+:?")  # under the header of a Markdown table
_MAX_ROWS_SEARCHED = 30  # for the header
_MAX_COLUMNS_LISTED = 20  # in a warning or an error

_log = logging.getLogger("forerun")


class Row(NamedTuple):
    """A row that is not empty."""

    line: int  # the line on which the row starts
    cells: list[str]
    delimiter: str

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def names(self) -> list[str]:
        """The cells as names of columns: "Question ID" is question_id."""
        return ["_".join(re.findall(r"[^\W_]+", cell.casefold())) for cell in self.cells]

    @property
    def fields(self) -> list[str]:
        """The fields whose columns this row would name if it were the header."""
        found = set(self.names)
        return [field for field, names in _COLUMNS.items() if found.intersection(names)]


class Table:
    """The text of a file, read as rows."""

    def __init__(self, text: str, name: str) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
        self._name, self._declared = name, _DECLARATION.match(text)
        self._text = "\n" + text[self._declared.end() :] if self._declared else text
        self._top_rows = {
            delimiter: list(
                itertools.islice(self._rows(delimiter, strict=False), _MAX_ROWS_SEARCHED)
            )
            for delimiter in (self._declared[1] if self._declared else _DELIMITERS)
        }
        self._header = self._find_header()
        self.delimiter = self._header.delimiter if self._header else ","

    @property
    def is_unmistakable(self) -> bool:
        """Whether the text is a table whatever the file's name: its first line is only a header."""
        header = self._header
        if self._declared or not header or header.delimiter == "|":
            return bool(self._declared)
        return header == self._top_rows[header.delimiter][0] and self._is_only_names(header)

    def records(self) -> Iterator[tuple[dict[str, str], str]]:
        """Yields each row's fields, and its location in the file."""
        header = self._header
        if header is None:
            rows, columns = self._without_header()
        else:
            rows, columns = self._rows_below(header), self._columns(header)
        for line, cells, _ in rows:
            record = {field: "".join(cells[at : at + 1]) for field, at in columns.items()}
            yield {"prompt": ""} | {k: v for k, v in record.items() if v}, self._location(line)

    def named_rows(self, wanted: Collection[str]) -> Iterator[tuple[dict[str, str], str]]:
        """Yields each row's cells by column. The header is the row with most `wanted` names."""

        def rank(row: Row) -> tuple[int, ...]:
            matches = sum(name.casefold() in map(str.casefold, row.cells) for name in wanted)
            return matches, -row.line, len(row.cells)

        rows = (row for top in self._top_rows.values() for row in top)
        if not (header := max(rows, key=rank, default=None)):
            return
        self.delimiter, names = header.delimiter, list[str]()
        for number, name in enumerate(header.cells, 1):
            names.append(name if name and name not in names else f"{name} ({number})".lstrip())
        for line, cells, _ in self._rows_below(header):
            yield (
                dict(itertools.zip_longest(names, cells[: len(names)], fillvalue="")),
                self._location(line),
            )

    def _rows(self, delimiter: str, strict: bool = True) -> Iterator[Row]:
        # Files that were joined together have a byte order mark at the start of each.
        lines = (line.lstrip("\ufeff") for line in io.StringIO(self._text))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield Row(line, [cell.strip() for cell in cells], delimiter)
                line = reader.line_num + 1
        except csv.Error:
            raise InputError(
                f"{self._location(line)}: a quoted cell does not end where it should; put quotes "
                'around the whole cell, and write each one inside it as ""'
            ) from None

    def _find_header(self) -> Row | None:
        found = [row for top in self._top_rows.values() for row in _possible_headers(top)]
        found = [row for row in found if not self._is_sentence(row)]
        if not found:
            return None
        # Under another delimiter, the lines inside a quoted cell look like rows.
        first = min(found, key=lambda row: (row.line, -len(row.cells)))
        starts = {row.line for row in self._top_rows[first.delimiter]}
        return max((row for row in found if row.line in starts), key=self._rank_as_header)

    def _rank_as_header(self, row: Row) -> tuple[int, ...]:
        """A sort key under which the first row that is clearly a header wins.

        A title above the header may also name a column: "Prompts", or "Questions, March".
        """
        singular = any(name in _PROMPT_NAMES for name in row.names)
        plain = len(row.fields) > 1 or (
            singular and len(row.filled) > 1 and not self._is_prose(row)
        )
        return plain, plain or singular, -row.line, len(row.fields), len(row.cells)

    def _is_only_names(self, row: Row) -> bool:
        names = [name for name in row.names if name]
        is_known = all(any(name in known for known in _COLUMNS.values()) for name in names)
        is_terse = not self._is_prose(row) and all(name.count("_") < 2 for name in names)
        return len(names) > 1 and (is_known or is_terse)

    def _is_sentence(self, row: Row) -> bool:
        """Whether a row is a sentence, such as "Make a table with the columns name, id, text"."""
        return self._is_prose(row) and any(len(cell.split()) > 2 for cell in row.cells)

    def _is_prose(self, row: Row) -> bool:
        """Whether the row's line has a space after a delimiter, as prose has after a comma."""
        line = self._text.split("\n", row.line)[row.line - 1]
        return f"{row.delimiter} " in line

    def _rows_below(self, header: Row) -> Iterator[Row]:
        if self._top_rows[header.delimiter][0] != header:
            _log.info(
                "%s is the header, so what is above it is left out", self._location(header.line)
            )
        delimiter, width = header.delimiter, len(header.cells)
        if width == 1 and not self._declared:
            # Only cells that hold the delimiter are quoted, and one column does not show which.
            delimiter = _NO_DELIMITER
            for top in self._top_rows.values():
                rest = [row for row in top if row.line > header.line]
                widths = {len(row.filled) for row in rest}
                if len(rest) > 1 and min(widths) == max(widths) > 1 and not self._is_prose(rest[0]):
                    raise self._no_column_error(rest[0])
        for row in self._rows(delimiter):
            if row.line <= header.line or (width > 1 and row.cells == header.cells):
                continue
            if delimiter == "|" and all(map(_RULE.fullmatch, row.filled)):
                continue
            if any(row.cells[width:]):
                raise InputError(
                    f"{self._location(row.line)}: the row has {len(row.cells)} cells and the "
                    f"header {width}; put quotes around a cell that holds {delimiter!r}"
                )
            yield row

    def _columns(self, header: Row) -> dict[str, int]:
        columns, names = {}, header.names
        for field in header.fields:
            known = (field,) if field in names else _COLUMNS[field]
            indices = [at for at, name in enumerate(names) if name in known]
            if len(indices) > 1:
                raise InputError(
                    f"{self._location(header.line)}: the {field} could be in any of the columns "
                    f'{listed([header.cells[at] for at in indices])}; name just one "{field}"'
                )
            columns[field] = indices[0]
        if others := [c for at, c in enumerate(header.cells) if c and at not in columns.values()]:
            used = listed([header.cells[columns["prompt"]]])
            _log.info("%s: the prompts are in %s; not read: %s", self._name, used, listed(others))
        return columns

    def _without_header(self) -> tuple[Iterable[Row], dict[str, int]]:
        """Returns the rows and the prompt's column. Only a single column may lack a header."""
        top = max(self._top_rows.values(), key=_split_fraction)
        if not top:
            return [], {}
        split = self._declared or _split_fraction(top) >= 0.5
        rows = list(self._rows(top[0].delimiter if split else _NO_DELIMITER))
        used = {at for row in rows for at, cell in enumerate(row.cells) if cell}
        if len(used) > 1:
            raise self._no_column_error(max(top, key=lambda row: len(row.filled)))
        if rows:
            first = listed(rows[0].filled)
            _log.warning('%s has no header "prompt", so %s is a prompt too', self._name, first)
        return rows, {"prompt": min(used, default=0)}

    def _no_column_error(self, row: Row) -> InputError:
        return InputError(
            f"{self._location(row.line)}: none of the columns {listed(row.filled)} is known to "
            'hold the prompts; name one "prompt", or for one prompt a line name the file .txt'
        )

    def _location(self, line: int) -> str:
        return f"{self._name}, line {line}"


def _possible_headers(top: Sequence[Row]) -> Iterator[Row]:
    widest = 0  # the most filled cells in the unbroken run of rows right above
    header: Row | None = None
    for above, row in zip([None, *top], top, strict=False):
        widest = max(widest, len(above.filled)) if above and above.line == row.line - 1 else 0
        # A lone column name under a row as wide is a value, such as the category "question".
        # So is a column name further down a single column.
        in_body = 1 < len(row.filled) <= widest or (
            len(row.filled) == 1 and header not in (None, above)
        )
        if "prompt" in row.fields and (len(row.fields) > 1 or not in_body):
            yield (header := row)


def _split_fraction(rows: Sequence[Row]) -> float:
    return sum(len(row.cells) > 1 for row in rows) / max(len(rows), 1)


def listed(cells: Sequence[str]) -> str:
    more = (
        f" and {len(cells) - _MAX_COLUMNS_LISTED} more" if len(cells) > _MAX_COLUMNS_LISTED else ""
    )
    return ", ".join(map(reprlib.repr, cells[:_MAX_COLUMNS_LISTED])) + more
