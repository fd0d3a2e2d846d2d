"""The log's line for each request, which never holds any of its text."""

import logging
import time
from collections.abc import Sequence

from forerun.engine.request import Request

_log = logging.getLogger("forerun")


def log_request(path: str, model: str, requests: Sequence[Request], outcome: str) -> None:
    """Sums over a request's answers. A request that was refused has none, and gets no line here."""
    if not requests or not _log.isEnabledFor(logging.INFO):
        return
    stats = [request.stats for request in requests]
    cached = sum(one.cached_tokens for one in stats)
    read = sum(request.progress.processed for request in requests) - cached
    made = sum(request.stats.completion_tokens for request in requests if not request.pooling)
    prefill = max(one.prefill_seconds for one in stats)
    decode = max(one.decode_seconds for one in stats)
    passes = sum(one.target_passes for one in stats)
    _log.info(
        "%s %s %s: read %d tokens at %.1f/s, cached %d, made %d at %.1f/s, %.2f a pass, %s",
        *(time.strftime("%F %T"), path, model),
        *(read, read / prefill if prefill else 0, cached),
        *(
            made,
            max(made - len(stats), 0) / decode if decode else 0,
            made / max(passes, 1),
            outcome,
        ),
    )
