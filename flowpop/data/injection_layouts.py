"""Readers for the ways in which different groups store injections.

Each way is called a layout. To add one, write an `InjectionReader` and list it in `LAYOUTS`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flowpop.cosmology import Array
from flowpop.data.conversions.times import SECONDS_PER_YEAR
from flowpop.data.injection_facts import InjectionFacts, InjectionReader
from flowpop.data.injections.found_rows import FoundRows, is_gwpopulation_table
from flowpop.data.injections.releases import Release, Rows
from flowpop.data.pycbc_files import SearchedInjections, is_injection_search
from flowpop.data.reading.columns import as_text
from flowpop.data.reading.containers import DataFile, Table, Unrecognised, contents_hint
from flowpop.errors import InputError

_JOINT = "lnpdraw_mass1_source_mass2_source_redshift_"
_POLAR = ("magnitude", "polar_angle", "azimuthal_angle")
_CARTESIAN_DENSITY = _JOINT + "_".join(f"spin{i}{axis}" for i in "12" for axis in "xyz")
_POLAR_DENSITY = _JOINT + "_".join(f"spin{i}_{part}" for i in "12" for part in _POLAR)
_FACTORS = [
    "lnpdraw_mass1_source",
    "lnpdraw_mass2_source_GIVEN_mass1_source",
    "lnpdraw_z",
    *(f"lnpdraw_spin{i}_{part}" for i in "12" for part in _POLAR[:2]),
]


class _O3(Release):
    """LVK's O3 and O1–O3 files. `sampling_pdf` is a density in m1, m2, z and Cartesian spins."""

    def _exposure(self) -> tuple[float, float]:
        return self._number("total_generated"), self._number("analysis_time_s") / SECONDS_PER_YEAR

    def _density_names(self) -> list[str]:
        return ["sampling_pdf"]

    def _density(self, rows: Rows, columns: dict[str, Array]) -> dict[str, Array]:
        density = {"prior": self._read("sampling_pdf", rows) * self._from_cartesian(columns)}
        if (name := self._first("mixture_weight", "weights")) in self.stored:
            density["weight"] = self._read(name, rows)
        return density


class _O4(Release):
    """LVK's files from GWTC-4.0 on, whose log density is Cartesian, polar or split into factors."""

    def _exposure(self) -> tuple[float, float]:
        seconds = self._number("total_analysis_time", "analysis_time")
        return self._number("total_generated"), seconds / SECONDS_PER_YEAR

    def all_searches(self) -> dict[str, str]:
        listed = [as_text(name) for name in np.ravel(self.attributes.get("searches", ()))]
        stored = [name.removesuffix("_far") for name in self.stored if name.endswith("_far")]
        return {name: f"{name}_far" for name in listed or stored}

    def _density_names(self) -> list[str]:
        joint = [name for name in (_CARTESIAN_DENSITY, _POLAR_DENSITY) if name in self.stored]
        return joint[:1] or _FACTORS

    def _density(self, rows: Rows, columns: dict[str, Array]) -> dict[str, Array]:
        names = self._density_names()
        prior = np.exp(sum(self._read(name, rows) for name in names))
        if names == [_CARTESIAN_DENSITY]:
            prior *= self._from_cartesian(columns)
        else:
            # The factors leave out the azimuths, which the joint density spreads over 2π each.
            azimuths = (2 * np.pi) ** 2 if names == [_POLAR_DENSITY] else 1
            sines = np.sqrt((1 - columns["cos_tilt_1"] ** 2) * (1 - columns["cos_tilt_2"] ** 2))
            prior *= azimuths * columns["mass_1_source"] / sines
        if (name := self._first("weights", "mixture_weight")) not in self.stored:
            return {"prior": prior}
        return {"prior": prior, "weight": self._read(name, rows)}


class _CogwheelPop(Release):
    """The injection summaries of CogwheelPop, the population code of the IAS group."""

    mass_names = ("m1_source", "m2_source")
    spin_prefix = "s"

    def _exposure(self) -> tuple[float, float]:
        self.volume = self._number("Z")
        return self._number("N_inj"), self._number("TOBS")

    def _cut(self, ifar_yr: Array) -> float:
        # A summary may have been cut above 1 yr. Many distinct values just above the lowest show
        # that it was, and that the lowest is not merely a cap that many rows share.
        lowest = ifar_yr.min(initial=np.inf)
        if lowest > 1.1 and len(np.unique(ifar_yr[ifar_yr < 1.1 * lowest])) > 10:
            return float(f"{lowest:.2g}")
        return super()._cut(ifar_yr)

    def _density_names(self) -> list[str]:
        return ["sampling_pdf"] if "sampling_pdf" in self.stored else []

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


@dataclass(frozen=True)
class Layout:
    """How to find and read the injections of one layout.

    Attributes:
        find: A function that returns a file's table of injections, or None for another layout.
        reader: A function that builds the reader, from that table, the file's name for messages,
            and what the user states.
    """

    find: Callable[[DataFile], Table | None]
    reader: Callable[[Table, str, InjectionFacts], InjectionReader]


def _release_at(key: str) -> Callable[[DataFile], Table | None]:
    def find(file: DataFile) -> Table | None:
        return (
            table if key in file.root and "mass1_source" in (table := file.table_at(key)) else None
        )

    return find


def _summary(file: DataFile) -> Table | None:
    return file.table_at("") if "N_inj" in file.attributes else None


def _only_table_with(holds: Callable[[Table], bool]) -> Callable[[DataFile], Table | None]:
    def find(file: DataFile) -> Table | None:
        # A file of several such tables holds the posteriors of events.
        tables = [table for table in file.tables.values() if holds(table)]
        return tables[0] if len(tables) == 1 else None

    return find


def _is_native(table: Table) -> bool:
    is_marked = "ifar_threshold_yr" in table.attributes and table.has_any("prior", "mass_ratio")
    return "mass_1_source" in table or is_marked


def _searched_by_pycbc(file: DataFile) -> Table | None:
    return file.table_at("injections") if is_injection_search(file.root) else None


LAYOUTS = {
    "PyCBC search": Layout(_searched_by_pycbc, SearchedInjections),
    "CogwheelPop": Layout(_summary, _CogwheelPop),
    "LVK O3": Layout(_release_at("injections"), _O3),
    "LVK O4": Layout(_release_at("events"), _O4),
    "gwpopulation": Layout(_only_table_with(is_gwpopulation_table), FoundRows),
    "flowpop": Layout(_only_table_with(_is_native), FoundRows),
}
"""The layouts by name. They are tried in this order, until one finds a table in the file."""


def open_injections(file: DataFile, facts: InjectionFacts) -> tuple[str, InjectionReader]:
    """The name of the layout of `file`, and a reader for it that knows the user's `facts`."""
    for name, layout in LAYOUTS.items():
        if (table := layout.find(file)) is not None:
            return name, layout.reader(table, str(file.path), facts)
    raise Unrecognised(
        f"{file.path} holds no injections in a layout that flowpop reads. {contents_hint(file)}"
    )
