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
# The same for log₂(1 + x), where 1 + x is in [√½, √2].
_L0, _L1, _L2, _L3, _L4, _L5, _L6 = (
    np.polynomial.Chebyshev.interpolate(lambda x: np.log2(1 + x), 6, (0.5**0.5 - 1, 2**0.5 - 1))
    .convert(kind=np.polynomial.Polynomial)
    .coef.astype(np.float32)
)
_BITS_OF_LEAST, _BITS_OF_ROOT_HALF, _BITS_OF_INFINITY = np.array(
    [np.finfo(np.float32).tiny, 0.5**0.5, np.inf], np.float32
).view(np.int32)
# This repeats the tables' `ZERO`, for the same reason as `LOWEST`.
_LOG_OF_NOTHING = np.float32(-1e4)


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


@njit(inline="always", fastmath=FAST)
def _log2(value: Any) -> Any:
    """log₂ `value`, likewise. What is not a finite, positive number counts as zero."""
    bits = _to_bits(value)
    whole = np.int32(np.int32(bits - _BITS_OF_ROOT_HALF) >> 23)
    x = _from_bits(np.int32(bits - np.int32(whole << 23))) - np.float32(1)
    fraction = _L0 + x * (_L1 + x * (_L2 + x * (_L3 + x * (_L4 + x * (_L5 + x * _L6)))))
    # The bits are compared, since `FAST` lets the compiler assume that no float is NaN.
    is_usable = (bits >= _BITS_OF_LEAST) & (bits < _BITS_OF_INFINITY)
    return np.float32(whole) + fraction if is_usable else _LOG_OF_NOTHING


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
    moving: Any,
    rest: Any,
    block: int,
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
            if moving.shape[0]:
                for lane in range(LANES):
                    exponent[lane] += moving[row, part, lane]
            if rest.shape[1]:
                for lane in range(LANES):
                    exponent[lane] += _log2(rest[row, part, block, lane])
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
    moving: Any,
    rest: Any,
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
        moving: What `MovingRows` read from the tables, (blocks, rows or 0, terms, lanes).
        rest: The product of the factors that have no table, (rows, terms or 0, blocks, lanes).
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
            moving[block][first:last],
            rest[first:last],
            block,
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
