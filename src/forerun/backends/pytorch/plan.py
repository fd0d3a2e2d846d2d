"""Lays a pass's trees out as index tensors, for attention over paged KV."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.base import PAGE_SLOTS
from forerun.backends.segments import PagedSegment

# After a cache's pages come a slot that stays zero, and a slot that padding rows may write.
SPARE_SLOTS = 2
# Trees up to this size attend together. A prefill chunk would pad all of them to its own size.
_MAX_GROUPED_ROWS = 32
_MIN_PADDED_KEYS = 256  # with static shapes, so that all short contexts share one shape


class Group(NamedTuple):
    """B trees of up to Q rows, each seeing up to L slots."""

    rows: torch.Tensor  # [B, Q]
    slots: torch.Tensor  # [B, L]
    distances: torch.Tensor  # [B, Q, L]: how many positions back a slot is, or -1 if it is hidden


class Plan(NamedTuple):
    """The index tensors of one pass of R rows."""

    tokens: torch.Tensor  # [1, R]
    positions: torch.Tensor  # [1, R]
    written: torch.Tensor  # [R]: each row's slot
    groups: tuple[Group, ...]
    result_rows: torch.Tensor  # [R]: each row's index in the groups' concatenated results
    outputs: torch.Tensor  # the rows whose logits are wanted


def slots_of(pages: Sequence[int], indexes: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.asarray(pages, np.int64)[indexes // PAGE_SLOTS] * PAGE_SLOTS + indexes % PAGE_SLOTS


class _Tree:
    def __init__(self, segment: PagedSegment, first_row: int) -> None:
        (tokens, parents), pages, start, outputs, cached = segment
        sees = np.eye(len(tokens), dtype=bool)
        for node, parent in enumerate(parents):
            if parent >= 0:
                sees[node] |= sees[parent]
        positions = np.concatenate([np.arange(start), start + sees.sum(1) - 1]).astype(np.int32)
        self.tokens = np.asarray(tokens[cached:], np.int64)
        self.positions = positions[start + cached :]
        self.rows = np.arange(first_row, first_row + len(self.tokens))
        self.outputs = self.rows[len(self.rows) - outputs :]
        self.slots = slots_of(pages, np.arange(len(positions)))
        self.distances = self.positions[:, None] - positions
        self.distances[:, start:][~sees[cached:]] = -1


def plan_pass(
    segments: Sequence[PagedSegment], slots: int, static: bool, device: torch.device
) -> Plan:
    """Plans a pass. With `static`, sizes are padded to powers of two, so that few shapes occur."""
    rounded: Callable[[int], int] = (lambda n: 1 << (n - 1).bit_length()) if static else int
    trees: list[_Tree] = []
    for segment in segments:
        trees.append(_Tree(segment, int(trees[-1].rows[-1]) + 1 if trees else 0))
    small = [tree for tree in trees if static and len(tree.rows) <= _MAX_GROUPED_ROWS]
    batches = [[tree] for tree in trees if tree not in small] + [small] * bool(small)

    groups, results = [], 0
    result_rows = np.zeros(rounded(int(trees[-1].rows[-1]) + 1), np.int64)
    for batch in batches:
        height = rounded(max(len(tree.rows) for tree in batch))
        width = rounded(max(_MIN_PADDED_KEYS * static, *(len(tree.slots) for tree in batch)))
        rows = np.zeros((rounded(len(batch)), height), np.int64)
        seen = np.full((len(rows), width), slots, np.int64)
        distances = np.full((len(rows), height, width), -1, np.int32)
        distances[:, :, 0] = 0  # a padding row that saw nothing would be NaN
        for index, tree in enumerate(batch):
            count, length = tree.distances.shape
            rows[index, :count], seen[index, :length] = tree.rows, tree.slots
            distances[index, :count, :length] = tree.distances
            result_rows[tree.rows] = results + index * height + np.arange(count)
        groups.append(Group(*(torch.from_numpy(a).to(device) for a in (rows, seen, distances))))
        results += rows.size

    def joined(parts: Sequence[NDArray[np.integer]], padding: int = 0) -> torch.Tensor:
        values = np.concatenate(parts)
        padded = np.full(rounded(max(len(values), 1)), padding, np.int64)
        padded[: len(values)] = values
        return torch.from_numpy(padded).to(device)

    return Plan(
        joined([tree.tokens for tree in trees])[None],
        joined([tree.positions for tree in trees])[None],
        joined([tree.slots[-len(tree.rows) :] for tree in trees], slots + 1),
        tuple(groups),
        torch.from_numpy(result_rows).to(device),
        joined([tree.outputs for tree in trees]),
    )
