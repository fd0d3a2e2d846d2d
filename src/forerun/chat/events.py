"""What an answer is made of, in terms that belong to no API."""

from dataclasses import dataclass
from typing import TypeAlias

from forerun.engine.results import FinishReason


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
    reason: FinishReason


Event: TypeAlias = TextDelta | ReasoningDelta | ToolCall | End
