"""Weighted sample sets: an event's posterior, and a campaign's found injections."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flowpop.cosmology import Array, Cosmology
from flowpop.data.columns import missing, numbers, refuse_lookalikes, row_weights
from flowpop.data.frames import LVK, convert_redshift, convert_sources
from flowpop.data.repeats import merge_rows
from flowpop.data.times import Spans, clip_to_runs, duration_yr, gps_of_name, in_runs, runs_of_spans
from flowpop.errors import InputError
from flowpop.files import fingerprint
from flowpop.weights import kish_size

MASS_REDSHIFT = ("mass_1_source", "mass_ratio", "redshift")
SPINS = ("a_1", "a_2", "cos_tilt_1", "cos_tilt_2")
MAX_EVENTS = 20_000

_TINY, _HUGE = np.finfo(float).tiny, np.finfo(float).max
_ALLOWED = {
    "mass_1_source": (_TINY, _HUGE, "positive"),
    "mass_ratio": (_TINY, 1, "in (0, 1]"),
    "redshift": (0, _HUGE, "at least 0"),
    "a_1": (0, 1, "in [0, 1]"),
    "a_2": (0, 1, "in [0, 1]"),
    "cos_tilt_1": (-1, 1, "in [-1, 1]"),
    "cos_tilt_2": (-1, 1, "in [-1, 1]"),
    "chi_eff": (-1, 1, "in [-1, 1]"),
    "prior": (_TINY, _HUGE, "positive"),
    "weight": (0, _HUGE, "at least 0"),
}
_ALIGNED_COMPONENTS = (
    ("chi_1", "chi_2"),
    ("spin_1z", "spin_2z"),
    ("spin1z", "spin2z"),
    ("s1z", "s2z"),
)


@dataclass(frozen=True, eq=False)
class Samples:
    """Rows of source parameters, the density `prior` that they were drawn from, and a `weight`.

    `coordinates` holds `MASS_REDSHIFT` and either all of `SPINS`, or `chi_eff`, or no spin at all.
    Without `SPINS`, `prior` is a density in `MASS_REDSHIFT` alone, and the spins were drawn
    isotropically with uniform magnitudes. Masses (M☉) and redshifts hold in `cosmology`.
    """

    coordinates: Mapping[str, Array]
    prior: Array
    weight: Array
    cosmology: Cosmology = LVK
    # Every conversion starts from these, so that converting back restores the very same numbers.
    _unconverted: "Samples | None" = field(default=None, init=False, repr=False)

    @classmethod
    def from_columns(
        cls, columns: Mapping[str, ArrayLike], source: str = "samples", cosmology: Cosmology = LVK
    ) -> "Samples":
        """Checked samples from named columns, such as a DataFrame's. Errors start with `source`.

        It needs `MASS_REDSHIFT` and `prior`, and takes `weight` (or `weights`) and `SPINS`. In
        place of `SPINS` it takes `chi_eff`, or the aligned components, such as `chi_1` and `chi_2`.
        """
        present = [str(name) for name in columns]
        refuse_lookalikes(present, SPINS, source)
        weight = row_weights(columns, source)
        names = (*MASS_REDSHIFT, *(SPINS if any(name in columns for name in SPINS) else ()))
        for name in (*names, "prior"):
            if name not in columns:
                raise missing("column", name, set(present) - set(_ALLOWED), source)
        arrays = {name: _checked(columns, name, source) for name in (*names, "prior")}
        if SPINS[0] not in names:
            arrays |= _effective_spin(columns, arrays["mass_ratio"], source)
        prior = arrays.pop("prior")
        samples = cls(arrays, prior, np.ones_like(prior) if weight is None else weight, cosmology)
        samples.check(source)
        return samples

    def check(self, source: str) -> None:
        """Refuse columns that are incomplete, of unequal length or out of range."""
        columns = self.columns()
        for name in (*MASS_REDSHIFT, *(SPINS if self.has_spins else ()), *columns):
            if name in _ALLOWED:
                _checked(columns, name, source)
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
        """The n of a weighted mean's relative variance, Σu² − 1/n, with u each row's share.

        It is Kish's effective number of rows. A lone row cannot show its own scatter, so n is
        then infinite, and the mean counts as wholly uncertain instead of exact.
        """
        if np.count_nonzero(self.weight) == 1:
            return np.inf
        return kish_size(self.weight / self.weight.max())

    def select(self, rows: NDArray | slice) -> "Samples":
        """The samples at these indices, or where this mask is true."""
        coordinates = {name: values[rows] for name, values in self.coordinates.items()}
        return Samples(coordinates, self.prior[rows], self.weight[rows], self.cosmology)

    def columns(self) -> dict[str, Array]:
        """The coordinates, `prior` and `weight`, by name."""
        return {**self.coordinates, "prior": self.prior, "weight": self.weight}

    def in_cosmology(self, cosmology: Cosmology) -> "Samples":
        """The same detector-frame samples, with masses, redshifts and `prior` in `cosmology`."""
        if cosmology == self.cosmology:
            return self
        if self._unconverted is not None:
            return self._unconverted.in_cosmology(cosmology)
        mass, redshift, prior = convert_sources(
            self["mass_1_source"], self["redshift"], self.prior, self.cosmology, cosmology
        )
        coordinates = {**self.coordinates, "mass_1_source": mass, "redshift": redshift}
        converted = Samples(coordinates, prior, self.weight, cosmology)
        object.__setattr__(converted, "_unconverted", self)
        return converted

    def without_repeats(self) -> "Samples":
        """Identical rows as one row with their total weight. Copies add no information."""
        merged = merge_rows(list(self.coordinates.values()), [self.prior], self.weight)
        return self if merged is None else replace(self.select(merged[0]), weight=merged[1])


def _effective_spin(columns: Mapping[str, Any], ratio: Array, source: str) -> dict[str, Array]:
    """`chi_eff` as a column, if `columns` hold it or both spins' aligned components."""
    if "chi_eff" in columns:
        return {"chi_eff": numbers(columns, "chi_eff", source)}
    for pair in _ALIGNED_COMPONENTS:
        if any(name in columns for name in pair):
            first, second = (numbers(columns, name, source) for name in pair)
            if not first.shape == second.shape == ratio.shape:
                raise InputError(f"{source}: {' and '.join(pair)} need a value in every row.")
            return {"chi_eff": (first + ratio * second) / (1 + ratio)}
    return {}


def _checked(columns: Mapping[str, Any], name: str, source: str) -> Array:
    array = numbers(columns, name, source)
    if array.ndim != 1:
        raise InputError(f"{source}: column '{name}' has shape {array.shape}, not one dimension.")
    low, high, wording = _ALLOWED[name]
    if not (array.min(initial=high) >= low and array.max(initial=low) <= high):
        bad = ~((array >= low) & (array <= high))
        raise InputError(
            f"{source}: column '{name}' must be finite and {wording}, but is "
            f"{array[bad.argmax()]:g} at index {bad.argmax()} ({bad.sum()} of {len(array)} rows "
            "are at fault)."
        )
    return array


@dataclass(frozen=True, eq=False)
class Event:
    """A candidate and its posterior samples.

    `p_astro` is its probability of being a signal under the reference population; without one the
    event counts as real. `p_astro_pipeline` is a catalogue's own value and is only ever displayed.
    `ifar_yr` is its inverse false-alarm rate, and `catalog` the GWOSC catalogue that gave that.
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
        """The GPS time: `gps`, or else the time in a name such as GW190521_074359."""
        return gps_of_name(self.name) if self.gps is None else self.gps


@dataclass(frozen=True, eq=False)
class Injections:
    """The found rows of a campaign, whose `prior` is the normalised density of the draw.

    `total_generated` counts every draw, found or missed, over `analysis_time_yr`.
    `ifar_threshold_yr` is the cut already applied, and `gps_spans` lists the (start, end) of each
    period covered. `ifar_yr` and `gps` give each row's significance and time, which further cuts
    need. The cosmology is that of `samples`. Where they are known, `searches` names the searches
    that found the rows, and `catalog` the catalogue for which those ran, such as "GWTC-4.0".

    `mass_min`, `mass_max` (M☉, source frame) and `redshift_max` bound the draw's support. With
    `wider_draw` they are only the part of it that is to be used, so rows may lie beyond them.
    Sets joined in mass may leave a corner out: for each (m1, m2) of `secondary_floors`, nothing was
    drawn with a heavier primary and a lighter secondary. After a change of cosmology, these masses
    still bound the draw as it was in the cosmology `drawn_in`.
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
    # Merging identical rows leaves the campaign, and so its emulators, the same.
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
        """The campaign with only these rows found, and with `changes` to its other fields."""
        ifar_yr, gps = (None if each is None else each[rows] for each in (self.ifar_yr, self.gps))
        kept = {"samples": self.samples.select(rows), "ifar_yr": ifar_yr, "gps": gps}
        changes = kept | changes
        return replace(self, **changes)

    def above(self, threshold_yr: float) -> "Injections":
        """The campaign as a search with this threshold would have found it."""
        if np.isclose(threshold_yr, self.ifar_threshold_yr, rtol=1e-6, atol=0):
            # Rows below a campaign's own cut are no part of it.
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
        """The part of the campaign in these observing runs, such as "O3b" or "O3"."""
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
        # VT depends on the time and the draws only through their ratio, which stays exact.
        share = duration_yr(spans) / duration_yr(self.gps_spans)
        total = max(share * self.total_generated, float(rows.sum()))
        time_yr = self.analysis_time_yr * total / self.total_generated
        return self.select(rows, total_generated=total, analysis_time_yr=time_yr, gps_spans=spans)

    def in_cosmology(self, cosmology: Cosmology) -> "Injections":
        """The same detector-frame campaign in `cosmology`. See `uncovered` for its mass bounds."""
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
        """Identical rows as one row with their total weight."""
        rows = self.samples
        others = [each for each in (rows.prior, self.ifar_yr, self.gps) if each is not None]
        merged = merge_rows(list(rows.coordinates.values()), others, rows.weight)
        if merged is None:
            return self
        result = self.select(merged[0], samples=replace(rows.select(merged[0]), weight=merged[1]))
        object.__setattr__(result, "_unmerged", self)
        return result

    def uncovered(self, samples: Samples) -> NDArray[np.bool_]:
        """Which rows lie where nothing was drawn, though the support may hold them.

        Those are the corners of `secondary_floors` and, after a change of cosmology, the slivers
        by which the draw's mass bounds have moved. The sensitivity there is unknown.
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
        """Identifies the campaign by its numbers, whatever the file that held them."""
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
