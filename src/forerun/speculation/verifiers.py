"""The lossless rules. Each gives the token that follows a node of a draft.

The engine starts at the root, commits that token, and steps to the child that holds it, if any.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from forerun.speculation.draft import Draft
from forerun.utils.arrays import Logits

Verifier: TypeAlias = Callable[[Draft, int, Logits], int]


def coupled(draft: Draft, node: int, logits: Logits) -> int:
    """What plain decoding would pick. The guesses play no part, so they cannot change the text."""
    return draft.sequence.sampler.pick(logits)


def rejection(draft: Draft, node: int, logits: Logits) -> int:
    """Keeps x, drawn from q, with chance min(1, p(x) / q(x)); otherwise draws from max(p - q, 0).

    The first case gives t with chance min(p(t), q(t)) and the second adds the rest of p(t). A guess
    that was not drawn has q(x) = 1, and then the rule is the same as drawing from p.
    """
    sampler = draft.sequence.sampler
    if node not in draft.drawn:
        return sampler.pick(logits)
    guess, q = draft.drawn[node]
    p = sampler.distribution(logits)
    if sampler.random.random() * q[guess] < p[guess]:
        return guess
    surplus = np.maximum(p - q, 0)
    # Nothing is left only if p and q differ by rounding alone.
    return sampler.draw(surplus if surplus.any() else p)


VERIFIERS: dict[str, Verifier] = {"coupled": coupled, "rejection": rejection}
