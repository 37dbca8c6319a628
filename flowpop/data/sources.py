"""The [events] and [injections] tables of a configuration, and the data that they stand for."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from pydantic import Field

from flowpop.cosmology import Cosmology
from flowpop.data import native
from flowpop.data.columns import open_hdf5
from flowpop.data.event_lists import read_event_list
from flowpop.data.samples import Event, Injections
from flowpop.data.tables import numeric_column
from flowpop.errors import InputError
from flowpop.sections import RelativePath, Section


@dataclass(frozen=True, eq=False)
class Catalog:
    """The events above the threshold, and their rows of the table, indexed by line number."""

    events: list[Event]
    table: pd.DataFrame
    source: str


class EventsSection(Section):
    table: RelativePath
    posteriors: RelativePath
    ifar_threshold_yr: float = Field(default=1.0, gt=0)
    all_candidates_real: bool = False

    def files(self) -> list[Path]:
        return [self.table, self.posteriors]

    def load(self, cosmology: Cosmology) -> Catalog:
        table = read_event_list(self.table)
        if "ifar_yr" in table:
            table = table[table["ifar_yr"] > self.ifar_threshold_yr].copy()
        if table.empty:
            raise InputError(f"{self.table}: no event has IFAR > {self.ifar_threshold_yr:g} yr.")
        if "p_astro" in table:
            table["p_astro"] = numeric_column(table, "p_astro", self.table, low=0, high=1)
        events = []
        with open_hdf5(self.posteriors) as file:
            if absent := [name for name in table["name"] if name not in file]:
                raise InputError(f"{self.posteriors} has no posterior for {', '.join(absent)}.")
            for row in table.to_dict("records"):
                name = row["name"]
                samples = native.read_samples(file[name], f"{self.posteriors}, event {name}")
                facts = ("ifar_yr", "gps", "p_astro", "p_astro_pipeline")
                known = {key: row[key] for key in facts if pd.notna(row.get(key))}
                events.append(Event(name, samples, **known))
        return Catalog(events, table, str(self.table))


class InjectionsSection(Section):
    file: RelativePath

    def files(self) -> list[Path]:
        return [self.file]

    def load(self, cosmology: Cosmology, threshold_yr: float | None = None) -> Injections:
        """The injections found above the threshold or, without one, all that the file holds."""
        with open_hdf5(self.file) as file:
            injections = native.read_injections(file, str(self.file))
        return injections if threshold_yr is None else injections.above(threshold_yr)
