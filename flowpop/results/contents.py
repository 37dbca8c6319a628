"""What a result holds. Tables, plots and exports read this, and need none of the data."""

import json
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from flowpop.cosmology import Array
from flowpop.results.classes import CLASSES
from flowpop.results.posterior import Posterior as Posterior
from flowpop.results.questions import ModelPosterior
from flowpop.results.statistics import equally_weighted
from flowpop.validation.certificate import LEAST_DRAWS
from flowpop.validation.errors import MonteCarloError
from flowpop.weights import kish_size


@dataclass(frozen=True, eq=False, repr=False)
class ResultContents(ModelPosterior):
    """The numbers of a finished analysis. `Result` adds the methods that save and export them.

    `draws` come from the fast likelihood, and `weights` make them the exact likelihood's.

    Attributes:
        log_evidence: ln Z. It is NaN if the sampler gave none.
        log_evidence_error: Its standard error: the sampler's and the Monte Carlo error together.
        monte_carlo_error: How far other samples and injections would move ln Z and the medians.
            It is None for a result of flowpop 0.1, whose `log_evidence_error` is the sampler's.
        events: A row for each event. Its `p_astro` is under the inferred population (Eq. 6).
            `AXIS` is a coordinate's median under the event's own prior, and `AXIS_reweighted`
            under the population. The same names ending in `_q05` and `_q95` are the 90% interval.
            If some were, `filled` marks those whose samples came from their triggers, and `pooled`
            the faint ones, which have no medians.
        predictive: Bands of the observed and predicted cumulative counts, and p-values.
        trigger_densities: The fitted densities of the ranking statistic, if there were triggers.
        reweighted_samples: For each coordinate, samples under the population, (events, samples).
        maps: The rate against two coordinates x and y. The key "x,y" has the posterior mean of the
            rate in each cell, (cells in x, cells in y), and the key "x" has the cells' edges.
        trends: For a parameter that changes with the coordinate x, the key "x,parameter" has an
            array (4, G). Its rows are a grid in x and the parameter's 5, 50 and 95% quantiles.
        binned: For a binned model, its rates along each axis and in each plane of two axes.
        simulation_errors: With a `synthesis`, two errors of each median and of "log_evidence": the
            rms shift that other rows would give, and the shift with half the blur.
        predicted_rates: The 5, 50 and 95% quantiles of the R(0) that each channel predicts, if its
            table has absolute yields.
    """

    log_evidence: float
    log_evidence_error: float
    events: pd.DataFrame
    predictive: dict[str, Array]
    trigger_densities: dict[str, Array]
    monte_carlo_error: MonteCarloError | None = None
    reweighted_samples: dict[str, Array] = field(default_factory=dict, kw_only=True)
    maps: dict[str, Array] = field(default_factory=dict, kw_only=True)
    trends: dict[str, Array] = field(default_factory=dict, kw_only=True)
    binned: dict[str, Array] = field(default_factory=dict, kw_only=True)
    simulation_errors: dict[str, Array] = field(default_factory=dict, kw_only=True)
    predicted_rates: dict[str, Array] = field(default_factory=dict, kw_only=True)

    def __repr__(self) -> str:
        status, count = self.certificate.status, len(self.events)
        return f"<Result of {count} events: {status}, ln Z = {self.log_evidence:.2f}>"

    @property
    def subpopulations(self) -> list[str]:
        """The names of the sub-populations, "main" first; none if there is only one."""
        further = self.model_description.get("subpopulations")
        return ["main", *further] if further else []

    @property
    def single_events(self) -> pd.DataFrame:
        """The `events` that were not `pooled`. Only they have stored samples and terms of ln L."""
        return self.events[~self.events["pooled"]] if "pooled" in self.events else self.events

    @property
    def p_values(self) -> dict[str, float]:
        """For each coordinate, the p-value of the predictive check."""
        keys = (key for key in self.predictive if key.endswith("_p_value"))
        return {key.removesuffix("_p_value"): float(self.predictive[key]) for key in keys}

    @property
    def posterior(self) -> pd.DataFrame:
        """Equally weighted draws, with the exact `log_likelihood`, indexed as in `draws`."""
        columns = {**self.draws, "log_likelihood": self.diagnostics["log_likelihood"]}
        return pd.DataFrame(columns).iloc[equally_weighted(self.weights)]

    @cached_property
    def medians_at_limit_1(self) -> dict[str, float]:
        """Each median under LVK's variance limit of 1. It is empty if too few draws show them."""
        if self.certificate.max_variance < 1:
            return {}
        weights = self.weights * (self.limited_variance <= 1)
        share = kish_size(weights) / kish_size(self.weights) if weights.any() else 0.0
        if self.effective_size * share < LEAST_DRAWS:
            return {}
        return {
            name: levels[1]
            for name, levels in replace(self, weights=weights / weights.sum()).quantiles.items()
        }

    def summary(self) -> dict[str, Any]:
        """What `summary.json` holds. A number that is not finite becomes None."""
        error = self.monte_carlo_error
        summary = {
            "quantiles": self.quantiles,
            "medians_at_limit_1": self.medians_at_limit_1,
            "log_evidence": self.log_evidence,
            "log_evidence_error": self.log_evidence_error,
            "monte_carlo_error": error
            and {"log_evidence": error.log_evidence, "medians": error.medians},
            "effective_sample_size": self.effective_size,
            "certificate": {"passed": self.certificate.passed, **asdict(self.certificate)},
            "selection": self.provenance["selection"],
            "sampler": self.provenance["inference"]["sampler"],
            "ifar_threshold_yr": self.provenance["ifar_threshold_yr"],
            "p_astro": dict(zip(self.events["name"], self.events["p_astro"], strict=True)),
            "predictive_p_values": self.p_values,
        }
        if "fill_error" in self.provenance:
            summary["filled"] = self.events["name"][self.events["filled"]].tolist()
            summary["fill_error"] = self.provenance["fill_error"]
        if self.simulation_errors:
            summary["simulation_error"] = {
                name: {"table": table, "blur": blur}
                for name, (table, blur) in self.simulation_errors.items()
            }
            summary["predicted_rate"] = {n: x.tolist() for n, x in self.predicted_rates.items()}
        if self.subpopulations:
            table = self.events.set_index("name")
            summary["membership"] = {
                n: table[f"{n}_probability"].to_dict() for n in self.subpopulations
            }
        if classes := [name for name in CLASSES if f"p_{name}" in self.events]:
            table = self.events.set_index("name")
            summary["classes"] = {name: table[f"p_{name}"].to_dict() for name in classes}
        return json.loads(json.dumps(summary), parse_constant=lambda _: None)
