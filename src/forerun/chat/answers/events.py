"""What an answer is made of, in terms that belong to no API."""

from dataclasses import dataclass, field
from typing import TypeAlias

from forerun.engine.results import FinishReason


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True)
class CallDelta:
    """More of the arguments of a long call, in a stream. Only a `ToolCall` makes the call whole."""

    name: str
    text: str
    is_first: bool


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON
    sent: int = field(default=0, compare=False)  # so many of its characters have come as deltas


@dataclass(frozen=True)
class End:
    reason: FinishReason


Event: TypeAlias = TextDelta | ReasoningDelta | CallDelta | ToolCall | End
