"""The ways to get VT for fitted sums. The plainest is the sum over the found injections."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from flowpop.emulators.pdet import PDetEmulator
from flowpop.emulators.vt import VTEmulator
from flowpop.integrals.integrator import Integrator, SampleSum
from flowpop.population.priors import Box
from flowpop.sums.base import Check
from flowpop.sums.fit import Fit
from flowpop.sums.study import Study


class FittedVT(NamedTuple):
    """The integrators of VT for one fit.

    Attributes:
        name: What a result calls them.
        fast: For the sampler.
        full: Its judge, in single precision.
        exact: The judge of that, in double precision.
        far: What takes the place of `fast` far from the posterior.
        detected: The weighted sources whose sum is `full`.
        emulator: The network behind `fast`, if there is one.
        box: The parameters' ranges, if `fast` holds only within those.
        slack: See `Sums`.
    """

    name: str
    fast: Integrator
    full: Integrator
    exact: Integrator
    far: Integrator
    detected: SampleSum
    emulator: VTEmulator | PDetEmulator | None = None
    box: Box | None = None
    slack: float = 1.005


@dataclass(frozen=True, eq=False)
class Selection(ABC):
    """A way to get VT."""

    study: Study

    local = True
    """Whether the fast sums need hold only near the posterior."""

    @abstractmethod
    def fitted(self, fit: Fit) -> FittedVT:
        """The integrators, made accurate around the posterior that `fit` covers."""

    def after(self, vt: FittedVT, check: Check) -> "Selection":
        """The way to go on with, after the sums that had `vt` failed this `check`."""
        return self


@dataclass(frozen=True, eq=False)
class InjectionSum(Selection):
    """VT as the sum over the found injections."""

    local: bool = True

    def fitted(self, fit: Fit) -> FittedVT:
        full = fit.full(self.study.found.integrand)
        fast = fit.fast_vt(full)
        name, far = ("grid", full) if fit.local else ("separable", fast)
        return FittedVT(name, fast, full, self.study.found, far, full)
