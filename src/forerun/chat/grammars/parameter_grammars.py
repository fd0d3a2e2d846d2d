"""The grammar of a call's arguments in a notation other than JSON."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from forerun.chat.grammars.json_schemas import DEFINITIONS
from forerun.chat.tools.notations import GEMMA_QUOTE, gemma_value
from forerun.chat.tools.parameter_schemas import branches, detached, literals

# What the form of a bare text cannot hold it to.
_OF_TEXTS = {"pattern", "format", "minLength", "maxLength"}
# Gemma's notation is written out for these keywords and so deep. JSON stands in for the rest.
_OF_ARRAYS, _OF_OBJECTS = (
    {"type", "items"},
    {"type", "properties", "required", "additionalProperties"},
)
_DEEPEST, _MOST_RULES = 6, 20_000
_XML_END = "\n</parameter>\n"


class Lark(NamedTuple):
    """What the writer of the whole grammar lends."""

    rule: Callable[[str], str]  # gives a rule a name
    json: Callable[[Mapping[str, Any]], str]  # a value in JSON
    marker: Callable[[str], str]
    up_to: Callable[[str], str]  # any text, and then a marker


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _is_free_text(schema: Mapping[str, Any]) -> bool:
    return schema.get("type", "string") == "string" and not schema.keys() & {"enum", "const"}


class ParameterGrammar:
    """For one tool. `relaxed` gathers the keywords of its schema that are left out."""

    def __init__(self, notation: str, root: Mapping[str, Any], lark: Lark) -> None:
        self.relaxed: set[str] = set()
        self._notation, self._root, self._lark = notation, root, lark
        self._separator = {"xml": "", "gemma": '","', "python": '", "'}[notation]
        self._values = 0

    def write(self) -> str:
        self.relaxed |= self._root.keys() - _OF_OBJECTS - {*DEFINITIONS, "$schema"}
        return self._pairs(self._root, 0)

    def _pairs(self, schema: Mapping[str, Any], depth: int) -> str:
        """The declared ones in order, of which the optional may be missing, and then any others."""
        rule, separator = self._lark.rule, self._separator
        properties, required = schema.get("properties"), schema.get("required")
        required = (
            [name for name in required if isinstance(name, str)]
            if isinstance(required, list)
            else []
        )
        declared = dict(properties) if isinstance(properties, dict) else {}
        declared |= {name: {} for name in required if name not in declared}
        names = sorted(declared) if self._notation == "gemma" else list(declared)
        # `first` is what may come when nothing has yet, and `rest` what may come after something.
        first = rest = '""'
        if (others := schema.get("additionalProperties", True)) is not False:
            other = rule(self._pair("/[A-Za-z_][A-Za-z0-9_]{0,63}/", others, depth))
            rest = rule(f"({separator} {other})*")
            first = rule(f"({other} {rest})?")
        needed = set(required)
        for name in reversed(names):
            pair = rule(self._pair(_text(name), declared[name], depth))
            first = rule(f"{pair} {rest}" + ("" if name in needed else f" | {first}"))
            rest = rule(f"({separator} {pair}){'' if name in needed else '?'} {rest}")
        return first

    def _pair(self, key: str, schema: Any, depth: int) -> str:
        schema = schema if isinstance(schema, dict) else {}
        if self._notation == "python":
            return f'{key} "=" {self._json(schema)}'
        if self._notation == "gemma":
            return f'{key} ":" {self._gemma(schema, depth)}'
        return f'"<parameter=" {key} ">\\n" {self._xml(schema)}'

    def _json(self, schema: Mapping[str, Any]) -> str:
        return self._lark.rule(self._lark.json(detached(schema, self._root)))

    def _xml(self, schema: Mapping[str, Any]) -> str:
        end, options = _text(_XML_END), branches(schema, self._root)
        if options is None:
            return f"{self._json(schema)} {end}"
        free = [one for one in options if _is_free_text(one)]
        if free:  # any text is one of these, whatever else it spells
            self.relaxed.update(key for one in free for key in one.keys() & {*_OF_TEXTS, "allOf"})
            return self._lark.up_to(_XML_END)
        forms = [self._json(one) for one in options if literals(one) is None]
        listed = (value for one in options for value in literals(one) or ())
        forms += [_text(one if isinstance(one, str) else json.dumps(one)) for one in listed]
        return f"({' | '.join(forms)}) {end}"

    def _gemma(self, schema: Mapping[str, Any], depth: int) -> str:
        self._values += 1
        options = branches(schema, self._root)
        if options is None or depth > _DEEPEST or self._values > _MOST_RULES:
            return self._json(schema)
        return self._lark.rule(" | ".join(self._gemma_branch(one, depth) for one in options))

    def _gemma_branch(self, schema: Mapping[str, Any], depth: int) -> str:
        lark, kind = self._lark, schema.get("type")
        quote = lark.marker(GEMMA_QUOTE)
        if (listed := literals(schema)) is not None:
            spellings = (gemma_value(value).split(GEMMA_QUOTE) for value in listed)
            return " | ".join(f" {quote} ".join(map(_text, parts)) for parts in spellings)
        if kind == "string" and _is_free_text(schema) and not schema.keys() & {*_OF_TEXTS, "allOf"}:
            return f"{quote} {lark.up_to(GEMMA_QUOTE)}"
        if not schema:
            return f"{quote} {lark.up_to(GEMMA_QUOTE)} | {self._json(schema)}"
        if (
            kind == "array"
            and schema.keys() <= _OF_ARRAYS
            and isinstance(schema.get("items"), dict)
        ):
            item = self._gemma(schema["items"], depth + 1)
            return f'"[" ({item} ("," {item})*)? "]"'
        if kind == "object" and schema.keys() <= _OF_OBJECTS:
            closed = {"additionalProperties": not schema.get("properties"), **schema}
            return f'"{{" {self._pairs(closed, depth + 1)} "}}"'
        return self._json(schema)
