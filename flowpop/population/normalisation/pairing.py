"""Mass models of the form p(m1) · p(q | m1), where p(q | m1) ∝ q^β S(m2)."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from flowpop.population.component import Component, Factor
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper, Prior, Uniform
from flowpop.population.shapes import Density, at_most, level_above, power_integral, taper

PIVOT = 20.0
"""Masses are divided by this before they are raised to a power, to stay in single precision."""


def pairing_priors() -> dict[str, Prior]:
    """The default priors of the mass ratio's slope and of the taper."""
    return {"beta": Uniform(-2, 7), "mmin": Uniform(2, 10), "delta_m": Uniform(0, 10)}


class PairedMass(Component):
    r"""The base of mass models whose mass ratio is a power law, with a taper at low masses.

    $$p(m_1) \propto f(m_1)\, S(m_1), \qquad p(q \mid m_1) \propto q^\beta S(q\, m_1)$$

    S rises smoothly from 0 at `mmin` to 1 at `mmin + delta_m`, as in arXiv:1801.02699. A subclass
    gives the shape f as `primary`, and this class normalises both densities.

    Attributes:
        primary_taper: The names of the lowest mass (the foot) and the width of the primary's taper.
        secondary_taper: The same for the secondary.
        is_steep: Whether β may lie far below −2, where the integral over partners is harder.
    """

    primary_taper = ("mmin", "delta_m")
    secondary_taper = ("mmin", "delta_m")
    is_steep = False
    mass_edges: tuple[str, ...] = ("mmin",)
    pairing_parameters: tuple[str, ...] = ("beta",)
    limits = {"delta_m": (0.0, math.inf)}  # noqa: RUF012
    broadcasts = True

    @abstractmethod
    def primary(self, hyper: Hyper, support_max: float) -> Density:
        """The shape of p(m1) before tapering, up to a constant."""

    @abstractmethod
    def breaks(self, hyper: Hyper, support_max: float) -> list[Tensor]:
        """Masses at which `primary` has a step, a kink or the flank of a peak."""

    def area(self, hyper: Hyper, domain: Domain) -> Tensor:
        """∫ primary(m) S(m) dm."""
        low, width = (hyper[name] for name in self.primary_taper)
        high = domain.support.mass_max
        primary, rise = self.primary(hyper, high), taper(low, width)
        breaks = [low + width / 2, low + width, *self.breaks(hyper, high)]
        return domain.integrate(lambda mass: primary(mass) * rise(mass), low, breaks)

    def primary_factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """p(m1) without its taper."""
        high = domain.support.mass_max
        return [
            Factor((), lambda: reciprocal(self.area(hyper, domain))),
            Factor(("mass_1_source",), lambda mass: self.primary(hyper, high)(mass)),
        ]

    def rise(self, hyper: Hyper, names: tuple[str, str]) -> Density:
        """The taper whose foot and width have these `names`."""
        return lambda mass: taper(*(hyper[name] for name in names))(mass)

    def taper_factors(self, hyper: Hyper) -> list[Factor]:
        """The secondary's taper at m2, and the primary's taper over the secondary's at m1.

        The integral over partners is taken relative to the secondary's taper at m1, which leaves it
        smooth. Where both bodies have one taper, the ratio of the two is 1.
        """
        first, second = (self.rise(hyper, x) for x in (self.primary_taper, self.secondary_taper))
        factors = [Factor(("mass_2_source",), second)]
        if self.primary_taper != self.secondary_taper:
            factors.append(Factor(("mass_1_source",), lambda m: first(m) * reciprocal(second(m))))
        return factors

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        return [*self.primary_factors(hyper, domain), *self.pairing_factors(hyper, domain)]

    def pairing_factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """p(q | m1), times the primary's taper."""

        # p(q | m1) is divided by its integral over m2, which falls to zero as m1 nears the taper's
        # foot. That divergence is made a cheap factor of its own. The costly integral then stays
        # smooth, so a small table can hold it.
        def divergence(mass: Tensor) -> Tensor:
            low, width = (hyper[name] for name in self.secondary_taper)
            height, width = _past_foot(mass - low, low), _past_foot(width, low)
            return (1 - at_most(mass, low)) * (height + width) / height.square()

        def per_partner(mass: Tensor) -> Tensor:
            low, width = (hyper[name] for name in self.secondary_taper)
            height, width = _past_foot(mass - low, low), _past_foot(width, low)
            rule = domain.fine_taper_rule if self.is_steep else domain.taper_rule
            partners = partner_integral(mass, hyper["beta"], low, width, rule)
            return mass * (height / (height + width)) * (height / partners)

        def secondary(mass: Tensor) -> Tensor:
            return torch.exp2(hyper["beta"] * torch.log2(mass / PIVOT))

        return [
            *self.taper_factors(hyper),
            Factor(("mass_1_source",), divergence),
            Factor(("mass_1_source",), per_partner, smooth=True),
            Factor(("mass_2_source",), secondary),
        ]


def reciprocal(integral: Tensor) -> Tensor:
    """1/`integral`, kept finite, and with a finite gradient, where the integral vanishes."""
    return integral.clamp(min=1e-150 if integral.dtype == torch.float64 else 1e-18).reciprocal()


def _past_foot(distance: Tensor, low: Tensor) -> Tensor:
    """A `distance` above the mass `low`, held at the least that the precision can resolve."""
    return distance.maximum(low * (1e-10 if low.dtype == torch.float64 else 1e-5))


def partner_integral(
    mass: Tensor, beta: Tensor, low: Tensor, width: Tensor, taper_rule: Tensor
) -> Tensor:
    """∫ (m2/pivot)^beta S(m2) dm2 up to `mass`, over S(`mass`).

    It is the Gauss rule `taper_rule` on the taper, and a formula above it.
    """
    order, last = len(taper_rule) // 2, taper_rule.shape[1] - 1

    def within_taper(mass: Tensor) -> Tensor:
        end = (_past_foot(mass - low, low) / width).clamp(max=1)
        position = end * last
        start = position.detach().nan_to_num().floor().clamp(max=last - 1)
        index, offset = start.int(), position - start
        rule = [torch.lerp(_read(row, index), _read(row[1:], index), offset) for row in taper_rule]
        foot, reach = low / PIVOT, end * (width / PIVOT)
        total = sum(
            weight * torch.exp2(beta * torch.addcmul(foot, reach, node).log2())
            for node, weight in zip(rule[:order], rule[order:], strict=True)
        )
        return total * (end.square() * width)

    log_top = torch.log((low + width) / PIVOT)
    log_range = (torch.log(mass / PIVOT) - log_top).clamp(min=0)
    above = power_integral(beta, log_range, PIVOT * torch.exp((beta + 1) * log_top))
    is_plain = max(beta.ndim, low.ndim, width.ndim) == 1
    return above + (level_above(low + width, within_taper) if is_plain else within_taper)(mass)


def _read(row: Tensor, index: Tensor) -> Tensor:
    return row.index_select(0, index.flatten()).view(index.shape)
