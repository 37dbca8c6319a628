"""Which candidates to analyse: flowpop's event table, and the public lists as they are."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from flowpop.data.columns import attribute, open_hdf5, refuse_lookalikes
from flowpop.data.samples import MAX_EVENTS
from flowpop.data.tables import numeric_column, read_table, require_columns
from flowpop.data.times import GPS_NAMES, SAME_EVENT_S, gps_of_name, in_runs
from flowpop.errors import InputError, did_you_mean, suggestion

logger = logging.getLogger(__name__)

MAX_BYTES = 100_000_000
_IAS_HM = {"ifar": "ifar_yr", "pastro": "p_astro_pipeline", "gpstime": "gps"}
_GWOSC = {"commonname": "name", "catalog.shortname": "gwosc_catalog", "p_astro": "p_astro_pipeline"}


def select_events(
    paths: Sequence[Path],
    threshold_yr: float,
    *,
    exclude: Sequence[str] = (),
    catalogs: Sequence[str] = (),
    runs: Sequence[str] = (),
    min_secondary_mass: float | None = None,
) -> pd.DataFrame:
    """The rows above the threshold, under flowpop's column names and indexed by line."""
    source = " + ".join(map(str, paths))
    tables = [_read(path) for path in paths]
    for name in ("ifar_yr", "p_astro"):
        if len({name in table for table in tables}) > 1:
            raise InputError(f"{source}: only some of these lists have a column '{name}'.")
    table = pd.concat(tables)
    if all(map(h5py.is_hdf5, paths)) and (table["p_astro"] == 1).all():
        # A summary must store some value, and ones everywhere mean that none was computed.
        table = table.drop(columns="p_astro")
    gwosc = all(_is_gwosc(part) for part in tables)
    if gwosc:
        table = _latest_versions(table, catalogs, source)
    elif catalogs or any(_is_gwosc(part) for part in tables):
        raise InputError(f"{source}: GWOSC lists, and 'catalogs', do not mix with other tables.")
    _refuse_repeated_names(table, source)
    for name in set(exclude) - set(table["name"]):
        hint = did_you_mean(name, table["name"][:1000])
        raise InputError(f"{source}: '{name}' is to be excluded, but is not listed. {hint}".strip())
    table = table[~table["name"].isin(exclude)]
    if "ifar_yr" in table:
        table = table[~(table["ifar_yr"] <= threshold_yr)]
    if runs:
        table = _during(table, runs, source)
    if gwosc and min_secondary_mass is None:
        min_secondary_mass = 3.0
    if min_secondary_mass:
        table = _black_holes(table, min_secondary_mass, source)
    if table.empty:
        raise InputError(f"{source}: no event is left at IFAR > {threshold_yr:g} yr.")
    if len(table) > MAX_EVENTS:
        raise InputError(f"{source} selects {len(table):,} events; the limit is {MAX_EVENTS:,}.")
    if gwosc and len(unranked := table["name"][table["ifar_yr"].isna()]):
        raise InputError(
            f"{source}: column 'far' is blank for {', '.join(unranked)}. Fill it in, or list "
            "them under 'exclude'."
        )
    _refuse_repeated_times(table, source)
    table = table.copy()
    if "p_astro" in table:
        table["p_astro"] = numeric_column(table, "p_astro", source, low=0, high=1)
    return table


def event_time(row: dict) -> float | None:
    return float(row["gps"]) if pd.notna(row.get("gps")) else gps_of_name(row["name"])


def _is_gwosc(table: pd.DataFrame) -> bool:
    return "gwosc_catalog" in table


def _read(path: Path) -> pd.DataFrame:
    source = str(path)
    if path.is_file() and h5py.is_hdf5(path):
        table = _read_event_summary(path)
    elif path.suffix.lower() == ".json":
        table = _read_gwosc_json(path)
    else:
        table = read_table(path, max_bytes=MAX_BYTES)
    if set(_IAS_HM) <= set(table) and not set(_IAS_HM.values()) & set(table):
        table = table.rename(columns=_IAS_HM)
    if {"commonname", "catalog.shortname"} <= set(table) and "name" not in table:
        require_columns(table, ["version", "gps", "far"], source)
        far = numeric_column(table, "far", source, low=0, allow_blank=True)
        with np.errstate(divide="ignore"):
            table = table.rename(columns=_GWOSC).assign(ifar_yr=1 / far)
        # Here it is a link, and in flowpop's own table it names a population.
        table = table.drop(columns="reference", errors="ignore")
    table = table.rename(columns={next((n for n in GPS_NAMES if n in table), "gps"): "gps"})
    require_columns(table, ["name"], source)
    refuse_lookalikes(list(table), ["ifar_yr", "p_astro", "gps", "pe_prior", "posterior"], source)
    if len(blank := table.index[table["name"] == ""]):
        raise InputError(f"{source}, line {blank[0]}: the name is blank.")
    if "ifar_yr" in table and not _is_gwosc(table):
        table["ifar_yr"] = numeric_column(table, "ifar_yr", source, low=0, allow_infinite=True)
    for name in ("gps", "p_astro_pipeline"):
        if name in table:
            table[name] = numeric_column(table, name, source, allow_blank=True)
    return table


def _read_event_summary(path: Path) -> pd.DataFrame:
    """CogwheelPop's event summary, whose `pastro` is the reference value of Eq. 5."""
    with open_hdf5(path) as file:
        if "obs_run" not in file.attrs or not len(file):
            raise InputError(f"{path} is HDF5, but neither an event table nor an event summary.")
        rows = [
            (name, *(attribute(group.attrs, key, f"{path}, {name}") for key in ("ifar", "pastro")))
            for name, group in file.items()
        ]
    return pd.DataFrame(rows, columns=["name", "ifar_yr", "p_astro"])


def _read_gwosc_json(path: Path) -> pd.DataFrame:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES:,} bytes")
        entries = json.loads(path.read_bytes())["events"].values()
        return pd.DataFrame(list(entries)).rename(columns=str.lower)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be read as a GWOSC event list: {error}") from None


def _latest_versions(table: pd.DataFrame, catalogs: Sequence[str], source: str) -> pd.DataFrame:
    known = set(table["gwosc_catalog"])
    for name in set(catalogs) - known:
        raise InputError(f"{source} has no catalogue '{name}'. {suggestion(name, known)}")
    chosen = catalogs or [name for name in known if name.startswith("GWTC")] or known
    table = table[table["gwosc_catalog"].isin(chosen)].sort_values("gps", kind="stable")
    # An event's name can change between versions; its time hardly does.
    event = np.cumsum(np.diff(numeric_column(table, "gps", source), prepend=0) > 1)
    order = np.lexsort((numeric_column(table, "version", source), event))
    table, event = table.iloc[order].copy(), event[order]
    # A version that only adds parameter estimates keeps the significance of the one before.
    table["ifar_yr"] = table["ifar_yr"].groupby(event).ffill().to_numpy()
    return table[np.diff(event, append=-1) != 0]


def _during(table: pd.DataFrame, runs: Sequence[str], source: str) -> pd.DataFrame:
    times = np.array([event_time(row) for row in table.to_dict("records")], dtype=float)
    if len(untimed := table["name"][np.isnan(times)]):
        raise InputError(f"{source}: event {untimed.iloc[0]} needs a 'gps' to tell its run.")
    return table[in_runs(times, runs)]


def _black_holes(table: pd.DataFrame, min_mass: float, source: str) -> pd.DataFrame:
    heavy = numeric_column(table, "mass_2_source", source, allow_blank=True) > min_mass
    if not heavy.all():
        names = ", ".join(table["name"][~heavy])
        logger.info(f"Left out, with no listed secondary mass above {min_mass:g} M☉: {names}.")
    return table[heavy]


def _refuse_repeated_names(table: pd.DataFrame, source: str) -> None:
    names = table["name"]
    if len(repeated := names[names.duplicated()]):
        lines = " and ".join(map(str, names.index[names == repeated.iloc[0]][:2]))
        raise InputError(f"{source}: event {repeated.iloc[0]} is listed twice, on lines {lines}.")


def _refuse_repeated_times(table: pd.DataFrame, source: str) -> None:
    if "gps" in table:
        ordered = table.sort_values("gps")
        for position in np.flatnonzero(np.diff(ordered["gps"]) < SAME_EVENT_S)[:1]:
            pair = ordered.iloc[position : position + 2]
            raise InputError(
                f"{source}: {' and '.join(pair['name'])} are both at GPS "
                f"{pair['gps'].iloc[0]:.1f}. Either one event is listed twice, or the times "
                "were rounded."
            )
