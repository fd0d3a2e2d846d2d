"""What an answer is made of, in terms that belong to no API."""

from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class End:
    reason: Literal["stop", "length", "tool_calls"]


Event: TypeAlias = TextDelta | ReasoningDelta | ToolCall | End
