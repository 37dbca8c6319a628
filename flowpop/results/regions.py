"""A region of the sources' coordinates, as a question to a result states it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from flowpop.cosmology import Array
from flowpop.errors import InputError, suggestion
from flowpop.population.coordinates import Support, coordinate
from flowpop.population.rates import REFERENCE_REDSHIFT
from flowpop.results.symbols import COORDINATES

Range = tuple[float, float]
"""The lowest and the highest value of a coordinate."""

_SHORT_NAMES = {
    **{"m1": "mass_1_source", "m2": "mass_2_source", "q": "mass_ratio", "z": "redshift"},
    **{name.removesuffix("_source"): name for name in COORDINATES},
}


def coordinate_named(name: str) -> str:
    """The full name of the coordinate that `name` means, such as `mass_1_source` for `m1`."""
    full = _SHORT_NAMES.get(name.lower(), name.lower())
    if full not in COORDINATES:
        raise InputError(f"There is no coordinate '{name}'. {suggestion(name, COORDINATES)}")
    return full


def values_of(sources: Mapping[str, Array], axis: str) -> Array:
    """Any of `COORDINATES` for these `sources`, derived from the others where need be."""
    mass, ratio = sources["mass_1_source"], sources["mass_ratio"]
    if axis == "total_mass_source":
        return mass * (1 + ratio)
    if axis == "chirp_mass_source":
        return mass * ratio**0.6 / (1 + ratio) ** 0.2
    return coordinate(sources, axis)


@dataclass(frozen=True)
class Region:
    """Ranges of masses and spins, at one redshift or over a range of redshifts.

    Attributes:
        ranges: The lowest and the highest value of each bounded coordinate, except the redshift.
        redshift: The lowest and the highest redshift, which may be equal.
    """

    ranges: Mapping[str, Range] = field(default_factory=dict)
    redshift: Range = (REFERENCE_REDSHIFT, REFERENCE_REDSHIFT)

    @classmethod
    def parse(cls, where: Mapping[str, Any], support: Support, redshift: Any) -> "Region":
        """Check a user's description of a region.

        Args:
            where: Ranges by coordinate, such as `{"m1": (50, None), "z": 0.5}`.
            support: The masses and redshifts that the population covers.
            redshift: The redshift, or the range of redshifts, to use if `where` has none.
        """
        given = {coordinate_named(name): ends for name, ends in where.items()}
        if len(given) < len(where):
            raise InputError(f"A coordinate is bounded twice, among {', '.join(where)}.")
        redshift = given.pop("redshift", redshift)
        if isinstance(redshift, Real):
            low = high = float(redshift)
        else:
            low, high = _range("redshift", redshift)
            low, high = max(low, 0.0), support.redshift_max if high == math.inf else high
        if not 0 <= low <= high <= support.redshift_max:
            raise InputError(
                f"The population covers redshifts from 0 to {support.redshift_max:g}, and says "
                f"nothing about {redshift}."
            )
        return cls({name: _range(name, ends) for name, ends in given.items()}, (low, high))

    @property
    def spans_redshift(self) -> bool:
        """Whether it covers a range of redshifts."""
        return self.redshift[0] < self.redshift[1]

    def ends(self, axis: str, support: Support) -> Range:
        """The part of the support that the range of `axis` leaves. It may be empty."""
        (least, most), (low, high) = support.ends(axis), self.ranges.get(axis, (-np.inf, np.inf))
        return max(low, least), min(high, most)

    def holds(self, sources: Mapping[str, Array]) -> np.ndarray:
        """Which of `sources` lie inside the `ranges`."""
        inside = np.ones(len(sources["mass_ratio"]), dtype=bool)
        for axis, (low, high) in self.ranges.items():
            values = values_of(sources, axis)
            inside &= (values >= low) & (values <= high)
        return inside


def _range(name: str, ends: Any) -> Range:
    is_pair = isinstance(ends, list | tuple | np.ndarray) and len(ends) == 2
    if not is_pair or not all(end is None or isinstance(end, Real) for end in ends):
        raise InputError(f"{name} needs a range, with a low end, a high end or both, not {ends!r}.")
    low = -math.inf if ends[0] is None else float(ends[0])
    high = math.inf if ends[1] is None else float(ends[1])
    if not low < high:
        raise InputError(f"The range of {name}, from {low:g} to {high:g}, is empty.")
    return low, high
