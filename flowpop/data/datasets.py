"""Downloading public data sets, and writing each as a folder that `flowpop run` can analyse."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
import tomli_w

from flowpop.data.conversions.frames import LVK
from flowpop.data.conversions.times import EVENT_NAME, OBSERVING_RUNS, gps_of_name
from flowpop.data.events.event_lists import select_events
from flowpop.data.events.matching import match_posteriors
from flowpop.data.events.posterior_files import FoundPosteriors, PosteriorPlace
from flowpop.data.injection_files import InjectionSet
from flowpop.data.list_layouts import read_event_list
from flowpop.data.native import write_injections, write_posteriors
from flowpop.data.posterior_layouts import DEFAULT_LABELS
from flowpop.data.reading.containers import open_file
from flowpop.data.reading.downloads import Downloader, Remote
from flowpop.data.samples import Event, Injections, Samples
from flowpop.data.sources import EventsSection
from flowpop.data.tables import write_table
from flowpop.errors import InputError, suggestion
from flowpop.files import write_text
from flowpop.outputs import claim
from flowpop.progress import Progress, silent

_GITHUB = "https://raw.githubusercontent.com"
_COMPACT_POSTERIORS = "xarray_GWTC3_BBH_69evs_downsampled_1000samps_nospin.h5"
_OUTPUTS = ("events.csv", "posteriors.h5", "injections.h5", "analysis.toml")
# GWTC-2.1 did not analyse this event again.
_GW170817 = Remote(
    "GW170817_GWTC-1.hdf5", "https://dcc.ligo.org/public/0157/P1800370/005/GW170817_GWTC-1.hdf5"
)
# The analyses of events with a neutron star whose priors allow fast spins too.
_HIGH_SPIN_LABELS = (
    "C00:IMRPhenomXPHM:HighSpin",
    "C01:IMRPhenomXPHM:HighSpin",
    "C01:IMRPhenomPv2_NRTidal:HighSpin",
    "IMRPhenomPv2NRT_highSpin_posterior",
)
# Of this list, only one candidate is a signal with a low enough false-alarm rate, and has samples.
_MARGINAL_LIST, _MARGINAL_EVENT = "GWTC-3-marginal", "GW200105"
# GWTC-3's population paper counted these searches, and left cWB out.
_MODELLED_SEARCHES = ("gstlal", "mbta", "pycbc_bbh", "pycbc_hyperbank")

Data = tuple[list[Event], Injections]
"""The events and the injections of a data set."""


@dataclass(frozen=True)
class _Compact:
    """A small data set, already cut at IFAR > 1 yr, that MIT-licensed projects redistribute."""

    injections: Remote
    gps_start: float
    searches: tuple[str, ...]
    model: dict[str, str] = field(default_factory=dict)

    def load(self, downloader: Downloader) -> Data:
        from scipy.io import netcdf_file

        posteriors = Remote(
            _COMPACT_POSTERIORS,
            f"{_GITHUB}/FarrOutLab/GWInferno/bc75ea80aabb7a74282a7d4aada658793020b3a1/tests/data/"
            + _COMPACT_POSTERIORS,
            "sha256:6e7b606f030ab9d16d0bc5358537c12f336c245b823d152cf38b5585c0709a7c",
        )
        events = []
        with netcdf_file(downloader.get(posteriors), mmap=False) as file:
            names = [b"".join(letters).decode() for letters in file.variables["param"].data]
            for name, rows in file.variables.items():
                if (gps := gps_of_name(name)) and gps > self.gps_start:
                    columns = dict(zip(names, rows.data, strict=True))
                    events.append(Event(name, Samples.from_columns(columns, name), gps=gps))
        campaign = InjectionSet(
            file=downloader.get(self.injections),
            ifar_threshold_yr=1.0,
            mass_min=2.0,
            mass_max=100.0,
            redshift_max=1.9,
            gps_start=self.gps_start,
            gps_end=1269561618.0,  # 2020 March 30, a little after the official end of O3
        )
        return events, replace(campaign.load(1.0), searches=self.searches)


@dataclass(frozen=True)
class _Release:
    """GWOSC's lists, and the Zenodo records of their posteriors and injections.

    `model` is the table `[model]` of LVK's default analysis, and `uses_cwb` says whether that
    counted injections which only the unmodelled search cWB found. With `neutron_stars`, no event is
    left out for its masses.
    """

    catalogs: tuple[str, ...]
    posterior_records: tuple[int, ...]
    injection_record: int
    injection_file: str
    mass_max: float = 100.0
    uses_cwb: bool = True
    neutron_stars: bool = False
    threshold_yr: float = 1.0
    model: dict[str, str] = field(default_factory=dict)

    def load(self, downloader: Downloader) -> Data:
        lists = [
            downloader.get(Remote(f"{name}.csv", f"https://gwosc.org/eventapi/csv/{name}/"))
            for name in self.catalogs
        ]
        try:
            choice = self._choice(lists)
            table = select_events(lists, self.threshold_yr, **choice)
        except InputError:
            for path in lists:
                path.unlink()
            raise
        offered = {
            PosteriorPlace(
                name[0], Path(remote.name), "PESummary", gps=gps_of_name(name[0])
            ): remote
            for record in self.posterior_records
            for remote in _zenodo_files(record, downloader)
            if re.search(r"(_mixed_(no)?cosmo\.h5|-combined_PEDataRelease\.hdf5)$", remote.name)
            and (name := EVENT_NAME.search(remote.name))
            and gps_of_name(name[0])
        }
        if self.neutron_stars:
            offered[PosteriorPlace("GW170817", Path(_GW170817.name), "GWTC-1")] = _GW170817
        records = f"Zenodo ({', '.join(map(str, self.posterior_records))})"
        needed = match_posteriors(table, FoundPosteriors(list(offered)), (), "GWOSC", records)
        files = {remote.name: remote for remote in _zenodo_files(self.injection_record, downloader)}
        if self.injection_file not in files:
            raise InputError(f"Zenodo record {self.injection_record} lacks {self.injection_file}.")
        injections = self._injections(downloader.get(files[self.injection_file]))
        posteriors = tuple(downloader.get(offered[place]) for place in needed)
        section = EventsSection(
            table=tuple(lists),
            posteriors=posteriors,
            ifar_threshold_yr=self.threshold_yr,
            **choice,
            labels=(*DEFAULT_LABELS, *_HIGH_SPIN_LABELS) if self.neutron_stars else (),
        )
        return section.load(LVK).events, injections

    def _choice(self, lists: list[Path]) -> dict[str, Any]:
        """Which events to take, as keys of [events]."""
        if not self.neutron_stars:
            return {}
        _, marginal = read_event_list(lists[self.catalogs.index(_MARGINAL_LIST)])
        others = tuple(name for name in marginal["name"] if not name.startswith(_MARGINAL_EVENT))
        return {"min_secondary_mass": 0.0, "exclude": others}

    def _injections(self, path: Path) -> Injections:
        searches = None
        if not self.uses_cwb:
            with open_file(path) as file:
                stored = [name for name in file.table_at("injections").columns if "cwb" not in name]
            searches = tuple(name[len("ifar_") :] for name in stored if name.startswith("ifar_"))
        facts: dict[str, Any] = {"mass_max": self.mass_max, "searches": searches}
        facts |= {"mass_min": 1.0, "snr_threshold": 10.0} if self.neutron_stars else {}
        return InjectionSet(file=path, **facts).load(self.threshold_yr)


def _zenodo_files(record: int, downloader: Downloader) -> list[Remote]:
    home = f"https://zenodo.org/api/records/{record}"
    listing = downloader.get(Remote(f"zenodo-{record}.json", home))
    try:
        return [
            Remote(entry["key"], f"{home}/files/{quote(entry['key'])}/content", entry["checksum"])
            for entry in json.loads(listing.read_bytes())["files"]
            if Path(entry["key"]).name == entry["key"] and entry["checksum"]
        ]
    except (ValueError, KeyError, TypeError):
        listing.unlink()
        raise InputError(f"Zenodo record {record} came without a list of its files.") from None


_GWTC3_LISTS = ("GWTC-1-confident", "GWTC-2.1-confident", "GWTC-3-confident")
_O4_MODEL = {"mass": "broken_power_law_two_peaks", "spin": "gwtc4_default"}
_GWTC4 = _Release(
    (*_GWTC3_LISTS, "GWTC-4.0"),
    posterior_records=(6513631, 8177023, 17602505),
    injection_record=16740128,
    injection_file="mixture-semi_o1_o2-real_o3_o4a-cartesian_spins_20250503134659UTC.hdf",
    mass_max=300.0,
    model=_O4_MODEL,
)
DATASETS: dict[str, _Compact | _Release] = {
    "gwtc3-compact": _Compact(
        Remote(
            "GWTC3_injections.h5",
            f"{_GITHUB}/jack-heinzel/pixelpop/9b295dfd8285f1e6c26982497a4cad43b10f9fb7/examples/"
            "data/GWTC3_injections.h5",
            "sha256:cb102432cd936ca8ce8d3a34c61f031412c52a15309eb4dd9b5e7f43329a7b7f",
        ),
        gps_start=OBSERVING_RUNS["O1"][0],
        searches=_MODELLED_SEARCHES,
    ),
    "o3-compact": _Compact(
        Remote(
            "vt.h5",
            f"{_GITHUB}/mdmould/ml-gw-pop/35d76659cd1cd5f48d667138dc48fbabf7ae6d03/data/vt.h5",
            "sha256:5886ef312db698afbda6299d64f4739af0bf7042d876061141d8c1282af34913",
        ),
        gps_start=OBSERVING_RUNS["O3a"][0],
        searches=("cwb", *_MODELLED_SEARCHES),
    ),
    "gwtc3": _Release(
        _GWTC3_LISTS,
        posterior_records=(6513631, 8177023),
        injection_record=7890398,
        injection_file="o1+o2+o3_bbhpop_real+semianalytic-LIGO-T2100377-v2.hdf5",
        uses_cwb=False,
    ),
    "gwtc4": _GWTC4,
    # Events with a neutron star are so few that LVK ask more of each, to keep out noise.
    "gwtc4-fullpop": replace(
        _GWTC4,
        catalogs=(*_GWTC4.catalogs, _MARGINAL_LIST),
        neutron_stars=True,
        threshold_yr=4.0,
        model={"mass": "fullpop", "spin": "fullpop"},
    ),
    # GWTC-4.1 ranks O4a's events by the searches that ran on these injections.
    "gwtc5": _Release(
        (*_GWTC3_LISTS, "GWTC-4.1", "GWTC-5.0"),
        posterior_records=(6513631, 8177023, 20275769, 20348005, 20348006),
        injection_record=19500052,
        injection_file="mixture-semi_o1_o2-real_o3_o4a_o4b-cartesian_spins_20260410130052UTC"
        "-clipped.hdf",
        mass_max=300.0,
        model=_O4_MODEL,
    ),
}
"""The data sets that `fetch` knows, by name."""


def fetch(
    name: str,
    out: str | Path,
    *,
    mirror: str | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Path:
    """Download a public data set, and write it in flowpop's layout.

    Args:
        name: A key of `DATASETS`, such as "gwtc3-compact".
        out: The folder for the event table, the posteriors, the injections and `analysis.toml`.
        mirror: The URL of a folder that has every file by name, to use instead of the publishers.
        overwrite: Whether existing files may be replaced.
        progress: A function that is told how far each download is.

    Returns:
        The path of `analysis.toml`.
    """
    if name not in DATASETS:
        raise InputError(f"There is no data set '{name}'. {suggestion(name, DATASETS)}")
    table, posteriors, campaign, configuration = _OUTPUTS
    settings: dict[str, Any] = {
        "events": {"table": table, "posteriors": posteriors},
        "injections": {"file": campaign},
    }
    if model := DATASETS[name].model:
        settings["model"] = model
    with claim(Path(out), _OUTPUTS, job=f"fetch {name}", overwrite=overwrite) as outputs:
        events, injections = DATASETS[name].load(Downloader(mirror, progress))
        settings["events"]["ifar_threshold_yr"] = injections.ifar_threshold_yr
        facts = ("name", "gps", "ifar_yr", "p_astro_pipeline")
        rows = pd.DataFrame({fact: [getattr(event, fact) for event in events] for fact in facts})
        write_posteriors(outputs.staged(posteriors), events)
        write_injections(outputs.staged(campaign), injections)
        write_table(rows.dropna(axis="columns", how="all"), outputs.staged(table))
        write_text(outputs.staged(configuration), tomli_w.dumps(settings))
        outputs.commit()
    return Path(out) / configuration
