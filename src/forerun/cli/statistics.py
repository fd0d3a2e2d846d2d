"""The line of statistics that follows an answer."""

from forerun.engine.engine import Engine
from forerun.engine.results import Stats

# A shorter answer takes only a pass or two, whose time says little.
_MIN_TIMED_TOKENS = 8


def statistics_line(stats: Stats, engine: Engine) -> str:
    cached = f" ({stats.cached_tokens} cached)" if stats.cached_tokens else ""
    parts = (
        f"{stats.completion_tokens} tokens",
        f"{stats.tokens_per_second:.1f} tokens/s",
        _gain(stats, engine),
        f"{stats.tokens_per_pass:.2f} tokens a pass",
        f"prompt of {stats.prompt_tokens}{cached} in {stats.prefill_seconds:.2f} s",
    )
    return ", ".join(filter(None, parts))


def _gain(stats: Stats, engine: Engine) -> str:
    """Compares the answer's speed with what the controller's cost model gives plain decoding."""
    if not stats.drafted_tokens:
        return "nothing drafted"
    if stats.completion_tokens < _MIN_TIMED_TOKENS:
        return ""
    mean_length = stats.prompt_tokens + stats.completion_tokens // 2
    plain_seconds = engine.speculator.controller.costs.seconds(1, mean_length)
    return f"an estimated {stats.tokens_per_second * plain_seconds:.1f} times plain decoding"
