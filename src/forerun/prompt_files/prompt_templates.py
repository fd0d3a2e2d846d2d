"""Makes a prompt of each row of a file, from a template such as "Classify: {review}"."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun.errors import InputError
from forerun.prompt_files.prompt_entries import PromptEntry, read_rows
from forerun.prompt_files.prompt_tables import listed
from forerun.utils.checks import replace_lone_surrogates

_BRACES = re.compile(r"\{(\{[\w .-]+\})\}|\{([^{}]+)\}")
# Other text in braces, such as JSON, is left as it is unless a column has that very name.
_MEANT_AS_COLUMN = re.compile(r"\w[\w .-]*")


def filled_prompts(template: str, path: Path) -> tuple[list[PromptEntry], str]:
    """Returns an entry for each row, and the delimiter of the file's cells."""
    names = [name.strip() for _, name in _BRACES.findall(template) if name]
    rows, delimiter = read_rows(path, names)
    if not rows:
        raise InputError(f"{path} has no rows below its header")
    entries = []
    for row, location in rows:
        if not isinstance(row, dict):
            raise InputError(f"{location}: a row must be an object, whose fields fill the prompt")
        prompt = replace_lone_surrogates(_filled(template, row, location))
        entries.append(PromptEntry(prompt, "prompts", location, columns=row))
    return entries, delimiter


def as_text(value: Any) -> str:
    if value is None or value != value:  # a data frame's empty cell is NaN
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _filled(template: str, row: Mapping[str, Any], location: str) -> str:
    cells, used = {name.casefold(): value for name, value in row.items()} | dict(row), []

    def fill(found: re.Match[str]) -> str:
        if found[1]:
            return found[1]
        name = found[2].strip()
        if (column := name if name in cells else name.casefold()) in cells:
            used.append(column)
            return as_text(cells[column])
        if _MEANT_AS_COLUMN.fullmatch(name):
            raise InputError(
                f"{location}: there is no column {name!r}, only {listed(list(row))}; "
                f"for braces in the prompt, write {{{found[0]}}}"
            )
        return found[0]

    prompt = _BRACES.sub(fill, template)
    if not used:
        raise InputError(
            f"with --input, the prompt must name a column in braces, one of {listed(list(row))}"
        )
    return prompt
