"""Rotary position embeddings (RoPE), and their scalings for longer contexts."""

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
    """One layer's rotation frequencies. The default rotates nothing.

    As in LongRoPE, `long` replaces `frequencies` if the context is `long_from` tokens or more.
    """

    frequencies: tuple[float, ...] = ()
    magnitude: float = 1.0
    long: tuple[float, ...] = ()
    long_from: int = 0
    # Ministral 3 scales a query by 1 + growth * ln(1 + position // period).
    query_growth: float = 0
    query_period: int = 1

    def usual_context(self, max_context: int) -> int:
        """The longest context that keeps the frequencies which short texts had in training."""
        switches = self.long and self.long != self.frequencies
        return min(self.long_from - 1, max_context) if switches else max_context

    def for_context(self, context: int) -> tuple[float, ...]:
        """The frequencies for a context size. Chosen once, so KV never depends on later text."""
        return self.long if self.long and context >= self.long_from else self.frequencies


def read_rope(config: Mapping[str, Any], given: object, head_dim: int) -> Rope:
    """Parses the RoPE settings in `given`. Keys that it lacks are taken from `config`."""
    if not isinstance(given, dict):
        raise refuse("the RoPE settings", "an object", given)
    settings = {key: value for key, value in (*config.items(), *given.items()) if value is not None}
    original_key = "original_max_position_embeddings"

    def number(key: str, default: Any = None) -> float:
        return check_number(key, settings.get(key, default), 1e-3, 1e15)

    kind = given.get("rope_type", given.get("type", "default"))
    rotary_fraction = number("partial_rotary_factor", 1)
    rotary_dim = head_dim if kind == "proportional" else int(head_dim * rotary_fraction)
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise refuse("head_dim times partial_rotary_factor", "even, and within a head", rotary_dim)
    theta, context = number("rope_theta", 10000), number("max_position_embeddings", 2048)
    original = number(original_key, context)
    frequencies = theta ** -(np.arange(0, rotary_dim, 2) / rotary_dim)

    def interpolated(ramp: _Frequencies | float, factor: float, magnitude: float = 1) -> Rope:
        """Blends each frequency from unchanged (`ramp` 0) to divided by `factor` (`ramp` 1)."""
        ramp = np.clip(ramp, 0, 1)
        return Rope(tuple((frequencies * (1 - ramp + ramp / factor)).tolist()), magnitude)

    def divided(key: str) -> tuple[float, ...]:
        divisors = settings.get(key)
        if not isinstance(divisors, list) or len(divisors) != len(frequencies):
            raise refuse(key, f"a list of {len(frequencies)} numbers", divisors)
        return tuple((frequencies / [check_number(key, x, 1e-3, 1e15) for x in divisors]).tolist())

    # Early Phi-3 configs have other names for longrope.
    match "longrope" if "long_factor" in given else kind:
        case "default" | "dynamic":  # dynamic differs only beyond the model's context
            return interpolated(0, 1)
        case "linear":
            return interpolated(1, number("factor"))
        case "proportional":  # pairs span the whole head_dim, but the slow ones do not rotate
            frequencies[int(rotary_fraction * head_dim // 2) :] = 0
            return interpolated(1, number("factor", 1))
        case "llama3":
            low, high = number("low_freq_factor"), number("high_freq_factor")
            if high <= low:
                raise refuse("high_freq_factor", "above low_freq_factor", high)
            rotations = original * frequencies / (2 * math.pi)
            return interpolated((high - rotations) / (high - low), number("factor"))
        case "yarn" if theta > 1:
            factor = number("factor", context / original)
            low, high = (
                rotary_dim * math.log(original / (2 * math.pi * rotations)) / (2 * math.log(theta))
                for rotations in (number("beta_fast", 32), number("beta_slow", 1))
            )
            if given.get("truncate", True):
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, rotary_dim - 1)
            ramp = (np.arange(len(frequencies)) - low) / (high - low or 0.001)
            stretch = 0.1 * math.log(max(factor, 1))
            magnitude = 1 + stretch
            if given.get("mscale") and given.get("mscale_all_dim"):
                magnitude = (1 + stretch * number("mscale")) / (
                    1 + stretch * number("mscale_all_dim")
                )
            magnitude = number("attention_factor", magnitude)
            return interpolated(ramp, factor, magnitude)
        case "longrope":
            stretch = math.log(max(number("factor", context / original), 1))
            magnitude = number(
                "attention_factor", (1 + stretch / math.log(max(original, 2))) ** 0.5
            )
            return Rope(
                divided("short_factor"), magnitude, divided("long_factor"), int(original) + 1
            )
    raise Unsupported(f"the RoPE scaling {kind!r:.40}")
