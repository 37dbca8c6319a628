"""Public data sets, from their pinned homes to a folder that `flowpop run` takes."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import h5py
import pandas as pd
import tomli_w

from flowpop.cosmology import Cosmology
from flowpop.data.downloads import Downloader, Remote
from flowpop.data.event_lists import select_events
from flowpop.data.matching import match_posteriors
from flowpop.data.native import write_injections, write_posteriors
from flowpop.data.posterior_files import Posterior
from flowpop.data.samples import MASS_REDSHIFT, SPINS, Event, Injections, Samples
from flowpop.data.sources import EventsSection, InjectionsSection
from flowpop.data.tables import write_table
from flowpop.data.times import EVENT_NAME, gps_of_name
from flowpop.errors import InputError, suggestion
from flowpop.files import atomic_write, require_writable
from flowpop.progress import Progress, silent

_GITHUB = "https://raw.githubusercontent.com"
_COMPACT_POSTERIORS = "xarray_GWTC3_BBH_69evs_downsampled_1000samps_nospin.h5"
_OUTPUTS = ("events.csv", "posteriors.h5", "injections.h5", "analysis.toml")

Data = tuple[list[Event], Injections]


@dataclass(frozen=True)
class _Compact:
    """Events and injections at IFAR > 1 yr, as MIT-licensed projects redistribute them."""

    injections: Remote
    gps_start: float
    model: dict[str, str] = field(default_factory=dict)

    def load(self, downloader: Downloader) -> Data:
        from scipy.io import netcdf_file

        posteriors = Remote(
            _COMPACT_POSTERIORS,
            f"{_GITHUB}/FarrOutLab/GWInferno/bc75ea80aabb7a74282a7d4aada658793020b3a1/tests/data/"
            + _COMPACT_POSTERIORS,
            "sha256:6e7b606f030ab9d16d0bc5358537c12f336c245b823d152cf38b5585c0709a7c",
        )
        with netcdf_file(downloader.get(posteriors), mmap=False) as file:
            names = [b"".join(letters).decode() for letters in file.variables["param"].data]
            events = [
                Event(name, _samples(dict(zip(names, rows.data, strict=True))), gps=gps)
                for name, rows in file.variables.items()
                if (gps := gps_of_name(name)) and gps > self.gps_start
            ]
        with h5py.File(downloader.get(self.injections), "r") as file:
            total, years = (
                ("total", "time") if "total" in file else ("total_generated", "analysis_time")
            )
            injections = Injections(
                _samples(file),
                total_generated=float(file[total][()].item()),
                analysis_time_yr=float(file[years][()].item()),
                ifar_threshold_yr=1.0,
                mass_min=2.0,
                mass_max=100.0,
                redshift_max=1.9,
                gps_spans=((self.gps_start, 1269561618.0),),
            )
        return events, injections


def _samples(columns: Any) -> Samples:
    # In these files `mass_1` is in the source frame.
    names = (*MASS_REDSHIFT, *SPINS, "prior")
    return Samples.from_columns({name: columns[name.removesuffix("_source")] for name in names})


@dataclass(frozen=True)
class _Release:
    """GWOSC's lists, and the Zenodo records of their posteriors and injections."""

    catalogs: tuple[str, ...]
    posterior_records: tuple[int, ...]
    injection_record: int
    injection_file: str
    mass_max: float = 100.0
    model: dict[str, str] = field(default_factory=dict)

    def load(self, downloader: Downloader) -> Data:
        lists = [
            downloader.get(Remote(f"{name}.csv", f"https://gwosc.org/eventapi/csv/{name}/"))
            for name in self.catalogs
        ]
        try:
            table = select_events(lists, 1.0)
        except InputError:
            for path in lists:
                path.unlink()
            raise
        offered = {
            Posterior(name[0], Path(remote.name), "flowpop", gps_of_name(name[0])): remote
            for record in self.posterior_records
            for remote in _zenodo_files(record, downloader)
            if re.search(r"(_mixed_(no)?cosmo\.h5|-combined_PEDataRelease\.hdf5)$", remote.name)
            and (name := EVENT_NAME.search(remote.name))
        }
        records = f"Zenodo ({', '.join(map(str, self.posterior_records))})"
        needed = match_posteriors(table, list(offered), (), "GWOSC", records)
        files = {remote.name: remote for remote in _zenodo_files(self.injection_record, downloader)}
        if self.injection_file not in files:
            raise InputError(f"Zenodo record {self.injection_record} lacks {self.injection_file}.")
        campaign = downloader.get(files[self.injection_file])
        injections = InjectionsSection(file=campaign, mass_max=self.mass_max).load(Cosmology(), 1.0)
        posteriors = tuple(downloader.get(offered[posterior]) for posterior in needed)
        catalog = EventsSection(table=tuple(lists), posteriors=posteriors).load(Cosmology())
        return catalog.events, injections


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
DATASETS: dict[str, _Compact | _Release] = {
    "gwtc3-compact": _Compact(
        Remote(
            "GWTC3_injections.h5",
            f"{_GITHUB}/jack-heinzel/pixelpop/9b295dfd8285f1e6c26982497a4cad43b10f9fb7/examples/"
            "data/GWTC3_injections.h5",
            "sha256:cb102432cd936ca8ce8d3a34c61f031412c52a15309eb4dd9b5e7f43329a7b7f",
        ),
        gps_start=1126051217.0,
    ),
    "o3-compact": _Compact(
        Remote(
            "vt.h5",
            f"{_GITHUB}/mdmould/ml-gw-pop/35d76659cd1cd5f48d667138dc48fbabf7ae6d03/data/vt.h5",
            "sha256:5886ef312db698afbda6299d64f4739af0bf7042d876061141d8c1282af34913",
        ),
        gps_start=1238166018.0,
    ),
    "gwtc3": _Release(
        _GWTC3_LISTS,
        posterior_records=(6513631, 8177023),
        injection_record=7890398,
        injection_file="o1+o2+o3_bbhpop_real+semianalytic-LIGO-T2100377-v2.hdf5",
    ),
    "gwtc4": _Release(
        (*_GWTC3_LISTS, "GWTC-4.0"),
        posterior_records=(6513631, 8177023, 17602505),
        injection_record=16740128,
        injection_file="mixture-semi_o1_o2-real_o3_o4a-cartesian_spins_20250503134659UTC.hdf",
        mass_max=300.0,
        model={"mass": "broken_power_law_two_peaks"},
    ),
}


def fetch(
    name: str,
    out: str | Path,
    *,
    mirror: str | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Path:
    """Download a data set, write it to `out` in flowpop's layout, and return its configuration."""
    if name not in DATASETS:
        raise InputError(f"There is no data set '{name}'. {suggestion(name, DATASETS)}")
    table, posteriors, campaign, configuration = paths = [Path(out) / file for file in _OUTPUTS]
    require_writable(*paths, overwrite=overwrite)
    events, injections = DATASETS[name].load(Downloader(mirror, progress))
    facts = ("name", "gps", "ifar_yr", "p_astro_pipeline")
    rows = pd.DataFrame({fact: [getattr(event, fact) for event in events] for fact in facts})
    write_posteriors(posteriors, events)
    write_injections(campaign, injections)
    write_table(rows.dropna(axis="columns", how="all"), table)
    settings: dict[str, Any] = {
        "events": {"table": table.name, "posteriors": posteriors.name, "ifar_threshold_yr": 1.0},
        "injections": {"file": campaign.name},
    }
    if model := DATASETS[name].model:
        settings["model"] = model
    with atomic_write(configuration) as scratch:
        scratch.write_text(tomli_w.dumps(settings), encoding="utf-8")
    return configuration
