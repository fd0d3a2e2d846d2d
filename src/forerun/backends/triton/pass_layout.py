"""A pass as one array of integers, so that it reaches the GPU in one copy.

For a pass of R rows, the array has a column of R values for each field below, and after those the
page tables and branches that the fields point to.
"""

from collections.abc import Sequence

import numpy as np
import triton.language as tl
from numpy.typing import NDArray

from forerun.backends.base import PAGE_SLOTS
from forerun.backends.segments import PagedSegment

TOKEN = tl.constexpr(0)
POSITION = tl.constexpr(1)  # -1 in a row that is only padding
SLOT = tl.constexpr(2)  # the slot that the row's KV is written to
OUTPUT = tl.constexpr(3)  # the rows whose logits are wanted, one after another
# Consecutive rows of one chain attend together, as a tile. Only its first row has these fields.
TILE_ROWS = tl.constexpr(4)  # the number of rows in the tile
TABLE = tl.constexpr(5)  # the offset of the sequence's page table
IN_LINE = tl.constexpr(6)  # positions before this one are found through the page table
BRANCH = tl.constexpr(7)  # the offset of the list of the later positions' slots
FIELDS = 8


def lay_out(segments: Sequence[PagedSegment], size: int, tile_rows: int) -> NDArray[np.int32]:
    """Builds the array for `size` rows, padding included, in tiles of up to `tile_rows` rows."""
    tokens, positions, slots, outputs, tiles, tables, in_lines, branches = fields = [
        [-(field == POSITION.value)] * size for field in range(FIELDS)
    ]
    lists: list[int] = []
    row = output = 0
    for (ids, parents), pages, start, wanted, cached in segments:
        table = FIELDS * size + len(lists)
        lists += pages
        # For each node, and for the sequence at -1: its IN_LINE count, and its BRANCH slots.
        paths: dict[int, tuple[int, list[int]]] = {-1: (start, [])}
        tile = -1
        for node, parent in enumerate(parents):
            index, (in_line, branch) = start + node, paths[parent]
            slot = pages[index // PAGE_SLOTS] * PAGE_SLOTS + index % PAGE_SLOTS
            in_line, branch = (
                (index + 1, branch) if in_line == index else (in_line, [*branch, slot])
            )
            paths[node] = in_line, branch
            if node < cached:
                continue
            if tile < 0 or parent != node - 1 or tiles[tile] == tile_rows:
                tile = row
            tokens[row], positions[row], slots[row] = ids[node], in_line + len(branch) - 1, slot
            tiles[tile] += 1
            tables[tile], in_lines[tile], branches[tile] = (
                table,
                in_line,
                FIELDS * size + len(lists),
            )
            lists += branch
            row += 1
        outputs[output : output + wanted] = range(row - wanted, row)
        output += wanted
    return np.array([value for values in (*fields, lists) for value in values], np.int32)
