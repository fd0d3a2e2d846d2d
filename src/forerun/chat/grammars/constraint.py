"""The form that an answer must have."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Constraint:
    """The form that an answer's text must have, and the rules for its tool calls.

    At most one of `schema`, `regex`, `choices` and `grammar` is given. An answer that calls a tool
    is exempt from it.
    """

    schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None  # GBNF or Lark
    strict: bool = False  # a schema that cannot be enforced in full is refused, not relaxed
    must_call: bool = False
    parallel_calls: bool = True
    strict_tools: Collection[str] = ()  # whose arguments are enforced even if a call is optional
    withheld_tools: Collection[str] = ()  # in the prompt, but ruled out by `tool_choice`

    @property
    def constrains_text(self) -> bool:
        return any(
            form is not None for form in (self.schema, self.regex, self.choices, self.grammar)
        )
