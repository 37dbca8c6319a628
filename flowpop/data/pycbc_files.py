"""Reading the files of PyCBC's offline search, without PyCBC.

`pycbc_coinc_statmap` writes the candidates and the time slides, and `pycbc_coinc_hdfinjfind` the
injections. Both name a trigger's template only by its row in a third file, the bank.

Everything is ranked against PyCBC's *exclusive* background, from which the candidates' own times
were removed. It is the only one that PyCBC gives for injections.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from flowpop.cosmology import Array
from flowpop.data.conversions.frames import LVK
from flowpop.data.conversions.times import SECONDS_PER_YEAR
from flowpop.data.injection_facts import SUPPORT_KEYS, InjectionFacts
from flowpop.data.injections.draws import DRAWS
from flowpop.data.reading.columns import as_text, attribute, numbers
from flowpop.data.reading.containers import Table
from flowpop.data.reading.hdf5 import Columns, open_hdf5
from flowpop.data.reading.quantities import POLAR, POSITIVE, checked_column, polar_spin
from flowpop.data.samples import MASS_REDSHIFT, Injections, Samples
from flowpop.errors import InputError

_FOUND = "found_after_vetoes"


def is_statmap(root: Mapping[str, Any]) -> bool:
    """Whether the HDF5 file with this `root` holds PyCBC's candidates and time slides."""
    return "foreground" in root and "background_exc" in root


def is_injection_search(root: Mapping[str, Any]) -> bool:
    """Whether it holds PyCBC's found and missed injections."""
    return _FOUND in root and "injections" in root


def holds(path: Path, is_kind: Callable[[Mapping[str, Any]], bool]) -> bool:
    """Whether the file at `path` is HDF5, and passes one of those two tests."""
    if not h5py.is_hdf5(path):
        return False
    with open_hdf5(path) as file:
        return is_kind(file)


def _read(file: h5py.File, group: str, *names: str) -> list[Array]:
    source = f"{file.filename}, {group}"
    columns = [numbers(Columns(file[group], source), name, source) for name in names]
    if len(set(map(len, columns))) > 1:
        raise InputError(f"{source}: the columns {', '.join(names)} differ in length.")
    return columns


def _seconds(file: h5py.File, name: str) -> float:
    if "ifo_combination" in file.get("foreground", ()) or name not in file.attrs:
        raise InputError(
            f"{file.filename} states no single {name}. It may join several sets of detectors, but "
            "flowpop reads PyCBC's files of one set only."
        )
    return attribute(file.attrs, name, file.filename)


def read_candidates(file: h5py.File) -> pd.DataFrame:
    """The candidates of a statmap `file`, each named after its GPS time."""
    _seconds(file, "foreground_time")
    statistic, ifar_yr, template = _read(file, "foreground", "stat", "ifar_exc", "template_id")
    detectors = as_text(file.attrs["ifos"]).split()
    gps = np.mean([_read(file, f"foreground/{name}", "time")[0] for name in detectors], axis=0)
    columns = {"gps": gps, "ifar_yr": ifar_yr, "statistic": statistic}
    names = [f"T{time:.2f}" for time in gps]
    return pd.DataFrame({"name": names, **columns, "template_id": template.astype(int)})


def read_slides(file: h5py.File) -> pd.DataFrame:
    """The background of a statmap `file`, with the `weight` of each row."""
    names = "stat", "decimation_factor", "template_id"
    statistic, skipped, template = _read(file, "background_exc", *names)
    # PyCBC keeps only one in `skipped` of the quiet triggers.
    weight = skipped * _seconds(file, "foreground_time") / _seconds(file, "background_time_exc")
    return pd.DataFrame({"statistic": statistic, "weight": weight, "template_id": template})


def with_templates(table: pd.DataFrame, bank: Path | None, source: str) -> pd.DataFrame:
    """`table`, with the `chirp_mass`, `mass_ratio` and `chi_eff` of each row's `template_id`.

    Args:
        table: Triggers or candidates.
        bank: The search's template bank, as `pycbc_coinc_bank2hdf` wrote it.
        source: What error messages call the table.
    """
    if bank is None:
        raise InputError(
            f"{source} is PyCBC's, which names each template by its row in the bank. Give that "
            "file too, as bank under [triggers] or as --bank."
        )
    with open_hdf5(bank) as file:
        columns = Columns(file, str(bank))
        masses = np.array([checked_column(columns, f"mass{i}", POSITIVE, str(bank)) for i in "12"])
        spins = np.array(_read(file, "/", "spin1z", "spin2z"))
    rows = numbers(table, "template_id", source)
    if not np.isin(rows, np.arange(masses.shape[1])).all():
        raise InputError(
            f"{source} has a template_id that is not among the {masses.shape[1]:,} rows of {bank}. "
            "Give the bank that the search used."
        )
    masses, spins = masses[:, rows.astype(int)], spins[:, rows.astype(int)]
    return table.assign(
        chirp_mass=masses.prod(0) ** 0.6 / masses.sum(0) ** 0.2,
        mass_ratio=masses.min(0) / masses.max(0),
        chi_eff=(masses * spins).sum(0) / masses.sum(0),
    )


class SearchedInjections:
    """An `InjectionReader` for the file of `pycbc_coinc_hdfinjfind`.

    That file copies every column of the injections, but does not say how they were drawn. So they
    need a column `sampling_pdf`, as LVK's have, unless the user names their `draw`.

    Args:
        table: The file's group `injections`.
        source: What error messages call the file.
        facts: What the user states about it.
    """

    def __init__(self, table: Table, source: str, facts: InjectionFacts) -> None:
        for name in ("searches", "snr_threshold", "prior_coordinates", "analysis_time_yr"):
            if getattr(facts, name) is not None:
                raise InputError(f"{source} is from PyCBC's search, so it takes no '{name}'.")
        assert isinstance(table.columns, Columns)
        self.stored, self.source, self.facts = table.columns, source, facts
        file = self.stored.node.file
        names = "injection_index", "stat", "ifar_exc", "template_id"
        rows, self.statistic, self.ifar_yr, self.template_id = _read(file, _FOUND, *names)
        self.rows, self.simulated = rows.astype(int), self.stored.rows("mass1")
        if not len(rows) or not 0 <= rows.min() <= rows.max() < self.simulated:
            raise InputError(f"{source} has no found injection, or one that it does not list.")
        self.analysed = len(rows) + len(_read(file, "missed", "after_vetoes")[0])
        self.time_yr = _seconds(file, "foreground_time") / SECONDS_PER_YEAR
        draw = DRAWS.get(facts.draw) if facts.draw else None
        usual = (draw.primary_min, draw.mass_max, draw.redshift_max) if draw else (None,) * 3
        pairs = zip(SUPPORT_KEYS, usual, strict=True)
        self.support: dict[str, Any] = {key: getattr(facts, key) or value for key, value in pairs}

    def open_keys(self) -> list[str]:
        """The keys that the user must still state: the draw and its limits and its size."""
        known = {"draw": "sampling_pdf" in self.stored or self.facts.draw, **self.support}
        known["total_generated"] = self.facts.total_generated
        return [key for key, value in known.items() if not value]

    def describe(self) -> dict[str, str]:
        """For `flowpop inspect`: the frame, the density and the counts."""
        return {
            "Masses": "detector frame",
            "Prior": "sampling_pdf" if "sampling_pdf" in self.stored else "not stored",
            "Rows": f"{self.simulated:,}, of which {len(self.rows):,} are found",
            "States": f"analysis_time_yr = {self.time_yr:g}",
        }

    def load(self, threshold_yr: float | None) -> Injections:
        """Every found injection, in the file's order. The caller applies `threshold_yr`."""
        if keys := [key for key in self.open_keys() if key != "total_generated"]:
            raise InputError(
                f"{self.source} does not say what its injections were drawn from. State "
                f"{', '.join(keys)} under [injections]."
            )
        # No default is safe: most draws may have been too faint to simulate, and left no trace.
        if (drawn := self.facts.total_generated or 0) < self.simulated:
            raise InputError(
                f"{self.source} needs a total_generated that counts its {self.simulated:,} "
                "injections, and any draws that were too faint to simulate."
            )
        return Injections(
            self._samples(),
            # Injections in vetoed or unsearched time do not count, nor does that time.
            drawn * self.analysed / self.simulated,
            self.time_yr,
            self.facts.ifar_threshold_yr or 0.0,
            **self.support,
            ifar_yr=self.ifar_yr,
            source=self.source,
        )

    def _column(self, name: str) -> Array:
        return numbers(self.stored, name, self.source)[self.rows]

    def _samples(self) -> Samples:
        redshift = LVK.redshift(self._column("distance"))
        if "redshift" in self.stored:
            redshift = self._column("redshift")
        masses = np.array([self._column(f"mass{i}") for i in "12"]) / (1 + redshift)
        spins = np.array([polar_spin(*(self._column(f"spin{i}{x}") for x in "xyz")) for i in "12"])
        # PyCBC's first body may be the lighter one.
        spins = np.where(masses[0] >= masses[1], spins, spins[::-1])
        place = masses.max(0), masses.min(0) / masses.max(0), redshift
        names = (*MASS_REDSHIFT, *POLAR)
        columns = dict(zip(names, (*place, *spins[:, 0], *spins[:, 1]), strict=True))
        if "sampling_pdf" in self.stored:
            if (masses[0] < masses[1]).any():
                raise InputError(f"{self.source}: with sampling_pdf, mass1 must be the heavier.")
            # It is a density in both source-frame masses, the redshift and Cartesian spins.
            jacobian = place[0] * (2 * np.pi * columns["a_1"] * columns["a_2"]) ** 2
            prior = self._column("sampling_pdf") * jacobian
        else:
            assert self.facts.draw
            if not (draw := DRAWS[self.facts.draw]).holds(*place):
                raise InputError(f"{self.source} has injections outside '{self.facts.draw}'.")
            prior = draw.density(*place, LVK)
        return Samples.from_columns(columns | {"prior": prior}, self.source, LVK, names)
