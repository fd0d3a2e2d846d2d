"""Rotary position embeddings, with their ways of stretching to a longer context."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import Unsupported
from forerun.utils.checks import check_number, refuse

_Frequencies = NDArray[np.float64]


@dataclass(frozen=True)
class Rope:
    """One layer's rotation frequencies. The default turns nothing.

    `long` takes over in a context of `long_from` or more.
    """

    frequencies: tuple[float, ...] = ()
    magnitude: float = 1.0
    long: tuple[float, ...] = ()
    long_from: int = 0
    # Ministral 3 scales a query by 1 + growth * ln(1 + position // period).
    query_growth: float = 0
    query_period: int = 1

    def usual_context(self, longest: int) -> int:
        """The longest in which short texts turn as they did in training."""
        changes = self.long and self.long != self.frequencies
        return min(self.long_from - 1, longest) if changes else longest

    def for_context(self, context: int) -> tuple[float, ...]:
        """Chosen once, since a token's KV must not depend on how long its text later grows."""
        return self.long if self.long and context >= self.long_from else self.frequencies


def read_rope(config: Mapping[str, Any], given: object, head_dim: int) -> Rope:
    """`given` names the kind. The config's own keys stand in for those that it lacks."""
    if not isinstance(given, dict):
        raise refuse("the RoPE settings", "an object", given)
    settings = {key: value for key, value in (*config.items(), *given.items()) if value is not None}
    original_key = "original_max_position_embeddings"

    def number(key: str, default: Any = None) -> float:
        return check_number(key, settings.get(key, default), 1e-3, 1e15)

    kind = given.get("rope_type", given.get("type", "default"))
    portion = number("partial_rotary_factor", 1)
    turning = head_dim if kind == "proportional" else int(head_dim * portion)
    if turning % 2 or not 0 < turning <= head_dim:
        raise refuse("head_dim times partial_rotary_factor", "even, and within a head", turning)
    theta, context = number("rope_theta", 10000), number("max_position_embeddings", 2048)
    original = number(original_key, context)
    frequencies = theta ** -(np.arange(0, turning, 2) / turning)

    def slowed(share: _Frequencies | float, factor: float, magnitude: float = 1) -> Rope:
        share = np.clip(share, 0, 1)
        return Rope(tuple((frequencies * (1 - share + share / factor)).tolist()), magnitude)

    def divided(key: str) -> tuple[float, ...]:
        divisors = settings.get(key)
        if not isinstance(divisors, list) or len(divisors) != len(frequencies):
            raise refuse(key, f"a list of {len(frequencies)} numbers", divisors)
        return tuple((frequencies / [check_number(key, x, 1e-3, 1e15) for x in divisors]).tolist())

    # Early Phi-3 configs have other names for longrope.
    match "longrope" if "long_factor" in given else kind:
        case "default" | "dynamic":  # the second differs only beyond the model's context
            return slowed(0, 1)
        case "linear":
            return slowed(1, number("factor"))
        case "proportional":  # pairs span the whole head, but the slow ones stand still
            frequencies[int(portion * head_dim // 2) :] = 0
            return slowed(1, number("factor", 1))
        case "llama3":
            low, high = number("low_freq_factor"), number("high_freq_factor")
            if high <= low:
                raise refuse("high_freq_factor", "above low_freq_factor", high)
            turns = original * frequencies / (2 * math.pi)
            return slowed((high - turns) / (high - low), number("factor"))
        case "yarn" if theta > 1:
            factor = number("factor", context / original)
            low, high = (
                turning * math.log(original / (2 * math.pi * turns)) / (2 * math.log(theta))
                for turns in (number("beta_fast", 32), number("beta_slow", 1))
            )
            if given.get("truncate", True):
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, turning - 1)
            share = (np.arange(len(frequencies)) - low) / (high - low or 0.001)
            stretch = 0.1 * math.log(max(factor, 1))
            magnitude = 1 + stretch
            if given.get("mscale") and given.get("mscale_all_dim"):
                magnitude = (1 + stretch * number("mscale")) / (
                    1 + stretch * number("mscale_all_dim")
                )
            magnitude = number("attention_factor", magnitude)
            return slowed(share, factor, magnitude)
        case "longrope":
            stretch = math.log(max(number("factor", context / original), 1))
            magnitude = number(
                "attention_factor", (1 + stretch / math.log(max(original, 2))) ** 0.5
            )
            return Rope(
                divided("short_factor"), magnitude, divided("long_factor"), int(original) + 1
            )
    raise Unsupported(f"the RoPE scaling {kind!r:.40}")
