"""Runs a draft head over whole examples, then on from its own hidden states, as in drafting."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from forerun.backends.pytorch.head_network import DraftHeadNetwork
from forerun.training.dataset import Example


class PackedRows:
    """Examples packed end to end, as a draft head's inputs.

    Each token but an example's first and last makes a row, with the taps of the token before it.
    A row attends no further back than its example's window.
    """

    def __init__(
        self, examples: Sequence[Example], windows: Sequence[int], device: torch.device
    ) -> None:
        parts: list[tuple[Tensor, ...]] = []
        labels_so_far = 0
        for index, (example, window) in enumerate(zip(examples, windows, strict=True)):
            labels = torch.full_like(example.tokens, -1)
            labels[example.positions] = labels_so_far + torch.arange(len(example.positions))
            labels_so_far += len(example.positions)
            positions = torch.arange(max(int(example.positions[0]) - window, 1), len(labels) - 1)
            owners = torch.full_like(positions, index)
            parts.append(
                (
                    example.tokens[positions],
                    example.taps[positions - 1],
                    positions,
                    owners,
                    labels[positions],
                    labels[positions + 1] >= 0,
                )
            )
        columns = [torch.cat(column).to(device) for column in zip(*parts, strict=True)]
        self.tokens, self.taps, self.positions, self.owners = columns[:4]
        self.labels = columns[4]  # each row's index among all examples' labels, or -1
        self.continues = columns[5]  # whether the next row is the next token's, and has a label
        self.windows = torch.tensor(windows, device=device)[self.owners]


def unrolled(
    network: DraftHeadNetwork, rows: PackedRows, hidden: Tensor, shares: Sequence[float]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each depth's final hidden states and their label indices.

    A chain starts at each labelled row, from its `hidden` state, and is fed the true tokens.
    `shares[d]` is the fraction of the chains that goes on from depth d to the next.
    """
    joined, residual = network.join(rows.tokens, hidden)
    keys, values = (network.project(role, joined, rows.positions) for role in ("key", "value"))
    at = (rows.labels >= 0).nonzero()[:, 0]
    joined, residual = joined[at], residual[at]
    distances = rows.positions[at, None] - rows.positions
    visible = (rows.owners[at, None] == rows.owners) & (distances >= 0)
    visible &= distances < rows.windows[at, None]
    for share in (*shares, 0):
        queries = network.project("query", joined, rows.positions[at])
        attended = scaled_dot_product_attention(queries, keys, values, visible)
        finals, hidden = network.finish(residual, attended[0].transpose(0, 1).flatten(1))
        yield finals, rows.labels[at]

        chosen = rows.continues[at] & (torch.rand(len(at), device=at.device) < share)
        if not chosen.any():
            return
        at = at[chosen] + 1
        joined, residual = network.join(rows.tokens[at], hidden[chosen])
        keys, values = (
            torch.cat([cached, network.project(role, joined, rows.positions[at])], 2)
            for role, cached in (("key", keys), ("value", values))
        )
        itself = torch.eye(len(at), dtype=torch.bool, device=at.device)
        visible = torch.cat([visible[chosen], itself], 1)
