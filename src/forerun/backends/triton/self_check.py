"""Checks at load that the Triton kernels are correct and batch-invariant on this GPU and model."""

from typing import Any

import numpy as np

from forerun.backends.base import Backend
from forerun.backends.pass_result import PassResult, Scoring
from forerun.backends.pytorch.devices import agreement_tolerance
from forerun.backends.pytorch.reference import reference_logits
from forerun.backends.segments import Segment, TokenTree
from forerun.backends.triton.matmul import TILES

# Enough to span more than one attention block.
_CHECK_TOKENS = 70


def first_fault(backend: Backend, network: Any) -> str | None:
    """Describes the first check that fails, or returns None.

    It compares a pass with transformers' own, samples a token, and compares one row's logits across
    passes of several sizes.
    """
    count, kv = min(_CHECK_TOKENS, backend.context), backend.kv
    *prefix, last = tokens = [
        (31 + 97 * position) % backend.vocabulary for position in range(count)
    ]
    expected = reference_logits(network, tokens)
    with kv.scratch(count) as sequence:
        result = backend.forward([Segment(sequence, TokenTree.chain(tokens), count)])
        found = result.logits
        error = float((found - expected).std() / expected.std())
        if not error <= agreement_tolerance(network.dtype):
            return f"their logits differ from transformers' by {error:.1%}"
        if not _picks_the_best(result):
            return "they picked another token than the likeliest"
        kv.commit(sequence, range(len(prefix)))
        # Rerun the last token: alone, then as the last of many siblings at each tile size.
        for rows in (1, *(tile.rows for tile in TILES)):
            rows = kv.reserve(sequence, len(prefix) + rows) - len(prefix)
            tree = TokenTree([*[prefix[0]] * (rows - 1), last], [-1] * rows)
            again = backend.forward([Segment(sequence, tree, rows)]).logits
            if not again[-1].equal(found[-1]):
                return f"a row's logits changed in a pass of {rows} rows"
        # Accepting a draft token other than the first makes the next pass copy its KV.
        kv.commit(sequence, [rows - 1])
    with kv.scratch(1) as sequence:
        backend.forward([Segment(sequence, TokenTree.chain([last]), 1)]).wait()
    return None


def _picks_the_best(result: PassResult) -> bool:
    """Whether greedy sampling finds the best token, and the second best if that is banned."""
    logits = result.logits[0]
    second, best = map(int, logits.argsort()[-2:])
    ban = np.array([best]), np.array([-np.inf], np.float32)
    plain = result.rank({0: lambda _: Scoring()}, 1)(0)[0][0]
    adjusted = result.rank({0: lambda _: Scoring(ban)}, 1)(0)[0][0]
    return bool(logits[plain] == logits[best] and logits[adjusted] == logits[second])
