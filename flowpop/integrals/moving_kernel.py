"""`MovingRows.read` for a CPU, compiled by Numba.

As in kernel.py, the batch is cut into blocks of `LANES` points. The innermost loops run over the
points of one block, so that the compiler can use vector instructions.
"""

from typing import Any

import numpy as np
from numba import carray, njit

from flowpop.integrals.kernel import FAST, LANES, compiled, stack_space
from flowpop.integrals.tables import ZERO

# Keeps a position inside the last cell, so that the node after it exists.
_JUST_BELOW_ONE = np.float32(1 - 1e-6)


@njit(fastmath=FAST, error_model="numpy")
def _read_rows(
    table: Any,
    shift_node: Any,
    shift_fraction: Any,
    edges: Any,
    first_node: Any,
    weights: Any,
    units: Any,
    layout: Any,
    unit_per_shift: Any,
    out: Any,
) -> None:
    shift, total = carray(stack_space(), LANES), carray(stack_space(), LANES)
    lower, upper = carray(stack_space(), LANES), carray(stack_space(), LANES)
    share, index = carray(stack_space(), LANES), carray(stack_space(), LANES).view(np.uint32)
    flat = table.reshape(-1)
    for row in range(out.shape[0]):
        node, fraction = np.uint32(shift_node[row]), shift_fraction[row]
        low, high = edges[row, 0], edges[row, 1]
        for lane in range(LANES):
            shift[lane] = table[node, lane] + fraction * (table[node + 1, lane] - table[node, lane])
        for part in range(out.shape[1]):
            for lane in range(LANES):
                inside = (shift[lane] >= low) & (shift[lane] <= high)
                total[lane] = np.float32(0) if inside else np.float32(ZERO)
            for tap in range(units.shape[2]):
                weight, cells = weights[row, part, tap], np.float32(layout[1, part, tap])
                start = np.int32(first_node[row, part, tap] * LANES)
                stride = np.int32(layout[0, part, tap] * LANES)
                centre, speed = units[row, part, tap] * cells, unit_per_shift * cells
                last, next_nodes = cells * _JUST_BELOW_ONE, flat[stride:]
                # The table look-ups cannot be vectorised. They have a loop of their own, so that
                # the loops before and after it can be.
                for lane in range(LANES):
                    place = min(max(centre - speed * shift[lane], np.float32(0)), last)
                    below = np.int32(place)
                    index[lane] = start + below * stride + np.int32(lane)
                    share[lane] = place - np.float32(below)
                for lane in range(LANES):
                    lower[lane], upper[lane] = flat[index[lane]], next_nodes[index[lane]]
                for lane in range(LANES):
                    total[lane] += weight * (
                        lower[lane] + share[lane] * (upper[lane] - lower[lane])
                    )
            for lane in range(LANES):
                out[row, part, lane] = total[lane]


@compiled
def read_moving(
    first: int,
    last: int,
    tables: Any,
    shift_node: Any,
    shift_fraction: Any,
    edges: Any,
    first_node: Any,
    weights: Any,
    units: Any,
    layout: Any,
    unit_per_shift: Any,
    out: Any,
) -> None:
    """Interpolate the mass tables for each row, and write the sum of the logarithms into `out`.

    Args:
        first: The row to start at. Each row is a job for `on_threads`.
        last: The row to stop before.
        tables: The tables of logarithms, followed by the table of shifts, (blocks, nodes, lanes).
        shift_node: The node of the shifts' table below each row, (rows,).
        shift_fraction: The row's fraction of the distance to the next node, (rows,).
        edges: The least and the greatest shift that keep a row inside the support, (rows, 2).
        first_node: The index of each tap's first node, (rows, terms, taps).
        weights: Each tap's weight, likewise.
        units: The row's position along the mass before any shift, from 0 to 1, likewise.
        layout: Each tap's step between nodes and its number of cells, (2, terms, taps).
        unit_per_shift: How far a shift of 1 moves that position.
        out: Receives the sums over the taps, (blocks, rows, terms, lanes).
    """
    for block in range(len(tables)):
        _read_rows(
            tables[block],
            shift_node[first:last],
            shift_fraction[first:last],
            edges[first:last],
            first_node[first:last],
            weights[first:last],
            units[first:last],
            layout,
            unit_per_shift,
            out[block][first:last],
        )
