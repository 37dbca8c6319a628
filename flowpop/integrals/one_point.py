"""Tabulated sums at a single point, in one step that can be recorded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from flowpop.integrals.integrand import Indices
from flowpop.integrals.integrator import Batch
from flowpop.integrals.tabulated import Tabulated


class OnePoint(Tabulated):
    """`sums` on a CPU, for batches of one point and without gradients.

    Args:
        sums: The sums to evaluate. Their tables and rows are shared, not copied.
        call: Applies a function of arrays to tensors, as `Recorder.call` does.
    """

    def __init__(self, sums: Tabulated, call: Callable[..., Tensor]) -> None:
        vars(self).update(vars(sums))
        self._call = call

    def sums(self, batch: Batch, starts: Indices | None = None) -> Tensor:
        """Σw and Σw² of each set, as float64 (2, sets, 1)."""
        logs = self._values(batch).logs
        extra = self._untabulated(batch, slice(0, len(self.integrand)))
        if self._moving:
            moving = self._moving.read(logs, slice(None))
            extra = moving if extra is None else moving + extra
        rows = self._index, self._weight, self._offset, self._square_weights[:, 0]
        arrays: list[Any] = [*(x.numpy() for x in rows), self.integrand.starts]
        add_up = partial(_add_up, *arrays)
        return self._call(add_up, logs) if extra is None else self._call(add_up, logs, extra)


def _add_up(
    index: np.ndarray,
    weight: np.ndarray,
    offset: np.ndarray,
    square_weight: np.ndarray,
    starts: Indices,
    logs: np.ndarray,
    extra: np.ndarray | None = None,
) -> np.ndarray:
    from flowpop.integrals.kernel import sum_at_one_point

    offset = offset if extra is None else offset + extra[..., 0]
    out, taps = np.zeros((2, len(starts) - 1)), (0,) * index.shape[2]
    sum_at_one_point(logs.ravel(), index, weight, offset, square_weight, starts, taps, out)
    return out[..., None]
