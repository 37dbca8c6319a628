"""flowpop's own HDF5 layouts for posteriors and injections."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from flowpop.cosmology import Cosmology
from flowpop.data.columns import Columns, attribute, numbers, refuse_lookalikes
from flowpop.data.frames import LVK
from flowpop.data.samples import Event, Injections, Samples
from flowpop.data.times import GPS_NAMES, spans_of_times
from flowpop.errors import InputError
from flowpop.files import atomic_write

_DRAWN_IN = "drawn_in_"
_ATTRIBUTES = (
    "total_generated",
    "analysis_time_yr",
    "ifar_threshold_yr",
    "mass_min",
    "mass_max",
    "redshift_max",
)


def read_samples(columns: Columns, source: str) -> Samples:
    """A group's samples, in the cosmology that it or its file states."""
    attributes = {**columns.node.file.attrs, **columns.node.attrs}
    refuse_lookalikes(attributes, list(asdict(LVK)), source)
    return Samples.from_columns(columns, source, _cosmology(attributes, source) or LVK)


def _cosmology(attributes: Mapping[str, Any], source: str, prefix: str = "") -> Cosmology | None:
    stated = {
        name: attribute(attributes, prefix + name, source)
        for name in asdict(LVK)
        if prefix + name in attributes
    }
    if not stated:
        return None
    cosmology = Cosmology(**stated)
    if not (10 <= cosmology.hubble_constant <= 500 and 0 < cosmology.matter_density <= 1):
        raise InputError(
            f"{source}: hubble_constant must be in km/s/Mpc, from 10 to 500, and matter_density in "
            f"(0, 1], but the file states {stated}."
        )
    return cosmology


def read_injections(file: h5py.File, source: str) -> Injections:
    """The campaign in an open file of flowpop's layout."""
    columns = Columns(file, source)
    refuse_lookalikes(columns, ["ifar_yr"], source)
    refuse_lookalikes(list(file.attrs), ["gps_start", "gps_end"], source)
    total, time, cut, *support = (attribute(file.attrs, name, source) for name in _ATTRIBUTES)
    samples = read_samples(columns, source)
    ifar_yr = numbers(columns, "ifar_yr", source) if "ifar_yr" in columns else None
    clock = next((name for name in GPS_NAMES if name in columns), None)
    gps = numbers(columns, clock, source) if clock else None
    try:
        edges = (np.ravel(file.attrs.get(name, ())) for name in ("gps_start", "gps_end"))
        spans = tuple((float(start), float(end)) for start, end in zip(*edges, strict=True))
        corners = np.reshape(file.attrs.get("secondary_floors", ()), (-1, 2))
        floors = tuple((float(primary), float(secondary)) for primary, secondary in corners)
    except ValueError:
        raise InputError(
            f"{source}: 'gps_start' and 'gps_end' must hold numbers, and every gps_start needs "
            "its gps_end."
        ) from None
    if gps is not None and not spans:
        spans = spans_of_times(gps)
    mass_min, mass_max, redshift_max = support
    injections = Injections(
        samples, total, time, cut, mass_min, mass_max, redshift_max, ifar_yr, spans, source, floors
    )
    if "wider_draw" in file.attrs:
        wider = bool(attribute(file.attrs, "wider_draw", source))
    else:
        wider = _is_converted_release(injections)
    drawn_in = _cosmology(file.attrs, source, _DRAWN_IN)
    return replace(injections, gps=gps, wider_draw=wider, drawn_in=drawn_in).above(cut)


def _is_converted_release(injections: Injections) -> bool:
    """Whether this is an LVK set that flowpop 0.1.0 stored, without saying that it is wider.

    Those are the IMBH set, sets joined in mass, and mixtures that reach down to neutron stars.
    """
    support = injections.mass_min, injections.mass_max, injections.redshift_max
    if injections.secondary_floors or support == (90, 600, 2.5):
        return True
    return support[::2] == (2, 1.9) and injections.samples["mass_1_source"].min() < 1.5


def write_posteriors(path: str | Path, events: Iterable[Event]) -> None:
    """Write the events' samples, times and cosmology to an HDF5 file, a group for each."""
    with atomic_write(Path(path)) as scratch, h5py.File(scratch, "w") as file:
        for event in events:
            group = file.create_group(event.name)
            _write_samples(group, event.samples)
            if event.gps is not None:
                group.attrs["gps"] = event.gps


def write_injections(path: str | Path, injections: Injections) -> None:
    """Write a campaign, with all that it states, to an HDF5 file."""
    with atomic_write(Path(path)) as scratch, h5py.File(scratch, "w") as file:
        _write_samples(file, injections.samples)
        file.attrs.update({n: getattr(injections, n) for n in (*_ATTRIBUTES, "wider_draw")})
        for name in ("ifar_yr", "gps"):
            if getattr(injections, name) is not None:
                file[name] = getattr(injections, name)
        if injections.drawn_in:
            file.attrs.update({_DRAWN_IN + n: v for n, v in asdict(injections.drawn_in).items()})
        if injections.secondary_floors:
            file.attrs["secondary_floors"] = injections.secondary_floors
        if injections.gps_spans:
            starts, ends = np.transpose(injections.gps_spans)
            file.attrs.update(gps_start=starts.squeeze(), gps_end=ends.squeeze())


def _write_samples(group: h5py.Group, samples: Samples) -> None:
    group.attrs.update(asdict(samples.cosmology))
    for name, values in samples.columns().items():
        if name != "weight" or (values != 1).any():
            group[name] = values
