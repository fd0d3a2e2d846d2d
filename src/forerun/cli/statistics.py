"""The line that follows an answer."""

from forerun.engine.results import Stats


def statistics_line(stats: Stats) -> str:
    accepted = (
        f"acceptance {stats.acceptance:.0%} ({stats.accepted_tokens}/{stats.drafted_tokens})"
        if stats.drafted_tokens
        else "nothing drafted"
    )
    cached = f" ({stats.cached_tokens} cached)" if stats.cached_tokens else ""
    return (
        f"{stats.completion_tokens} tokens, {stats.tokens_per_second:.1f} tokens/s, {accepted}, "
        f"{stats.tokens_per_pass:.2f} tokens a pass, "
        f"prompt of {stats.prompt_tokens}{cached} in {stats.prefill_seconds:.2f} s"
    )
