"""llama.cpp's `timings`, from which editors and chat apps show a reply's speed."""

from collections.abc import Sequence

from forerun.engine.results import Stats


def timings(stats: Sequence[Stats]) -> dict[str, float]:
    """Of answers that ran together. A prompt's time includes its wait in the queue."""
    cached = sum(one.cached_tokens for one in stats)
    read = sum(one.prompt_tokens for one in stats) - cached
    made = sum(one.completion_tokens for one in stats)
    prefill = max(one.prefill_seconds for one in stats)
    decode = max(one.decode_seconds for one in stats)
    return {
        "cache_n": cached,
        **_speeds("prompt", read, read, prefill),
        **_speeds("predicted", made, made - len(stats), decode),  # the first is part of prefill
        "draft_n": sum(one.drafted_tokens for one in stats),
        "draft_n_accepted": sum(one.accepted_tokens for one in stats),
    }


def _speeds(stage: str, tokens: int, timed: int, seconds: float) -> dict[str, float]:
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": round(1000 * seconds, 3),
        f"{stage}_per_token_ms": round(1000 * seconds / timed, 3) if timed > 0 else 0,
        f"{stage}_per_second": round(timed / seconds, 3) if seconds else 0,
    }
