"""Which candidates to analyse: flowpop's event table, GWOSC lists and the IAS-HM catalogue."""

from pathlib import Path

import numpy as np
import pandas as pd

from flowpop.data.columns import refuse_lookalikes
from flowpop.data.tables import numeric_column, read_table, require_columns
from flowpop.errors import InputError

MAX_BYTES = 100_000_000
SAME_EVENT_S = 1.0
"""Two times this close belong to one event."""


def read_event_list(path: Path) -> pd.DataFrame:
    """Every listed candidate, under flowpop's column names and indexed by line."""
    table = read_table(path, max_bytes=MAX_BYTES)
    source = str(path)
    if "gps" not in table:
        times = [name for name in ("gps_time", "gpstime", "gps_s", "geocent_time") if name in table]
        table = table.rename(columns=dict.fromkeys(times[:1], "gps"))
    require_columns(table, ["name"], source)
    refuse_lookalikes(list(table), ["ifar_yr", "p_astro", "gps"], source)
    if len(blank := table.index[table["name"] == ""]):
        raise InputError(f"{source}, line {blank[0]}: the name is blank.")
    if "ifar_yr" in table:
        table["ifar_yr"] = numeric_column(table, "ifar_yr", source, low=0, allow_infinite=True)
    for name in ("gps", "p_astro_pipeline"):
        if name in table:
            table[name] = numeric_column(table, name, source, allow_blank=True)
    _refuse_duplicates(table, source)
    return table


def _refuse_duplicates(table: pd.DataFrame, source: str) -> None:
    names = table["name"]
    if len(repeated := names[names.duplicated()]):
        lines = " and ".join(map(str, names.index[names == repeated.iloc[0]][:2]))
        raise InputError(f"{source}: event {repeated.iloc[0]} is listed twice, on lines {lines}.")
    if "gps" in table:
        times = table["gps"].sort_values()
        for position in np.flatnonzero(np.diff(times) < SAME_EVENT_S)[:1]:
            first, second = sorted(times.index[position : position + 2])
            raise InputError(
                f"{source}: {names[first]} and {names[second]} (lines {first} and {second}) are "
                f"within {SAME_EVENT_S:g} s of GPS {times[first]:.1f}. Either one event is listed "
                "twice, or the times were rounded."
            )
