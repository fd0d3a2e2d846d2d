"""Prompt files: Spec-Bench's JSON Lines, chat messages, a table, or one prompt a line."""

import itertools
import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from forerun.chat.content_parts import joined_parts
from forerun.chat.messages import Message, checked_messages
from forerun.chat.processor import ChatProcessor
from forerun.engine.request import Request
from forerun.errors import InputError
from forerun.prompt_files.prompt_tables import Table
from forerun.sampling.params import SamplingParams
from forerun.utils.checks import check_text, is_integer, refuse, replace_lone_surrogates
from forerun.utils.files import parse_json, read_text

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_FENCE = re.compile(r"```\w* *(?=\n)")
_DEFAULT_CATEGORY = "prompts"
_MESSAGE_FIELDS = ("role", "content", "tool_calls", "tool_call_id")
# The accepted names of each field of an entry. The first name that is present is read.
_FIELDS = (
    ("prompt", "turns", "messages"),
    ("system", "system_prompt"),
    ("id", "question_id"),
    ("category",),
)
_MAX_FIELDS_LISTED = 20  # in the warning about fields that are not read

_log = logging.getLogger("forerun")


class RecordedAnswer(NamedTuple):
    """The answer that `generate --output` has recorded beside a prompt."""

    model_fingerprint: str
    prompt_tokens: int
    token_ids: Sequence[int]


@dataclass(frozen=True)
class PromptEntry:
    """One prompt of a file."""

    prompt: str | Sequence[Message]
    category: str
    location: str  # for error messages, such as "prompts.txt, line 3"
    id: str | float | None = None
    answer: RecordedAnswer | None = None
    columns: Mapping[str, Any] | None = None  # the row from which a template made the prompt

    @property
    def messages(self) -> Sequence[Message]:
        prompt = self.prompt
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    def with_system(self, system: str) -> "PromptEntry":
        """Returns the entry with this system prompt, unless its conversation already has one."""
        if self.messages[0]["role"] == "system":
            return self
        return replace(self, prompt=[{"role": "system", "content": system}, *self.messages])

    def request(self, chat: ChatProcessor, params: SamplingParams, raw: bool = False) -> Request:
        try:
            return chat.request(self.prompt, params, raw)
        except InputError as error:
            raise InputError(f"{self.location}: {error}") from None


def read_rows(path: Path, wanted: Collection[str]) -> tuple[list[tuple[Any, str]], str]:
    """The records of a JSON file or a table, each with its location, and the table's delimiter."""
    text = _text_of(path)
    if _is_json(path, text):
        return list(_json_records(text, str(path))), ","
    table = Table(text, str(path))
    return list(table.named_rows(wanted)), table.delimiter


def _is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in _JSON_SUFFIXES or bool(_LOOKS_LIKE_JSON.match(text))


def _text_of(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in _WORKBOOK_SUFFIXES:
        raise InputError(f"{path} is a workbook, not text; save its sheet as CSV in UTF-8")
    text = read_text(path)
    return _unfenced(text) if suffix in (*_JSON_SUFFIXES, *_TABLE_SUFFIXES) else text


def read_prompts(path: Path) -> list[PromptEntry]:
    text, suffix = _text_of(path), path.suffix.lower()
    records: Iterable[tuple[Any, str]]
    if _is_json(path, text):
        records = _json_records(text, str(path))
    elif (table := Table(text, str(path))).is_unmistakable or suffix in _TABLE_SUFFIXES:
        records = table.records()
    else:
        records = ((line.strip(), f"{path}, line {number}") for number, line in _lines(text))
    entries, unread = [], set[str]()
    for record, location in records:
        if isinstance(record, dict):
            record, left_out = _fields(record)
            unread |= left_out
        entries.append(_entry(record, location))
    if unread:
        listed = (f'"{name[:40]}"' for name in sorted(unread)[:_MAX_FIELDS_LISTED])
        names = ", ".join(listed).replace('"messages"', '"messages" beside a prompt')
        _log.warning(
            "%s: not read: %s", path, names + " and more" * (len(unread) > _MAX_FIELDS_LISTED)
        )
    if not entries:
        raise InputError(f"{path} holds no prompts; write one on each line")
    return entries


def interleave_categories(entries: Sequence[PromptEntry]) -> list[PromptEntry]:
    """Interleaves the categories, so that any prefix of the list is a fair sample."""
    groups: dict[str, list[PromptEntry]] = defaultdict(list)
    for entry in entries:
        groups[entry.category].append(entry)
    return [entry for turn in itertools.zip_longest(*groups.values()) for entry in turn if entry]


def _unfenced(text: str) -> str:
    """Strips a Markdown fence, which text copied from a chat may have. Lines keep their numbers."""
    if (fence := _FENCE.match(text)) and text.rstrip().endswith("\n```"):
        return text[fence.end() :].rstrip().removesuffix("```")
    return text


def _lines(text: str) -> list[tuple[int, str]]:
    # Not splitlines, which also splits at characters that a JSON string may hold. Files that were
    # joined together have a byte order mark at the start of each.
    lines = (line.lstrip("\ufeff") for line in text.split("\n"))
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def _json_records(text: str, name: str) -> Iterator[tuple[Any, str]]:
    """Yields each record and its location, from JSON Lines or one multi-line JSON document."""
    lines = _lines(text)
    if len(lines) > 1 and not _starts_a_document(lines[0][1]):
        for number, line in lines:
            yield parse_json(line, name, number), f"{name}, line {number}"
    elif lines:
        document = parse_json(text, name)
        if isinstance(document, list) and not _is_conversation(document):
            yield from ((record, f"{name}, item {n}") for n, record in enumerate(document, 1))
        else:
            yield document, f"{name}, line {lines[0][0]}"


def _starts_a_document(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return line.rstrip().endswith(("[", "{", ","))
    return False


def _is_conversation(record: Any) -> bool:
    return isinstance(record, list) and any(
        isinstance(m, dict) and "role" in _lowercase_keys(m) for m in record
    )


def _entry(record: Any, location: str) -> PromptEntry:
    try:
        fields = record if isinstance(record, dict) else {}
        category = _cleaned(fields.get("category"))
        id = _cleaned(fields.get("id", fields.get("question_id")))
        category = (
            _DEFAULT_CATEGORY if category in (None, "") else replace_lone_surrogates(str(category))
        )
        id = id if isinstance(id, str | int | float) else None
        entry = PromptEntry(_prompt(record), category, location, id, _recorded_answer(record))
        system = _cleaned(fields.get("system", fields.get("system_prompt")))
        return entry.with_system(_system_text(system)) if system else entry
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def _recorded_answer(record: Any) -> RecordedAnswer | None:
    match record:
        case {
            "model_fingerprint": str(model),
            "stats": {"prompt_tokens": int(length)},
            "token_ids": list(ids),
        } if all(map(is_integer, ids)):
            return RecordedAnswer(model, length, ids)
    return None


def _lowercase_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Lowercases a record's keys. If two collide, the key that was already in lower case wins."""
    pairs = sorted(record.items(), key=lambda pair: pair[0] == pair[0].lower())
    return {key.strip().lower(): value for key, value in pairs}


def _fields(record: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Returns a record with lowercased keys, and the keys whose values will not be read."""
    fields = _lowercase_keys(record)
    if "model_fingerprint" in fields or "fingerprint" in fields:  # a line from `generate --output`
        return fields, set()
    read = {next((name for name in names if name in fields), "") for names in _FIELDS}
    if not fields.get("turns") and "prompt" not in fields:
        read.add("messages")
    given = ((key, key.strip().lower(), value) for key, value in record.items())
    return fields, {
        key
        for key, name, value in given
        if _cleaned(value) not in (None, "", [], {}) and (name not in read or fields[name] != value)
    }


def _system_text(system: Any) -> str:
    try:
        return replace_lone_surrogates(joined_parts(system))
    except InputError:
        raise refuse("system", "text or a list of text parts", system) from None


def _cleaned(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None  # a data frame's empty cell, which JSON proper cannot hold
    return replace_lone_surrogates(value) if isinstance(value, str) else value


def _prompt(record: Any) -> str | Sequence[Message]:
    match record:
        case {"prompt": messages} if _is_conversation(messages):
            return _without_final_answer(messages)
        case str() | {"prompt": _} | {"turns": [_, *_]}:
            if isinstance(record, dict):
                record = record["prompt"] if "prompt" in record else record["turns"][0]
            record = _cleaned(record)
            if not check_text("the prompt", record).strip():
                raise InputError("the prompt is empty")
            if "\0" in record:
                raise InputError("the prompt holds a NUL character; take it out")
            return str(record)
        case {"messages": messages}:
            return _without_final_answer(messages)
        case list() if _is_conversation(record):
            return _without_final_answer(record)
    raise refuse("an entry", 'an object with "prompt", "messages" or a list of "turns"', record)


def _without_final_answer(messages: Any) -> Sequence[Message]:
    """Checks a data set's conversation, and drops its final answer: the model is to write that."""
    if isinstance(messages, list) and all(isinstance(message, dict) for message in messages):
        lowered = map(_lowercase_keys, messages)
        messages = [{k: _cleaned(m[k]) for k in _MESSAGE_FIELDS if k in m} for m in lowered]
    kept: list[Message] = [
        {**message, "role": message["role"].strip().lower()}
        for message in checked_messages(messages)
    ]
    while len(kept) > 1 and kept[-1]["role"] == "assistant":
        kept.pop()
    return kept
