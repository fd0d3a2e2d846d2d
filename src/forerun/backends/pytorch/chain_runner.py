"""Runs a tree one chain at a time, for older models whose attention cannot be replaced."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from forerun.backends.pytorch.paged_runner import new_cache
from forerun.backends.pytorch.plan import slots_of
from forerun.backends.segments import PagedSegment


def _chains(parents: Sequence[int], first: int) -> Iterator[range]:
    for node in range(first + 1, len(parents) + 1):
        if node == len(parents) or parents[node] != node - 1:
            yield range(first, node)
            first = node


class ChainRunner:
    """Runs a pass through the model's own attention, with a cache gathered for each chain."""

    def __init__(self, network: Any, slots: int) -> None:
        self.caches: list[torch.Tensor] = []  # each layer's keys, then its values
        self._network, self._slots = network, slots
        renamed = "cache" in inspect.signature(network.forward).parameters
        self._keyword = "cache" if renamed else "past_key_values"

    def close(self) -> None:
        self.caches.clear()

    def __call__(self, segments: Sequence[PagedSegment]) -> torch.Tensor:
        wanted = []
        for segment in segments:
            chains = _chains(segment.tree.parents, segment.cached)
            logits = torch.cat([self._run_chain(segment, chain) for chain in chains])
            wanted.append(logits[len(logits) - segment.outputs :])
        return torch.cat(wanted).float()

    def _run_chain(self, segment: PagedSegment, chain: range) -> torch.Tensor:
        (tokens, parents), pages, start, *_ = segment
        ancestors: list[int] = []
        node = chain.start
        while (node := parents[node]) >= 0:
            ancestors.insert(0, start + node)
        past, new = (
            torch.from_numpy(slots_of(pages, np.array(indexes, np.int64)))
            for indexes in ([*range(start), *ancestors], [start + node for node in chain])
        )
        cache: Any = transformers.DynamicCache()
        known = [stored[past].transpose(0, 1)[None] for stored in self.caches if len(past)]
        for layer, (keys, values) in enumerate(zip(known[::2], known[1::2], strict=True)):
            cache.update(keys, values, layer)
        ids = torch.tensor([tokens[chain.start : chain.stop]], device=self._network.device)
        logits: torch.Tensor = self._network(ids, use_cache=True, **{self._keyword: cache}).logits
        updated = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        self.caches = self.caches or [new_cache(tensor, self._slots) for tensor in updated]
        for stored, tensor in zip(self.caches, updated, strict=True):
            stored[new] = tensor[0, :, len(past) :].transpose(0, 1)
        return logits[0]
