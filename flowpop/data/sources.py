"""The [events] and [injections] tables of a configuration, and loading the data that they name."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pandas as pd
from pydantic import (
    NonNegativeFloat,
    PlainValidator,
    PositiveFloat,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from flowpop.cosmology import Cosmology
from flowpop.data.conversions.times import clip_to_runs
from flowpop.data.events.event_lists import event_time, select_events
from flowpop.data.events.matching import have_posteriors, match_posteriors
from flowpop.data.events.pe_priors import PePrior, parse_pe_prior
from flowpop.data.events.posterior_files import (
    PosteriorPlace,
    find_posteriors,
    samples_of,
    settle_prior,
)
from flowpop.data.injection_facts import Coordinates, InjectionFacts
from flowpop.data.injection_files import InjectionSet
from flowpop.data.injections.campaigns import combine_injections
from flowpop.data.injections.coverage import check_campaign
from flowpop.data.reading.columns import within_memory
from flowpop.data.reading.containers import open_file
from flowpop.data.reading.densities import parse_coordinates
from flowpop.data.samples import Event, Injections, Samples
from flowpop.errors import InputError
from flowpop.sections import RelativePath, Section

logger = logging.getLogger(__name__)


def _one_or_more(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    paths = value if isinstance(value, list | tuple) else [value]
    if not paths or not all(isinstance(path, str | Path) and path for path in paths):
        raise ValueError(f"needs a path or a list of paths, not {value!r}.")
    return handler(value)


Paths = Annotated[RelativePath | tuple[RelativePath, ...], WrapValidator(_one_or_more)]
"""A setting that is one path or a list of them, relative to the configuration file."""


def _listed(paths: Path | tuple[Path, ...] | None) -> list[Path]:
    return [paths] if isinstance(paths, Path) else list(paths or ())


def _named(paths: Path | tuple[Path, ...] | None) -> str:
    return " + ".join(map(str, _listed(paths)))


@dataclass(frozen=True, eq=False)
class Catalog:
    """The events that were selected and loaded.

    Attributes:
        events: The events above the threshold that have posterior samples.
        table: The row of every event above it, in the same order, indexed by line number.
        source: What messages call that table.
        files: Every file that was read. From a folder, only the selected events' files are listed.
    """

    events: list[Event]
    table: pd.DataFrame
    source: str
    files: list[Path]

    def completed(self, samples: Mapping[str, Samples]) -> list[Event]:
        """An event for each row of `table`. `samples` has, by name, those that were not loaded."""
        loaded = {event.name: event for event in self.events}
        return [
            loaded.get(row["name"]) or _event(row, samples[row["name"]])
            for row in self.table.to_dict("records")
        ]


class EventsSection(Section):
    """The table `[events]`: which events to analyse, and where their posterior samples are.

    Attributes:
        table: The event table, or several.
        posteriors: The files or folders that hold the posterior samples. With `fill_posteriors`
            under `[triggers]`, there need be none.
        ifar_threshold_yr: Events and injections are kept if their inverse false-alarm rate, in
            years, is above this.
        all_candidates_real: Set it to treat every candidate as a signal even though the threshold
            is below 1 yr and there is no p_astro.
        exclude: The names of events to leave out.
        catalogs: For a GWOSC list, the catalogues to take events from.
        runs: The observing runs to keep. By default, all.
        min_secondary_mass: Keep only events whose listed lighter mass is above this, in M☉. For
            GWOSC lists the default is 3, unless the injections reach below 2 M☉.
        labels: For files that hold several analyses, the ones to read, in order of preference.
        pe_prior: The parameter-estimation prior of the files that do not record theirs.
        prior_coordinates: For files with a column `prior`, the columns that it is a density in.
    """

    table: Paths
    posteriors: Paths | None = None
    ifar_threshold_yr: PositiveFloat = 1.0
    all_candidates_real: bool = False
    exclude: tuple[str, ...] = ()
    catalogs: tuple[str, ...] = ()
    runs: tuple[Literal["O1", "O2", "O3", "O3a", "O3b", "O4", "O4a", "O4b"], ...] = ()
    min_secondary_mass: NonNegativeFloat | None = None
    labels: tuple[str, ...] = ()
    pe_prior: Annotated[PePrior, PlainValidator(parse_pe_prior)] | None = None
    prior_coordinates: Coordinates | None = None

    def load(self, cosmology: Cosmology, may_lack_samples: bool = False) -> Catalog:
        """Read the selected events, and convert their samples to `cosmology`.

        An event with no posterior is an error, unless events `may_lack_samples`.
        """
        table, sampled, places = self._select(may_lack_samples)
        rows, by_file = sampled.to_dict("records"), defaultdict(list)
        for row, place in zip(rows, places, strict=True):
            by_file[place.path].append((row, place))
        events, origins = {}, Counter[tuple[str, PePrior]]()
        for path, members in by_file.items():
            with open_file(path) as file:
                for row, place in members:
                    reading, prior = place.read(file, self.labels), None
                    own = self._cell(row, "prior_coordinates", parse_coordinates)
                    if reading.cosmology is None:
                        stated = self._cell(row, "pe_prior", parse_pe_prior)
                        prior = settle_prior(reading, stated, self.pe_prior, place.source)
                    samples = samples_of(
                        reading, prior, place.source, own or self.prior_coordinates
                    )
                    samples = samples.in_cosmology(cosmology)
                    if prior:
                        origins[f"{place.layout} {reading.label}".strip(), prior] += 1
                    events[place] = _event(row, samples)
        if self.pe_prior and all(self.pe_prior.contradicts(prior) for _, prior in origins):
            raise InputError(
                f"{_named(self.posteriors)}: pe_prior = {self.pe_prior} would apply to no event, "
                "since each has its own. Remove it, or overrule a file in a column 'pe_prior'."
            )
        if self.prior_coordinates and origins.total() == len(events):
            raise InputError(
                f"{_named(self.posteriors)}: prior_coordinates would apply to no event, since none "
                "has a column 'prior'."
            )
        for (origin, prior), count in origins.items():
            logger.info(f"Posteriors from {origin}, prior {prior}: {count}.")
        files = list(dict.fromkeys([*_listed(self.table), *by_file]))
        return Catalog([events[place] for place in places], table, _named(self.table), files)

    def _select(self, may_lack: bool) -> tuple[pd.DataFrame, pd.DataFrame, list[PosteriorPlace]]:
        """The selected rows, those of them that have posteriors, and where these are."""
        if not (self.posteriors or may_lack):
            raise InputError(
                f"{_named(self.table)}: the events have no samples. Name their posteriors under "
                "[events], or state fill_posteriors = true under [triggers]."
            )
        table = select_events(
            _listed(self.table),
            self.ifar_threshold_yr,
            exclude=self.exclude,
            catalogs=self.catalogs,
            runs=self.runs,
            min_secondary_mass=self.min_secondary_mass,
        )
        source = _named(self.table)
        if "ifar_yr" not in table and "ifar_threshold_yr" not in self.model_fields_set:
            raise InputError(
                f"{source} has no column 'ifar_yr', so it counts as already cut. State where, as "
                "ifar_threshold_yr under [events], and the injections will be cut alike."
            )
        posteriors = find_posteriors(_listed(self.posteriors))
        sampled = (
            table[have_posteriors(table, posteriors, self.labels, source)] if may_lack else table
        )
        places = match_posteriors(sampled, posteriors, self.labels, source, _named(self.posteriors))
        return table, sampled, places

    def _cell(self, row: dict, column: str, parse: Callable[[Any], Any]) -> Any:
        """The setting in an event's own cell of `column`, or None if that is blank."""
        if pd.isna(cell := row.get(column)) or not cell:
            return None
        try:
            return parse(cell)
        except InputError as error:
            place = f"{_named(self.table)}: the {column} of event {row['name']}"
            raise InputError(f"{place}: {error}") from None


def _event(row: dict, samples: Samples) -> Event:
    """The event of a `row` of the table."""
    fields = {key: key for key in ("ifar_yr", "p_astro", "p_astro_pipeline")}
    fields["catalog"] = "gwosc_catalog"
    facts = {name: row[key] for name, key in fields.items() if pd.notna(row.get(key))}
    return Event(row["name"], samples, gps=event_time(row), **facts)


class InjectionsSection(InjectionFacts):
    """The table `[injections]`: the injection files, and the keys of `InjectionFacts`.

    Attributes:
        file: One file, or a list of files to which the same keys apply.
        sets: Instead of `file`, a table for each file, with its own keys.
    """

    file: Paths | None = None
    sets: tuple[InjectionSet, ...] = ()

    @model_validator(mode="after")
    def _files_or_sets(self) -> Self:
        if self.file is None and not self.sets:
            raise ValueError("file is missing.")
        if self.sets and (self.file or self._facts()):
            raise ValueError("with [[injections.sets]], every other key belongs inside a set.")
        return self

    def files(self) -> list[Path]:
        """The files that `load` reads."""
        return [each.file for each in self.each_set()]

    def load(
        self, cosmology: Cosmology, threshold_yr: float | None = None, runs: Sequence[str] = ()
    ) -> Injections:
        """Read the files and combine them into one campaign.

        Args:
            cosmology: The cosmology to convert it to.
            threshold_yr: Keep the rows whose inverse false-alarm rate, in years, is above this. By
                default the files' own threshold is kept.
            runs: The observing runs to keep. By default, all.
        """
        with within_memory(_named(tuple(self.files()))):
            sets = [each.load(threshold_yr) for each in self.each_set()]
            for each in sets if len(sets) > 1 else ():
                # Check each set now, since after joining, one set's rows could fill another's gaps.
                check_campaign(each)
            if runs:
                needed = [s for s in sets if not s.gps_spans or clip_to_runs(s.gps_spans, runs)]
                sets = [each.during(*runs) for each in needed or sets]
            return combine_injections(sets).in_cosmology(cosmology)

    def _facts(self) -> dict[str, Any]:
        return self.model_dump(include=set(InjectionFacts.model_fields), exclude_none=True)

    def each_set(self) -> list[InjectionSet]:
        """Each file, with the keys that apply to it."""
        paths = _listed(self.file) if self.file else []
        return [InjectionSet(file=path, **self._facts()) for path in paths] or list(self.sets)
