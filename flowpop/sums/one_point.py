"""A function of a likelihood, made quick at a single point. MultiNest and `Target` use it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.emulators.pdet_sums import PDetSums
from flowpop.integrals.integrator import SampleSum
from flowpop.integrals.one_point import OnePoint
from flowpop.integrals.tabulated import Tabulated
from flowpop.likelihood import Likelihood
from flowpop.sums.guarded import GuardedPeaks
from flowpop.tracing.recorder import NotRecordable, Program, Recorder

logger = logging.getLogger(__name__)

Function = Callable[[Likelihood, Tensor], Sequence[Tensor]]
"""From a likelihood and points (batch, dimension) to some results, each with a row a point."""

TRIALS = 6
"""How many points a recording should be checked at."""

# A recording is used only if it agrees with torch to these tolerances. They allow for rounding,
# which differs between torch and NumPy in single precision.
_ABSOLUTE, _RELATIVE = 2e-3, 1e-4


class AtOnePoint:
    """`function` at a point (dimension,), with NumPy in and out.

    On a CPU it runs a recording of the function: a list of NumPy operations, made by `Recorder`.
    Where there can be none, as for a user's density that is normalised by adaptive quadrature, it
    calls the function itself.

    Args:
        function: Takes a likelihood and a batch of points, and returns some tensors.
        likelihood: Its first argument.
        trials: A few valid points (count, dimension). The function is recorded at the first, and
            the recording is checked at all of them.

    Attributes:
        program: The recording, if there is one.
    """

    def __init__(self, function: Function, likelihood: Likelihood, trials: Tensor) -> None:
        self._function, self._likelihood = function, likelihood
        self.program: Program | None = None
        if likelihood.device.type == "cpu":
            self.program = self._record(trials)

    def __call__(self, point: Array) -> tuple[Any, ...]:
        """The function's results at `point`, (dimension,), as NumPy values."""
        return (self.program and self.program(point)) or self._in_torch(point)

    def lightest(self) -> Callable[[Array], Any]:
        """The recording if it serves every point, as it is far smaller to pickle; else `self`."""
        return self.program if self.program and not self.program.has_branches else self

    @torch.no_grad()
    def _in_torch(self, point: Array) -> tuple[Any, ...]:
        points = torch.tensor(point[None], device=self._likelihood.device)
        return tuple(x[0].cpu().numpy() for x in self._function(self._likelihood, points))

    @torch.no_grad()
    def _record(self, trials: Tensor) -> Program | None:
        points = trials.numpy()
        expected, first = [self._in_torch(point) for point in points], trials[:1].clone()
        recorder = Recorder(first)
        own = self._likelihood
        events, selection = _for_one_point(own.events, recorder), own.selection
        if isinstance(selection, PDetSums):
            selection = selection.through(_for_one_point(selection.sums, recorder))
        elif isinstance(selection, SampleSum):
            selection = _for_one_point(selection, recorder)
        likelihood = replace(own, events=events, selection=selection)
        if isinstance(likelihood, GuardedPeaks):
            likelihood = replace(likelihood, own=_for_one_point(likelihood.own, recorder))
        try:
            with recorder:
                outputs = [x[0] for x in self._function(likelihood, first)]
        except NotRecordable:
            logger.info("Single points are slower, since this model cannot be recorded.")
            return None
        program = recorder.program(outputs)
        for point, values in zip(points, expected, strict=True):
            pairs = zip(program(point) or values, values, strict=True)
            if not all(np.allclose(*pair, _RELATIVE, _ABSOLUTE, equal_nan=True) for pair in pairs):
                logger.info("Single points are slower, since this model computes outside torch.")
                return None
        return program


def _for_one_point(sums: SampleSum, recorder: Recorder) -> SampleSum:
    return OnePoint(sums, recorder.call) if isinstance(sums, Tabulated) else sums
