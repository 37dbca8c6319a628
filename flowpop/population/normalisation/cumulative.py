"""The cumulative distribution of one coordinate under a mass, spin or redshift model."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from flowpop.population.component import Factor, axes_of, product
from flowpop.population.coordinates import MASSES
from flowpop.population.domain import Domain
from flowpop.population.normalisation.normalisers import cubic_taps
from flowpop.population.shapes import Density, pick

# The bands of the mass ratio, in the fast and in the exact likelihood. Any other coordinate has the
# square of this many cells.
_FAST_BANDS, _EXACT_BANDS = 16, 64


def cumulative(factors: Sequence[Factor], axis: str, domain: Domain, batch: int) -> Density:
    """The share of the density `factors` that lies below each value of `axis`.

    The density's other coordinates are integrated over, and it need not be normalised.
    """
    bands, support = _EXACT_BANDS if domain.is_exact else _FAST_BANDS, domain.support
    shapes = [factor for factor in factors if factor.axes]
    in_cells = _in_masses if axis in MASSES else _in_cells
    below = pad(in_cells(shapes, axis, domain, bands).expand(-1, batch).cumsum(0), (0, 0, 1, 0))
    table = below / below[-1].clamp(min=torch.finfo(below.dtype).tiny ** 0.5)

    def share(values: Tensor) -> Tensor:
        if axis == "mass_ratio":
            depth = values.log() / math.log(support.mass_min / support.mass_max)
            unit = 1 - depth.clamp(1e-12, 1).sqrt()
        else:
            unit = support.to_unit(axis, values)
        taps = cubic_taps(unit, len(table))
        return torch.stack([pick(table, tap.node) * tap.weight for tap in taps]).sum(0).clamp(0, 1)

    return share


def _half_steps(domain: Domain, cells: int) -> Tensor:
    """The edges of even cells from 0 to 1, with their middles in between, (2 · cells + 1, 1)."""
    return torch.linspace(0, 1, 2 * cells + 1, dtype=domain.dtype, device=domain.device)[:, None]


def _in_cells(factors: Sequence[Factor], axis: str, domain: Domain, bands: int) -> Tensor:
    """The probability in each cell of a spin or of the redshift, (cells, batch)."""
    places = domain.support.from_unit(axis, _half_steps(domain, bands**2))
    linked = {axis}
    for _ in factors:
        linked |= axes_of(factor for factor in factors if linked & {*factor.axes})
    columns, weights = {axis: places[1::2]}, places[::2].diff(dim=0)
    for depth, other in enumerate(sorted(linked - {axis}), start=2):
        low, high = domain.support.ends(other)
        columns[other] = low + (high - low) * domain.unit_nodes.view(-1, *[1] * depth)
        weights = weights * domain.unit_weights.view(-1, *[1] * depth)
    values = product([factor for factor in factors if linked & {*factor.axes}], columns) * weights
    return values.reshape(-1, *values.shape[-2:]).sum(0)


def _in_masses(factors: Sequence[Factor], axis: str, domain: Domain, bands: int) -> Tensor:
    """The probability in each cell of m1, or in each band of q, (cells, batch).

    Both masses have one even grid in ln m, so a fixed q is a fixed shift between them. Factors of
    m2 alone are then integrated once for all m1. The bands get narrower towards q = 1, where the
    lightest primaries have all their partners.
    """
    support, cells = domain.support, bands**2
    masses = support.nodes("mass_1_source", _half_steps(domain, cells))
    # Staggered nodes keep the sum finite at a primary that is just above the lowest mass.
    first, second = masses[2::2], masses[1::2]
    of_first, of_second = ([one for one in factors if one.axes == (m,)] for m in MASSES[:2])
    joint = [factor for factor in factors if factor.axes not in (MASSES[:1], MASSES[1:2])]
    heights = product(of_first, {"mass_1_source": first}).to(first.device).expand(cells, -1)
    partners = (product(of_second, {"mass_2_source": second}) * second).cumsum(0)

    by_ratio, by_mass = [], heights.new_zeros(())
    for near, far in itertools.pairwise(band**2 for band in range(bands + 1)):
        inside = partners[: cells - near] - pad(partners[: cells - far], (0, 0, far - near, 0))
        middle = (support.mass_min / support.mass_max) ** ((near + far) / 2 / cells)
        ratio = (support.mass_min / first[near:]).clamp(min=middle)
        columns = dict(zip(MASSES, (first[near:], first[near:] * ratio, ratio), strict=True))
        band = inside * heights[near:]
        band = band * product(joint, columns) if joint else band
        if axis == "mass_ratio":
            by_ratio.append(band.sum(0) - band[-1] / 2)
        else:
            by_mass = by_mass + pad(band, (0, 0, near + 1, 0))
    return torch.stack(by_ratio[::-1]) if by_ratio else by_mass[1:] + by_mass[:-1]
