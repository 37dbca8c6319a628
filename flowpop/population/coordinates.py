"""The coordinates that describe a source: their names, their ranges, and how they are related."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.data.injections import draws
from flowpop.data.samples import SPINS

MASSES = ("mass_1_source", "mass_2_source", "mass_ratio")
"""The heavier and the lighter source-frame mass, in M☉, and the lighter over the heavier."""

EFFECTIVE_SPINS = ("chi_eff", "chi_p")
"""The effective spin along the orbit's axis, and the effective precessing spin."""

AXES = ("redshift", *MASSES, *SPINS, *EFFECTIVE_SPINS)
"""Every coordinate that a model may depend on."""


OWN_AXES = {"redshift": ("redshift",), "mass": MASSES, "spin": (*SPINS, *EFFECTIVE_SPINS)}
"""For each role of a model, the coordinates whose distribution it describes."""

EARLIER_AXES = {"redshift": (), "mass": ("redshift",), "spin": ("redshift", *MASSES)}
"""For each role of a model, the coordinates on which its distribution may depend."""

MAX_SPIN = draws.MAX_SPIN
"""The largest magnitude of isotropic spins, as in LVK's injections."""

NEUTRON_STAR_MAX = 2.5
"""A body below this mass, in M☉, counts as a neutron star, as in GWTC-4.0's population paper."""

_FRACTIONS = ("a_1", "a_2", "mass_ratio")

Numbers = TypeVar("Numbers", Array, Tensor)
"""A NumPy array or a tensor. A function returns the same kind as it was given."""


def roles_of(axes: Iterable[str]) -> list[str]:
    """The roles that describe any of `axes`, in the order redshift, mass, spin."""
    given = set(axes)
    return [role for role, own in OWN_AXES.items() if given.intersection(own)]


@dataclass(frozen=True)
class Support:
    """The range of masses and redshifts that a population may occupy.

    Attributes:
        mass_min: The lowest source-frame mass of either body, in M☉.
        mass_max: The highest, in M☉.
        redshift_max: The highest redshift.
    """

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
        """Which `sources` lie inside the support. Their columns and the result are (points,)."""
        first, ratio = sources["mass_1_source"], sources["mass_ratio"]
        masses = (first <= self.mass_max) & (first * ratio >= self.mass_min)
        return masses & (sources["redshift"] <= self.redshift_max)

    def to_unit(self, axis: str, values: Tensor) -> Tensor:
        """Map `values` of the coordinate `axis` onto [0, 1], on the scale that tables use.

        Masses and 1 + z are on a logarithmic scale, which suits power laws. Spin magnitudes and the
        mass ratio are stretched near 0 and 1, where their distributions can be steep. Values
        outside the support map to the nearer end.
        """
        low, high = _stretch(axis, np.array(self.ends(axis))).tolist()
        return ((_stretch(axis, values) - low) / (high - low)).clamp(0, 1)

    def from_unit(self, axis: str, unit: Tensor) -> Tensor:
        """The values of the coordinate `axis` at `unit`: the inverse of `to_unit`."""
        low, high = _stretch(axis, np.array(self.ends(axis))).tolist()
        return _unstretch(axis, low + (high - low) * unit)

    def nodes(self, axis: str, unit: Tensor) -> Tensor:
        """Like `from_unit`, but 0 and 1 map to just inside the ends, where a density may jump."""
        return self.from_unit(axis, unit.clamp(1e-6, 1 - 1e-6))


def _stretch(axis: str, values: Numbers) -> Numbers:
    library: Any = torch if isinstance(values, Tensor) else np
    if axis in ("mass_1_source", "mass_2_source"):
        return library.log(values)
    if axis in _FRACTIONS:
        return library.arcsin(library.sqrt(values.clip(0, 1)))
    return library.log1p(values) if axis == "redshift" else values


def _unstretch(axis: str, values: Tensor) -> Tensor:
    if axis in ("mass_1_source", "mass_2_source"):
        return values.exp()
    if axis in _FRACTIONS:
        return values.sin().square()
    return values.expm1() if axis == "redshift" else values


def effective_spin(sources: Mapping[str, Numbers]) -> Numbers:
    r"""The effective spin: the mass-weighted mean of the spins along the orbit's axis.

    $$
    \chi_\mathrm{eff} = \frac{a_1 \cos t_1 + q \, a_2 \cos t_2}{1 + q}
    $$

    `sources` holds `mass_ratio`, `a_1`, `a_2`, `cos_tilt_1` and `cos_tilt_2`, all of one shape.
    """
    ratio = sources["mass_ratio"]
    first, second = (sources[f"a_{n}"] * sources[f"cos_tilt_{n}"] for n in (1, 2))
    return (first + ratio * second) / (1 + ratio)


def precession_weight(ratio: Numbers) -> Numbers:
    """The weight of the lighter black hole's in-plane spin in χ_p, at the mass `ratio`."""
    return ratio * (4 * ratio + 3) / (4 + 3 * ratio)


def precessing_spin(sources: Mapping[str, Numbers]) -> Numbers:
    r"""The effective precessing spin: the larger of the two weighted spins in the orbit's plane.

    $$
    \chi_p = \max\left( a_1 \sin t_1, \; q \, \frac{4 q + 3}{4 + 3 q} \, a_2 \sin t_2 \right)
    $$

    `sources` is as for `effective_spin`. Source: Schmidt, Ohme and Hannam, arXiv:1408.1810.
    """
    # The 1e-12 keeps the gradient finite for an aligned spin.
    first, second = (
        sources[f"a_{n}"] * ((1 - sources[f"cos_tilt_{n}"] ** 2) + 1e-12) ** 0.5 for n in (1, 2)
    )
    second = second * precession_weight(sources["mass_ratio"])
    # This is the maximum, written so that it works for both arrays and tensors.
    return (first + second + abs(first - second)) / 2


def coordinate(sources: Mapping[str, Numbers], axis: str) -> Numbers:
    """The coordinate `axis` of `sources`, derived from the others if it is not among them."""
    if axis in sources:
        return sources[axis]
    if axis == "mass_2_source":
        return sources["mass_1_source"] * sources["mass_ratio"]
    return {"chi_eff": effective_spin, "chi_p": precessing_spin}[axis](sources)


def as_columns(
    sources: Mapping[str, Array], axes: Iterable[str], device: torch.device | str = "cpu"
) -> dict[str, Tensor]:
    """These `axes` of `sources` as factors take them: float64 tensors of shape (points, 1)."""
    arrays = {name: np.asarray(values, dtype=float) for name, values in sources.items()}
    return {
        axis: torch.tensor(coordinate(arrays, axis).copy()).to(device)[:, None] for axis in axes
    }
