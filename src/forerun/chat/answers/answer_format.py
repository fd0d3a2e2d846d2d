"""The markers with which one answer is written."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from forerun.chat.answers import reasoning
from forerun.chat.tools.call_syntax import TAGGED, CallSyntax
from forerun.text.channels import Channels


@dataclass(frozen=True)
class AnswerFormat:
    """How one answer is to be written."""

    syntax: CallSyntax = TAGGED
    several_calls: bool = False
    thinking: reasoning.Thinking = "no"
    # Markers that are tokens of their own, which no text in a grammar can stand for.
    marker_ids: Mapping[str, int] = field(default_factory=dict)
    channels: Channels | None = None
    previews: bool = False  # a long call's arguments are shown while they are written
