"""The source frame of a cosmology whose parameters are being inferred.

Detectors measure redshifted masses and luminosity distances. Samples and injections stay written
in one cosmology, the files' own, where their coordinates are only labels for those measurements.
In another cosmology the same row has another redshift. Its *shift* is the change in ln(1 + z), and
the logarithms of its masses change by minus that. Mass ratios and spins stay as they are.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Cosmology
from flowpop.population.coordinates import Support
from flowpop.population.priors import Hyper, Values, as_hyper

LIMITS = {"H0": (10.0, 500.0), "Om0": (0.0, 1.0), "w0": (-5.0, 0.0)}
"""The cosmological parameters and their ranges. H0 is in km/s/Mpc."""

SHIFTED_MASSES = ("mass_1_source", "mass_2_source")

# A Chebyshev series of this many terms follows a shift to about 1e-9, for H0 up to 200.
_TERMS = 40
_NEWTON_STEPS = 4
# A row on an edge of the support must not fall off it by rounding.
_EDGE_SLACK = 1e-6


def values_of(cosmology: Cosmology) -> dict[str, float]:
    """H0, Om0 and w0 of `cosmology`."""
    return {"H0": cosmology.hubble_constant, "Om0": cosmology.matter_density, "w0": cosmology.w0}


def expansion(log_stretch: Tensor, cosmology: Hyper) -> Tensor:
    """H(z)/H0 of a flat universe, at ln(1 + z) = `log_stretch`. The shapes must broadcast."""
    return log_stretch.exp() / _distance_slope(log_stretch, cosmology)


def _distance_slope(log_stretch: Tensor, cosmology: Hyper) -> Tensor:
    """d(comoving distance)/d ln(1 + z), in units of c/H0. It is (1 + z) H0/H(z)."""
    dark = torch.exp((1 + 3 * cosmology["w0"]) * log_stretch)
    return torch.lerp(dark, log_stretch.exp(), cosmology["Om0"]).rsqrt()


def _distances(log_stretch: Tensor, cosmology: Hyper) -> Tensor:
    """The comoving distance in units of c/H0, along a close and rising column of ln(1 + z)."""
    steps = log_stretch.diff(dim=0, prepend=torch.zeros_like(log_stretch[:1]))
    # Two Gauss–Legendre nodes in each step.
    first, second = (
        _distance_slope(log_stretch - steps * (1 + side / math.sqrt(3)) / 2, cosmology)
        for side in (-1, 1)
    )
    return ((first + second) * steps / 2).cumsum(0)


def _log_measure(log_stretch: Tensor, distance: Tensor, cosmology: Hyper) -> Tensor:
    """ln of (dVc/dz)/(1 + z) per unit of redshifted mass and luminosity distance, less a constant.

    A redshifted mass brings 1/(1 + z), and a luminosity distance 1/(d dL/dz).
    """
    slope = _distance_slope(log_stretch, cosmology)
    measure = (distance / cosmology["H0"]).square() * slope / (distance + slope)
    return measure.log() - 3 * log_stretch


class Shifts(NamedTuple):
    """How a batch of cosmologies moves rows, as Chebyshev series in the files' ln(1 + z).

    Attributes:
        series: The coefficients of the shift and of the logarithm of the weight, (2, terms, batch).
        top: The largest ln(1 + z) that they hold for.
    """

    series: Tensor
    top: float

    def at(self, redshift: Tensor) -> tuple[Tensor, Tensor]:
        """The shifts of rows at the files' `redshift` (rows, 1), and their weights: (rows, batch).

        A weight is the volume element with its Jacobian, relative to that in the files' cosmology.
        """
        angle = (2 * redshift.double().log1p() / self.top - 1).clamp(-1, 1).acos()
        orders = torch.arange(_TERMS, dtype=torch.float64).to(angle.device)
        shift, log_weight = (torch.cos(angle * orders) @ self.series).to(redshift.dtype)
        return shift, log_weight.exp()


@dataclass(frozen=True)
class Frame:
    """Which cosmological parameters vary, and where the rows lie that they move.

    Attributes:
        names: Those of H0, Om0 and w0 that are hyper-parameters.
        cosmology: The files' cosmology, which also fixes the others.
        covered: The region that the injections cover, in the files' cosmology. It is fixed in the
            detector frame, and rows outside it get no weight.
    """

    names: tuple[str, ...]
    cosmology: Cosmology
    covered: Support

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any], cosmology: Cosmology) -> "Frame":
        """The frame that `to_spec` described, for files in this `cosmology`."""
        return cls(tuple(spec["parameters"]), cosmology, Support(**spec["covered"]))

    def to_spec(self) -> dict[str, Any]:
        """The names and the covered region, as a result stores them."""
        return {"parameters": list(self.names), "covered": dict(vars(self.covered))}

    def values(self, hyper: Hyper) -> dict[str, Tensor]:
        """H0, Om0 and w0 at each point of `hyper`, as float64 (batch,)."""
        like = hyper[self.names[0]].double()
        return {
            name: hyper[name].double() if name in self.names else torch.full_like(like, value)
            for name, value in values_of(self.cosmology).items()
        }

    def shifts(self, hyper: Hyper) -> Shifts:
        """The way in which the cosmologies of `hyper` move the rows. It is differentiable."""
        cosmology, top = self.values(hyper), math.log1p(self.covered.redshift_max)
        device = cosmology["H0"].device
        angles = np.pi * (np.arange(_TERMS)[::-1] + 0.5) / _TERMS
        written = torch.tensor(top * (np.cos(angles)[:, None] + 1) / 2).to(device)
        files = as_hyper(values_of(self.cosmology), device)
        written_distance = _distances(written, files)
        luminosity = written.exp() * written_distance * cosmology["H0"] / files["H0"]

        # Newton's method on logarithms, from the answer for an empty universe.
        moved = (2 * luminosity).log1p() / 2
        for _ in range(_NEWTON_STEPS):
            distance = _distances(moved, cosmology)
            excess = moved + (distance / luminosity).log()
            slope = moved * (1 + _distance_slope(moved, cosmology) / distance)
            moved = moved * torch.exp(-excess / slope)
        log_weight = _log_measure(moved, luminosity / moved.exp(), cosmology)
        log_weight = log_weight - _log_measure(written, written_distance, files)

        to_series = np.cos(np.arange(_TERMS)[:, None] * angles) * 2 / _TERMS
        to_series[0] /= 2
        values = torch.stack([moved - written, log_weight])
        return Shifts(torch.tensor(to_series).to(device) @ values, top)

    def farthest_redshift(self, values: Values) -> float:
        """The largest redshift that a covered row has in any of the cosmologies `values`."""
        edge = torch.tensor([[self.covered.redshift_max]], dtype=torch.float64)
        shift, _ = self.shifts(as_hyper(values)).at(edge)
        return shifted({"redshift": edge}, shift)["redshift"].max().item()

    def volume_ratio(self, redshift: Tensor, hyper: Hyper) -> Tensor:
        """dVc/dz at true redshifts (rows, 1), over that in the files' cosmology: (rows, batch)."""
        log_stretch = redshift.double().log1p()
        nodes, weights = np.polynomial.legendre.leggauss(16)

        def element(cosmology: Hyper) -> Tensor:
            mean_slope = sum(
                weight * _distance_slope(log_stretch * (node + 1) / 2, cosmology)
                for node, weight in zip(nodes.tolist(), weights.tolist(), strict=True)
            )
            return mean_slope**2 / expansion(log_stretch, cosmology) / cosmology["H0"] ** 3

        return element(self.values(hyper)) / element(as_hyper(values_of(self.cosmology)))


def shifted(columns: Mapping[str, Tensor], shift: Tensor) -> dict[str, Tensor]:
    """The coordinates `columns` (rows, 1) after a `shift` (rows, batch)."""
    moved, growth = dict(columns), shift.expm1()
    for axis in columns.keys() & SHIFTED_MASSES:
        moved[axis] = columns[axis] / (1 + growth)
    if (redshift := columns.get("redshift")) is not None:
        moved["redshift"] = torch.addcmul(redshift, 1 + redshift, growth).clamp(min=0)
    return moved


def shift_range(columns: Mapping[str, Tensor], support: Support) -> tuple[Tensor, Tensor]:
    """The least and the greatest shift that leave each row of `columns` inside `support`."""
    first = columns["mass_1_source"]
    lightest = (first * columns["mass_ratio"] / support.mass_min).log()
    farthest = math.log1p(support.redshift_max) - columns["redshift"].log1p()
    return (first / support.mass_max).log() - _EDGE_SLACK, lightest.minimum(farthest) + _EDGE_SLACK


def in_source_frame(
    columns: Mapping[str, Tensor], shifts: Shifts, support: Support
) -> tuple[dict[str, Tensor], Tensor]:
    """Rows' true coordinates in each cosmology, and weights that are zero outside `support`."""
    shift, weight = shifts.at(columns["redshift"])
    # A model may be undefined outside its support, so rows that leave it wait at its edge.
    held = shift.clamp(*shift_range(columns, support))
    return shifted(columns, held), weight * (held == shift)
