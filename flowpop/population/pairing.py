"""Mass models of the form p(m1) · q^β S(m2), each part normalised."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from flowpop.population.component import Component, Factor
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper
from flowpop.population.shapes import Density, level_above, power_integral, taper

# Powers of m / pivot stay well inside single precision.
PIVOT = 20.0

_STEPS_PER_TAPER = 15
_RIDGE = 0.1


def resolved_taper(hyper: Hyper, names: tuple[str, str], domain: Domain) -> tuple[Tensor, Tensor]:
    """A taper's foot and width; one too sharp for the domain is widened about its middle."""
    low, width = (hyper[name] for name in names)
    if not domain.resolution:
        return low, width
    wider = width.maximum(_STEPS_PER_TAPER * domain.resolution * low)
    return low - (wider - width) / 2, wider


class PairedMass(Component):
    """p(m1) ∝ primary(m1) S(m1) and p(q | m1) ∝ q^beta S(q m1). Subclasses give `primary`."""

    primary_taper = ("mmin", "delta_m")
    secondary_taper = ("mmin", "delta_m")
    mass_edges: tuple[str, ...] = ("mmin",)
    limits = {"delta_m": (0.0, math.inf)}  # noqa: RUF012

    @abstractmethod
    def primary(self, hyper: Hyper, support_max: float) -> Density:
        """The shape of p(m1) before tapering, up to a constant."""

    @abstractmethod
    def breaks(self, hyper: Hyper, support_max: float) -> list[Tensor]:
        """Masses at which `primary` has a step, a kink or the flank of a peak."""

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        primary = self.primary_density(hyper, domain)
        beta, (low, width) = hyper["beta"], resolved_taper(hyper, self.secondary_taper, domain)
        pairing = Pairing(low, width, domain)
        within_taper = pairing.within_taper(beta)
        floor = self._floor(hyper, pairing, within_taper)

        def first(mass: Tensor) -> Tensor:
            partners = within_taper(mass) + pairing.above(beta, mass)
            return primary(mass) / partners.maximum(floor(mass)) * mass

        return [
            Factor(("mass_1_source",), first),
            Factor(("mass_2_source",), lambda mass: pairing.weight(beta, mass)),
        ]

    def _floor(self, hyper: Hyper, pairing: "Pairing", within_taper: Density) -> Density:
        """A least integral over partners, which keeps the model within what nodes can follow."""
        beta, domain = hyper["beta"], pairing.domain
        floor = pairing.floor(beta, within_taper)
        if not domain.resolution or self.primary_taper == self.secondary_taper:
            return lambda _: floor
        # Primaries that rise before their partners do would form a ridge at q = 1, of any height.
        low, width = resolved_taper(hyper, self.primary_taper, domain)
        rise, least = taper(low, width), _RIDGE * domain.resolution * low * (low / PIVOT) ** beta
        return lambda mass: floor.maximum(rise(mass) * least)

    def primary_density(self, hyper: Hyper, domain: Domain) -> Density:
        low, width = resolved_taper(hyper, self.primary_taper, domain)
        high = domain.support.mass_max
        primary, rise = self.primary(hyper, high), taper(low, width)
        breaks = [low + width / 2, low + width, *self.breaks(hyper, high)]
        area = domain.integrate(lambda mass: primary(mass) * rise(mass), low, breaks)
        scale = area.clamp(min=1e-30).reciprocal()
        scaled_rise = taper(low, width, scale)
        return lambda mass: primary(mass) * scaled_rise(mass)


class Pairing:
    """The weight (m2/pivot)^β S(m2) of a secondary, and its integral up to m1 in two parts."""

    def __init__(self, low: Tensor, width: Tensor, domain: Domain) -> None:
        self.low, self.width, self.domain = low, width.clamp(min=1e-9), domain
        self.rise = taper(low, width)
        self.log_top = torch.log((low + self.width) / PIVOT)

    def weight(self, beta: Tensor, mass: Tensor) -> Tensor:
        return torch.exp2(beta * torch.log2(mass / PIVOT)) * self.rise(mass)

    def within_taper(self, beta: Tensor) -> Density:
        """The part below the taper's top, read from a table."""
        domain, low, width = self.domain, self.low, self.width
        centroids = torch.addcmul(low / PIVOT, width / PIVOT, domain.taper_centroids)
        cells = torch.exp2(beta * centroids.log2()) * domain.taper_areas * width
        before = torch.nn.functional.pad(cells[:-1].cumsum(0), (0, 0, 1, 0))
        cells_per_mass = len(cells) / width

        def integral(mass: Tensor) -> Tensor:
            position = ((mass - low) * cells_per_mass).clamp(0, len(cells))
            start = position.detach().clamp(max=len(cells) - 1).floor()
            index = start.long()
            return torch.addcmul(before.gather(0, index), position - start, cells.gather(0, index))

        return level_above(low + width, integral)

    def floor(self, beta: Tensor, within_taper: Density) -> Tensor:
        """A least value for the integral, whose reciprocal diverges at the foot of the taper."""
        tiny = torch.full_like(beta, 1e-150 if beta.dtype == torch.float64 else 1e-15)
        if not self.domain.resolution:
            return tiny
        # Below this mass the taper changes faster than a grid can follow.
        step = self.domain.resolution * self.low
        foot = (self.low + step + (step * self.width).sqrt())[None]
        return (within_taper(foot) + self.above(beta, foot)).maximum(tiny)

    def above(self, beta: Tensor, mass: Tensor) -> Tensor:
        log_range = (torch.log(mass / PIVOT) - self.log_top).relu_()
        return power_integral(beta, log_range, PIVOT * torch.exp((beta + 1) * self.log_top))
