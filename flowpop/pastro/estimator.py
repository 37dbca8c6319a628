"""The base class of the methods that compute p_astro."""

import logging
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
import pandas as pd

from flowpop.cosmology import Array
from flowpop.errors import InputError
from flowpop.pastro.coverage import Coverage
from flowpop.pastro.ranking import Ranking
from flowpop.pastro.reach import BackgroundReach
from flowpop.population.reference import Reference

logger = logging.getLogger(__name__)

RESULT_COLUMNS = ["p_astro", "p_astro_error", "outside_training", "past_background"]
"""The columns that `Estimator.predict` always adds."""


class Estimator(ABC):
    """A model, fitted to a search's triggers, that gives each candidate's p_astro.

    Attributes:
        coverage: The templates and statistics that were fitted, and the rows left out.
        ranking: The map from the statistic to a standard scale.
        reach: How loud the background gets in each part of the template bank.
        reference: The population that the foreground stands for, if it is known.
        densities: Arrays for plots: those of `Campaign.histograms`, and the fitted rates
            `foreground_fit` and `background_fit` at the values of `statistic`.
    """

    coverage: Coverage
    ranking: Ranking
    reach: BackgroundReach
    reference: Reference | None
    densities: dict[str, Array]

    @abstractmethod
    def _p_astro(self, templates: Array, statistic: Array) -> tuple[Array, Array]:
        """p_astro and its error."""

    def _past_background(self, templates: Array, statistic: Array) -> tuple[np.ndarray, Array]:
        """Which candidates are louder than the nearby background, and their smallest fair error."""
        louder = self.ranking.foreground[self.ranking.place(statistic)]
        return self.reach.judge(self.coverage.space.features(templates), statistic, louder)

    def save(self, path: str | Path) -> None:
        """Write the model to the file `path`. Only flows can be saved, so here it is an error."""
        raise InputError(f"{path} cannot be written: only a flow can be saved.")

    def predict(self, candidates: pd.DataFrame, source: str = "candidates") -> pd.DataFrame:
        """Compute each candidate's probability of being a signal.

        Args:
            candidates: A table with `statistic` and the template columns.
            source: What messages call the table.

        Returns:
            The same table with further columns. `p_astro` is the probability and `p_astro_error`
            its standard error. `outside_training` marks a template unlike any trigger's, and
            `past_background` a candidate louder than the nearby background: both values are
            extrapolations. `reference` is the reference population, if it is known. A catalogue's
            own `p_astro` is renamed `p_astro_pipeline`, and values from an earlier call are
            replaced.
        """
        templates, statistic = self.coverage.read(candidates, source)
        p_astro, error = self._p_astro(templates, statistic) if len(statistic) else np.zeros((2, 0))
        outside = self.coverage.space.outside(templates)
        past, least_error = self._past_background(templates, statistic)
        if outside.any():
            logger.warning(
                "%s: %d of %d candidates have a template outside the triggers' (outside_training).",
                source,
                np.count_nonzero(outside),
                len(outside),
            )
        if past.any():
            logger.info(
                "%s: %d of %d candidates are louder than the background in their part of the bank, "
                "so their p_astro is an extrapolation (past_background).",
                source,
                np.count_nonzero(past),
                len(past),
            )
        if not {"p_astro_pipeline", "outside_training"} & set(candidates.columns):
            candidates = candidates.rename(columns={"p_astro": "p_astro_pipeline"})
        values = p_astro, np.maximum(error, least_error), outside, past
        table = candidates.drop(columns=[*RESULT_COLUMNS, "reference"], errors="ignore")
        table = table.assign(**dict(zip(RESULT_COLUMNS, values, strict=True)))
        return table if self.reference is None else table.assign(reference=self.reference.to_json())
