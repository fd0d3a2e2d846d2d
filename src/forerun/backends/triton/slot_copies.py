"""Copies accepted branches into consecutive slots: all of a round's copies in one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = tl.constexpr(256)  # for each program, one to a thread


@triton.jit(do_not_specialize=["count"])
def copy_kernel(
    planes: tl.tensor, pairs: tl.tensor, count: int, slots: int, WIDTH: tl.constexpr
) -> None:
    """Applies the copies in order. Each thread keeps to one column, so it sees earlier copies."""
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    plane = planes + tl.program_id(0).to(tl.int64) * slots * WIDTH + column
    index = 0
    while index < count:
        source, target = tl.load(pairs + 2 * index), tl.load(pairs + 2 * index + 1)
        tl.store(
            plane + target * WIDTH, tl.load(plane + source * WIDTH, column < WIDTH), column < WIDTH
        )
        index += 1


def copy_slots(planes: Tensor, pairs: Sequence[tuple[int, int]]) -> None:
    """Copies each (source, target) pair of slots, in order, within [planes, slots, width]."""
    count, slots, width = planes.shape
    given = torch.tensor(pairs).to(planes.device, non_blocking=True)
    copy_kernel[count, -(-width // _COLUMNS.value)](
        planes, given, len(pairs), slots, width, num_warps=_COLUMNS.value // 32
    )
