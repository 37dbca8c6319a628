"""Reading and writing a search's triggers, from which p_astro is computed.

A trigger is a match between the data and a template waveform. Foreground triggers come from
injections. Background triggers come from time slides, in which one detector's data are shifted
against another's so that only noise coincides. Equation numbers are those of arXiv:2508.15350.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from flowpop.cosmology import Array
from flowpop.data.pycbc_files import holds, is_statmap, read_candidates, read_slides, with_templates
from flowpop.data.reading.hdf5 import create_hdf5, open_hdf5
from flowpop.data.tables import numeric_column, read_table
from flowpop.errors import InputError

MAX_ROWS = 50_000_000
"""The most triggers that one file may have."""


def injection_weight(
    rate: float, volume_gpc3: float, time_yr: float, total_generated: float
) -> float:
    """The expected number of real signals that one injection stands for (Eq. 13).

    Args:
        rate: The merger rate of the injected population, in Gpc⁻³ yr⁻¹.
        volume_gpc3: The volume that the injections fill, in Gpc³.
        time_yr: The observing time, in years.
        total_generated: The number of injections, whether found or missed.
    """
    return rate * volume_gpc3 * time_yr / total_generated


def timeslide_weight(timeslides: float) -> float:
    """The expected number of noise triggers that one trigger among `timeslides` stands for.

    This is 1 over the number of time slides (Eq. 14).
    """
    return 1 / timeslides


@dataclass(frozen=True, eq=False)
class Triggers:
    """A table of foreground or background triggers. Make one with `from_columns`.

    Attributes:
        table: A row for each trigger, with its ranking `statistic`, its `weight`, and columns that
            describe its template, such as `chirp_mass`.
        reference: For a foreground, the population that the weights stand for, as the text of
            `Reference.to_json`.
        source: What error messages call the table.

    Examples:
        >>> columns = {"statistic": [61.0, 75.0], "chirp_mass": [20.0, 8.0]}
        >>> Triggers.from_columns(columns, weight=timeslide_weight(200)).weight.tolist()
        [0.005, 0.005]
    """

    table: pd.DataFrame
    reference: str | None = None
    source: str = "triggers"

    def __post_init__(self) -> None:
        if len(self) > MAX_ROWS:
            raise InputError(f"{self.source} has over {MAX_ROWS:,} triggers, which is the limit.")
        if not self.weight[np.isfinite(self.statistic)].any():
            raise InputError(
                f"{self.source}: there is no trigger with a positive weight and a finite statistic."
            )

    @classmethod
    def from_columns(
        cls,
        columns: Mapping[str, ArrayLike] | pd.DataFrame,
        *,
        weight: float | None = None,
        reference: str | None = None,
        source: str = "triggers",
    ) -> "Triggers":
        """Build triggers from named columns.

        Args:
            columns: Arrays of shape (rows,) by name, or a DataFrame.
            weight: The weight of every row, if there is no column `weight`. See `injection_weight`
                and `timeslide_weight`.
            reference: The foreground's population, as the text of `Reference.to_json`.
            source: What error messages call the table.
        """
        table = pd.DataFrame(columns)
        if weight is not None:
            if "weight" in table:
                raise InputError(
                    f"{source} has a 'weight' column, and a weight is given as well. Remove one."
                )
            table = table.assign(weight=weight)
        elif "weight" not in table:
            raise InputError(
                f"{source}: column 'weight' is missing among {', '.join(map(str, table))}. Add it, "
                "or give the background's number of time slides and the foreground's rate, volume, "
                "time and injection count."
            )
        return cls(table, reference, source)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def statistic(self) -> Array:
        """The ranking statistic, as (rows,). A search may mark a vetoed row with −inf."""
        return numeric_column(self.table, "statistic", self.source, allow_infinite=True)

    @property
    def weight(self) -> Array:
        """The expected number of triggers in the real data that each row stands for, as (rows,)."""
        return numeric_column(self.table, "weight", self.source, low=0)


def read_trigger_table(path: Path) -> tuple[pd.DataFrame, str | None]:
    """The table in the text or HDF5 file `path`, and its reference population as JSON, or None.

    Of a file from `pycbc_coinc_statmap`, it gives the candidates.
    """
    if not h5py.is_hdf5(path):
        return read_table(path), None
    with open_hdf5(path) as file:
        if is_statmap(file):
            return read_candidates(file), None
        sets = {name: item for name, item in file.items() if isinstance(item, h5py.Dataset)}
        shapes = {item.shape for item in sets.values()}
        if len(shapes) != 1 or len(shape := shapes.pop()) != 1:
            found = ", ".join(f"{name} {item.shape}" for name, item in sets.items()) or "none"
            raise InputError(
                f"{path} needs a one-dimensional dataset per column at its root, all of one "
                f"length. It has: {found}."
            )
        if shape[0] > MAX_ROWS:
            raise InputError(f"{path} has over {MAX_ROWS:,} triggers, which is the limit.")
        columns = {name.lower(): _column(item) for name, item in sets.items()}
        reference = file.attrs.get("reference")
    return pd.DataFrame(columns), reference.decode() if isinstance(reference, bytes) else reference


def _column(dataset: h5py.Dataset) -> np.ndarray:
    if h5py.check_string_dtype(dataset.dtype):
        return dataset.asstr("utf-8", "replace")[()]
    return dataset.astype(dataset.dtype.newbyteorder("="))[()]


def read_triggers(
    path: str | Path, *, weight: float | None = None, bank: Path | None = None
) -> Triggers:
    """Read a table of triggers, or the time slides in a file from `pycbc_coinc_statmap`.

    Args:
        path: The text or HDF5 file.
        weight: The weight of every row, if it has no column of them.
        bank: For PyCBC's file, the search's template bank.
    """
    if holds(Path(path), is_statmap):
        with open_hdf5(Path(path)) as file:
            table, reference = with_templates(read_slides(file), bank, str(path)), None
    else:
        table, reference = read_trigger_table(Path(path))
    return Triggers.from_columns(table, weight=weight, reference=reference, source=str(path))


def write_triggers(path: str | Path, triggers: Triggers) -> None:
    """Write `triggers` to the HDF5 file `path`: a dataset per column, and their reference."""
    with create_hdf5(Path(path), track_order=True) as file:
        for name, column in triggers.table.items():
            is_number = pd.api.types.is_numeric_dtype(column)
            file[name] = column.to_numpy() if is_number else column.astype(str).tolist()
        if triggers.reference is not None:
            file.attrs["reference"] = triggers.reference
