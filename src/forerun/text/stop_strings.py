"""Ends a text that is still arriving at a stop string."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from forerun.text.markers import possible_start


class Thought(NamedTuple):
    """The reasoning with which an answer may open."""

    opener: str
    closer: str
    begun: bool  # by the prompt


class StopStrings:
    """Holds text back while it may be the start of a stop string.

    Within a thought, and the white space after it, only strings that hold its closer count.
    """

    def __init__(
        self, stops: Sequence[str], thought: Thought | None = None, keeps_stop: bool = False
    ) -> None:
        self.stops = stops
        self.found: str | None = None
        self._thought, self._keeps_stop = thought, keeps_stop
        self._closing = [stop for stop in stops if thought and thought.closer in stop]
        self._part: Literal["opening", "thought", "gap", "answer"] = (
            "answer" if thought is None else "thought" if thought.begun else "opening"
        )
        self._held = ""
        self._shown: list[bool] = []  # for each character that is held
        self._part_start = 0  # in what is held

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def watches(self, spelling: str) -> bool:
        """Whether it has to hear of this control token, though the text leaves it out."""
        markers = self._thought[:2] if self._thought else ()
        return spelling in markers or any(spelling in stop for stop in self.stops)

    def push(self, text: str, shown: bool = True, armed: bool = True, last: bool = False) -> str:
        """The text that has become safe to show. Unless it is `armed`, nothing stops it."""
        self._held += text
        self._shown += [shown] * len(text)
        if self._thought and self._part != "answer":
            self._follow(self._thought, last)
        if self._part == "opening":
            return ""
        held, start = self._held, self._part_start
        searches = [(self._closing, 0), (self.stops if self._part == "answer" else (), start)]
        searches *= armed
        found = [(held.find(stop, at), len(stop)) for stops, at in searches for stop in stops]
        if first := min((pair for pair in found if pair[0] >= 0), default=None):
            self.found = held[first[0] : first[0] + first[1]]
            return self._release(first[0] + first[1] * self._keeps_stop)
        if self._thought and self._part == "thought":
            searches.append(([self._thought.closer], 0))
        doubts = (at + possible_start(held[at:], stops) for stops, at in searches if not last)
        return self._release(min(doubts, default=len(held)))

    def _follow(self, thought: Thought, last: bool) -> None:
        held = self._held
        if self._part == "opening":
            if held.lstrip().startswith(thought.opener):
                self._part = "thought"
            elif last or not thought.opener.startswith(held.lstrip()):
                self._part = "answer"
        if self._part == "thought" and (end := held.find(thought.closer)) >= 0:
            self._part, self._part_start = "gap", end + len(thought.closer)
        if self._part == "gap":
            self._part_start = len(held) - len(held[self._part_start :].lstrip())
            if self._part_start < len(held):
                self._part = "answer"

    def _release(self, length: int) -> str:
        text = "".join(itertools.compress(self._held[:length], self._shown))
        self._held, self._shown = self._held[length:], self._shown[length:]
        self._part_start = max(self._part_start - length, 0)
        return text
