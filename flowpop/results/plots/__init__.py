"""Every plot of the report. Each is a function of results that returns a matplotlib figure."""

from flowpop.results.plots.checks import emulator_accuracy, observed_and_predicted, variance_budget
from flowpop.results.plots.events import p_astro, reweighted_events, statistic_densities
from flowpop.results.plots.population import corner, rates, threshold_trends

__all__ = [
    "corner",
    "emulator_accuracy",
    "observed_and_predicted",
    "p_astro",
    "rates",
    "reweighted_events",
    "statistic_densities",
    "threshold_trends",
    "variance_budget",
]
