"""Tells a template how hard to think, by the variable and the levels that it has."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

EFFORT = "reasoning_effort"
LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_USUAL = ("low", "medium", "high")


class Efforts(NamedTuple):
    """The levels that one template knows. Without any, it reads no effort."""

    levels: tuple[str, ...] = ()
    variable: str | None = None  # or else a level is a flag, such as Nemotron's low_effort

    def variables(self, wanted: object) -> dict[str, Any]:
        """For the nearest level, and between two the higher. Other values pass as they are."""
        if wanted not in LEVELS or not self.levels:
            return {}
        level = min(
            reversed(self.levels), key=lambda one: abs(LEVELS.index(one) - LEVELS.index(wanted))
        )
        return {self.variable: level} if self.variable else {f"{level}_effort": True}


def probed_efforts(source: str, names: Collection[str], render: Callable[..., str]) -> Efforts:
    """`names` are the template's variables. `render` takes some, and gives nothing if refused."""
    for variable in (EFFORT, "reasoning_strength"):
        if variable in names:
            taken = tuple(level for level in LEVELS if render(**{variable: level}))
            if len(taken) == len(LEVELS):  # it refuses nothing, so go by what it spells
                spelt = tuple(one for one in LEVELS if f"'{one}'" in source.replace('"', "'"))
                taken = spelt if len(spelt) > 1 else _USUAL
            return Efforts(taken, variable)
    flags = tuple(level for level in ("low", "medium") if f"{level}_effort" in names)
    return Efforts((*flags, "high") if flags else ())
