"""What every way of computing p_astro has in common."""

import logging
from abc import ABC, abstractmethod

import numpy as np
import pandas as pd

from flowpop.cosmology import Array
from flowpop.pastro.campaign import Domain
from flowpop.population.reference import Reference

logger = logging.getLogger(__name__)

_STALE = ["p_astro", "p_astro_error", "outside_training", "reference"]


class Estimator(ABC):
    """`densities` holds the triggers' histograms in ρ̃² and the fitted rate densities."""

    domain: Domain
    reference: Reference | None
    densities: dict[str, Array]

    @abstractmethod
    def _p_astro(self, templates: Array, excess: Array) -> tuple[Array, Array]:
        """p_astro and its error."""

    def predict(self, candidates: pd.DataFrame, source: str = "candidates") -> pd.DataFrame:
        """The candidates' columns, `p_astro`, `p_astro_error`, `outside_training` and `reference`.

        The last is there if the reference population is known. A catalogue's own p_astro becomes
        `p_astro_pipeline`; values from an earlier call are replaced.
        """
        templates, excess = self.domain.read(candidates, source)
        p_astro, error = self._p_astro(templates, excess) if len(excess) else (excess, excess)
        outside = self.domain.space.outside(templates)
        if outside.any():
            logger.warning(
                "%s: %d of %d candidates have a template outside the triggers' (outside_training).",
                source,
                np.count_nonzero(outside),
                len(outside),
            )
        if not {"p_astro_pipeline", "outside_training"} & set(candidates.columns):
            candidates = candidates.rename(columns={"p_astro": "p_astro_pipeline"})
        table = candidates.drop(columns=_STALE, errors="ignore")
        table = table.assign(p_astro=p_astro, p_astro_error=error, outside_training=outside)
        return table if self.reference is None else table.assign(reference=self.reference.to_json())
