"""Questions to a posterior: rates, percentiles, draws of sources, other priors and a table."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from flowpop.cosmology import Array
from flowpop.errors import InputError, suggestion
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, as_hyper
from flowpop.population.rates import REFERENCE_REDSHIFT
from flowpop.results.contents import ModelPosterior
from flowpop.results.curves import rate_curves, signature
from flowpop.results.integration import region_rates, total_rate
from flowpop.results.latex import latex_table
from flowpop.results.marginals import marginals
from flowpop.results.narrowing import log_prior_ratio
from flowpop.results.regions import Region, coordinate_named
from flowpop.results.sources import draw_population, percentiles
from flowpop.results.statistics import LEVELS, equally_weighted
from flowpop.results.stored_model import rebuilt
from flowpop.results.symbols import COORDINATES, RATE_UNIT, interval
from flowpop.weights import kish_size

logger = logging.getLogger(__name__)

_MOST_DRAWS, _CURVE_DRAWS = 2000, 300
_LEAST_EFFECTIVE_DRAWS = 50
_MOST_SOURCES = 1_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Answer:
    """The posterior of one quantity.

    Attributes:
        draws: Its value at equally weighted posterior draws, (N,).
        rows: Which of the result's `draws` those are, (N,). Every answer has the same ones, so
            answers can be added and divided.
        unit: Its unit.
    """

    draws: Array
    rows: np.ndarray
    unit: str

    @property
    def quantiles(self) -> list[float]:
        """The 5, 50 and 95% levels."""
        return np.quantile(self.draws, LEVELS).tolist()

    def __repr__(self) -> str:
        return f"{interval(*self.quantiles)} {self.unit}".strip()


class Questions(ModelPosterior):
    """What a result can be asked, with no rerun and no data.

    A region is given by keywords, as in `mass_1_source=(50, None), chi_eff=(-1, 0)`, where None is
    an open end. `redshift` is a range or one number. `subpopulation` leaves out all the others.
    """

    def rate(self, *, subpopulation: str | None = None, **region: Any) -> Answer:
        """The merger rate in a region, in Gpc⁻³ yr⁻¹, at z = 0.2 unless `redshift` is given.

        Over a range of redshifts it is the number of mergers there in a year of our time.
        """
        model, where, rows = self._prepare(region, subpopulation)
        distinct, inverse = np.unique(rows, return_inverse=True)
        hyper = self.hyper(distinct)
        parts = region_rates(model, where, hyper, only=subpopulation)
        total = total_rate(parts, hyper)
        return Answer(total[inverse], rows, "yr⁻¹" if where.spans_redshift else RATE_UNIT)

    def percentile(
        self, coordinate: str, percent: float, *, subpopulation: str | None = None, **region: Any
    ) -> Answer:
        """The value of `coordinate` below which `percent` of the mergers in a region lie.

        `percentile("mass_1_source", 99)` is m₉₉. It is at z = 0.2 unless `redshift` is given, or
        is itself the coordinate.
        """
        if not 0.1 <= percent <= 99.9:
            raise InputError(f"A percentile must be from 0.1 to 99.9, not {percent:g}.")
        axis = coordinate_named(coordinate)
        redshift = (None, None) if axis == "redshift" else REFERENCE_REDSHIFT
        model, where, rows = self._prepare(region, subpopulation, redshift)
        distinct, inverse = np.unique(rows, return_inverse=True)
        hyper = self.hyper(distinct)
        parts = region_rates(model, where, hyper, [axis], subpopulation)
        values = percentiles(parts, hyper, axis, percent / 100)
        return Answer(values[inverse], rows, COORDINATES[axis].unit)

    def draw(
        self, count: int, *, seed: int = 0, subpopulation: str | None = None, **region: Any
    ) -> pd.DataFrame:
        """`count` mergers of the astrophysical population, detected or not, a row for each.

        They cover all redshifts unless `redshift` is given. Each comes from the posterior draw
        in its column `draw`, so together they carry the population's uncertainty.
        """
        if not 1 <= count <= _MOST_SOURCES:
            raise InputError(f"Ask for 1 to {_MOST_SOURCES:,} sources, not {count:,}.")
        model, where, rows = self._prepare(region, subpopulation, (None, None))
        hyper = self.hyper(rows)
        parts = region_rates(model, where, hyper, COORDINATES, subpopulation)
        sources = draw_population(parts, hyper, count, np.random.default_rng(seed))
        return sources.assign(draw=rows[sources["draw"]])

    def with_priors(self, priors: Mapping[str, Any]) -> "Reweighted":
        """The posterior under other `priors`, written as under [priors], by reweighting.

        They must lie inside the old ones, since the draws say nothing of what is outside.
        """
        model = None
        with suppress(InputError):
            model = self.model
        self._warn_unless_certified()
        hyper = self.hyper(slice(None))
        log_ratio, specs = log_prior_ratio(self.provenance["priors"], priors, hyper, model)
        weights = self.weights * np.exp(log_ratio)
        kept = kish_size(weights) / kish_size(self.weights) if weights.any() else 0.0
        if (size := self.effective_size * min(kept, 1.0)) < _LEAST_EFFECTIVE_DRAWS:
            raise InputError(
                f"These priors leave {size:.0f} effective draws, and {_LEAST_EFFECTIVE_DRAWS} are "
                "needed. Run the analysis again with them."
            )
        curves = {}
        if model:
            shown = equally_weighted(weights, _CURVE_DRAWS)
            hyper = self.hyper(shown)
            curves = {"draw": shown, **rate_curves(model, hyper), **marginals(model, hyper)[0]}
        change = float(np.log(weights.sum() / self.weights.sum()))
        return Reweighted(
            self.draws,
            weights / weights.sum(),
            curves,
            effective_size=size,
            certificate=self.certificate,
            provenance=self.provenance | {"priors": specs},
            signature=self.signature,
            given_model=self.given_model,
            arrays=self.arrays,
            log_bayes_factor=change if model else None,
        )

    def latex(self) -> str:
        """A LaTeX table of the parameters, with their priors, medians and 90% intervals."""
        return latex_table(self)

    def with_model(self, model: Any) -> Self:
        """This result, given the model that it was inferred with, if that is not built in.

        Args:
            model: The `Analysis`, or its `PopulationModel`.
        """
        model = getattr(model, "model", model)
        if not (isinstance(model, PopulationModel) and self._is_own(model)):
            raise InputError("That is not the model that this result was inferred with.")
        return replace(self, given_model=model)

    @property
    def model(self) -> PopulationModel:
        """The population model. A stored result rebuilds a built-in one, and runs no other code."""
        if self.given_model:
            return self.given_model
        with suppress(InputError):
            if (model := rebuilt(self.model_description)) and self._is_own(model):
                return model
        raise InputError(
            "This result's model is not built in, and a result holds no code. Give it the model: "
            "--analysis analysis.toml, or in Python result.with_model(analysis)."
        )

    def hyper(self, rows: np.ndarray | slice) -> Hyper:
        """Every parameter, fixed ones too, at these `rows` of the draws."""
        priors, draws = self.provenance["priors"], self.draws | self.arrays
        return as_hyper({n: draws[n][rows] if n in draws else priors[n] for n in priors})

    def _is_own(self, model: PopulationModel) -> bool:
        """Whether `model` has the stored density. A name is no proof: anybody's may be the same."""
        if model.default_priors.keys() != self.provenance["priors"].keys():
            return False
        if self.signature.size:
            stored, found, tolerance = (
                self.signature,
                signature(model, self.hyper(slice(None))),
                1e-3,
            )
        else:
            # Format 1 has only the curves, which it computed with coarser rules.
            curves = rate_curves(model, self.hyper(self.curves["draw"][:1]))
            keys = "mass_1_rate", "mass_ratio_rate", "redshift_rate"
            stored, found = (np.hstack([one[k][0] for k in keys]) for one in (self.curves, curves))
            tolerance = 0.02
        floor = 1e-3 * tolerance * np.median(stored[stored > 0]) if stored.any() else 0
        return stored.shape == found.shape and np.allclose(found, stored, tolerance, floor)

    def _prepare(
        self, region: Mapping[str, Any], only: str | None, redshift: Any = REFERENCE_REDSHIFT
    ) -> tuple[PopulationModel, Region, np.ndarray]:
        """The model, the checked region, and the draws at which a question is answered."""
        model = self.model
        if only is not None and only not in model.subpopulations:
            hint = suggestion(only, model.subpopulations)
            raise InputError(f"There is no sub-population '{only}'. {hint}")
        where, rows = Region.parse(region, model.charted, redshift), equally_weighted(self.weights)
        self._warn_unless_certified()
        if len(rows) > _MOST_DRAWS:
            rows = equally_weighted(self.weights, _MOST_DRAWS)
        return model, where, rows

    def _warn_unless_certified(self) -> None:
        if not self.certificate.passed:
            logger.warning("This result is not certified: it is %s.", self.certificate.status)


@dataclass(frozen=True, eq=False, repr=False)
class Reweighted(Questions):
    """A result's posterior under other priors. It can be plotted, and asked the same questions.

    Attributes:
        log_bayes_factor: ln Z under these priors, less ln Z under the ones before. It needs the
            model, as the `curves` do, and is otherwise None.
    """

    log_bayes_factor: float | None

    @property
    def posterior(self) -> pd.DataFrame:
        """Equally weighted draws, indexed as in `draws`."""
        return pd.DataFrame(self.draws).iloc[equally_weighted(self.weights)]
