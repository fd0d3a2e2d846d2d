"""Writes the grammars of answers and of tool calls, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from forerun.chat.answers import reasoning
from forerun.chat.answers.answer_format import AnswerFormat
from forerun.chat.grammars.constraint import Constraint
from forerun.chat.grammars.json_schemas import fitted
from forerun.chat.grammars.parameter_grammars import LarkHelpers, ParameterGrammar
from forerun.chat.tools.call_prefixes import XML_FUNCTION_OPENER
from forerun.chat.tools.call_syntax import BARE, GEMMA, HARMONY, NAMED, PYTHON, TAGGED, XML, Tool
from forerun.errors import InputError
from forerun.text import channels
from forerun.utils.bugs import one_line
from forerun.utils.sizes import format_size

MAX_CALLS = 16  # tool calls in one answer
MAX_GRAMMAR_BYTES = 2 << 20  # without descriptions and other annotations

# Free white space would let a model pad for ever, and without line breaks it writes worse JSON.
_JSON_LAYOUT = {"whitespace_pattern": r"( |\n {0,24})"}
_ANY_TEXT = "/(?s:.+)/"
_AROUND_ARGUMENTS = {
    "xml": ("<function=NAME>\n", "</function>"),
    "gemma": ("call:NAME{", "}"),
    "python": ("NAME(", ")"),
}


class GrammarText(NamedTuple):
    """A grammar that is ready to compile."""

    text: str
    relaxed: Sequence[str]  # schema keywords that the grammar does not enforce


class GrammarWriter:
    """Writes one grammar, for an answer that keeps to a constraint or calls some tools.

    `controls` are the spellings of the control tokens.
    """

    def __init__(
        self, format: AnswerFormat, constraint: Constraint, controls: Collection[str]
    ) -> None:
        self._controls = controls
        self._format, self._constraint, self._syntax = format, constraint, format.syntax
        self._style = format.channels.style if format.channels else None
        own = format.channels.markers if format.channels else {}
        self._ids = {**format.marker_ids, **{marker: id for id, marker in own.items()}}
        self._rules: dict[str, str] = {}
        self._names: dict[str, str] = {}  # the name of each generated rule, by its text
        self._size = 0
        self._subgrammars: list[dict[str, str]] = []
        self._relaxed: set[str] = set()

    def write(self, tools: Sequence[Tool]) -> GrammarText:
        constraint, rules = self._constraint, self._rules
        free = not constraint.must_call and not constraint.constrains_text
        if not constraint.must_call:
            rules["value"] = self._free_text(bool(tools)) if free else self._value()
        if tools:
            rules["calls"] = self._calls(after_text=free)
        answers = " | ".join(
            self._answer() if name == "value" else name
            for name in ("value", "calls")
            if name in rules
        )
        rules["start"] = f"{self._reasoning()} ({answers})"
        if tools:
            rules["call"] = " | ".join(self._call(index, tool) for index, tool in enumerate(tools))
        for index, tool in enumerate(tools):
            rules[f"arguments{index}"] = self._arguments(tool["function"], free)
        lark = "\n".join(f"{name}: {rule}" for name, rule in rules.items())
        _check_size(len(text := self._joined(lark)))
        # llguidance would force the control token itself where a forced text spells one.
        if self._controls and re.search(
            "|".join(map(re.escape, self._controls)), text.replace("\\", "")
        ):
            text = self._joined(f'%llguidance {{"no_forcing": true}}\n{lark}')
        return GrammarText(text, sorted(self._relaxed))

    def _joined(self, lark: str) -> str:
        return json.dumps(
            {"grammars": [{"lark_grammar": lark}, *self._subgrammars]}, ensure_ascii=False
        )

    def _value(self) -> str:
        # llguidance is slow to import.
        from llguidance import regex_to_lark

        from forerun.chat.grammars.gbnf import as_lark

        constraint = self._constraint
        if constraint.schema is not None:
            return self._json(constraint.schema, constraint.strict)
        if constraint.regex is not None:
            return f"/{regex_to_lark(constraint.regex, 'd')}/"
        if constraint.choices is not None:
            return " | ".join(
                json.dumps(choice, ensure_ascii=False) for choice in constraint.choices
            )
        _check_size(len(constraint.grammar or ""))
        try:
            self._subgrammars.append(
                {"name": "own", "lark_grammar": as_lark(constraint.grammar or "")}
            )
        except Exception as error:  # its parser raises nothing narrower
            raise InputError(f"this is neither GBNF nor Lark ({one_line(error)})") from None
        return "@own"

    def _free_text(self, may_call: bool) -> str:
        """Returns the rule for unconstrained text.

        A call marker that is a control token never matches as text. Any other marker ends the text
        if `may_call`, and is otherwise forbidden.
        """
        if self._syntax.opener:
            markers = [*self._syntax.openers, *[XML_FUNCTION_OPENER] * (self._syntax == XML)]
            spelt = "|".join(re.escape(marker) for marker in markers if marker not in self._ids)
            if may_call or not spelt:
                return f"{_ANY_TEXT}?"
            self._rules["NO_CALL"] = f"{_ANY_TEXT} & ~/(?s:.*)({spelt})(?s:.*)/"
            return "NO_CALL?"
        # In a syntax without markers, an answer that starts like a call is a call.
        self._rules["NO_CALL"] = _ANY_TEXT + r' & ~/\s*\{\s*"name"(?s:.*)/'
        return "NO_CALL?"

    def _json(self, schema: Mapping[str, Any], strict: bool) -> str:
        schema, relaxed = fitted(schema, strict)
        self._relaxed |= relaxed
        options = {"x-guidance": _JSON_LAYOUT | {"lenient": not strict}}
        return f"%json {json.dumps(schema | options, ensure_ascii=False)}"

    def _arguments(self, function: Mapping[str, Any], free: bool) -> str:
        """Returns the rule for a tool's arguments: only those declared, unless it allows more."""
        strict = function["name"] in self._constraint.strict_tools
        schema: dict[str, Any] = {"type": "object"}
        if strict or not free:
            schema |= function.get("parameters") or {"properties": {}}
        if _declares_all(schema):
            schema.setdefault("additionalProperties", False)
        strict = strict and not free
        if self._syntax.is_json:
            return self._json(schema, strict)
        schema, relaxed = fitted(schema, strict)
        lark = LarkHelpers(
            self._rule, lambda part: self._json(part, strict), self._marker, self._up_to
        )
        grammar = ParameterGrammar(self._syntax.notation, schema, lark)
        text = grammar.write()
        if strict and grammar.relaxed:
            raise InputError(
                f"{min(grammar.relaxed)} cannot be enforced in the form in which this model writes "
                "calls; take it out, or leave out strict"
            )
        self._relaxed |= relaxed | grammar.relaxed
        return text

    def _rule(self, text: str, options: str = "") -> str:
        name = self._names.setdefault(text, f"part{len(self._names)}")
        self._rules[name + options] = text
        self._size += len(text)
        _check_size(self._size)  # rules may repeat a definition, and so grow quadratically
        return name

    def _marker(self, text: str) -> str:
        return f"<[{self._ids[text]}]>" if text in self._ids else json.dumps(text)

    def _up_to(self, marker: str) -> str:
        """Returns a rule for any text followed by the marker."""
        if marker in self._ids:
            return f"{_ANY_TEXT}? {self._marker(marker)}"
        return self._rule(f"/(?s:.*)/ {json.dumps(marker)}", "[lazy]")

    def _reasoning(self) -> str:
        if self._format.thinking in ("no", "closed"):
            return ""
        if self._style == "harmony":
            opener, rest = self._header("analysis"), self._end_of_message()
        elif self._style == "gemma":
            opener, rest = self._marker(channels.GEMMA_OPEN), self._up_to(channels.GEMMA_CLOSE)
        else:
            opener = self._marker(reasoning.OPEN)
            rest = self._up_to(reasoning.CLOSE) + r" /\n\n?/?"
        return rest if self._format.thinking == "does" else f"({opener} {rest})?"

    def _answer(self) -> str:
        has_header = self._format.channels and not self._format.channels.in_text
        return (
            f"{self._header('final')} value" if self._style == "harmony" and has_header else "value"
        )

    def _header(self, channel: str) -> str:
        """Returns the rule for a harmony message's header, with or without a content type."""
        kind = f'(" " {self._marker(channels.CONSTRAIN)}? "json")?'
        opener, closer = map(self._marker, (channels.CHANNEL, channels.MESSAGE))
        return f"{opener} {json.dumps(channel)} {kind} {closer}"

    def _end_of_message(self) -> str:
        return f'{self._up_to(channels.END)} {self._marker(channels.START)} "assistant"'

    def _calls(self, after_text: bool) -> str:
        syntax = self._syntax
        if syntax == BARE:  # Llama 3's templates accept only one call in a message
            return "call"
        if syntax == HARMONY:  # a call ends the answer
            preamble = f"({self._header('commentary')} {self._end_of_message()})? "
            return preamble * after_text + "call"

        def more(further: str) -> str:
            return f"({further}){{0,{MAX_CALLS - 1}}}" if self._format.parallel_calls else ""

        opener, closer = self._marker(syntax.opener), self._marker(syntax.closer)
        first = self._up_to(syntax.opener) if after_text else opener
        if after_text and syntax.misspelt_opener:
            first = f"({first} | {self._up_to(syntax.misspelt_opener)})"
        listed = " ".join([r'"[" "\n"? call', more(r"/,[ \n]?/ call"), r'"\n"? "]"'])
        if syntax == NAMED:
            return f"{first} call {more(f'{opener} call')}"
        if syntax == PYTHON:
            return f'{first} "[" call ' + more('", " call') + f' "]" {closer}'
        if syntax == GEMMA:
            return f"{first} call {closer} {more(f'{opener} call {closer}')}"
        closed_call = rf'"\n"? call "\n"? {closer}'
        if syntax == XML:
            return f"{first} {closed_call} " + more(rf'"\n" {opener} {closed_call}')
        if syntax != TAGGED:
            return f'{first} " "? {listed}'
        return (
            f"{first} ({listed} {closer} | {closed_call} "
            + more(rf'"\n" {opener} {closed_call}')
            + ")"
        )

    def _call(self, index: int, tool: Tool) -> str:
        name, syntax = json.dumps(tool["function"]["name"]), self._syntax
        if syntax == HARMONY:  # the recipient comes before the channel, or after it
            to = f" to=functions.{tool['function']['name']}"
            headers = (
                f"{json.dumps(to)} {self._header('commentary')} | {self._header(f'commentary{to}')}"
            )
            return f"({headers}) arguments{index}"
        if not syntax.is_json:
            before, after = _AROUND_ARGUMENTS[syntax.notation]
            before = json.dumps(before.replace("NAME", tool["function"]["name"]))
            return f"{before} arguments{index} {json.dumps(after)}"
        if syntax == NAMED:
            id = f"({self._marker(syntax.before_id)} /[a-zA-Z0-9]{{9}}/)?"
            return f"{name} {id} {self._marker(syntax.before_arguments)} arguments{index}"
        prefix = json.dumps(f'{{"name": {name}, "{syntax.arguments_key}": ')
        return f'{prefix} arguments{index} "}}"'


def _declares_all(schema: Mapping[str, Any]) -> bool:
    """Whether a schema names no property beyond its own `properties`."""
    names, required = schema.get("properties"), schema.get("required")
    if not isinstance(names, dict) or schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        return False
    return not isinstance(required, list) or all(str(name) in names for name in required)


def _check_size(size: int) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise InputError(
            f"the grammar takes {format_size(size)}, and the limit is "
            f"{format_size(MAX_GRAMMAR_BYTES)}; simplify it"
        )
