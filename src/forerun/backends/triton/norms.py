"""Fused residual add and RMS norm: the step between two sublayers."""

import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.triton.pass_layout import POSITION, SLOT


@triton.jit(do_not_specialize=["rows", "tap"])
def norm_kernel(
    residual: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    layout: tl.tensor,
    taps: tl.tensor,
    tap: int,
    rows: int,
    epsilon: float,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TAPS_OUTPUT: tl.constexpr,
) -> None:
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside, offsets = column < WIDTH, row * WIDTH + column
    values = tl.load(residual + offsets, inside, 0.0)
    scales = tl.load(weights + column, inside, 0.0).to(tl.float32)
    for split in tl.static_range(SPLITS):
        values += tl.load(parts + split * rows * WIDTH + offsets, inside, 0.0)
    normalised = values * tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * scales
    tl.store(residual + offsets, values, inside)
    tl.store(out + offsets, normalised, inside)
    if taps is not None:
        for which in tl.static_range(1 + TAPS_OUTPUT):
            # The address is read from memory, so that a captured graph follows changes of taps.
            address = tl.load(taps + tap + which)
            if address != 0 and tl.load(layout + POSITION * rows + row) >= 0:
                tapped = normalised if which < TAPS_OUTPUT else values
                slot = tl.load(layout + SLOT * rows + row).to(tl.int64)
                hidden = address.to(tl.pointer_type(tl.float32))
                tl.store(hidden + slot * WIDTH + column, tapped, inside)


def add_and_normalise(
    residual: Tensor,
    parts: Tensor | None,
    weights: Tensor,
    epsilon: float,
    layout: Tensor | None = None,
    taps: Tensor | None = None,
    tap: int = 0,
) -> Tensor:
    """Adds `parts` to the float32 `residual` in place. Returns its RMS norm in the weights' type.

    If `taps[tap]` is an address, the residual is stored there by slot. The final norm has the last
    two taps: the normalised values, and then the residual.
    """
    rows, width = residual.shape
    out, block = weights.new_empty((rows, width)), triton.next_power_of_2(width)
    norm_kernel[(rows,)](
        *(residual, parts, weights, out, layout, taps, tap, rows, epsilon),
        *(0 if parts is None else len(parts), width, block),
        taps is not None and tap == len(taps) - 2,
        num_warps=min(max(block // 256, 1), 16),
    )
    return out
