"""Finds stop strings in a text that is still arriving."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from forerun.text.markers import partial_marker_start


class ReasoningMarkers(NamedTuple):
    """The markers around the reasoning with which an answer may begin."""

    opener: str
    closer: str
    begun: bool  # the prompt has already opened the reasoning


class StopStrings:
    """Ends a text at a stop string, holding back whatever may be the start of one.

    In the reasoning and the white space after it, only stop strings that contain its closer count.
    """

    def __init__(
        self,
        stops: Sequence[str],
        reasoning: ReasoningMarkers | None = None,
        keeps_stop: bool = False,
    ) -> None:
        self.stops = stops
        self.found: str | None = None
        self._reasoning, self._keeps_stop = reasoning, keeps_stop
        self._closer_stops = [stop for stop in stops if reasoning and reasoning.closer in stop]
        self._part: Literal["start", "reasoning", "gap", "answer"] = (
            "answer" if reasoning is None else "reasoning" if reasoning.begun else "start"
        )
        self._held = ""
        self._shown: list[bool] = []  # whether each held character belongs in the output
        self._part_start = 0  # an index into `_held`

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def watches(self, spelling: str) -> bool:
        """Whether a control token must be pushed, although the output leaves it out."""
        markers = self._reasoning[:2] if self._reasoning else ()
        return spelling in markers or any(spelling in stop for stop in self.stops)

    def push(self, text: str, shown: bool = True, may_stop: bool = True, last: bool = False) -> str:
        """Adds text, and returns what has become safe to show. Stops only if `may_stop`."""
        self._held += text
        self._shown += [shown] * len(text)
        if self._reasoning and self._part != "answer":
            self._advance_part(self._reasoning, last)
        if self._part == "start":
            return ""
        held, start = self._held, self._part_start
        searches = [(self._closer_stops, 0), (self.stops if self._part == "answer" else (), start)]
        searches *= may_stop
        found = [(held.find(stop, at), len(stop)) for stops, at in searches for stop in stops]
        if first := min((pair for pair in found if pair[0] >= 0), default=None):
            self.found = held[first[0] : first[0] + first[1]]
            return self._release(first[0] + first[1] * self._keeps_stop)
        if self._reasoning and self._part == "reasoning":
            searches.append(([self._reasoning.closer], 0))
        partial_starts = (
            at + partial_marker_start(held[at:], stops) for stops, at in searches if not last
        )
        return self._release(min(partial_starts, default=len(held)))

    def _advance_part(self, reasoning: ReasoningMarkers, last: bool) -> None:
        held = self._held
        if self._part == "start":
            if held.lstrip().startswith(reasoning.opener):
                self._part = "reasoning"
            elif last or not reasoning.opener.startswith(held.lstrip()):
                self._part = "answer"
        if self._part == "reasoning" and (end := held.find(reasoning.closer)) >= 0:
            self._part, self._part_start = "gap", end + len(reasoning.closer)
        if self._part == "gap":
            self._part_start = len(held) - len(held[self._part_start :].lstrip())
            if self._part_start < len(held):
                self._part = "answer"

    def _release(self, length: int) -> str:
        text = "".join(itertools.compress(self._held[:length], self._shown))
        self._held, self._shown = self._held[length:], self._shown[length:]
        self._part_start = max(self._part_start - length, 0)
        return text
