"""Runs a pass as a CUDA graph, since its hundreds of kernels take longer to launch than to run."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from forerun.backends.segments import PagedSegment
from forerun.backends.triton.pass_layout import FIELDS, lay_out

# Row counts that a pass is padded to. A larger pass can afford to launch kernel by kernel.
PADDED_SIZES = (1, 16, 32, 64, 128, 192, 256, 384, 512, 640, 768)
# Room in the graphs' layout for page tables and branches. A pass with more runs without a graph.
_MAX_LIST_INTS = 1 << 20

# Launches a pass's kernels: (layout, padded size) -> tensors with a row for each row of the pass.
Body: TypeAlias = Callable[[Tensor, int], tuple[Tensor, ...]]


def padded_size(rows: int) -> int:
    return next((size for size in PADDED_SIZES if size >= rows), rows)


class Graphs:
    """One captured graph of `body` for each size. On a CPU, the body is just called."""

    def __init__(self, tile_rows: int, device: torch.device) -> None:
        self._tile_rows = tile_rows
        self._layout = torch.zeros(
            FIELDS * PADDED_SIZES[-1] + _MAX_LIST_INTS, dtype=torch.int32, device=device
        )
        self._captured: dict[int, tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]] = {}

    def capture(self, body: Body) -> None:
        if not self._layout.is_cuda:
            return
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for size in reversed(
            PADDED_SIZES
        ):  # the largest first, so that the others fit in its memory
            body(self._upload([], size), size)  # kernels cannot be compiled during a capture
            graph = torch.cuda.CUDAGraph()
            # Only this thread's CUDA calls are checked, as an engine may be running on another.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                self._captured[size] = graph, body(self._layout, size)

    def run(self, body: Body, segments: Sequence[PagedSegment], size: int) -> tuple[Tensor, ...]:
        """Returns the uploaded layout, then the body's results. The next pass overwrites them."""
        layout = self._upload(segments, size)
        if layout is not self._layout or size not in self._captured:
            return layout, *body(layout, size)
        graph, results = self._captured[size]
        graph.replay()
        return layout, *results

    def _upload(self, segments: Sequence[PagedSegment], size: int) -> Tensor:
        layout = torch.from_numpy(lay_out(segments, size, self._tile_rows))
        if len(layout) > len(self._layout):
            return layout.to(self._layout.device, non_blocking=True)
        self._layout[: len(layout)].copy_(layout, non_blocking=True)
        return self._layout
