"""Runs a head over whole examples, and then on from its own states, as it will when it drafts."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from forerun.backends.pytorch.head_network import HeadNetwork
from forerun.training.dataset import Example


class Rows:
    """Examples end to end. A row is a token other than a first or last, and the taps before it.

    The rows of each example see no further back than its window.
    """

    def __init__(
        self, examples: Sequence[Example], windows: Sequence[int], device: torch.device
    ) -> None:
        parts: list[tuple[Tensor, ...]] = []
        known = 0
        for index, (example, window) in enumerate(zip(examples, windows, strict=True)):
            labels = torch.full_like(example.tokens, -1)
            labels[example.positions] = known + torch.arange(len(example.positions))
            known += len(example.positions)
            places = torch.arange(max(int(example.positions[0]) - window, 1), len(labels) - 1)
            owners = torch.full_like(places, index)
            parts.append(
                (
                    example.tokens[places],
                    example.taps[places - 1],
                    places,
                    owners,
                    labels[places],
                    labels[places + 1] >= 0,
                )
            )
        columns = [torch.cat(column).to(device) for column in zip(*parts, strict=True)]
        self.tokens, self.taps, self.positions, self.owners = columns[:4]
        self.labels = columns[4]  # each row's, counted through the examples, or -1
        self.goes_on = columns[5]  # whether the next row is the next token's, and has a label
        self.windows = torch.tensor(windows, device=device)[self.owners]


def unrolled(
    network: HeadNetwork, rows: Rows, states: Tensor, shares: Sequence[float]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each depth, the finals and their labels. `shares` of the chains go on to the next."""
    joined, residual = network.join(rows.tokens, states)
    keys, values = (network.project(role, joined, rows.positions) for role in ("key", "value"))
    at = (rows.labels >= 0).nonzero()[:, 0]
    joined, residual = joined[at], residual[at]
    distances = rows.positions[at, None] - rows.positions
    visible = (rows.owners[at, None] == rows.owners) & (distances >= 0)
    visible &= distances < rows.windows[at, None]
    for share in (*shares, 0):
        queries = network.project("query", joined, rows.positions[at])
        attended = scaled_dot_product_attention(queries, keys, values, visible)
        finals, states = network.finish(residual, attended[0].transpose(0, 1).flatten(1))
        yield finals, rows.labels[at]

        chosen = rows.goes_on[at] & (torch.rand(len(at), device=at.device) < share)
        if not chosen.any():
            return
        at = at[chosen] + 1
        joined, residual = network.join(rows.tokens[at], states[chosen])
        keys, values = (
            torch.cat([earlier, network.project(role, joined, rows.positions[at])], 2)
            for role, earlier in (("key", keys), ("value", values))
        )
        itself = torch.eye(len(at), dtype=torch.bool, device=at.device)
        visible = torch.cat([visible[chosen], itself], 1)
