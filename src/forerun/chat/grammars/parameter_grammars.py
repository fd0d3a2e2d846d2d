"""The grammar of a call's arguments in a notation other than JSON."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from forerun.chat.grammars.json_schemas import DEFINITIONS
from forerun.chat.tools.notations import GEMMA_QUOTE, gemma_value
from forerun.chat.tools.parameter_schemas import branches, detached, literals

# Keywords that cannot be enforced on a string that is not written as JSON.
_STRING_KEYWORDS = {"pattern", "format", "minLength", "maxLength"}
# Gemma's notation gets rules of its own for these keywords, within these limits. The rest is JSON.
_ARRAY_KEYWORDS = {"type", "items"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_MAX_DEPTH = 6  # levels of nesting
_MAX_RULES = 20_000  # for the values of one tool
_XML_END = "\n</parameter>\n"


class LarkHelpers(NamedTuple):
    """The `GrammarWriter` functions that a `ParameterGrammar` builds its rules with."""

    rule: Callable[[str], str]  # defines a rule, and returns its name
    json: Callable[[Mapping[str, Any]], str]  # a value in JSON
    marker: Callable[[str], str]
    up_to: Callable[[str], str]  # any text, and then a marker


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _is_free_text(schema: Mapping[str, Any]) -> bool:
    return schema.get("type", "string") == "string" and not schema.keys() & {"enum", "const"}


class ParameterGrammar:
    """Writes the grammar of one tool's arguments. `relaxed` collects the keywords not enforced."""

    def __init__(self, notation: str, root: Mapping[str, Any], lark: LarkHelpers) -> None:
        self.relaxed: set[str] = set()
        self._notation, self._root, self._lark = notation, root, lark
        self._separator = {"xml": "", "gemma": '","', "python": '", "'}[notation]
        self._value_count = 0

    def write(self) -> str:
        self.relaxed |= self._root.keys() - _OBJECT_KEYWORDS - {*DEFINITIONS, "$schema"}
        return self._pairs(self._root, 0)

    def _pairs(self, schema: Mapping[str, Any], depth: int) -> str:
        """Returns the rule for an object's key-value pairs.

        Declared properties come in order, and optional ones may be missing. Any others follow.
        """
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
        # `first` matches the remaining pairs if none came before, and `rest` if one did.
        first = rest = '""'
        if (others := schema.get("additionalProperties", True)) is not False:
            other = rule(self._pair("/[A-Za-z_][A-Za-z0-9_]{0,63}/", others, depth))
            rest = rule(f"({separator} {other})*")
            first = rule(f"({other} {rest})?")
        needed = set(required)
        for name in reversed(names):
            pair = rule(self._pair(_literal(name), declared[name], depth))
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
        end, options = _literal(_XML_END), branches(schema, self._root)
        if options is None:
            return f"{self._json(schema)} {end}"
        free = [option for option in options if _is_free_text(option)]
        if free:  # a free string matches any text, so it covers the other options
            self.relaxed.update(
                key for option in free for key in option.keys() & {*_STRING_KEYWORDS, "allOf"}
            )
            return self._lark.up_to(_XML_END)
        forms = [self._json(option) for option in options if literals(option) is None]
        listed = (value for option in options for value in literals(option) or ())
        forms += [_literal(item if isinstance(item, str) else json.dumps(item)) for item in listed]
        return f"({' | '.join(forms)}) {end}"

    def _gemma(self, schema: Mapping[str, Any], depth: int) -> str:
        self._value_count += 1
        options = branches(schema, self._root)
        if options is None or depth > _MAX_DEPTH or self._value_count > _MAX_RULES:
            return self._json(schema)
        return self._lark.rule(" | ".join(self._gemma_branch(option, depth) for option in options))

    def _gemma_branch(self, schema: Mapping[str, Any], depth: int) -> str:
        lark, kind = self._lark, schema.get("type")
        quote = lark.marker(GEMMA_QUOTE)
        if (listed := literals(schema)) is not None:
            spellings = (gemma_value(value).split(GEMMA_QUOTE) for value in listed)
            return " | ".join(f" {quote} ".join(map(_literal, parts)) for parts in spellings)
        if (
            kind == "string"
            and _is_free_text(schema)
            and not schema.keys() & {*_STRING_KEYWORDS, "allOf"}
        ):
            return f"{quote} {lark.up_to(GEMMA_QUOTE)}"
        if not schema:
            return f"{quote} {lark.up_to(GEMMA_QUOTE)} | {self._json(schema)}"
        if (
            kind == "array"
            and schema.keys() <= _ARRAY_KEYWORDS
            and isinstance(schema.get("items"), dict)
        ):
            item = self._gemma(schema["items"], depth + 1)
            return f'"[" ({item} ("," {item})*)? "]"'
        if kind == "object" and schema.keys() <= _OBJECT_KEYWORDS:
            closed = {"additionalProperties": not schema.get("properties"), **schema}
            return f'"{{" {self._pairs(closed, depth + 1)} "}}"'
        return self._json(schema)
