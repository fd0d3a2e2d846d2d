"""Maps a reasoning effort to the variable and the levels that a template has."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

EFFORT = "reasoning_effort"
LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_LEVELS = ("low", "medium", "high")


class Efforts(NamedTuple):
    """The effort levels that one template knows. With no levels, the template ignores effort."""

    levels: tuple[str, ...] = ()
    variable: str | None = None  # if None, each level is a flag, such as Nemotron's low_effort

    def variables(self, wanted: object) -> dict[str, Any]:
        """Returns the template variables for the nearest known level, the higher in a tie.

        A value that is not in `LEVELS` gives none, and so reaches the template unchanged.
        """
        if wanted not in LEVELS or not self.levels:
            return {}
        level = min(
            reversed(self.levels), key=lambda known: abs(LEVELS.index(known) - LEVELS.index(wanted))
        )
        return {self.variable: level} if self.variable else {f"{level}_effort": True}


def probed_efforts(source: str, names: Collection[str], render: Callable[..., str]) -> Efforts:
    """Finds a template's effort levels by rendering it with each.

    `names` are the template's variables. `render` takes variables, and returns "" if they are
    refused.
    """
    for variable in (EFFORT, "reasoning_strength"):
        if variable in names:
            accepted = tuple(level for level in LEVELS if render(**{variable: level}))
            if len(accepted) == len(LEVELS):  # no level is refused, so go by those in the source
                spelt = tuple(level for level in LEVELS if f"'{level}'" in source.replace('"', "'"))
                accepted = spelt if len(spelt) > 1 else _USUAL_LEVELS
            return Efforts(accepted, variable)
    flags = tuple(level for level in ("low", "medium") if f"{level}_effort" in names)
    return Efforts((*flags, "high") if flags else ())
