"""Checking a search's foreground and background triggers, and preparing them to be fitted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from flowpop.cosmology import Array
from flowpop.data.triggers import Triggers
from flowpop.errors import InputError
from flowpop.files import fingerprint
from flowpop.pastro.coverage import Coverage
from flowpop.pastro.fade import cuts_and_fade
from flowpop.pastro.ranking import Ranking
from flowpop.pastro.rows import Rows
from flowpop.pastro.templates import MAX_COLUMNS, TemplateSpace, template_columns
from flowpop.pastro.threshold import find_threshold, least_slack
from flowpop.population.reference import Reference

MIN_TRIGGERS = 100
"""The fewest triggers of each class that p_astro is computed from."""

# The number of bins in the histograms for plots.
_BINS = 60


@dataclass(frozen=True, eq=False)
class Campaign:
    """A search's triggers, ready to be fitted. Build one with `Campaign.of`.

    Attributes:
        foreground: The triggers of injections that are fitted.
        background: The triggers of time slides that are fitted.
        coverage: The range of their templates and statistics, and how many rows were left out.
        ranking: The map from the statistic to a standard scale.
        cuts: For each row, foreground first, a statistic above which the search is known to keep
            the triggers of that row's template.
        reference: The population that the foreground stands for, if it is known.
    """

    foreground: Rows
    background: Rows
    coverage: Coverage
    ranking: Ranking
    cuts: Array
    reference: Reference | None

    @classmethod
    def of(
        cls,
        foreground: Triggers | Sequence[Triggers],
        background: Triggers,
        templates: Sequence[str] | None = None,
        least_statistic: float | None = None,
    ) -> "Campaign":
        """Check the triggers, and leave out the quietest rows, which cannot be fitted.

        Args:
            foreground: One or more sets of injection triggers. Their rates add (Eq. 15), as do the
                populations that they stand for.
            background: The time-slide triggers.
            templates: The names of the template columns. By default, those that all sets share.
            least_statistic: The lowest statistic to fit. By default the fit starts above any vetoed
                rows, and above the threshold of every set.

        Raises:
            InputError: If there are too few triggers, or the two classes seem swapped.
        """
        signals = [foreground] if isinstance(foreground, Triggers) else list(foreground)
        sets = [*signals, background]
        columns = tuple(dict.fromkeys(templates)) if templates else template_columns(sets)
        if len(columns) > MAX_COLUMNS or {"statistic", "weight"} & set(columns):
            raise InputError(
                f"{background.source}: the template columns ({', '.join(columns)}) must be at most "
                f"{MAX_COLUMNS}, without 'statistic' and 'weight'. Name the ones to use."
            )
        _refuse_repeats(sets)
        sources = " and ".join(part.source for part in signals), background.source
        found, noise = Rows.of(signals, columns), Rows.of([background], columns)
        _require_enough((found, noise), sources)
        _refuse_swap(found, noise, sources)
        if least_statistic is None:
            each = [np.sort(part.statistic[part.weight > 0]) for part in signals]
            threshold, slack = find_threshold(found, noise, [s[np.isfinite(s)] for s in each])
        else:
            threshold, slack = least_statistic, least_slack(found, noise, least_statistic)
        found, noise = found.starting_at(threshold), noise.starting_at(threshold)
        _require_enough((found, noise), sources, f" above the common threshold of {threshold:g}")
        space = TemplateSpace.covering(found.templates, noise.templates)
        if not (space.high > space.low).any():
            raise InputError(f"{background.source}: every trigger has the same template.")
        features = space.features(np.concatenate([found.templates, noise.templates]))
        cuts, end = cuts_and_fade(found, noise, features)
        ranking = Ranking.of(found, noise, cuts, end)
        coverage = Coverage(
            columns,
            space,
            threshold=float(ranking.knots[0]),
            slack=slack,
            highest=float(ranking.knots[-1]),
            fitted=(len(found), len(noise)),
            left_out=(sum(map(len, signals)) - len(found), len(background) - len(noise)),
        )
        return cls(found, noise, coverage, ranking, cuts, _reference(signals))

    @property
    def classes(self) -> tuple[Rows, Rows]:
        """The foreground and the background."""
        return self.foreground, self.background

    def fingerprint(self) -> str:
        """A hash of the fitted rows, which does not depend on their order in the files."""
        arrays = [array for rows in self.classes for array in vars(rows).values()]
        return fingerprint(*arrays, self.coverage.columns)

    def histograms(self) -> dict[str, Array]:
        """Each class's expected counts per unit of the statistic, for plots.

        Returns:
            `foreground_histogram` and `background_histogram`, the bins' `edges`, and their centres
            as `statistic`. The bins resolve both the background and the loud signals.
        """
        threshold, noise = self.coverage.threshold, self.background.statistic
        scale = np.median(noise[noise > threshold]) - threshold
        top = max(np.quantile(self.foreground.statistic, 0.99) - threshold, noise[-2] - threshold)
        span = np.log1p(max(top / scale, 1))
        edges = threshold + scale * np.expm1(np.linspace(0, span, _BINS + 1))
        histograms = {
            f"{name}_histogram": np.histogram(rows.statistic, edges, weights=rows.weight)[0]
            / np.diff(edges)
            for name, rows in zip(("foreground", "background"), self.classes, strict=True)
        }
        return {"edges": edges, "statistic": (edges[1:] + edges[:-1]) / 2, **histograms}


def _refuse_repeats(sets: Sequence[Triggers]) -> None:
    seen: dict[str, str] = {}
    for triggers in sets:
        key = fingerprint(triggers.statistic)
        if key in seen:
            raise InputError(f"{triggers.source} holds the same triggers as {seen[key]}.")
        seen[key] = triggers.source


def _require_enough(classes: Sequence[Rows], sources: Sequence[str], where: str = "") -> None:
    for rows, source in zip(classes, sources, strict=True):
        if len(rows) < MIN_TRIGGERS:
            raise InputError(
                f"{source} has {len(rows)} usable triggers{where}, but p_astro needs at least "
                f"{MIN_TRIGGERS}."
            )
        if rows.statistic[-1] == rows.statistic[0]:
            raise InputError(f"{source}: every trigger{where} has the same statistic.")


def _refuse_swap(foreground: Rows, background: Rows, sources: Sequence[str]) -> None:
    # Vetoed rows can pull down a median, and glitches can lift an upper decile, but not both.
    signals, noise = (r.statistic[r.quantiles([0.5, 0.9])] for r in (foreground, background))
    if (signals < noise).all():
        raise InputError(
            f"The foreground {sources[0]} is quieter than the background {sources[1]}. Are they "
            "swapped, or does the statistic fall as triggers get louder?"
        )


def _reference(signals: Sequence[Triggers]) -> Reference | None:
    known = [Reference.from_json(s.reference, s.source) for s in signals if s.reference is not None]
    if known and len(known) < len(signals):
        source = next(s.source for s in signals if s.reference is None)
        raise InputError(
            f"{source} has no reference population, but another foreground set has. Give one for "
            "every set, or for none."
        )
    return reduce(add, known) if known else None
