"""Which sample sets should share one matrix product."""

import numpy as np

# Costs in multiply-adds, from profiles on a CPU.
_REDSHIFT_NODES = 5
_ELEMENTWISE = 25
_CALL = 3e6
_LARGEST_GROUP = 24


def group_windows(windows: np.ndarray, batch: int) -> list[np.ndarray]:
    """Split sets with these (set, axis, start or stop) windows into groups, at the least cost.

    A group pays for the union of its windows, and once for launching its kernels.
    """
    order = np.argsort(windows.mean(2) @ [1, 2], kind="stable")
    ranked = windows[order]
    # One point is limited by memory traffic, which costs as much as a few dozen multiply-adds.
    call = _CALL / max(batch, 32)
    best, previous = np.zeros(len(order) + 1), np.zeros(len(order) + 1, dtype=int)
    for stop in range(1, len(order) + 1):
        tail = ranked[max(stop - _LARGEST_GROUP, 0) : stop][::-1]
        height, width = (
            np.maximum.accumulate(tail[..., 1]) - np.minimum.accumulate(tail[..., 0])
        ).T
        sizes, columns = np.arange(1, len(tail) + 1), width * _REDSHIFT_NODES
        cost = sizes * height * (columns + _ELEMENTWISE) + columns * _ELEMENTWISE + call
        total = best[stop - sizes] + cost
        best[stop], previous[stop] = total.min(), stop - sizes[total.argmin()]
    groups, stop = [], len(order)
    while stop:
        groups.append(order[previous[stop] : stop])
        stop = previous[stop]
    return groups
