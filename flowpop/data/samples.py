"""The containers for data: `Samples`, an `Event` with its posterior samples, and `Injections`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flowpop.cosmology import Array, Cosmology
from flowpop.data.conversions.frames import LVK, convert_redshift, convert_sources
from flowpop.data.conversions.times import (
    Spans,
    clip_to_runs,
    duration_yr,
    gps_of_name,
    in_runs,
    runs_of_spans,
)
from flowpop.data.reading.columns import numbers, row_weights
from flowpop.data.reading.counted_rows import flagged_rows
from flowpop.data.reading.densities import standard_columns
from flowpop.data.reading.quantities import NOT_NEGATIVE, POLAR, POSITIVE, checked_column
from flowpop.data.reading.repeats import merge_rows
from flowpop.errors import InputError
from flowpop.files import fingerprint
from flowpop.weights import kish_size

MASS_REDSHIFT = ("mass_1_source", "mass_ratio", "redshift")
"""The coordinates of every sample: the heavier source-frame mass (M☉), m2/m1 and the redshift."""

SPINS = POLAR
"""The spins' dimensionless magnitudes, and the cosines of their angles from the orbit's axis."""

MAX_EVENTS = 100_000
"""The most events that one analysis may have."""


# For each column, its lowest and highest value, and how an error message says so.
_ALLOWED = {
    "mass_1_source": POSITIVE,
    "mass_ratio": (POSITIVE[0], 1, "in (0, 1]"),
    "redshift": NOT_NEGATIVE,
    "a_1": (0, 1, "in [0, 1]"),
    "a_2": (0, 1, "in [0, 1]"),
    "cos_tilt_1": (-1, 1, "in [-1, 1]"),
    "cos_tilt_2": (-1, 1, "in [-1, 1]"),
    "chi_eff": (-1, 1, "in [-1, 1]"),
    "prior": POSITIVE,
    "weight": NOT_NEGATIVE,
}


@dataclass(frozen=True, eq=False)
class Samples:
    """A table of source parameters: one event's posterior samples, or the found injections.

    Make one with `Samples.from_columns`, which checks the values. `samples["redshift"]` gives a
    column, and `len(samples)` the number of rows.

    Attributes:
        coordinates: Arrays of shape (rows,), by name. It has `mass_1_source` (M☉), `mass_ratio` and
            `redshift`, and then either all of `a_1`, `a_2`, `cos_tilt_1` and `cos_tilt_2`, or
            `chi_eff`, or no spin at all.
        prior: For each row, the density of the parameter-estimation prior or of the injections'
            draw, as (rows,). It is a density in the mass, the mass ratio, the redshift and the four
            spin coordinates. Without those four it is a density in the first three alone, and the
            spins are taken to have been isotropic, with uniform magnitudes.
        weight: The weight of each row, as (rows,). It is 1 for unweighted samples.
        cosmology: The cosmology in which the masses and redshifts were computed.
        is_stated: Whether the coordinates of `prior` were stated, and not taken from the columns.

    Examples:
        >>> samples = Samples.from_columns(
        ...     {
        ...         "mass_1_source": [35.0, 40.0],
        ...         "mass_ratio": [0.8, 0.5],
        ...         "redshift": [0.10, 0.09],
        ...         "prior": [1.0, 0.9],
        ...     }
        ... )
        >>> samples["mass_2_source"].tolist()
        [28.0, 20.0]
    """

    coordinates: Mapping[str, Array]
    prior: Array
    weight: Array
    cosmology: Cosmology = LVK
    is_stated: bool = False
    # Every conversion starts from these, so that converting back restores the very same numbers.
    _unconverted: "Samples | None" = field(default=None, init=False, repr=False)

    @classmethod
    def from_columns(
        cls,
        columns: Mapping[str, ArrayLike],
        source: str = "samples",
        cosmology: Cosmology = LVK,
        prior_coordinates: Sequence[str] | None = None,
    ) -> "Samples":
        """Build samples from named columns, and check them.

        Args:
            columns: Arrays of shape (rows,) by name, or a DataFrame. It needs `mass_1_source`,
                `mass_ratio` and `redshift`, or other masses and a distance, and `prior`. `weight`
                (or `weights`) and the four spin coordinates are optional. In place of those four it
                may have `chi_eff`, or the components along the orbit's axis, such as `chi_1` and
                `chi_2`. Rows in which a column `found` is false are left out.
            source: What error messages call the table, such as its file's name.
            cosmology: The cosmology of the masses and redshifts. The default is LVK's.
            prior_coordinates: The columns that `prior` is a density in. They are needed if there
                is a choice, as between `mass_ratio` and `mass_2_source`.

        Raises:
            InputError: If a column is missing, misspelt or out of range, or `prior` is ambiguous.
        """
        columns = flagged_rows(columns, source)
        weight = row_weights(columns, source)
        arrays = standard_columns(columns, prior_coordinates, cosmology, source)
        prior = arrays.pop("prior")
        weight = np.ones_like(prior) if weight is None else weight
        samples = cls(arrays, prior, weight, cosmology, is_stated=bool(prior_coordinates))
        samples.check(source)
        return samples

    def check(self, source: str) -> None:
        """Raise an `InputError` about `source` if a column is missing, short or out of range."""
        columns = self.columns()
        for name in dict.fromkeys((*MASS_REDSHIFT, *(SPINS if self.has_spins else ()), *columns)):
            if name in _ALLOWED:
                checked_column(columns, name, _ALLOWED[name], source)
        if len({len(array) for array in columns.values()}) > 1:
            lengths = ", ".join(f"{name} {len(array)}" for name, array in columns.items())
            raise InputError(f"{source}: the columns differ in length ({lengths}).")
        if not self.weight.any():
            raise InputError(f"{source}: there is no row with a positive weight.")

    def __len__(self) -> int:
        return len(self.prior)

    def __getitem__(self, name: str) -> Array:
        """A coordinate, or the derived `mass_2_source`."""
        if name == "mass_2_source":
            return self.coordinates["mass_1_source"] * self.coordinates["mass_ratio"]
        return self.coordinates[name]

    @property
    def has_spins(self) -> bool:
        """Whether both spins' magnitudes and tilts are present."""
        return SPINS[0] in self.coordinates

    @property
    def independent_draws(self) -> float:
        """The number of independent rows n, for the Monte Carlo variance of a mean over them.

        The relative variance of such a mean is Σu² − 1/n, where u is each row's fraction of the
        sum. n is Kish's effective sample size. A single row gives no estimate of scatter, so n is
        then infinite: the relative variance becomes 1, and not 0.
        """
        if np.count_nonzero(self.weight) == 1:
            return np.inf
        return kish_size(self.weight / self.weight.max())

    def select(self, rows: NDArray | slice) -> "Samples":
        """The samples at `rows`, which is a slice, an array of indices or a boolean mask."""
        coordinates = {name: values[rows] for name, values in self.coordinates.items()}
        return replace(
            self, coordinates=coordinates, prior=self.prior[rows], weight=self.weight[rows]
        )

    def columns(self) -> dict[str, Array]:
        """The coordinates, `prior` and `weight` in one dictionary, each of shape (rows,)."""
        return {**self.coordinates, "prior": self.prior, "weight": self.weight}

    def in_cosmology(self, cosmology: Cosmology) -> "Samples":
        """The same samples, with source-frame masses, redshifts and `prior` for `cosmology`.

        The measured quantities, detector-frame masses and luminosity distances, do not change.
        """
        if cosmology == self.cosmology:
            return self
        if self._unconverted is not None:
            return self._unconverted.in_cosmology(cosmology)
        mass, redshift, prior = convert_sources(
            self["mass_1_source"], self["redshift"], self.prior, self.cosmology, cosmology
        )
        coordinates = {**self.coordinates, "mass_1_source": mass, "redshift": redshift}
        converted = replace(self, coordinates=coordinates, prior=prior, cosmology=cosmology)
        object.__setattr__(converted, "_unconverted", self)
        return converted

    def without_repeats(self) -> "Samples":
        """The samples with identical rows merged into one, which has their total weight.

        Copies of a row add no information, and would make Monte Carlo errors look too small.
        """
        merged = merge_rows(list(self.coordinates.values()), [self.prior], self.weight)
        return self if merged is None else replace(self.select(merged[0]), weight=merged[1])


@dataclass(frozen=True, eq=False)
class Event:
    """A candidate merger and its posterior samples.

    Attributes:
        name: Its name, such as "GW190521_074359".
        samples: Its posterior samples from parameter estimation.
        ifar_yr: Its inverse false-alarm rate (IFAR), in years: the mean time that noise takes to
            produce a trigger at least as significant.
        gps: Its GPS time, in seconds.
        p_astro: The probability that it is a real signal, if the reference population is the true
            one. Without it, the event is taken to be real.
        p_astro_pipeline: A catalogue's own value of p_astro. It is displayed, but never used.
        catalog: The GWOSC catalogue from which `ifar_yr` was taken.

    Examples:
        >>> columns = {"mass_1_source": [35], "mass_ratio": [0.8], "redshift": [0.1], "prior": [1]}
        >>> event = Event("GW150914_095045", Samples.from_columns(columns), ifar_yr=1e7)
        >>> round(event.time)
        1126259462
    """

    name: str
    samples: Samples
    ifar_yr: float | None = None
    gps: float | None = None
    p_astro: float | None = None
    p_astro_pipeline: float | None = None
    catalog: str | None = None

    def __post_init__(self) -> None:
        if self.p_astro is not None and not 0 <= self.p_astro <= 1:
            raise InputError(f"Event {self.name}: p_astro is {self.p_astro}, not in [0, 1].")
        if self.ifar_yr is not None and not self.ifar_yr >= 0:
            raise InputError(f"Event {self.name}: ifar_yr is {self.ifar_yr}, not at least 0.")
        if self.gps is not None and not np.isfinite(self.gps):
            raise InputError(f"Event {self.name}: gps is {self.gps}. Use None if it is unknown.")

    @property
    def time(self) -> float | None:
        """The GPS time in seconds: `gps`, or else the time in a name like GW190521_074359."""
        return gps_of_name(self.name) if self.gps is None else self.gps


@dataclass(frozen=True, eq=False)
class Injections:
    """The simulated signals that a search found, which measure its sensitivity.

    An injection campaign draws many sources from a known distribution, adds their signals to the
    data, and runs the search. Only the found ones are kept here, with a count of all of them.

    Attributes:
        samples: The found injections. Their `prior` is the normalised density of the draw.
        total_generated: The number of injections that were drawn, whether found or missed.
        analysis_time_yr: The observing time over which they were spread, in years.
        ifar_threshold_yr: The inverse false-alarm rate (IFAR), in years, above which an injection
            counted as found.
        mass_min: The lowest source-frame mass that was drawn, in M☉.
        mass_max: The highest, in M☉.
        redshift_max: The highest redshift that was drawn.
        ifar_yr: Each row's IFAR in years, as (rows,). It is needed to raise the threshold.
        gps_spans: The GPS times (start, end) of each period that the campaign covers.
        source: What error messages call the campaign, such as its file's name.
        secondary_floors: Pairs of masses (m1, m2) in M☉ that mark gaps in the draw: nothing was
            drawn with both a heavier primary and a lighter secondary. Joining sets of different
            mass ranges can leave such a gap.
        gps: Each row's GPS time, as (rows,). It is needed to keep only some observing runs.
        wider_draw: True if the three bounds above are only the part of the draw that is to be used,
            so that rows may lie beyond them.
        drawn_in: If the samples have been converted to another cosmology, the original one. The
            bounds on mass still refer to that.
        searches: The names of the searches that found the rows, if they are known.
        catalog: The catalogue for which those searches ran, such as "GWTC-4.0".

    Examples:
        >>> columns = {"mass_1_source": [30, 40], "mass_ratio": [0.8, 0.9], "redshift": [0.2, 0.5]}
        >>> injections = Injections(
        ...     Samples.from_columns(columns | {"prior": [0.01, 0.02]}),
        ...     total_generated=1000,
        ...     analysis_time_yr=0.5,
        ...     ifar_threshold_yr=1.0,
        ...     mass_min=2.0,
        ...     mass_max=100.0,
        ...     redshift_max=1.9,
        ...     ifar_yr=[3.0, 50.0],
        ... )
        >>> len(injections.above(10).samples)
        1
    """

    samples: Samples
    total_generated: float
    analysis_time_yr: float
    ifar_threshold_yr: float
    mass_min: float
    mass_max: float
    redshift_max: float
    ifar_yr: Array | None = None
    gps_spans: Spans = ()
    source: str = "injections"
    secondary_floors: tuple[tuple[float, float], ...] = ()
    gps: Array | None = None
    wider_draw: bool = False
    drawn_in: Cosmology | None = None
    searches: tuple[str, ...] = ()
    catalog: str | None = None
    # The campaign before identical rows were merged, kept so that the fingerprint stays the same.
    _unmerged: "Injections | None" = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        positive = ("total_generated", "analysis_time_yr", "mass_min", "mass_max", "redshift_max")
        for name in positive:
            if not 0 < getattr(self, name) < np.inf:
                raise InputError(f"{self.source}: {name} is {getattr(self, name)}, not positive.")
        if self.mass_min >= self.mass_max:
            raise InputError(f"{self.source}: mass_min must be less than mass_max.")
        if not 0 <= self.ifar_threshold_yr < np.inf:
            raise InputError(f"{self.source}: ifar_threshold_yr is {self.ifar_threshold_yr}.")
        if not all(start < end for start, end in self.gps_spans):
            raise InputError(f"{self.source}: every gps_start needs a later gps_end.")
        if self.total_generated < len(self.samples):
            raise InputError(
                f"{self.source}: total_generated ({self.total_generated:g}) is less than the "
                f"{len(self.samples)} found injections. It counts every draw, found or missed."
            )
        for name in ("ifar_yr", "gps"):
            if getattr(self, name) is not None:
                values = numbers(vars(self), name, self.source)
                if values.shape != (len(self.samples),) or np.isnan(values).any():
                    raise InputError(f"{self.source}: column '{name}' needs a number in every row.")
                object.__setattr__(self, name, values)

    @property
    def cosmology(self) -> Cosmology:
        """The cosmology of the rows and of `redshift_max`."""
        return self.samples.cosmology

    def select(self, rows: NDArray | slice, **changes: Any) -> "Injections":
        """The campaign with only `rows` (a slice, indices or a mask) counted as found.

        `changes` gives new values for other attributes.
        """
        ifar_yr, gps = (None if each is None else each[rows] for each in (self.ifar_yr, self.gps))
        kept = {"samples": self.samples.select(rows), "ifar_yr": ifar_yr, "gps": gps}
        changes = kept | changes
        return replace(self, **changes)

    def above(self, threshold_yr: float) -> "Injections":
        """The campaign with only the rows whose IFAR exceeds `threshold_yr`, in years.

        Raises:
            InputError: If the campaign was already cut at a higher threshold, or needs cutting and
                has no `ifar_yr`.
        """
        if np.isclose(threshold_yr, self.ifar_threshold_yr, rtol=1e-6, atol=0):
            # Nothing needs cutting, unless some rows lie below the campaign's own threshold.
            if self.ifar_yr is None or self.ifar_yr.min() >= threshold_yr * (1 - 1e-6):
                return self
        elif self.ifar_yr is None or threshold_yr < self.ifar_threshold_yr:
            reason = "has no ifar_yr column" if self.ifar_yr is None else "lacks the rows below it"
            raise InputError(
                f"{self.source} was cut at IFAR > {self.ifar_threshold_yr:g} yr and {reason}, so "
                f"it cannot serve a threshold of {threshold_yr:g} yr."
            )
        found = self.ifar_yr > threshold_yr
        if not found.any():
            raise InputError(f"{self.source}: no injection has IFAR > {threshold_yr:g} yr.")
        return self.select(found, ifar_threshold_yr=threshold_yr)

    def during(self, *runs: str) -> "Injections":
        """The part of the campaign in the observing `runs`, such as "O3b" or "O3".

        Raises:
            InputError: If it does not cover those runs, or lacks the times needed to cut it.
        """
        wanted = " and ".join(runs)
        if not self.gps_spans:
            raise InputError(
                f"{self.source} does not say when it was observed, so it cannot be matched to the "
                f"events of {wanted}. State its gps_start and gps_end."
            )
        spans = clip_to_runs(self.gps_spans, runs)
        if not spans:
            raise InputError(f"{self.source} covers no part of {wanted}.")
        if runs_of_spans(spans) == runs_of_spans(self.gps_spans):
            return self
        if self.gps is None:
            raise InputError(
                f"{self.source} covers {', '.join(runs_of_spans(self.gps_spans))}, and its rows "
                f"have no times, so it cannot be cut to {wanted} as the events are. Give "
                "injections of those runs alone, or ones with a column 'gps'."
            )
        rows = in_runs(self.gps, runs)
        if not rows.any():
            raise InputError(f"{self.source}: no injection was found in {wanted}.")
        # The number of draws in these runs is only estimated. That does no harm: VT depends only on
        # the time per draw, which is kept exactly.
        share = duration_yr(spans) / duration_yr(self.gps_spans)
        total = max(share * self.total_generated, float(rows.sum()))
        time_yr = self.analysis_time_yr * total / self.total_generated
        return self.select(rows, total_generated=total, analysis_time_yr=time_yr, gps_spans=spans)

    def in_cosmology(self, cosmology: Cosmology) -> "Injections":
        """The same campaign, with its samples and `redshift_max` converted to `cosmology`.

        `mass_min` and `mass_max` are not converted: see `uncovered`.
        """
        if cosmology == self.cosmology:
            return self
        drawn_in = self.drawn_in or self.cosmology
        redshift_max = convert_redshift(self.redshift_max, self.cosmology, cosmology).item()
        is_back = cosmology == drawn_in
        return replace(
            self,
            samples=self.samples.in_cosmology(cosmology),
            redshift_max=round(redshift_max, 8) if is_back else redshift_max,
            drawn_in=None if is_back else drawn_in,
        )

    def without_repeats(self) -> "Injections":
        """The campaign with identical rows merged into one, which has their total weight."""
        rows = self.samples
        others = [each for each in (rows.prior, self.ifar_yr, self.gps) if each is not None]
        merged = merge_rows(list(rows.coordinates.values()), others, rows.weight)
        if merged is None:
            return self
        result = self.select(merged[0], samples=replace(rows.select(merged[0]), weight=merged[1]))
        object.__setattr__(result, "_unmerged", self)
        return result

    def uncovered(self, samples: Samples) -> NDArray[np.bool_]:
        """Which rows of `samples` lie where no injection was drawn, as (rows,) booleans.

        The sensitivity is unknown there, even though it may be within the stated bounds. Those
        places are the gaps of `secondary_floors` and, after a change of cosmology, the thin strips
        by which the draw's mass limits have moved.
        """
        outside = np.zeros(len(samples), dtype=bool)
        if not self.secondary_floors and self.drawn_in is None:
            return outside
        drawn = samples.in_cosmology(self.drawn_in or self.cosmology)
        first, second = drawn["mass_1_source"], drawn["mass_2_source"]
        for primary, secondary in self.secondary_floors:
            outside |= (first > primary) & (second < secondary)
        if self.drawn_in is not None and not self.wider_draw:
            outside |= (first > self.mass_max) | (second < self.mass_min)
        return outside

    def fingerprint(self) -> str:
        """A hash of the campaign's numbers, which does not depend on the file that held them."""
        if self._unmerged is not None:
            return self._unmerged.fingerprint()
        # Single precision, so that a copy stored as float32 is still the same campaign.
        columns = [
            values.astype(np.float32)
            for name, values in self.samples.columns().items()
            if name != "chi_eff"
        ]
        exposure = f"{self.analysis_time_yr / self.total_generated:.6e}"
        return fingerprint(*columns, exposure)
