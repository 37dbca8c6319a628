"""Questions to a posterior: rates, percentiles, predictions, draws of sources and other priors."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from flowpop.cosmology import Array
from flowpop.errors import InputError, suggestion
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, as_hyper, is_number
from flowpop.population.summaries.extension import Extended
from flowpop.population.summaries.rates import REFERENCE_REDSHIFT
from flowpop.results.background import Emission
from flowpop.results.curves import rate_curves
from flowpop.results.identity import is_model_of
from flowpop.results.integration import (
    region_rates,
    signed_rates,
    spread_draws,
    summed_rates,
    total_rate,
)
from flowpop.results.marginals import marginals
from flowpop.results.narrowing import effective_size_left, judged_again, log_prior_ratio
from flowpop.results.posterior import Posterior
from flowpop.results.regions import Region, coordinate_named
from flowpop.results.sources import draw_population, percentiles
from flowpop.results.statistics import LEVELS, equally_weighted
from flowpop.results.stored_model import own_built_in
from flowpop.results.symbols import COORDINATES, RATE_UNIT, interval
from flowpop.validation.certificate import Certificate
from flowpop.validation.channel_errors import median_shifts, table_and_blur

if TYPE_CHECKING:
    from flowpop.data.samples import Injections
    from flowpop.emulators.pdet import PDetEmulator

logger = logging.getLogger(__name__)

# Flows are compared at the same points, so this many are enough for their differences.
_COMPARING_POINTS = 2**14
# A question is answered at up to this many posterior draws, and curves are kept for this many.
_MOST_DRAWS, _CURVE_DRAWS = 2000, 300
_MOST_SOURCES = 1_000_000
# The share of a prediction that is extrapolated is averaged over this many draws.
_SHARE_DRAWS = 64
_MOST_REDSHIFT = 100


@dataclass(frozen=True, eq=False, repr=False)
class Answer:
    """The posterior of one quantity.

    Attributes:
        draws: Its value at equally weighted posterior draws, (N,).
        rows: Which of the result's `draws` those are, (N,). All answers of one result have the
            same rows, so their `draws` can be added and divided.
        unit: The quantity's unit, as text.
        simulation_error: How far other simulated rows and half the blur would move the median. It
            is None unless the model has a `synthesis`.
        extrapolated: For a prediction, the mean share of it that comes from past the redshift at
            which the result's injections end. Nothing was measured there.
    """

    draws: Array
    rows: np.ndarray
    unit: str
    simulation_error: float | None = None
    extrapolated: float | None = None

    @property
    def quantiles(self) -> list[float]:
        """The 5, 50 and 95% quantiles."""
        return np.quantile(self.draws, LEVELS).tolist()

    def __repr__(self) -> str:
        error = f"; simulation error {self.simulation_error:.2g}" if self.simulation_error else ""
        if self.extrapolated is not None:
            error += f"; {self.extrapolated:.0%} of it is extrapolated in redshift"
        return f"{interval(*self.quantiles)} {self.unit}".strip() + error


@dataclass(frozen=True, eq=False, repr=False)
class ModelPosterior(Posterior):
    """A posterior that flowpop inferred, so that its model and its priors are known.

    It can therefore answer questions, with no rerun and no data.

    Attributes:
        effective_size: How many independent draws the weighted ones are worth.
        certificate: Whether the result can be trusted, and why.
        provenance: The model, priors, settings, hashes of the inputs and versions.
        diagnostics: The exact and fast ln L and ln VT, and their variances, at each draw.
        signature: The model's density at a few fixed points.
        probes: Its density at some of the data. The two show whether a model is the one used.
        networks: The weights of any networks in the model, by name.
        given_model: The model itself, where it holds users' code. It is never saved.
        arrays: The draws of each parameter that is an array, (N, size).
        other_flows: With a `synthesis`: some equally weighted `rows` of the draws, and there the
            `log_ratios` of each flow's likelihood to that of the flow in use, (flows, rows).
        prior_bands: The 5, 50 and 95% levels, (3, G), of each curve and trend under the prior.
    """

    effective_size: float
    certificate: Certificate
    provenance: dict[str, Any]
    signature: Array = field(default_factory=lambda: np.empty(0), kw_only=True)
    probes: dict[str, Array] = field(default_factory=dict, kw_only=True)
    diagnostics: dict[str, Array] = field(kw_only=True)
    networks: dict[str, Array] = field(default_factory=dict, kw_only=True)
    given_model: PopulationModel | None = field(default=None, kw_only=True)
    arrays: dict[str, Array] = field(default_factory=dict, kw_only=True)
    other_flows: dict[str, np.ndarray] = field(default_factory=dict, kw_only=True)
    prior_bands: dict[str, Array] = field(default_factory=dict, kw_only=True)

    @property
    def model_description(self) -> dict[str, Any]:
        """The names of the models, trends and sub-populations, and the support."""
        return self.provenance["model"]

    @property
    def limited_variance(self) -> Array:
        """The variance of ln L that the run's limit applied to, at each draw."""
        # Before format 3, the limit was on the plain variance.
        return self.diagnostics.get("limited_variance", self.diagnostics["variance"])

    @property
    def sampled(self) -> list[str]:
        """The names of the parameters that were sampled."""
        return [name for name in self.draws if name in self.provenance["priors"]]

    def hyper(self, rows: np.ndarray | slice) -> Hyper:
        """Every parameter, fixed ones too, at these `rows` of the draws, as tensors by name."""
        priors, draws = self.provenance["priors"], self.draws | self.arrays
        return as_hyper({n: draws[n][rows] if n in draws else priors[n] for n in priors})

    def rate(self, *, subpopulation: str | None = None, **region: Any) -> Answer:
        """The merger rate in a region, in Gpc⁻³ yr⁻¹, at z = 0.2 unless `redshift` is given.

        Over a range of redshifts, it is instead the number of mergers there in a year of our time.

        Args:
            subpopulation: The name of the only sub-population to count. By default all count.
            **region: A range (low, high) for any coordinates, as in `m1=(50, None), q=(0.5, 1)`.
                None is an open end, and masses are in M☉ in the source frame. The coordinates are
                `mass_1_source` (or `m1`), `mass_2_source` (`m2`), `mass_ratio` (`q`),
                `total_mass_source`, `chirp_mass_source`, `a_1`, `a_2`, `cos_tilt_1`, `cos_tilt_2`,
                `chi_eff`, `chi_p` and `redshift` (`z`). The redshift may also be one number.
                A region that lies wholly outside the injections' support is refused.

        Returns:
            The rate's posterior.
        """
        model, where, rows = self._prepare(region, subpopulation)
        parts = summed_rates(model, where, self.hyper(np.unique(rows)), [], subpopulation)
        return self._answer(total_rate, parts, rows, "yr⁻¹" if where.spans_redshift else RATE_UNIT)

    def _answer(
        self, ask: Callable[..., Array], parts: Sequence[Any], rows: np.ndarray, unit: str
    ) -> Answer:
        """What `ask` gives at these `rows` of the draws, and its error under any other flows."""
        distinct, inverse = np.unique(rows, return_inverse=True)
        answer = Answer(ask(parts, self.hyper(distinct))[inverse], rows, unit)
        if not self.other_flows:
            return answer
        hyper, log_ratios = self.hyper(self.other_flows["rows"]), self.other_flows["log_ratios"]
        values = [
            ask([part.with_member(member) for part in parts], hyper, count=_COMPARING_POINTS)
            for member in range(len(log_ratios))
        ]
        errors = table_and_blur(median_shifts(np.array(values), log_ratios))
        return replace(answer, simulation_error=float(np.hypot(*errors)))

    def background(self, frequency: float, *, redshift_max: float = 10.0) -> Answer:
        """The energy density Ω_GW of the gravitational waves from all of these mergers.

        The waveform is IMRPhenomB without spins. Past the injections' redshift, R(z) follows the
        model's formula, and the masses stay as they are at that redshift.

        Args:
            frequency: The frequency at the detector, in Hz.
            redshift_max: The highest redshift from which mergers count.

        Returns:
            The posterior of Ω_GW, with the share of it that is `extrapolated`.
        """
        _require_positive("frequency", frequency)
        _require_positive("redshift_max", redshift_max, _MOST_REDSHIFT)
        model, _, rows = self._prepare({}, None, 0)
        hyper, last = self.hyper(np.unique(rows)), min(model.charted.redshift_max, redshift_max)
        model = Extended(model, max(redshift_max, model.support.redshift_max))
        emission = partial(Emission, model, hyper=hyper, frequency=frequency)
        near, far = (
            signed_rates(partial(emission, redshifts=ends), model, hyper)
            if ends[0] < ends[1]
            else []
            for ends in ((0.0, last), (last, redshift_max))
        )
        answer = self._answer(total_rate, near + far, rows, "")
        if not np.isfinite(answer.draws).all():
            raise InputError(f"The model's rate is not finite out to z = {redshift_max:g}.")
        few = spread_draws(self.hyper(rows), _SHARE_DRAWS)
        inside, outside = (total_rate(parts, few, _COMPARING_POINTS) for parts in (near, far))
        return replace(answer, extrapolated=float(np.mean(outside / (inside + outside + 1e-300))))

    def detections(
        self,
        campaign: "str | Path | Injections | PDetEmulator",
        *,
        years: float | None = None,
        ifar_threshold_yr: float | None = None,
        redshift_max: float | None = None,
    ) -> Answer:
        """The number of signals that a campaign expects to find in this population.

        It is the mean: a real count has Poisson scatter about it. If the campaign reaches further
        than this result's injections, the population is continued as for `background`.

        Args:
            campaign: A p_det checkpoint's name or file, an injection file, or either as an object.
            years: The observing time. By default it is the campaign's own.
            ifar_threshold_yr: The inverse false-alarm rate above which a signal counts. By default
                it is this result's, or the nearest to it that the campaign can serve.
            redshift_max: The highest redshift from which mergers count. By default all do.

        Returns:
            The number's posterior, with the share of it that is `extrapolated`.
        """
        from flowpop.results.detections import Campaign, FoundSignals  # It is slow to import.

        given = {
            "years": years,
            "ifar_threshold_yr": ifar_threshold_yr,
            "redshift_max": redshift_max,
        }
        for name, value in given.items():
            if value is not None:
                _require_positive(name, value)
        (model, _, rows), provenance = self._prepare({}, None, 0), self.provenance
        hyper, own = self.hyper(np.unique(rows)), model.covered.redshift_max
        search = Campaign.of(
            campaign, model.cosmology, ifar_threshold_yr, provenance["ifar_threshold_yr"]
        )
        search.require_masses(
            model, spread_draws(hyper, _SHARE_DRAWS), provenance.get("secondary_floors", [])
        )
        # A population that was made to end before its own injections do is not continued.
        ends_early = own < provenance.get("injections_redshift_max", own)
        last = min(redshift_max or math.inf, own if ends_early else math.inf)
        sources = search.integrand(search.seeing(model, hyper, last), hyper)
        signals, years = FoundSignals(sources, hyper), years or search.years

        def ask(parts: list[FoundSignals], draws: Hyper, count: int | None = None) -> Array:
            return (parts[0].rough if count else parts[0].precise)(draws) * years / search.years

        unit = f"signals in {years:.3g} yr at IFAR > {search.threshold_yr:g} yr"
        if not np.isfinite((answer := self._answer(ask, [signals], rows, unit)).draws).all():
            raise InputError(
                f"The model's rate is not finite wherever {search.found.source} reaches."
            )
        signals.warn_if_noisy(search.found.source)
        share = signals.shares[sources.sources["redshift"] > own].sum()
        return replace(answer, extrapolated=float(share))

    def percentile(
        self, coordinate: str, percent: float, *, subpopulation: str | None = None, **region: Any
    ) -> Answer:
        """The value of `coordinate` below which `percent` of the mergers in a region lie.

        For example, `percentile("m1", 99)` is m₉₉. It is at z = 0.2 unless `redshift` is given, or
        is itself the coordinate.

        Args:
            coordinate: Any of the coordinates that `rate` lists.
            percent: From 0.1 to 99.9.
            subpopulation: The name of the only sub-population to count. By default all count.
            **region: Ranges of coordinates, as for `rate`.

        Returns:
            The percentile's posterior, in the coordinate's unit.
        """
        if not 0.1 <= percent <= 99.9:
            raise InputError(f"A percentile must be from 0.1 to 99.9, not {percent:g}.")
        axis = coordinate_named(coordinate)
        redshift = (None, None) if axis == "redshift" else REFERENCE_REDSHIFT
        model, where, rows = self._prepare(region, subpopulation, redshift)
        parts = summed_rates(model, where, self.hyper(np.unique(rows)), [axis], subpopulation)
        ask = partial(percentiles, axis=axis, share=percent / 100)
        return self._answer(ask, parts, rows, COORDINATES[axis].unit)

    def draw(
        self, count: int, *, seed: int = 0, subpopulation: str | None = None, **region: Any
    ) -> pd.DataFrame:
        """Draw mergers from the astrophysical population, whether or not they would be detected.

        Args:
            count: The number of mergers, up to a million.
            seed: The seed of the random numbers.
            subpopulation: The name of the only sub-population to draw from.
            **region: Ranges of coordinates, as for `rate`. By default all redshifts are covered.

        Returns:
            A row for each merger and a column for each coordinate. The column `draw` gives the
            posterior draw that it came from, so together they carry the population's uncertainty.
        """
        if not 1 <= count <= _MOST_SOURCES:
            raise InputError(f"Ask for 1 to {_MOST_SOURCES:,} sources, not {count:,}.")
        model, where, rows = self._prepare(region, subpopulation, (None, None))
        hyper = self.hyper(rows)
        parts = region_rates(model, where, hyper, COORDINATES, subpopulation)
        sources = draw_population(parts, hyper, count, np.random.default_rng(seed))
        return sources.assign(draw=rows[sources["draw"]])

    def with_priors(self, priors: Mapping[str, Any]) -> "Reweighted":
        """The posterior under other priors, found by reweighting the draws.

        Args:
            priors: The new priors of some parameters, written as in the table `[priors]`, such as
                `{"beta": {"uniform": [0, 7]}}`. They must lie inside the old ones, since the draws
                say nothing about what is outside, and must leave 50 effective draws. Nor may they
                give much weight to a tail in which the old ones left few draws.

        Returns:
            The posterior, with a `certificate` of its own: new priors can make it unreliable.
        """
        model = None
        with suppress(InputError):
            model = self.model
        hyper, specs = self.hyper(slice(None)), self.provenance["priors"]
        log_ratio, prior = log_prior_ratio(specs, priors, hyper, model)
        size, weights = effective_size_left(self, log_ratio), self.weights * np.exp(log_ratio)
        certificate = judged_again(self, prior, weights / weights.sum(), model is not None)
        if not certificate.passed:
            logger.warning("This posterior is not certified. %s", certificate.verdict)
        curves = {}
        if model:
            shown = equally_weighted(weights, _CURVE_DRAWS)
            hyper = self.hyper(shown)
            curves = {"draw": shown, **rate_curves(model, hyper), **marginals(model, hyper)[0]}
        change, flows = float(np.log(weights.sum() / self.weights.sum())), dict(self.other_flows)
        if flows:
            flows["log_ratios"] = flows["log_ratios"] + log_ratio[flows["rows"]]
        return Reweighted(
            self.draws,
            weights / weights.sum(),
            curves,
            effective_size=size,
            certificate=certificate,
            provenance=self.provenance
            | {"priors": specs | {n: prior.to_spec()[n] for n in priors}},
            diagnostics=self.diagnostics,
            signature=self.signature,
            probes=self.probes,
            networks=self.networks,
            given_model=self.given_model,
            arrays=self.arrays,
            other_flows=flows,
            log_bayes_factor=change if model else None,
        )

    def latex(self) -> str:
        """A LaTeX table of the parameters, with their priors, medians and 90% intervals."""
        from flowpop.results.latex import latex_table  # It imports this module.

        return latex_table(self)

    def with_model(self, model: Any) -> Self:
        """A copy of this result that has its model. A loaded result of your own model needs that.

        A result file holds no code, so `rate`, `percentile` and `draw` cannot work without it.

        Args:
            model: The `Analysis` that the result came from, or its `PopulationModel`. Any other
                model raises an `InputError`.
        """
        model = getattr(model, "model", model)
        if not (isinstance(model, PopulationModel) and is_model_of(self, model)):
            raise InputError("That is not the model that this result was inferred with.")
        return replace(self, given_model=model)

    @cached_property
    def model(self) -> PopulationModel:
        """The population model. A loaded result has it if it is built in; see `with_model`."""
        if model := self.given_model or own_built_in(self):
            return model
        raise InputError(
            "This result's model is not built in, and a result holds no code. Give it the model: "
            "--analysis analysis.toml, or in Python result.with_model(analysis)."
        )

    def _prepare(
        self, region: Mapping[str, Any], only: str | None, redshift: Any = REFERENCE_REDSHIFT
    ) -> tuple[PopulationModel, Region, np.ndarray]:
        """The model, the checked region, and the draws at which a question is answered."""
        model = self.model
        if only is not None and only not in model.subpopulations:
            hint = suggestion(only, model.subpopulations)
            raise InputError(f"There is no sub-population '{only}'. {hint}")
        where, rows = Region.parse(region, model.charted, redshift), equally_weighted(self.weights)
        where.require_covered(model.charted, self.provenance.get("secondary_floors", ()))
        self._warn_unless_certified()
        if len(rows) > _MOST_DRAWS:
            rows = equally_weighted(self.weights, _MOST_DRAWS)
        return model, where, rows

    def _warn_unless_certified(self) -> None:
        if not self.certificate.passed:
            logger.warning("This result is not certified: it is %s.", self.certificate.status)


def _require_positive(name: str, value: Any, most: float = math.inf) -> None:
    if not (is_number(value) and 0 < value <= most):
        limit = f" up to {most:g}" if math.isfinite(most) else ""
        raise InputError(f"{name} must be a positive number{limit}, not {value!r}.")


@dataclass(frozen=True, eq=False, repr=False)
class Reweighted(ModelPosterior):
    """A result's posterior under other priors. It can be plotted, and asked the same questions.

    Attributes:
        log_bayes_factor: ln Z under these priors, minus ln Z under the earlier ones. It is None
            for a loaded result of your own model, unless `with_model` was called first.
    """

    log_bayes_factor: float | None

    @property
    def posterior(self) -> pd.DataFrame:
        """Equally weighted draws, indexed as in `draws`."""
        return pd.DataFrame(self.draws).iloc[equally_weighted(self.weights)]
