"""The one-sentence summary of `bench`'s results."""

from collections.abc import Mapping
from typing import Any

from forerun.config import NO_DRAFTER

# Repeats of one run differ in speed by about this fraction.
_NOISE = 0.03


def is_slower(ratio: float | None) -> bool:
    return ratio is not None and round(ratio, 2) < 1


def has_drafter(results: Mapping[str, Any]) -> bool:
    return any(label != NO_DRAFTER for label in results["draft"])


def verdict(results: Mapping[str, Any]) -> str:
    overall = results["overall"]
    texts = "every text was the same" if overall["identical"] else "some texts differed"
    if (ratio := overall["speedup"]) is None:
        return "The answers were too short to time."
    if not has_drafter(results):
        return f"With no drafter, decoding made {overall['plain_tokens_per_second']:.1f} tokens/s."
    return f"With speculation, decoding was {_comparison_phrase(ratio)} without it, and {texts}."


def load_verdict(results: Mapping[str, Any]) -> str:
    levels = sorted(results["levels"], key=lambda level: level["clients"])
    extremes = [levels[0], levels[-1]][: len(levels)]
    first, *others = levels[0]["sides"]
    if not others:
        rates = (
            f"{level['sides'][0]['tokens_per_second']:.1f} tokens/s {_clients_phrase(level)}"
            for level in extremes
        )
        return f"{first['name']} made {', and '.join(rates)}."
    ratios = (
        f"{level['sides'][1]['ratio'] or 0:.2f} {_clients_phrase(level)}" for level in extremes
    )
    subject = "with speculation over that without"
    if "servers" in results:
        subject = f"of {others[0]['name']} over {first['name']}"
    return f"The throughput {subject} was {', and '.join(ratios)}."


def _comparison_phrase(ratio: float) -> str:
    if abs(ratio - 1) <= _NOISE:
        return f"about as fast ({ratio:.2f} times) as"
    return f"{ratio:.2f} times as fast as" if ratio > 1 else f"{1 - ratio:.0%} slower than"


def _clients_phrase(level: Mapping[str, Any]) -> str:
    return f"with {level['clients']} client{'s' * (level['clients'] != 1)}"
