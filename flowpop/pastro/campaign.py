"""Foreground and background triggers, checked and brought to one threshold and template space."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
import pandas as pd

from flowpop.cosmology import Array
from flowpop.data.tables import numeric_column
from flowpop.data.triggers import Triggers
from flowpop.errors import InputError
from flowpop.files import fingerprint
from flowpop.pastro.templates import MAX_COLUMNS, TemplateSpace, template_columns
from flowpop.population.reference import Reference

logger = logging.getLogger(__name__)

MIN_TRIGGERS = 100
_BINS = 60


@dataclass(frozen=True, eq=False)
class Rows:
    """One class of triggers as arrays, from the quietest to the loudest."""

    templates: Array
    statistic: Array
    weight: Array

    def __len__(self) -> int:
        return len(self.weight)

    @property
    def median(self) -> float:
        cumulative = np.cumsum(self.weight)
        return float(self.statistic[np.searchsorted(cumulative, cumulative[-1] / 2)])

    @property
    def effective_size(self) -> float:
        return float(self.weight.sum() ** 2 / (self.weight**2).sum())


@dataclass(frozen=True, eq=False)
class Domain:
    """Where p_astro is defined. `slack` is how far below `threshold` the true cut may lie."""

    columns: tuple[str, ...]
    space: TemplateSpace
    threshold: float
    slack: float

    def read(self, candidates: pd.DataFrame, source: str) -> tuple[Array, Array]:
        """The candidates' templates and their statistic's excess over the threshold."""
        statistic = numeric_column(candidates, "statistic", source)
        templates = np.column_stack(
            [numeric_column(candidates, name, source) for name in self.columns]
        )
        if (quiet := np.flatnonzero(statistic < self.threshold - self.slack)).size:
            name = candidates["name"].iloc[quiet[0]] if "name" in candidates else "a candidate"
            raise InputError(
                f"{source}: {name} has statistic {statistic[quiet[0]]:g}, "
                f"below the triggers' threshold of {self.threshold:g}, where p_astro is unknown "
                f"({len(quiet)} of {len(statistic)} rows are). Remove them, or use triggers that "
                "reach lower."
            )
        return templates, np.maximum(statistic - self.threshold, 0)


@dataclass(frozen=True, eq=False)
class Campaign:
    foreground: Rows
    background: Rows
    domain: Domain
    reference: Reference | None

    @classmethod
    def of(
        cls,
        foreground: Triggers | Sequence[Triggers],
        background: Triggers,
        templates: Sequence[str] | None = None,
    ) -> "Campaign":
        """Several foreground sets add up (Eq. 15), as do the populations that they stand for."""
        signals = [foreground] if isinstance(foreground, Triggers) else list(foreground)
        sets = [*signals, background]
        columns = tuple(dict.fromkeys(templates)) if templates else template_columns(sets)
        if len(columns) > MAX_COLUMNS or {"statistic", "weight"} & set(columns):
            raise InputError(
                f"{background.source}: the template columns ({', '.join(columns)}) must be at most "
                f"{MAX_COLUMNS}, without 'statistic' and 'weight'. Name the ones to use."
            )
        _refuse_repeats(sets)
        threshold, slack = _common_threshold(sets)
        classes = _rows(signals, columns, threshold), _rows([background], columns, threshold)
        if classes[0].median < classes[1].median:
            raise InputError(
                f"The foreground {signals[0].source} is quieter than the background "
                f"{background.source}. Are they swapped?"
            )
        space = TemplateSpace.covering(*(rows.templates for rows in classes))
        if not (space.high > space.low).any():
            raise InputError(f"{background.source}: every trigger has the same template.")
        return cls(*classes, Domain(columns, space, threshold, slack), _reference(signals))

    def fingerprint(self) -> str:
        classes = self.foreground, self.background
        arrays = [array for rows in classes for array in vars(rows).values()]
        return fingerprint(*arrays, self.domain.columns)

    def histograms(self) -> dict[str, Array]:
        """Expected counts per unit ρ̃², in bins that resolve the background and the loud signals."""
        threshold, noise = self.domain.threshold, self.background.statistic
        scale = np.average(noise - threshold, weights=self.background.weight)
        top = max(np.quantile(self.foreground.statistic, 0.99), noise[-1]) - threshold
        edges = threshold + scale * np.expm1(np.linspace(0, np.log1p(top / scale), _BINS + 1))
        histograms = {
            f"{name}_histogram": np.histogram(rows.statistic, edges, weights=rows.weight)[0]
            / np.diff(edges)
            for name, rows in (("foreground", self.foreground), ("background", self.background))
        }
        return {"edges": edges, **histograms}


def _refuse_repeats(sets: Sequence[Triggers]) -> None:
    seen: dict[str, str] = {}
    for triggers in sets:
        key = fingerprint(triggers.statistic)
        if key in seen:
            raise InputError(f"{triggers.source} holds the same triggers as {seen[key]}.")
        seen[key] = triggers.source


def _common_threshold(sets: Sequence[Triggers]) -> tuple[float, float]:
    """The highest cut of any set. Sets cut alike start a few of their own spacings apart."""
    starts, slacks = [], []
    for triggers in sets:
        quietest = np.sort(triggers.statistic[triggers.weight > 0])[:21]
        starts.append(float(quietest[0]))
        slacks.append(float(quietest[-1] - quietest[0]))
    certain = max(start - slack for start, slack in zip(starts, slacks, strict=True))
    threshold, slack = min(pair for pair in zip(starts, slacks, strict=True) if pair[0] >= certain)
    if threshold > min(starts):
        logger.info("The triggers were cut differently: using those above %g.", threshold)
    return threshold, slack


def _rows(sets: Sequence[Triggers], columns: Sequence[str], threshold: float) -> Rows:
    *templates, statistic, weight = (
        np.concatenate([numeric_column(triggers.table, name, triggers.source) for triggers in sets])
        for name in (*columns, "statistic", "weight")
    )
    order = np.lexsort([weight, *templates, statistic])
    order = order[(statistic[order] >= threshold) & (weight[order] > 0)]
    rows = Rows(np.column_stack(templates)[order], statistic[order], weight[order])
    source = " and ".join(triggers.source for triggers in sets)
    if len(rows) < MIN_TRIGGERS:
        raise InputError(
            f"{source}: {len(rows)} triggers lie above the common threshold of {threshold:g}, but "
            f"p_astro needs at least {MIN_TRIGGERS}."
        )
    if rows.statistic[-1] == threshold:
        raise InputError(f"{source}: every trigger has the same statistic.")
    return rows


def _reference(signals: Sequence[Triggers]) -> Reference | None:
    known = [Reference.from_json(s.reference, s.source) for s in signals if s.reference is not None]
    if known and len(known) < len(signals):
        source = next(s.source for s in signals if s.reference is None)
        raise InputError(
            f"{source} has no reference population, but another foreground set has. Give one for "
            "every set, or for none."
        )
    return reduce(add, known) if known else None
