"""The density of χ_eff and χ_p for isotropic spins with uniform magnitudes.

A model p(χ) in effective spins means the isotropic density times p(χ) / p_iso(χ | q): it changes
how often each χ occurs, and leaves the spins at a given χ as they were. This file gives p_iso.

One isotropic spin, of magnitude up to A, has a part z along the orbit's axis and a part p in its
plane with density p / (2 A (p² + z²)). χ_eff fixes one z given the other, which leaves an integral
in one dimension. Its pieces are cut wherever the integrand has a kink or a logarithmic peak.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.population.coordinates import MAX_SPIN, coordinate, precession_weight

_ROWS_AT_ONCE = 1024
_NODES = 16


def isotropic_density(sources: Mapping[str, Array], axes: tuple[str, ...]) -> Array:
    """p_iso of `axes`, which are `chi_eff`, `chi_p` or both, given each source's mass ratio."""
    columns = [torch.tensor(coordinate(sources, axis).copy()) for axis in ("mass_ratio", *axes)]
    if axes == ("chi_p",):
        return _precessing(*columns).numpy()
    pieces = zip(*(column.split(_ROWS_AT_ONCE) for column in columns), strict=True)
    return torch.cat([_with_effective(*piece) for piece in pieces]).numpy()


def _precessing(ratio: Tensor, chi_p: Tensor) -> Tensor:
    weight = precession_weight(ratio)
    first, second = ((in_plane / MAX_SPIN).clamp(max=1) for in_plane in (chi_p, chi_p / weight))

    def below(x: Tensor) -> Tensor:
        return x * x.acos() + 1 - (1 - x * x).sqrt()

    return (first.acos() * below(second) + below(first) * second.acos() / weight) / MAX_SPIN


def _with_effective(ratio: Tensor, chi_eff: Tensor, chi_p: Tensor | None = None) -> Tensor:
    """The integral over the lighter body's z, with all spins in units of the largest."""
    total = (1 + ratio) * chi_eff / MAX_SPIN
    low, high = ((total - 1) / ratio).clamp(min=-1), ((total + 1) / ratio).clamp(max=1)
    breaks = [low, high, torch.zeros_like(low), total / ratio]
    if chi_p is not None:
        weight = precession_weight(ratio)
        first_p, second_p = chi_p / MAX_SPIN, chi_p / MAX_SPIN / weight
        first_reach, second_reach = ((1 - p * p).clamp(min=0).sqrt() for p in (first_p, second_p))
        breaks += [side * second_reach for side in (-1, 1)]
        breaks += [(total + side * first_reach) / ratio for side in (-1, 1)]
    edges = torch.stack(breaks).minimum(high).maximum(low).sort(0).values[:, None]
    nodes, weights = _crowded_rule()
    widths = edges[1:] - edges[:-1]
    second = edges[:-1] + widths * nodes
    first_2, second_2 = (z.square().clamp(1e-200, 1) for z in (total - ratio * second, second))
    if chi_p is None:
        values = first_2.log() * second_2.log() / 16
    else:
        # Either body may set χ_p, with the other's weighted spin in the plane below it.
        first_r, second_r = first_2 + first_p**2, second_2 + second_p**2
        first_below = (first_r.clamp(max=1) / first_2).log()
        second_below = (second_r.clamp(max=1) / second_2).log()
        values = first_p / first_r * (first_r <= 1) * second_below
        values += second_p / weight / second_r * (second_r <= 1) * first_below
        values /= 8 * MAX_SPIN
    return (values * widths * weights).sum((0, 1)) * (1 + ratio) / MAX_SPIN


def _crowded_rule() -> tuple[Tensor, Tensor]:
    """Gauss–Legendre on [0, 1], with the nodes pushed towards the ends, where the peaks are."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    t = torch.tensor((nodes[:, None] + 1) / 2)
    slope = 30 * (t * (1 - t)) ** 2
    return t**3 * (10 - 15 * t + 6 * t * t), slope * torch.tensor(weights[:, None]) / 2
