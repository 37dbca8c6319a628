"""What every way of computing p_astro has in common."""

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
    """A fit to a search's triggers that gives p_astro.

    Attributes:
        coverage: The templates and statistics that were fitted, and the rows left out.
        ranking: The map from the statistic to a standard scale.
        reach: How loud the background gets in each part of the bank.
        reference: The population that the foreground stands for, if it is known.
        densities: For plots: `Campaign.histograms`, and the fitted rates `foreground_fit` and
            `background_fit` at the values of `statistic`.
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
        """Which candidates are louder than the background near them, and their least error."""
        louder = self.ranking.foreground[self.ranking.place(statistic)]
        return self.reach.judge(self.coverage.space.features(templates), statistic, louder)

    def save(self, path: str | Path) -> None:
        """Write the model to a file, if it is of a kind that can be saved."""
        raise InputError(f"{path} cannot be written: only a flow can be saved.")

    def predict(self, candidates: pd.DataFrame, source: str = "candidates") -> pd.DataFrame:
        """Compute each candidate's probability of being a signal.

        Args:
            candidates: A table with `statistic` and the template columns.
            source: What messages call the table.

        Returns:
            The candidates' columns with `p_astro`, `p_astro_error`, `outside_training`,
            `past_background` and, if it is known, `reference`. A catalogue's own p_astro becomes
            `p_astro_pipeline`; values from an earlier call are replaced.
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
