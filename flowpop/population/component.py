"""What a mass, spin or redshift model is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import mul

from torch import Tensor

from flowpop.data.samples import MASS_REDSHIFT, SPINS
from flowpop.population.domain import Domain, Support
from flowpop.population.priors import Hyper, Prior

AXES = (*MASS_REDSHIFT, "mass_2_source", *SPINS)


@dataclass(frozen=True)
class Factor:
    """One factor of a density, for a batch of hyper-parameters.

    `density` takes a (points, 1) tensor for each of `axes` and returns (points, batch). The axes
    decide which evaluator a model gets, so split a density into as many factors as it has.
    One of two axes that is `smooth` may be interpolated from a coarse table. One that was
    smoothed for a grid gives its `roughness`: the true local mean of its square over its own.
    """

    axes: tuple[str, ...]
    density: Callable[..., Tensor]
    smooth: bool = False
    roughness: Callable[..., Tensor] | None = None


def product(factors: Iterable[Factor], coordinates: Mapping[str, Tensor]) -> Tensor:
    return reduce(mul, (f.density(*(coordinates[axis] for axis in f.axes)) for f in factors))


class Component(ABC):
    """A mass, spin or redshift model.

    A mass model's factors multiply to p(m1, q), a spin model's to p(a1, a2, cos t1, cos t2), both
    normalised, and a redshift model's to R(z)/R(0).
    """

    mass_edges: tuple[str, ...] = ()
    """Parameters that are ends of the mass range, and so must stay inside the support."""

    limits: Mapping[str, tuple[float, float]] = {}
    """The range in which a parameter has a meaning, where that is not every number."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @abstractmethod
    def priors(self, support: Support) -> Mapping[str, Prior | None]:
        """Every parameter and its default prior; None where the user must give one."""

    @abstractmethod
    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]: ...

    def allowed(self, hyper: Hyper) -> Tensor | bool:
        """Where the prior lives. It is renormalised to this region."""
        return True
