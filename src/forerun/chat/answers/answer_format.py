"""The markers with which one answer is written."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from forerun.chat.answers import reasoning
from forerun.chat.tools.call_syntax import TAGGED, CallSyntax
from forerun.text.channels import Channels


@dataclass(frozen=True)
class AnswerFormat:
    """How one answer marks its reasoning and its tool calls, for the parser and the grammar."""

    syntax: CallSyntax = TAGGED
    parallel_calls: bool = False
    thinking: reasoning.Thinking = "no"
    # Markers that are special tokens. A grammar must name these by id, since no text matches them.
    marker_ids: Mapping[str, int] = field(default_factory=dict)
    channels: Channels | None = None
    previews: bool = False  # stream a long call's arguments while the model writes them
