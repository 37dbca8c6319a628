"""What a mass, spin or redshift model is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import mul

import torch
from torch import Tensor

from flowpop.population.coordinates import Support
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper, Prior
from flowpop.population.trends import Trend


@dataclass(frozen=True)
class Factor:
    """One factor of a density, for a batch of hyper-parameters.

    The fast evaluators tabulate factors of one or two coordinates, so a density is quickest when
    it is split into as many factors as it has.

    Attributes:
        axes: The names of the coordinates that it depends on. A normalising constant has none.
        density: Takes a (points, 1) tensor for each of `axes`, and returns (points, batch).
        smooth: Whether it has no step or narrow peak, so that a coarse table may be tried first.
    """

    axes: tuple[str, ...]
    density: Callable[..., Tensor]
    smooth: bool = False


def product(factors: Iterable[Factor], columns: Mapping[str, Tensor]) -> Tensor:
    """The product of `factors` at the coordinates `columns`."""
    values = [factor.density(*(columns[axis] for axis in factor.axes)) for factor in factors]
    # The smallest go first, so that constants are multiplied together before they are spread.
    ordered = sorted(values, key=lambda value: value.numel())
    return reduce(mul, ordered) if values else torch.ones(())


def axes_of(factors: Iterable[Factor]) -> set[str]:
    """Every coordinate that one of `factors` depends on."""
    return {axis for factor in factors for axis in factor.axes}


class Component(ABC):
    """A mass, spin or redshift model. Subclass it for a model that one function cannot express.

    The factors of a mass model multiply to p(m1, q), and those of a spin model to
    p(a1, a2, cos t1, cos t2), or to a density in `chi_eff`, `chi_p` or both. Each must be
    normalised, given the coordinates of earlier roles, and flowpop checks that it is. The factors
    of a redshift model multiply to R(z)/R(0).

    Attributes:
        mass_edges: Parameters that are ends of the mass range, and so must stay in the support.
        limits: The range in which a parameter has a meaning, where that is not every number.
        shares: Parameters that are shares of one whole, so that their sum is at most 1.
        pairing_parameters: Parameters of a mass model that describe only the secondary, and so may
            change with the primary's mass.
        conditions: Coordinates that `factors` reads from `hyper`, as if they were parameters.
        trends: Trends that are part of the model.
        broadcasts: Whether the factors accept coordinates and parameters of any shapes that
            broadcast, and read `hyper` only when they are called. Trends are then quicker.
        borrowed: Array parameters of another role's model that this one also reads.
        rate_prior: The default prior of `rate`, if the model needs another than the usual one.
    """

    mass_edges: tuple[str, ...] = ()
    limits: Mapping[str, tuple[float, float]] = {}
    shares: tuple[str, ...] = ()
    pairing_parameters: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    trends: Mapping[str, Trend] = {}
    broadcasts: bool = False
    borrowed: tuple[str, ...] = ()
    rate_prior: Prior | None = None

    @property
    def name(self) -> str:
        """What results and messages call the model."""
        return type(self).__name__

    @abstractmethod
    def priors(self, support: Support) -> Mapping[str, Prior | None]:
        """Every parameter and its default prior; None where the user must give one."""

    @abstractmethod
    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """The density for `hyper`, whose numbers are (batch,) and whose arrays (batch, size)."""

    def allowed(self, hyper: Hyper) -> Tensor | bool:
        """Which points of `hyper` meet the model's constraints. The prior is cut to those."""
        return True
