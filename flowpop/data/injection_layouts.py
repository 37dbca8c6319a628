"""Where each public injection release keeps things, and the Jacobian of its draw density."""

from abc import ABC, abstractmethod

import h5py
import numpy as np
from numpy.typing import NDArray

from flowpop.cosmology import Array, Cosmology
from flowpop.data.columns import Columns, as_text, attribute, numbers
from flowpop.data.coverage import abrupt_end
from flowpop.data.pe_samples import polar_spin
from flowpop.data.times import (
    GPS_NAMES,
    OBSERVING_RUNS,
    SECONDS_PER_YEAR,
    Spans,
    in_runs,
    spans_of_runs,
    spans_of_times,
)
from flowpop.errors import InputError

Rows = NDArray[np.bool_] | slice

# Searches report little below this, so a file cannot be trusted to be complete there.
_LOWEST_CUT_YR = 0.01
# The SNR that LVK takes to stand for an IFAR of 1 yr.
_USUAL_SNR = 10.0
_JOINT = "lnpdraw_mass1_source_mass2_source_redshift_"
_POLAR = ("magnitude", "polar_angle", "azimuthal_angle")
_CARTESIAN_DENSITY = _JOINT + "_".join(f"spin{i}{axis}" for i in "12" for axis in "xyz")
_POLAR_DENSITY = _JOINT + "_".join(f"spin{i}_{part}" for i in "12" for part in _POLAR)
_FACTORS = (
    "lnpdraw_mass1_source",
    "lnpdraw_mass2_source_GIVEN_mass1_source",
    "lnpdraw_z",
    *(f"lnpdraw_spin{i}_{part}" for i in "12" for part in _POLAR[:2]),
)


class Release(ABC):
    """A release's rows, found or not. `ifar_yr` is infinite for rows that are found by SNR."""

    mass_names = ("mass1_source", "mass2_source")
    spin_prefix = "spin"
    volume = 1.0
    total_generated: float
    analysis_time_yr: float

    def __init__(
        self, node: h5py.Group | h5py.Dataset, source: str, snr_threshold: float | None
    ) -> None:
        self.stored, self.source = Columns(node, source), source
        self.attributes = {**node.file.attrs, **node.attrs}
        self.total_generated, self.analysis_time_yr = self._exposure()
        self.ifar_yr = self._best_ifar()
        snr = self._semianalytic_snr()
        self.semianalytic = bool((snr > 0).any())
        self.gps_spans = self._spans(snr <= 0)
        self.cut_yr = self._cut(self.ifar_yr[snr <= 0])
        self.ifar_yr[snr > (snr_threshold or _USUAL_SNR)] = np.inf
        self._early = snr > 0
        if self.semianalytic:
            self._require_stored(snr[self._early], snr_threshold)

    def _require_stored(self, snr: Array, threshold: float | None) -> None:
        too_low = threshold is not None and threshold < 0.99 * snr.min()
        if too_low or abrupt_end(snr, threshold or _USUAL_SNR, upper=False):
            raise InputError(
                f"{self.source} stores O1 and O2 injections only above SNR {snr.min():.3g}, so it "
                f"cannot serve snr_threshold = {threshold or _USUAL_SNR:g}."
            )

    def times(self, rows: Rows) -> Array | None:
        """The rows' GPS times, or None unless each is known at least to its run."""
        clock = self._first(*GPS_NAMES)
        early = self._early[rows]
        gps = self._read(clock, rows) if clock in self.stored else np.full(len(early), np.nan)
        # No search ran on O1 and O2 rows, and their times may be mere placeholders.
        unknown = ~(gps > 1e9) | (early & ~in_runs(gps, ["O1", "O2"]))
        if unknown.any() and "name" in self.stored:
            names = np.char.lower(self.stored["name"][rows].astype("S"))
            for run, span in OBSERVING_RUNS.items():
                named = unknown & (names == run.lower().encode())
                gps, unknown = np.where(named, np.mean(span), gps), unknown & ~named
        return None if unknown.any() else gps

    @abstractmethod
    def _exposure(self) -> tuple[float, float]:
        """The number of draws, and the years that they cover."""

    @abstractmethod
    def _density(self, rows: Rows, columns: dict[str, Array]) -> dict[str, Array]:
        """The `prior` and `weight` of these rows, as far as the file has them."""

    def columns(self, rows: Rows) -> dict[str, Array]:
        primary, secondary = (self._read(name, rows) for name in self.mass_names)
        columns = {"mass_1_source": primary, "mass_ratio": secondary / primary}
        columns["redshift"] = self._redshift(rows)
        for i in "12":
            if f"spin{i}_magnitude" in self.stored:
                magnitude = self._read(f"spin{i}_magnitude", rows)
                cosine = np.cos(self._read(f"spin{i}_polar_angle", rows))
            else:
                names = (f"{self.spin_prefix}{i}{axis}" for axis in "xyz")
                parts = (self._read(self._first(name, f"{name}_n"), rows) for name in names)
                magnitude, cosine = polar_spin(*parts)
            columns |= {f"a_{i}": magnitude, f"cos_tilt_{i}": cosine}
        return columns | self._density(rows, columns)

    def extent(self) -> tuple[float, float, float, float]:
        """The lightest primary and secondary, the heaviest primary and the highest redshift."""
        primary, secondary = map(self._read, self.mass_names)
        farthest = np.nanmax(self._redshift(slice(None)))
        return np.nanmin(primary), np.nanmin(secondary), np.nanmax(primary), farthest

    def _read(self, name: str, rows: Rows = slice(None)) -> Array:
        self._require_full(name)
        return numbers(self.stored, name, self.source)[rows]

    def _require_full(self, name: str) -> None:
        if self.stored.rows(name) != self.stored.rows(mass := self.mass_names[0]):
            raise InputError(f"{self.source}: columns '{name}' and '{mass}' differ in length.")

    def _first(self, *names: str) -> str:
        return next((name for name in names if name in self.stored), names[0])

    def _number(self, *names: str) -> float:
        name = next((name for name in names if name in self.attributes), names[0])
        return attribute(self.attributes, name, self.source)

    def _redshift(self, rows: Rows) -> Array:
        name = self._first("redshift", "z", "d_luminosity")
        values = self._read(name, rows)
        return Cosmology().redshift(values) if name == "d_luminosity" else values

    def _searches(self) -> list[str]:
        if "ifar" in self.stored:
            return ["ifar"]
        return [name for name in self.stored if name.startswith("ifar_")] or [
            name for name in self.stored if name == "far" or name.startswith("far_")
        ]

    def _best_ifar(self) -> Array:
        if not (searches := self._searches()):
            raise InputError(f"{self.source} has no column of a search's false-alarm rates.")
        best = np.zeros(self.stored.rows(self.mass_names[0]))
        for name in searches:
            with np.errstate(divide="ignore"):
                best = np.fmax(best, self._read(name) if "ifar" in name else 1 / self._read(name))
        return best

    def _semianalytic_snr(self) -> Array:
        """The SNR of rows from O1 and O2, where no search ran, and zero for all others."""
        if "name" in self.stored:
            self._require_full("name")
            early = np.isin(np.char.lower(self.stored["name"].astype("S")), [b"o1", b"o2"])
            return np.where(early, self._read("optimal_snr_net") if early.any() else 0.0, 0.0)
        name = self._first("semianalytic_observed_phase_maximized_snr_net", "snr")
        if name in self.stored and "ifar" not in self.stored:
            return np.nan_to_num(self._read(name))
        return np.zeros_like(self.ifar_yr)

    def _spans(self, searched: Rows) -> Spans:
        clock = self._first(*GPS_NAMES)
        spans = spans_of_times(self._read(clock, searched)) if clock in self.stored else ()
        if not spans and "name" in self.stored:
            spans = spans_of_runs(" ".join(map(as_text, np.unique(self.stored["name"]))))
        spans = spans or spans_of_runs(as_text(self.attributes.get("obs_run", "")))
        early = spans_of_runs("O1 O2")
        return early + spans if self.semianalytic and spans and spans[0] > early[-1] else spans

    def _cut(self, ifar_yr: Array) -> float:
        """The cut already applied, as the lowest IFAR to two figures."""
        lowest = ifar_yr.min(initial=np.inf)
        if lowest >= 1:
            return 1.0
        unit = 10 ** np.floor(np.log10(max(lowest, _LOWEST_CUT_YR)) - 1)
        return max(round(float(np.floor(lowest / unit + 1e-4) * unit), 6), _LOWEST_CUT_YR)

    @staticmethod
    def _from_cartesian(columns: dict[str, Array]) -> Array:
        """d(m2, Cartesian spins) / d(q, magnitudes, cosines), over both azimuths."""
        return columns["mass_1_source"] * (2 * np.pi * columns["a_1"] * columns["a_2"]) ** 2


class _O3(Release):
    def _exposure(self) -> tuple[float, float]:
        return self._number("total_generated"), self._number("analysis_time_s") / SECONDS_PER_YEAR

    def _density(self, rows: Rows, columns: dict[str, Array]) -> dict[str, Array]:
        density = {"prior": self._read("sampling_pdf", rows) * self._from_cartesian(columns)}
        if "mixture_weight" in self.stored:
            density["weight"] = self._read("mixture_weight", rows)
        return density


class _O4(Release):
    def _exposure(self) -> tuple[float, float]:
        seconds = self._number("total_analysis_time", "analysis_time")
        return self._number("total_generated"), seconds / SECONDS_PER_YEAR

    def _searches(self) -> list[str]:
        searches = np.ravel(self.attributes.get("searches", ()))
        listed = [f"{as_text(search)}_far" for search in searches]
        return listed or [name for name in self.stored if name.endswith("_far")]

    def _density(self, rows: Rows, columns: dict[str, Array]) -> dict[str, Array]:
        if _CARTESIAN_DENSITY in self.stored:
            prior = np.exp(self._read(_CARTESIAN_DENSITY, rows)) * self._from_cartesian(columns)
        else:
            if _POLAR_DENSITY in self.stored:
                prior = np.exp(self._read(_POLAR_DENSITY, rows)) * (2 * np.pi) ** 2
            else:
                prior = np.exp(sum(self._read(name, rows) for name in _FACTORS))
            sines = np.sqrt((1 - columns["cos_tilt_1"] ** 2) * (1 - columns["cos_tilt_2"] ** 2))
            prior = prior * columns["mass_1_source"] / sines
        if "weights" not in self.stored:
            return {"prior": prior}
        return {"prior": prior, "weight": self._read("weights", rows)}


class _CogwheelPop(Release):
    mass_names = ("m1_source", "m2_source")
    spin_prefix = "s"

    def _exposure(self) -> tuple[float, float]:
        self.volume = self._number("Z")
        return self._number("N_inj"), self._number("TOBS")

    def _cut(self, ifar_yr: Array) -> float:
        # A summary is saved after its author's cut, which may well be above 1 yr.
        lowest = ifar_yr.min(initial=np.inf)
        if lowest > 1.1 and len(np.unique(ifar_yr[ifar_yr < 1.1 * lowest])) > 10:
            return float(f"{lowest:.2g}")
        return super()._cut(ifar_yr)

    def _density(self, rows: Rows, columns: dict[str, Array]) -> dict[str, Array]:
        density = {}
        if "sampling_pdf" in self.stored:
            density["prior"] = self._read("sampling_pdf", rows) * self._from_cartesian(columns)
        if "weights" in self.stored:
            # These take the place of 1 / N_inj.
            density["weight"] = self._read("weights", rows) * self.total_generated
            if density["weight"].sum() > 10 * self.total_generated:
                raise InputError(f"{self.source}: 'weights' sum far past 1: they lack 1 / N_inj.")
        return density


def recognise_release(file: h5py.File, source: str, snr_threshold: float | None) -> Release | None:
    if "N_inj" in file.attrs:
        return _CogwheelPop(file, source, snr_threshold)
    if isinstance(file.get("injections"), h5py.Group):
        return _O3(file["injections"], source, snr_threshold)
    if isinstance(file.get("events"), h5py.Dataset):
        return _O4(file["events"], source, snr_threshold)
    return None
