"""Readers for the ways in which different catalogues list their events.

Each way is called a layout. To add one, write the two functions of a `Layout` and list it in
`LAYOUTS`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from flowpop.data.conversions.times import GPS_NAMES
from flowpop.data.pycbc_files import is_statmap, read_candidates
from flowpop.data.reading.columns import attribute, refuse_lookalikes
from flowpop.data.reading.containers import DataFile, Unrecognised, contents_hint, open_file
from flowpop.data.tables import numeric_column, read_table, require_columns
from flowpop.errors import InputError

MAX_BYTES = 100_000_000
"""The largest event list that is read."""

SUMMARY, IAS_OR_OGC, GWOSC = "CogwheelPop event summary", "IAS-HM or OGC catalogue", "GWOSC list"
"""The names of three layouts, which `event_lists` treats specially."""


_OPTIONAL = ("ifar_yr", "p_astro", "gps", "pe_prior", "posterior", "prior_coordinates", "label")
# Other headings of the column that names an event's analysis.
_LABEL = r"(pe_)?(labels?|analysis|waveform|approximant)(_name|_model|_label)?"
_IAS_NAMES = {"ifar": "ifar_yr", "pastro": "p_astro_pipeline", "gpstime": "gps"}
_GWOSC_NAMES = {"commonname": "name", "catalog.shortname": "catalog"}
_USED = {"name", "far", "version", "mass_2_source", "reference", *_OPTIONAL, *GPS_NAMES}
_USED |= {"p_astro_reference"}
_USED |= {*_IAS_NAMES, *_IAS_NAMES.values(), *_GWOSC_NAMES, *_GWOSC_NAMES.values()}


@dataclass(frozen=True)
class Layout:
    """How to recognise and read the event lists of one layout.

    Attributes:
        holds: A function that says whether a list with these column names is in this layout.
        convert: A function that renames and converts the table's columns to flowpop's. Its second
            argument is the file's name, for error messages.
    """

    holds: Callable[[set[str]], bool]
    convert: Callable[[pd.DataFrame, str], pd.DataFrame]


def _is_gwosc(names: set[str]) -> bool:
    is_first_api = set(_GWOSC_NAMES) <= names and "name" not in names
    is_second_api = {"name", "catalog"} <= names and bool({"shortname", "short_name"} & names)
    return is_first_api or (is_second_api and "ifar_yr" not in names)


def _from_gwosc(table: pd.DataFrame, source: str) -> pd.DataFrame:
    require_columns(table, ["version", "gps", "far"], source)
    for unit in set(table["far_unit"].dropna()) if "far_unit" in table else ():
        if unit and not re.search("yr|year", str(unit)):
            raise InputError(f"{source}: 'far' is in {unit}, but must be per year.")
    far = numeric_column(table, "far", source, low=0, allow_blank=True)
    # `reference` is a link here, and in flowpop's own table it names a population.
    unused = [name for name in table if name.endswith("_unit") or name == "reference"]
    table = table.drop(columns=unused).rename(columns=_GWOSC_NAMES)
    table = table.rename(columns={"catalog": "gwosc_catalog", "p_astro": "p_astro_pipeline"})
    with np.errstate(divide="ignore"):
        return table.assign(ifar_yr=1 / far)


def _is_ias(names: set[str]) -> bool:
    return set(_IAS_NAMES) <= names and not set(_IAS_NAMES.values()) & names


def _from_ias(table: pd.DataFrame, source: str) -> pd.DataFrame:
    # −1 marks a candidate that the search did not rank.
    ifar_yr = numeric_column(table, "ifar", source, low=-1, allow_infinite=True)
    return table.rename(columns=_IAS_NAMES).assign(ifar_yr=np.where(ifar_yr < 0, np.nan, ifar_yr))


def _from_export(table: pd.DataFrame, source: str) -> pd.DataFrame:
    # An export's `p_astro` is under the inferred population, and an analysis needs the reference's.
    for name in ("ifar_yr", "gps", "p_astro_pipeline", "p_astro_reference"):
        # What the analysis was never given is exported as a blank column.
        if name in table and (table[name].isna() | (table[name] == "")).all():
            table = table.drop(columns=name)
    return table.drop(columns="p_astro").rename(columns={"p_astro_reference": "p_astro"})


LAYOUTS = {
    GWOSC: Layout(_is_gwosc, _from_gwosc),
    IAS_OR_OGC: Layout(_is_ias, _from_ias),
    "flowpop export": Layout(lambda names: {"p_astro", "p_astro_reference"} <= names, _from_export),
    "flowpop": Layout(lambda names: True, lambda table, source: table),
}
"""The layouts by name. They are tried in this order, until one recognises the list."""


def read_event_list(path: Path) -> tuple[str, pd.DataFrame]:
    """Read the list at `path`. Return its layout's name and its rows, with flowpop's columns."""
    source = str(path)
    with open_file(path) as file:
        if is_statmap(file.root):
            return "PyCBC candidates and time slides", read_candidates(file.hdf5)
        if file.hdf5 is not None:
            return SUMMARY, _read_event_summary(file)
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes, the limit for this table.")
        if file.format not in ("JSON", "text"):
            raise Unrecognised(f"{path} is {file.format}, but an event list must be text or JSON.")
        table = _read_gwosc_json(file) if file.format == "JSON" else read_table(path, used=_USED)
    name = next(name for name, layout in LAYOUTS.items() if layout.holds(set(table)))
    table = LAYOUTS[name].convert(table, source)
    table = table.rename(columns={next((n for n in GPS_NAMES if n in table), "gps"): "gps"})
    if labels := [name for name in table if re.fullmatch(_LABEL, name)]:
        table = _with_label(table, labels)
    require_columns(table, ["name"], source)
    refuse_lookalikes(list(table), _OPTIONAL, source)
    if len(blank := table.index[table["name"] == ""]):
        raise InputError(f"{source}, line {blank[0]}: the name is blank.")
    for column in ("gps", "p_astro_pipeline"):
        if column in table:
            table[column] = numeric_column(table, column, source, allow_blank=True)
    return name, table


def _with_label(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """`table` with a column `label`, whose blanks are filled from the other columns `names`."""
    cells = table[sorted(names, key=lambda name: name != "label")].astype(object)
    return table.assign(label=cells.where(cells != "").bfill(axis="columns").iloc[:, 0])


def _read_event_summary(file: DataFile) -> pd.DataFrame:
    """Read CogwheelPop's event summary, whose `pastro` is that of the reference population."""
    if "obs_run" not in file.attributes or not file.root:
        raise Unrecognised(f"{file.path} is HDF5, but neither an event table nor an event summary.")
    rows = [
        (name, *(attribute(group.attrs, key, f"{file.path}, {name}") for key in ("ifar", "pastro")))
        for name, group in file.root.items()
    ]
    return pd.DataFrame(rows, columns=["name", "ifar_yr", "p_astro"])


def _read_gwosc_json(file: DataFile) -> pd.DataFrame:
    content = file.json
    if content.get("next") or content.get("previous"):
        raise InputError(f"{file.path} is one page of a longer list. Download all of it as CSV.")
    try:
        entries = content["results"] if "results" in content else content["events"].values()
        # The second version of the API keeps the parameters in a list of their own.
        rows = [
            entry | {each["name"]: each["best"] for each in entry.get("default_parameters") or ()}
            for entry in entries
        ]
        return pd.DataFrame(rows).rename(columns=str.lower)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Unrecognised(f"{file.path} is no GWOSC event list. {contents_hint(file)}") from None
