"""Replacing the priors of a finished analysis by ones that lie inside them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from flowpop.cosmology import Array
from flowpop.errors import InputError, suggestion
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Fixed, Hyper, JointPrior, parse_prior
from flowpop.results.statistics import tail_shape
from flowpop.validation.certificate import NOISY_SHARE_OF_LIMIT, Certificate
from flowpop.validation.findings import prior_findings
from flowpop.weights import kish_size

if TYPE_CHECKING:
    from flowpop.results.questions import ModelPosterior

# Whether a new prior lies inside the old one is tested with this many draws of it.
_TRIAL_DRAWS = 2**13
# A normal prior has no sharp ends, so this share of a new prior may lie outside the old.
_MOST_OUTSIDE = 2e-3
# Other priors are refused if they leave fewer effective draws than this.
_LEAST_EFFECTIVE_DRAWS = 50
# They are also refused if so few draws hold the 5% at which an interval ends, and the weights have
# a tail of this shape. The usual limit, 0.5, misses one heavy tail in ten among 1,000 draws.
_FEW_DRAWS, _MAX_TAIL_SHAPE = 10, 0.3
# This many draws just within the variance limit stand for what lies past it.
_NOISIEST_DRAWS = 50
# A result of format 1 or 2 was certified with at most this share of its posterior near the limit.
_MOST_NEAR_LIMIT = 0.15


def log_prior_ratio(
    specs: Mapping[str, Any],
    changes: Mapping[str, Any],
    hyper: Hyper,
    model: PopulationModel | None,
) -> tuple[Array, JointPrior]:
    """ln(new prior / old prior) at each draw, and the new prior.

    Args:
        specs: The old priors.
        changes: The new priors of some parameters.
        hyper: The posterior draws.
        model: The population, whose constraints cut the priors. Without it, the ratio is right
            only up to a constant.
    """
    arrays = {name for name in specs if hyper[name].ndim > 1}
    for name in changes.keys() & arrays:
        raise InputError(f"Reweighting cannot change the prior of the array {name}.")
    old = {name: parse_prior(name, spec) for name, spec in specs.items() if name not in arrays}
    for name in changes.keys() - old.keys():
        raise InputError(f"The model has no parameter '{name}'. {suggestion(name, old)}")
    new = old | {name: parse_prior(name, spec) for name, spec in changes.items()}
    for name in changes:
        if new[name] != old[name] and Fixed in (type(new[name]), type(old[name])):
            raise InputError(f"Reweighting cannot fix or free {name}. Run the analysis again.")
    trial = JointPrior(new).sample(_TRIAL_DRAWS)
    for name in changes:
        outside = old[name].log_density(trial[name], trial).isinf().double().mean().item()
        if outside > _MOST_OUTSIDE:
            raise InputError(
                f"{outside:.1%} of the new prior of {name} lies outside the old one, from "
                f"{old[name].low} to {old[name].high}, where there are no draws. Narrow it, or run "
                "the analysis again."
            )
    before, after = (model.prior(one) if model else JointPrior(one) for one in (old, new))
    ratio = after.log_density(hyper) - before.log_density(hyper)
    return ratio.nan_to_num(-1e300, posinf=-1e300).numpy(), after


def effective_size_left(result: "ModelPosterior", log_ratio: Array) -> float:
    """The effective number of draws of `result`, once they are weighted by exp(`log_ratio`).

    Raises:
        InputError: If the draws cannot stand for that posterior.
    """
    weights = result.weights * np.exp(log_ratio)
    kept = kish_size(weights) / kish_size(result.weights) if weights.any() else 0.0
    if (size := result.effective_size * min(kept, 1.0)) < _LEAST_EFFECTIVE_DRAWS:
        raise InputError(
            f"These priors leave {size:.0f} effective draws, and {_LEAST_EFFECTIVE_DRAWS} are "
            "needed. Run the analysis again with them."
        )
    share = np.sort(weights)[-_FEW_DRAWS:].sum() / weights.sum()
    if share > 0.05 and (shape := tail_shape(log_ratio[weights > 0])) > _MAX_TAIL_SHAPE:
        raise InputError(
            "These priors move the posterior to where the old ones left almost no draws: the "
            f"weights have a heavy tail (Pareto k = {shape:.2f}), and {_FEW_DRAWS} draws hold "
            f"{share:.0%} of them. Run the analysis again with these priors."
        )
    return size


def judged_again(
    result: "ModelPosterior", prior: JointPrior, weights: Array, has_model: bool
) -> Certificate:
    """The certificate of `result` under a new `prior`, which gives its draws these `weights`.

    Reweighting can lose a certificate, but never gain one. Unless the result `has_model`, `prior`
    lacks the model's constraints, so the cuts that were found before are kept.
    """
    old = _under_new_weights(result, weights)
    stale = ("piled_prior", "cut_prior") if has_model else ("piled_prior",)
    kept = [one for one in old.findings if one.denies or one.kind not in stale]
    new = prior_findings(prior, result.hyper(slice(None)), torch.from_numpy(weights))
    found = (*kept, *(one for one in new if one not in kept))
    status, verdict = old.status, old.verdict
    is_cut = old.noisy_fraction > _MOST_NEAR_LIMIT if old.removed_fraction is None else old.is_cut
    if old.passed and is_cut:
        status = "noise_limited"
        verdict = (
            f"These priors put {old.noisy_fraction:.0%} of the posterior near the variance limit "
            f"of {old.max_variance:g}, which would shape it. Run the analysis again with them."
        )
    elif old.passed and (denials := [one.message for one in found if one.denies]):
        status, verdict = "unreliable", " ".join(denials)
    notes = tuple(
        one.message for one in found if one.message in old.notes or one not in old.findings
    )
    return replace(old, status=status, verdict=verdict, findings=found, notes=notes)


def _under_new_weights(result: "ModelPosterior", weights: Array) -> Certificate:
    """The certificate, with what its variance limit does to the draws under other `weights`.

    No draw lies past the limit. What lay there is taken to gain as much weight as the noisiest
    draws that were kept. If no draw was seen there, there may have been as much as one.
    """
    old, variance = result.certificate, result.limited_variance
    noisy = float(weights @ (variance > NOISY_SHARE_OF_LIMIT * old.max_variance))
    if old.removed_fraction is None:
        return replace(old, noisy_fraction=noisy)
    kept = np.flatnonzero(result.weights)
    noisiest = kept[np.argsort(variance[kept])[-_NOISIEST_DRAWS:]]
    gain = weights[noisiest].sum() / result.weights[noisiest].sum()
    removed = old.removed_fraction or (1 / len(variance) if noisy else 0.0)
    odds = gain * removed / max(1 - removed, 1e-9)
    return replace(old, noisy_fraction=noisy, removed_fraction=float(odds / (1 + odds)))
