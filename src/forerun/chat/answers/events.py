"""The events that make up an answer, independent of any API's wire format."""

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
    """A streamed piece of a long call's arguments. Only a `ToolCall` completes the call."""

    name: str
    text: str
    is_first: bool


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON
    sent: int = field(default=0, compare=False)  # characters of `arguments` already sent as deltas


@dataclass(frozen=True)
class End:
    reason: FinishReason


Event: TypeAlias = TextDelta | ReasoningDelta | CallDelta | ToolCall | End
