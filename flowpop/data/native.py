"""flowpop's own HDF5 layouts for posteriors and injections."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from flowpop.data.columns import Columns, attribute, refuse_lookalikes
from flowpop.data.samples import SPINS, Event, Injections, Samples
from flowpop.errors import InputError
from flowpop.files import atomic_write

_ATTRIBUTES = (
    "total_generated",
    "analysis_time_yr",
    "ifar_threshold_yr",
    "mass_min",
    "mass_max",
    "redshift_max",
)


def read_samples(columns: Mapping[str, Any], source: str) -> Samples:
    refuse_lookalikes(columns, (*SPINS, "weight"), source)
    return Samples.from_columns(columns, source)


def read_injections(file: h5py.File, source: str) -> Injections:
    columns = Columns(file, source)
    refuse_lookalikes(columns, ["ifar_yr"], source)
    refuse_lookalikes(list(file.attrs), ["gps_start", "gps_end"], source)
    total, time, cut, *support = (attribute(file.attrs, name, source) for name in _ATTRIBUTES)
    samples = read_samples(columns, source)
    try:
        ifar_yr = columns["ifar_yr"].astype(float) if "ifar_yr" in columns else None
        edges = (np.ravel(file.attrs.get(name, ())) for name in ("gps_start", "gps_end"))
        spans = tuple((float(start), float(end)) for start, end in zip(*edges, strict=True))
        corners = np.reshape(file.attrs.get("secondary_floors", ()), (-1, 2))
        floors = tuple((float(primary), float(secondary)) for primary, secondary in corners)
    except ValueError:
        raise InputError(
            f"{source}: 'ifar_yr', 'gps_start' and 'gps_end' must hold numbers, and every "
            "gps_start needs its gps_end."
        ) from None
    mass_min, mass_max, redshift_max = support
    injections = Injections(
        samples, total, time, cut, mass_min, mass_max, redshift_max, ifar_yr, spans, source, floors
    )
    if ifar_yr is not None and (ifar_yr < cut * (1 - 1e-6)).any():
        # Rows below the file's own cut are no part of its campaign.
        return replace(injections, ifar_threshold_yr=0.0).above(cut)
    return injections


def write_posteriors(path: str | Path, events: Iterable[Event]) -> None:
    with atomic_write(Path(path)) as scratch, h5py.File(scratch, "w") as file:
        for event in events:
            group = file.create_group(event.name)
            _write_samples(group, event.samples)
            if event.gps is not None:
                group.attrs["gps"] = event.gps


def write_injections(path: str | Path, injections: Injections) -> None:
    with atomic_write(Path(path)) as scratch, h5py.File(scratch, "w") as file:
        _write_samples(file, injections.samples)
        file.attrs.update({name: getattr(injections, name) for name in _ATTRIBUTES})
        if injections.ifar_yr is not None:
            file["ifar_yr"] = injections.ifar_yr
        if injections.secondary_floors:
            file.attrs["secondary_floors"] = injections.secondary_floors
        if injections.gps_spans:
            starts, ends = np.transpose(injections.gps_spans)
            file.attrs.update(gps_start=starts.squeeze(), gps_end=ends.squeeze())


def _write_samples(group: h5py.Group, samples: Samples) -> None:
    for name, values in samples.columns().items():
        if name != "weight" or (values != 1).any():
            group[name] = values
