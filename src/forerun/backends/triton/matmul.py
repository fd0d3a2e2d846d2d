"""Matrix products. Each output adds its terms in a fixed order, however many rows there are."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int  # in bytes
    warps: int
    stages: int


# The weights are the left operand, so every tile runs on the same matrix instruction, and tiles
# differ only in how many rows share a read of the weights.
TILES = [
    Tile(16, 64, 256, 4, 4),
    Tile(32, 64, 256, 4, 3),
    Tile(64, 64, 128, 4, 4),
    Tile(128, 128, 128, 8, 3),
]
# Split-K: a matrix with few outputs is split along its inputs, to occupy all multiprocessors. The
# split depends on the matrix alone, as it sets the order of the sum.
_ENOUGH_PROGRAMS = 200  # splitting stops at this many programs of 64 outputs
_MAX_SPLITS = 8
_SPAN_STEP = 256  # a split's span of inputs is a multiple of this


class Matrix(NamedTuple):
    weights: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    values: tl.tensor,
    picked: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    split = tl.program_id(2)
    # Beyond an edge, the last row is read again and not stored.
    read_row, read_output = tl.minimum(row, rows - 1), tl.minimum(output, OUTPUTS - 1)
    if picked is not None:
        read_row = tl.load(picked + read_row)
    if GATED:  # interleaves each gate row with its up row
        read_output = read_output % 2 * (OUTPUTS // 2) + read_output // 2
    term = split * SPAN + tl.arange(0, TILE_INPUTS)
    left = weights + read_output[:, None].to(tl.int64) * INPUTS + term[None, :]
    right = values + read_row[None, :] * INPUTS + term[:, None]
    total = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    for step in range(0, SPAN, TILE_INPUTS):
        if INPUTS % SPAN == 0:
            a, b = tl.load(left + step), tl.load(right + step)
        else:
            inside = term + step < INPUTS
            a = tl.load(left + step, inside[None, :], 0.0)
            b = tl.load(right + step, inside[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + read_output).to(tl.float32), 0.0)[:, None]

    starts = out + (split * rows + row[:, None]).to(tl.int64) * WIDTH
    if GATED:
        gate, up = tl.split(tl.reshape(tl.trans(total), (TILE_ROWS, TILE_OUTPUTS // 2, 2)))
        column = tl.program_id(1) * (TILE_OUTPUTS // 2) + tl.arange(0, TILE_OUTPUTS // 2)
        stored = (row < rows)[:, None] & (column < WIDTH)[None, :]
        tl.store(starts + column[None, :], gate * tl.sigmoid(gate) * up, stored)
    else:
        column = output
        if columns is not None:
            column = tl.load(columns + read_output)
        stored = (row < rows)[:, None] & (output < OUTPUTS)[None, :]
        tl.store(starts + column[None, :], tl.trans(total), stored)


def partial_products(values: Tensor, matrix: Matrix) -> Tensor:
    """Partial sums as [splits, rows, outputs] in float32. The next kernel adds them in order."""
    outputs, inputs = matrix.weights.shape
    splits = 1
    while splits < _MAX_SPLITS and splits * outputs < 64 * _ENOUGH_PROGRAMS:
        splits *= 2
    span = _span(inputs, splits)
    out = values.new_empty((-(-inputs // span), len(values), outputs), dtype=torch.float32)
    _launch(values, None, matrix, None, out, span, gated=False)
    return out


def gated_product(values: Tensor, matrix: Matrix) -> Tensor:
    """Computes silu(gate) * up, for a matrix with the gate's rows followed by the up's."""
    outputs, inputs = matrix.weights.shape
    out = values.new_empty((1, len(values), outputs // 2))
    _launch(values, None, matrix, None, out, _span(inputs, 1), gated=True)
    return out[0]


def logits(
    values: Tensor, picked: Tensor, matrix: Matrix, width: int, columns: Tensor | None = None
) -> Tensor:
    """Logits of the `picked` rows. With `columns`, outputs are scattered there, the rest -inf."""
    out = values.new_empty((len(picked), width), dtype=torch.float32)
    if columns is not None:
        out.fill_(-torch.inf)
    if len(picked):
        _launch(values, picked, matrix, columns, out[None], _span(values.shape[1], 1), gated=False)
    return out


def _span(inputs: int, splits: int) -> int:
    return -(-inputs // (splits * _SPAN_STEP)) * _SPAN_STEP


def _launch(
    values: Tensor,
    picked: Tensor | None,
    matrix: Matrix,
    columns: Tensor | None,
    out: Tensor,
    span: int,
    gated: bool,
) -> None:
    (splits, rows, width), (outputs, inputs) = out.shape, matrix.weights.shape
    tile = next((candidate for candidate in TILES if rows <= candidate.rows), TILES[-1])
    product_kernel[-(-rows // tile.rows), -(-outputs // tile.outputs), splits](
        *(values, picked, matrix.weights, matrix.bias, columns, out, rows),
        *(width, outputs, inputs, span, gated),
        *(tile.rows, tile.outputs, tile.inputs // values.element_size()),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
