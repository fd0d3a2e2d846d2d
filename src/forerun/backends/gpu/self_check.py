"""The check at load that the Triton kernels are right, and exact, on this GPU and this model."""

from typing import Any

import torch

from forerun.backends.base import Backend
from forerun.backends.gpu.matmul import TILES
from forerun.backends.pytorch.devices import agreement_tolerance
from forerun.backends.segments import Segment, TokenTree

# More than one block of keys.
_TOKENS = 70


def first_fault(backend: Backend, network: Any) -> str | None:
    """Compares a pass with transformers' own, and a row alone with that row among others."""
    count, kv = min(_TOKENS, backend.context), backend.kv
    *prefix, last = tokens = [(31 + 97 * place) % backend.vocabulary for place in range(count)]
    with torch.no_grad():
        expected = network(torch.tensor([tokens], device=network.device)).logits[0].float()
    with kv.scratch(count) as sequence:
        found = backend.forward([Segment(sequence, TokenTree.chain(tokens), count)]).logits
        error = float((found - expected).std() / expected.std())
        if not error <= agreement_tolerance(network.dtype):
            return f"their logits differ from transformers' by {error:.1%}"
        kv.commit(sequence, range(len(prefix)))
        # The last token once more: alone, and then as the last of many siblings, in each tile.
        for rows in (1, *(tile.rows for tile in TILES)):
            rows = kv.reserve(sequence, len(prefix) + rows) - len(prefix)
            tree = TokenTree([*[prefix[0]] * (rows - 1), last], [-1] * rows)
            again = backend.forward([Segment(sequence, tree, rows)]).logits
            if not again[-1].equal(found[-1]):
                return f"a row's logits changed in a pass of {rows} rows"
    return None
