"""Mass models of the form p(m1) · q^β S(m2), each part normalised."""

import math
from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from flowpop.population.component import Component, Factor
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper
from flowpop.population.shapes import at_most, power_integral, taper

# Powers of m / pivot stay well inside single precision.
PIVOT = 20.0

Density = Callable[[Tensor], Tensor]


class PairedMass(Component):
    """p(m1) ∝ primary(m1) S(m1) and p(q | m1) ∝ q^beta S(q m1). Subclasses give `primary`."""

    primary_taper = ("mmin", "delta_m")
    secondary_taper = ("mmin", "delta_m")
    mass_edges: tuple[str, ...] = ("mmin",)
    limits = {"delta_m": (0, math.inf)}  # noqa: RUF012

    @abstractmethod
    def primary(self, mass: Tensor, hyper: Hyper, support_max: float) -> Tensor:
        """The shape of p(m1) before tapering, up to a constant."""

    @abstractmethod
    def breaks(self, hyper: Hyper, support_max: float) -> list[Tensor]:
        """Masses at which `primary` has a step, a kink or the flank of a peak."""

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        primary = self.primary_density(hyper, domain)
        beta, (low, width) = hyper["beta"], (hyper[name] for name in self.secondary_taper)
        pairing = Pairing(low, width, domain)
        cumulative = pairing.tabulate(beta)

        def first(mass: Tensor) -> Tensor:
            resolved = pairing.resolved(mass)
            partners = pairing.within_taper(cumulative, resolved) + pairing.above(beta, resolved)
            return primary(mass) / partners.clamp(min=pairing.tiny) * mass

        return [
            Factor(("mass_1_source",), first),
            Factor(("mass_2_source",), lambda mass: pairing.weight(beta, mass)),
        ]

    def primary_density(self, hyper: Hyper, domain: Domain) -> Density:
        low, width = (hyper[name] for name in self.primary_taper)
        high = domain.support.mass_max

        def shape(mass: Tensor) -> Tensor:
            return self.primary(mass, hyper, high) * taper(mass, low, width)

        breaks = [low + width / 2, low + width, *self.breaks(hyper, high)]
        scale = domain.integrate(shape, low, breaks).clamp(min=1e-30).reciprocal()
        return lambda mass: shape(mass) * (scale * at_most(mass, high))


class Pairing:
    """The weight (m2/pivot)^β S(m2) of a secondary, and its integral up to m1 in two parts."""

    def __init__(self, low: Tensor, width: Tensor, domain: Domain) -> None:
        self.low, self.width, self.domain = low, width.clamp(min=1e-9), domain
        self.log_top = torch.log((low + self.width) / PIVOT)
        self.tiny = 1e-150 if domain.dtype == torch.float64 else 1e-15

    def weight(self, beta: Tensor, mass: Tensor) -> Tensor:
        return torch.exp(beta * torch.log(mass / PIVOT)) * taper(mass, self.low, self.width)

    def resolved(self, mass: Tensor) -> Tensor:
        """`mass`, held above the foot of the taper, where 1/∫weight diverges between nodes."""
        if not self.domain.resolution:
            return mass
        step = self.domain.resolution * self.low
        return torch.maximum(mass, self.low + step + (step * self.width).sqrt())

    def tabulate(self, beta: Tensor) -> tuple[Tensor, Tensor]:
        """The integral up to the start of each cell of the taper, and over that cell."""
        mass = torch.addcmul(self.low, self.width, self.domain.taper_centroids)
        cells = torch.exp(beta * torch.log(mass / PIVOT)) * self.domain.taper_areas * self.width
        return torch.nn.functional.pad(cells[:-1].cumsum(0), (0, 0, 1, 0)), cells

    def within_taper(self, table: tuple[Tensor, Tensor], mass: Tensor) -> Tensor:
        before, cells = table
        position = ((mass - self.low) * (len(cells) / self.width)).clamp(0, len(cells))
        start = position.detach().clamp(max=len(cells) - 1).floor()
        index = start.long()
        return torch.addcmul(before.gather(0, index), position - start, cells.gather(0, index))

    def above(self, beta: Tensor, mass: Tensor) -> Tensor:
        log_range = (torch.log(mass / PIVOT) - self.log_top).clamp(min=0)
        return power_integral(beta, log_range) * (PIVOT * torch.exp((beta + 1) * self.log_top))
