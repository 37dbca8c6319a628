"""The inner loop of `Tabulated` on a CPU, compiled by Numba.

For each sample it adds up weighted rows of the tables, raises 2 to that power, and adds the result
to Σw and Σw². It does so for `LANES` points of λ side by side, which the compiler turns into vector
instructions. `Tabulated.summands` is the same in plain torch, for gradients and other devices.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from flowpop.integrals.kernel_cache import keep_on_disk

# Numba supplies an intrinsic's first argument itself, which its type does not say.
_intrinsic: Callable[..., Any] = intrinsic

LANES = 64
"""The points of λ that are computed side by side."""
_ROWS_AT_ONCE = 256

# These repeat `LOG_RANGE`, since Numba's cache would not notice a change in another file.
LOWEST, HIGHEST = -60.0, 60.0
"""Summands lie between these powers of 2, or are zero, so that their squares stay in range."""

# The liberties that the compiler may take with rounding, so that it can vectorise the loops.
FAST = {"nsz", "arcp", "contract", "reassoc", "nnan", "ninf"}
# 2^x for x in [−½, ½], to 3 parts in a million: a Chebyshev fit, lowest power first.
_C0, _C1, _C2, _C3, _C4 = (
    np.polynomial.Chebyshev.interpolate(np.exp2, 4, (-0.5, 0.5))
    .convert(kind=np.polynomial.Polynomial)
    .coef.astype(np.float32)
)


@_intrinsic
def stack_space(context: Any) -> Any:
    """A pointer to `LANES` floats on the stack, which the compiler can keep in registers."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, ir.FloatType(), size=LANES)

    return types.CPointer(types.float32)(), build


@_intrinsic
def _from_bits(context: Any, bits: Any) -> Any:
    """The float that has these 32 bits."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.int32), build


@_intrinsic
def _to_bits(context: Any, value: Any) -> Any:
    """The 32 bits of this float."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.IntType(32))

    return types.int32(types.float32), build


@njit(inline="always", fastmath=FAST)
def _exp2(exponent: Any) -> Any:
    """2^exponent. The C library's would keep the loop from being vectorised."""
    bounded = min(exponent, np.float32(HIGHEST))
    whole = np.rint(bounded)
    x = bounded - whole
    fraction = _C0 + x * (_C1 + x * (_C2 + x * (_C3 + x * _C4)))
    # A float's power of 2 is stored from bit 23 upwards, so adding there multiplies by 2^whole.
    value = _from_bits(np.int32(_to_bits(fraction) + np.int32(np.int32(whole) << 23)))
    return value if exponent > np.float32(LOWEST) else np.float32(0)


def compiled(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function` on first use and keep it on disk. Other threads may run while it does."""
    return keep_on_disk(njit(nogil=True, fastmath=FAST)(function))


@njit(inline="always", fastmath=FAST)
def _add_taps(
    total: Any, table: Any, index: Any, weight: Any, row: int, part: int, first: int, last: int
) -> None:
    for tap in range(first, last):
        node, share = np.uint32(index[row, part, tap]), weight[row, part, tap]
        for lane in range(LANES):
            total[lane] += share * table[node, lane]


@njit(fastmath=FAST, error_model="numpy")
def _add_rows(
    table: Any,
    index: Any,
    weight: Any,
    shared: int,
    offset: Any,
    extra: Any,
    square_weight: Any,
    out: Any,
) -> None:
    common = carray(stack_space(), LANES)
    exponent, value = carray(stack_space(), LANES), carray(stack_space(), LANES)
    total, squares = carray(stack_space(), LANES), carray(stack_space(), LANES)
    for lane in range(LANES):
        total[lane] = squares[lane] = value[lane] = 0
    parts = index.shape[1]
    for row in range(index.shape[0]):
        counted = square_weight[row]
        for lane in range(LANES):
            common[lane] = 0
        _add_taps(common, table, index, weight, row, 0, 0, shared)
        for part in range(parts):
            for lane in range(LANES):
                exponent[lane] = common[lane] + offset[row, part]
            _add_taps(exponent, table, index, weight, row, part, shared, index.shape[2])
            if extra.shape[0]:
                for lane in range(LANES):
                    exponent[lane] += extra[row, part, lane]
            # With one term, going straight to the totals is a tenth quicker.
            if parts == 1:
                for lane in range(LANES):
                    summand = _exp2(exponent[lane])
                    total[lane] += summand
                    squares[lane] += summand * summand * counted
            else:
                for lane in range(LANES):
                    value[lane] += _exp2(exponent[lane])
        if parts > 1:
            for lane in range(LANES):
                total[lane] += value[lane]
                squares[lane] += value[lane] * value[lane] * counted
                value[lane] = 0
    for lane in range(LANES):
        out[0, lane], out[1, lane] = total[lane], squares[lane]


@compiled
def sum_segments(
    first_job: int,
    last_job: int,
    tables: Any,
    index: Any,
    weight: Any,
    offset: Any,
    shared: int,
    extra: Any,
    square_weight: Any,
    starts: Any,
    out: Any,
) -> None:
    """Write Σw and Σw² of each segment of rows into `out` (blocks, segments, 2, lanes).

    Args:
        first_job: Where to start. A job is one segment of one block; see `on_threads`.
        last_job: Where to stop.
        tables: Logarithms, (blocks, nodes, lanes).
        index: The nodes that each row reads, (rows, terms, taps).
        weight: Their weights, likewise.
        offset: The logarithm of each row's weight, (rows, terms).
        shared: How many of the first taps are the same for all terms.
        extra: Logarithms of untabulated factors, (blocks, rows or 0, terms, lanes).
        square_weight: What each row counts for in Σw², (rows,).
        starts: The first row of each segment, and then the number of rows.
        out: Receives the sums.
    """
    segments = len(starts) - 1
    for job in range(first_job, last_job):
        block, segment = job // segments, job % segments
        first, last = starts[segment], starts[segment + 1]
        _add_rows(
            tables[block],
            index[first:last],
            weight[first:last],
            shared,
            offset[first:last],
            extra[block][first:last],
            square_weight[first:last],
            out[block, segment],
        )


@compiled
def sum_at_one_point(
    table: Any,
    index: Any,
    weight: Any,
    offset: Any,
    square_weight: Any,
    starts: Any,
    taps: Any,
    out: Any,
) -> None:
    """Add Σw and Σw² of each set to `out` (2, sets), with rows side by side in place of points.

    The arguments are those of `sum_segments` for a single point, with the untabulated factors added
    to `offset`. `taps` is a tuple with an item for each tap: its length is known to the compiler,
    which unrolls that loop.
    """
    exponent, value = np.empty(_ROWS_AT_ONCE, np.float32), np.empty(_ROWS_AT_ONCE, np.float32)
    nodes, shares, parts = index.reshape(-1), weight.reshape(-1), index.shape[1]
    for own in range(len(starts) - 1):
        for first in range(starts[own], starts[own + 1], _ROWS_AT_ONCE):
            count = min(_ROWS_AT_ONCE, starts[own + 1] - first)
            value[:] = 0
            for part in range(parts):
                for row in range(count):
                    place = np.uint64(((first + row) * parts + part) * len(taps))
                    total = offset[np.uint64(first + row), part]
                    for tap in range(len(taps)):
                        at = place + np.uint64(tap)
                        total += shares[at] * table[np.uint32(nodes[at])]
                    exponent[row] = total
                for row in range(count):
                    value[row] += _exp2(exponent[row])
            sums = squares = np.float32(0)
            counted = square_weight[first : first + count]
            for row in range(count):
                sums += value[row]
                squares += value[row] * value[row] * counted[row]
            out[0, own] += sums
            out[1, own] += squares
