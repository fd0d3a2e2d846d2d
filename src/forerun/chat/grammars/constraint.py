"""The form that an answer must have."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Constraint:
    """At most one of the first four is given. It binds the answer, unless that calls a tool."""

    schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None  # GBNF or Lark
    strict: bool = False  # a schema that cannot be enforced in full is refused, not relaxed
    must_call: bool = False
    several_calls: bool = True
    strict_tools: Collection[str] = ()  # their arguments are enforced even if a call is optional
    withheld_tools: Collection[str] = ()  # the client has them, but does not allow them now

    @property
    def binds_text(self) -> bool:
        return any(one is not None for one in (self.schema, self.regex, self.choices, self.grammar))
