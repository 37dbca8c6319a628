"""The coordinates of a source: their order, their ranges, and those derived from others."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.data.samples import SPINS

MASSES = ("mass_1_source", "mass_2_source", "mass_ratio")
EFFECTIVE_SPINS = ("chi_eff", "chi_p")
AXES = ("redshift", *MASSES, *SPINS, *EFFECTIVE_SPINS)

OWN_AXES = {"redshift": ("redshift",), "mass": MASSES, "spin": (*SPINS, *EFFECTIVE_SPINS)}
"""The coordinates that a model in each role describes."""

EARLIER_AXES = {"redshift": (), "mass": ("redshift",), "spin": ("redshift", *MASSES)}
"""The coordinates that a model in each role may be conditional on."""

MAX_SPIN = 0.998
"""The largest magnitude of isotropic spins, as in LVK's injections."""

Numbers = TypeVar("Numbers", Array, Tensor)


@dataclass(frozen=True)
class Support:
    """The source-frame masses, in M☉, and the redshifts that a population may occupy."""

    mass_min: float = 2.0
    mass_max: float = 100.0
    redshift_max: float = 1.9

    def ends(self, axis: str) -> tuple[float, float]:
        """The lowest and the highest value of the coordinate `axis`."""
        if axis == "redshift":
            return 0.0, self.redshift_max
        if axis == "mass_ratio":
            return self.mass_min / self.mass_max, 1.0
        if axis in MASSES:
            return self.mass_min, self.mass_max
        return (-1.0, 1.0) if axis in ("cos_tilt_1", "cos_tilt_2", "chi_eff") else (0.0, 1.0)

    def holds(self, sources: Mapping[str, Array]) -> NDArray[np.bool_]:
        """Which of `sources` lie inside."""
        first, ratio = sources["mass_1_source"], sources["mass_ratio"]
        masses = (first <= self.mass_max) & (first * ratio >= self.mass_min)
        return masses & (sources["redshift"] <= self.redshift_max)

    def to_unit(self, axis: str, values: Tensor) -> Tensor:
        """Where `values` lie between the ends, from 0 to 1, on a scale that suits the axis.

        Masses and 1 + z are on a logarithmic scale, on which power laws are straight. Spin
        magnitudes are stretched near 0 and 1, where Beta distributions are steep.
        """
        low, high = _stretch(axis, torch.tensor(self.ends(axis), dtype=torch.float64)).tolist()
        return ((_stretch(axis, values) - low) / (high - low)).clamp(0, 1)

    def from_unit(self, axis: str, unit: Tensor) -> Tensor:
        """The inverse of `to_unit`."""
        low, high = _stretch(axis, torch.tensor(self.ends(axis), dtype=torch.float64)).tolist()
        return _unstretch(axis, low + (high - low) * unit)

    def nodes(self, axis: str, unit: Tensor) -> Tensor:
        """As `from_unit`, but a hair inside the ends, where a density may have a step."""
        return self.from_unit(axis, unit.clamp(1e-6, 1 - 1e-6))


def _stretch(axis: str, values: Tensor) -> Tensor:
    if axis in ("mass_1_source", "mass_2_source"):
        return values.log()
    if axis in ("a_1", "a_2"):
        return values.clamp(0, 1).sqrt().asin()
    if axis == "mass_ratio":
        return values.sqrt()
    return values.log1p() if axis == "redshift" else values


def _unstretch(axis: str, values: Tensor) -> Tensor:
    if axis in ("mass_1_source", "mass_2_source"):
        return values.exp()
    if axis in ("a_1", "a_2"):
        return values.sin().square()
    if axis == "mass_ratio":
        return values.square()
    return values.expm1() if axis == "redshift" else values


def effective_spin(sources: Mapping[str, Numbers]) -> Numbers:
    """χ_eff: the mass-weighted mean of the spins along the orbit's axis."""
    ratio = sources["mass_ratio"]
    first, second = (sources[f"a_{n}"] * sources[f"cos_tilt_{n}"] for n in (1, 2))
    return (first + ratio * second) / (1 + ratio)


def precession_weight(ratio: Numbers) -> Numbers:
    """How much the lighter body's spin in the orbit's plane counts towards χ_p."""
    return ratio * (4 * ratio + 3) / (4 + 3 * ratio)


def precessing_spin(sources: Mapping[str, Numbers]) -> Numbers:
    """χ_p: the larger of the two weighted spins in the orbit's plane (arXiv:1408.1810)."""
    # The 1e-12 keeps the gradient finite for an aligned spin.
    first, second = (
        sources[f"a_{n}"] * ((1 - sources[f"cos_tilt_{n}"] ** 2) + 1e-12) ** 0.5 for n in (1, 2)
    )
    second = second * precession_weight(sources["mass_ratio"])
    return (first + second + abs(first - second)) / 2


def coordinate(sources: Mapping[str, Numbers], axis: str) -> Numbers:
    """The coordinate `axis` of `sources`, derived from the others if it is not among them."""
    if axis in sources:
        return sources[axis]
    if axis == "mass_2_source":
        return sources["mass_1_source"] * sources["mass_ratio"]
    return {"chi_eff": effective_spin, "chi_p": precessing_spin}[axis](sources)


def as_columns(sources: Mapping[str, Array], axes: Iterable[str]) -> dict[str, Tensor]:
    """These `axes` of `sources` as factors take them: float64 tensors of shape (points, 1)."""
    arrays = {name: np.asarray(values, dtype=float) for name, values in sources.items()}
    return {axis: torch.tensor(coordinate(arrays, axis).copy())[:, None] for axis in axes}
