"""Weighted sample sets: an event's posterior, and a campaign's found injections."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flowpop.cosmology import Array
from flowpop.errors import InputError, suggestion
from flowpop.files import fingerprint

MASS_REDSHIFT = ("mass_1_source", "mass_ratio", "redshift")
SPINS = ("a_1", "a_2", "cos_tilt_1", "cos_tilt_2")

_TINY, _HUGE = np.finfo(float).tiny, np.finfo(float).max
_ALLOWED = {
    "mass_1_source": (_TINY, _HUGE, "positive"),
    "mass_ratio": (_TINY, 1, "in (0, 1]"),
    "redshift": (0, _HUGE, "at least 0"),
    "a_1": (0, 1, "in [0, 1]"),
    "a_2": (0, 1, "in [0, 1]"),
    "cos_tilt_1": (-1, 1, "in [-1, 1]"),
    "cos_tilt_2": (-1, 1, "in [-1, 1]"),
    "prior": (_TINY, _HUGE, "positive"),
    "weight": (0, _HUGE, "at least 0"),
}
COLUMNS = tuple(_ALLOWED)


@dataclass(frozen=True, eq=False)
class Samples:
    """Rows of source parameters, the density `prior` that they were drawn from, and a `weight`."""

    coordinates: Mapping[str, Array]
    prior: Array
    weight: Array

    @classmethod
    def from_columns(cls, columns: Mapping[str, ArrayLike], source: str = "samples") -> "Samples":
        """Check and convert the columns named in `COLUMNS`. Errors start with `source`."""
        has_spins = any(name in columns for name in SPINS)
        names = (*MASS_REDSHIFT, *(SPINS if has_spins else ()))
        for name in (*names, "prior"):
            if name not in columns:
                others = set(columns) - set(COLUMNS)
                hint = suggestion(name, others) if others else ""
                hint = hint if hint.startswith("Did") else ""
                raise InputError(f"{source}: column '{name}' is missing. {hint}".strip())
        arrays = {
            name: _checked(columns[name], name, source) for name in COLUMNS if name in columns
        }
        if len({len(array) for array in arrays.values()}) > 1:
            lengths = ", ".join(f"{name} {len(array)}" for name, array in arrays.items())
            raise InputError(f"{source}: the columns differ in length ({lengths}).")
        weight = arrays.get("weight", np.ones_like(arrays["prior"]))
        if not weight.any():
            raise InputError(f"{source}: there is no row with a positive weight.")
        return cls({name: arrays[name] for name in names}, arrays["prior"], weight)

    def __len__(self) -> int:
        return len(self.prior)

    def __getitem__(self, name: str) -> Array:
        """A coordinate, or the derived `mass_2_source`."""
        if name == "mass_2_source":
            return self.coordinates["mass_1_source"] * self.coordinates["mass_ratio"]
        return self.coordinates[name]

    @property
    def has_spins(self) -> bool:
        return SPINS[0] in self.coordinates

    def select(self, rows: NDArray | slice) -> "Samples":
        coordinates = {name: values[rows] for name, values in self.coordinates.items()}
        return Samples(coordinates, self.prior[rows], self.weight[rows])

    def columns(self) -> dict[str, Array]:
        return {**self.coordinates, "prior": self.prior, "weight": self.weight}


def _checked(values: ArrayLike, name: str, source: str) -> Array:
    try:
        array = np.asarray(values, dtype=float)
    except (TypeError, ValueError):
        raise InputError(f"{source}: column '{name}' does not hold numbers.") from None
    if array.ndim != 1:
        raise InputError(f"{source}: column '{name}' has shape {array.shape}, not one dimension.")
    low, high, wording = _ALLOWED[name]
    bad = np.flatnonzero(~((array >= low) & (array <= high)))
    if len(bad):
        raise InputError(
            f"{source}: column '{name}' must be finite and {wording}, but is {array[bad[0]]:g} at "
            f"index {bad[0]} ({len(bad)} of {len(array)} rows are at fault)."
        )
    return array


@dataclass(frozen=True, eq=False)
class Event:
    """A candidate and its posterior samples.

    `p_astro` is its probability of being a signal under the reference population; without one the
    event counts as real. `p_astro_pipeline` is a catalogue's own value and is only ever displayed.
    """

    name: str
    samples: Samples
    ifar_yr: float | None = None
    gps: float | None = None
    p_astro: float | None = None
    p_astro_pipeline: float | None = None

    def __post_init__(self) -> None:
        if self.p_astro is not None and not 0 <= self.p_astro <= 1:
            raise InputError(f"Event {self.name}: p_astro is {self.p_astro}, not in [0, 1].")


@dataclass(frozen=True, eq=False)
class Injections:
    """The found rows of a campaign, whose `prior` is the normalised density of the draw.

    `ifar_threshold_yr` is the cut already applied. `mass_min`, `mass_max` and `redshift_max` bound
    the draw's support, and `gps_spans` lists the (start, end) of each period that it covers.
    Sets joined in mass may leave a corner out: for each (m1, m2) of `secondary_floors`, nothing was
    drawn with a heavier primary and a lighter secondary.
    """

    samples: Samples
    total_generated: float
    analysis_time_yr: float
    ifar_threshold_yr: float
    mass_min: float
    mass_max: float
    redshift_max: float
    ifar_yr: Array | None = None
    gps_spans: tuple[tuple[float, float], ...] = ()
    source: str = "injections"
    secondary_floors: tuple[tuple[float, float], ...] = ()

    def __post_init__(self) -> None:
        positive = ("total_generated", "analysis_time_yr", "mass_min", "mass_max", "redshift_max")
        for name in positive:
            if not 0 < getattr(self, name) < np.inf:
                raise InputError(f"{self.source}: {name} is {getattr(self, name)}, not positive.")
        if not 0 <= self.ifar_threshold_yr < np.inf:
            raise InputError(f"{self.source}: ifar_threshold_yr is {self.ifar_threshold_yr}.")
        if not all(start < end for start, end in self.gps_spans):
            raise InputError(f"{self.source}: every gps_start needs a later gps_end.")
        if self.total_generated < len(self.samples):
            raise InputError(
                f"{self.source}: total_generated ({self.total_generated:g}) is less than the "
                f"{len(self.samples)} found injections. It counts every draw, found or missed."
            )
        if self.ifar_yr is not None and (
            np.shape(self.ifar_yr) != (len(self.samples),) or np.isnan(self.ifar_yr).any()
        ):
            raise InputError(f"{self.source}: column 'ifar_yr' needs a number for every row.")

    def above(self, threshold_yr: float) -> "Injections":
        """The campaign as a search with this threshold would have found it."""
        if np.isclose(threshold_yr, self.ifar_threshold_yr, rtol=1e-6, atol=0):
            return self
        if self.ifar_yr is None or threshold_yr < self.ifar_threshold_yr:
            reason = "has no ifar_yr column" if self.ifar_yr is None else "lacks the rows below it"
            raise InputError(
                f"{self.source} was cut at IFAR > {self.ifar_threshold_yr:g} yr and {reason}, so "
                f"it cannot serve a threshold of {threshold_yr:g} yr."
            )
        found = self.ifar_yr > threshold_yr
        if not found.any():
            raise InputError(f"{self.source}: no injection has IFAR > {threshold_yr:g} yr.")
        return replace(
            self,
            samples=self.samples.select(found),
            ifar_yr=self.ifar_yr[found],
            ifar_threshold_yr=threshold_yr,
        )

    def uncovered(self, samples: Samples) -> NDArray[np.bool_]:
        """Which rows lie in a corner of `secondary_floors`, where the sensitivity is unknown."""
        outside = np.zeros(len(samples), dtype=bool)
        for primary, secondary in self.secondary_floors:
            outside |= (samples["mass_1_source"] > primary) & (samples["mass_2_source"] < secondary)
        return outside

    def fingerprint(self) -> str:
        """Identifies the campaign by its numbers, whatever the file that held them."""
        # Single precision, so that a copy stored as float32 is still the same campaign.
        columns = [values.astype(np.float32) for values in self.samples.columns().values()]
        exposure = f"{self.analysis_time_yr / self.total_generated:.6e}"
        return fingerprint(*columns, exposure)
