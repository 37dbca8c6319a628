"""Priors for the analysis of a simulated population, where the model's defaults will not do."""

import math
from collections.abc import Mapping
from typing import Any

from flowpop.population.assembly.trends import Trend
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Fixed, LogUniform, Normal, Prior, Uniform

# An exponential trend may change its parameter by this many e-folds across the support.
_E_FOLDS = 4.0


def priors_that_hold(model: PopulationModel, truth: Mapping[str, float]) -> dict[str, Any]:
    """A [priors] table for the parameters whose default prior is missing or excludes the truth.

    Args:
        model: The true population's model.
        truth: The true value of each of its parameters.
    """
    slopes = {trend.slope: (name, trend) for name, trend in model.trends.items() if trend.slope}
    limits, priors = _limits(model), {}
    for name, default in model.default_priors.items():
        value, (least, most) = truth[name], limits.get(name, (-math.inf, math.inf))
        prior: Prior
        if name in slopes:
            owner, trend = slopes[name]
            reach = _slope_reach(model, trend, model.default_priors[owner], truth[owner])
            reach = _rounded(max(reach, 2 * abs(value)))
            prior = Uniform(-reach, reach)
        elif default is None:
            low, high = sorted((value / 4, 3 * value)) if value else (-1.0, 1.0)
            prior = Uniform(max(low, least), min(high, most))
        elif widened := _widened(default, value, least, most):
            prior = widened
        else:
            continue
        priors[name] = prior.to_spec()
    return priors


def _slope_reach(model: PopulationModel, trend: Trend, prior: Prior | None, value: float) -> float:
    """The slope at which a parameter would cross its whole prior over the support."""
    low, high = model.support.ends(trend.axis)
    if trend.log:
        return _E_FOLDS / (high - low)
    ends = _ends(prior)
    return ((ends and ends[1] - ends[0]) or abs(value) or 1.0) / (high - low)


def _widened(prior: Prior, value: float, least: float, most: float) -> Prior | None:
    """`prior` widened to hold `value`, within `least` and `most`. None if it already holds it."""
    ends = _ends(prior)
    if ends is None or ends[0] <= value <= ends[1]:
        return None
    low, high = ends
    if isinstance(prior, Fixed):
        return Fixed(value)
    if isinstance(prior, Normal):
        return Normal(prior.mean, _rounded(abs(value - prior.mean)))
    if isinstance(prior, LogUniform) and value > 0:
        return LogUniform(max(min(low, value / 5), least), min(max(high, value * 5), most))
    # A positive parameter stays positive.
    margin, least = (high - low) / 2, max(least, value / 2) if 0 < value < low else least
    return Uniform(min(low, max(value - margin, least)), max(high, min(value + margin, most)))


def _ends(prior: Prior | None) -> tuple[float, float] | None:
    """The bounds of `prior`, where both are numbers."""
    if prior is None or isinstance(prior.low, str) or isinstance(prior.high, str):
        return None
    return prior.low, prior.high


def _limits(model: PopulationModel) -> dict[str, tuple[float, float]]:
    """The range that a parameter may not leave, where it has one."""
    limits: dict[str, tuple[float, float]] = {}
    for part in model.parts:
        masses = dict.fromkeys(part.component.mass_edges, model.support.ends("mass_1_source"))
        limits |= {part.prefix + n: ends for n, ends in {**part.component.limits, **masses}.items()}
    return limits


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
