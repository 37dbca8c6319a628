"""The [events] and [injections] tables of a configuration, and the data that they stand for."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import pandas as pd
from pydantic import (
    NonNegativeFloat,
    PositiveFloat,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from flowpop.cosmology import Cosmology
from flowpop.data import native
from flowpop.data.campaigns import combine_injections
from flowpop.data.columns import Columns, within_memory
from flowpop.data.coverage import check_campaign
from flowpop.data.event_lists import event_time, select_events
from flowpop.data.injection_files import InjectionFacts, InjectionSet
from flowpop.data.matching import match_posteriors
from flowpop.data.pe_samples import PePrior, convert_samples
from flowpop.data.posterior_files import Posterior, find_posteriors, open_posterior
from flowpop.data.samples import Event, Injections
from flowpop.data.times import clip_to_runs
from flowpop.errors import InputError, suggestion
from flowpop.sections import RelativePath, Section

logger = logging.getLogger(__name__)


def _one_or_more(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    paths = value if isinstance(value, list | tuple) else [value]
    if not paths or not all(isinstance(path, str | Path) and path for path in paths):
        raise ValueError(f"needs a path or a list of paths, not {value!r}.")
    return handler(value)


Paths = Annotated[RelativePath | tuple[RelativePath, ...], WrapValidator(_one_or_more)]


def _listed(paths: Path | tuple[Path, ...]) -> list[Path]:
    return [paths] if isinstance(paths, Path) else list(paths)


def _named(paths: Path | tuple[Path, ...]) -> str:
    return " + ".join(map(str, _listed(paths)))


@dataclass(frozen=True, eq=False)
class Catalog:
    """The events above the threshold, and their rows of the table, indexed by line number."""

    events: list[Event]
    table: pd.DataFrame
    source: str


class EventsSection(Section):
    table: Paths
    posteriors: Paths
    ifar_threshold_yr: PositiveFloat = 1.0
    all_candidates_real: bool = False
    exclude: tuple[str, ...] = ()
    catalogs: tuple[str, ...] = ()
    runs: tuple[Literal["O1", "O2", "O3", "O3a", "O3b", "O4", "O4a", "O4b"], ...] = ()
    min_secondary_mass: NonNegativeFloat | None = None
    labels: tuple[str, ...] = ()
    pe_prior: PePrior | None = None

    def files(self) -> list[Path]:
        """The files that `load` reads: of a folder, those of the selected events."""
        paths = _listed(self.posteriors)
        if any(path.is_dir() for path in paths):
            paths = [posterior.path for posterior in self._select()[1]]
        return list(dict.fromkeys(_listed(self.table) + paths))

    def load(self, cosmology: Cosmology) -> Catalog:
        table, posteriors = self._select()
        rows = table.to_dict("records")
        events, origins = [], Counter[str]()
        priors = self._priors(rows, posteriors)
        for row, posterior, prior in zip(rows, posteriors, priors, strict=True):
            source = f"{posterior.path}, event {posterior.name}"
            with within_memory(source), open_posterior(posterior, self.labels) as (columns, label):
                if prior is None:
                    assert isinstance(columns, Columns)
                    samples = native.read_samples(columns, source).in_cosmology(cosmology)
                else:
                    samples = convert_samples(columns, prior, cosmology, source)
                    origins[f"{posterior.layout} {label}".strip() + f", prior '{prior}'"] += 1
            facts = ("ifar_yr", "p_astro", "p_astro_pipeline")
            known = {key: row[key] for key in facts if pd.notna(row.get(key))}
            events.append(Event(row["name"], samples, gps=event_time(row), **known))
        for origin, count in origins.items():
            logger.info(f"Posteriors from {origin}: {count}.")
        return Catalog(events, table, _named(self.table))

    def _select(self) -> tuple[pd.DataFrame, list[Posterior]]:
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
        return table, match_posteriors(
            table, posteriors, self.labels, source, _named(self.posteriors)
        )

    def _priors(self, rows: list[dict], posteriors: list[Posterior]) -> list[PePrior | None]:
        """Each event's PE prior, or None where the file holds the density itself."""
        names = get_args(PePrior)
        priors: list[PePrior | None] = []
        for row, posterior in zip(rows, posteriors, strict=True):
            own = row["pe_prior"] if pd.notna(row.get("pe_prior")) else None
            if own and own not in names:
                raise InputError(
                    f"{_named(self.table)}: event {row['name']} has the unknown pe_prior "
                    f"'{own}'. {suggestion(own, names)}"
                )
            prior = own or posterior.prior or self.pe_prior
            if prior is None and posterior.layout != "flowpop":
                raise InputError(
                    f"{posterior.path} does not settle the prior of its samples. State it as "
                    f"pe_prior, under [events] or in a column of the table: {', '.join(names)}."
                )
            priors.append(None if posterior.layout == "flowpop" else prior)
        if self.pe_prior and self.pe_prior not in priors:
            raise InputError(
                f"{_named(self.posteriors)}: pe_prior = '{self.pe_prior}' would apply to no event, "
                "since each has its own. Remove it, or overrule a file in a column 'pe_prior'."
            )
        return priors


class InjectionsSection(InjectionFacts):
    """One file, a list of files that share what is stated here, or `sets` that each state it."""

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
        return [each.file for each in self._sets()]

    def load(
        self, cosmology: Cosmology, threshold_yr: float | None = None, runs: Sequence[str] = ()
    ) -> Injections:
        """The injections found above the threshold in these `runs`, in `cosmology`.

        Without a threshold or runs, they are all that the files hold.
        """
        with within_memory(_named(tuple(self.files()))):
            sets = [each.load(threshold_yr) for each in self._sets()]
            for each in sets if len(sets) > 1 else ():
                # Once they are joined, one set's rows would hide another's faults.
                check_campaign(each)
            if runs:
                needed = [s for s in sets if not s.gps_spans or clip_to_runs(s.gps_spans, runs)]
                sets = [each.during(*runs) for each in needed or sets]
            return combine_injections(sets).in_cosmology(cosmology)

    def _facts(self) -> dict[str, Any]:
        return self.model_dump(include=set(InjectionFacts.model_fields), exclude_none=True)

    def _sets(self) -> list[InjectionSet]:
        paths = _listed(self.file) if self.file else []
        return [InjectionSet(file=path, **self._facts()) for path in paths] or list(self.sets)
