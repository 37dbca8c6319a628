"""Replacing the priors of a finished analysis by ones that lie inside them."""

from collections.abc import Mapping
from typing import Any

from flowpop.cosmology import Array
from flowpop.errors import InputError, suggestion
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Fixed, Hyper, JointPrior, parse_prior

# Whether a new prior lies inside the old one is tested with this many draws of it.
_TRIAL_DRAWS = 2**13
# A normal prior has no sharp ends, so this share of a new prior may lie outside the old.
_MOST_OUTSIDE = 2e-3


def log_prior_ratio(
    specs: Mapping[str, Any],
    changes: Mapping[str, Any],
    hyper: Hyper,
    model: PopulationModel | None,
) -> tuple[Array, dict[str, Any]]:
    """ln(new prior / old prior) at each draw, and all the new priors as a result stores them.

    Args:
        specs: The old priors.
        changes: The new priors of some parameters.
        hyper: The posterior draws.
        model: The population, whose constraints cut the priors. Without it, the ratio is right
            only up to a constant.
    """
    arrays = {name: spec for name, spec in specs.items() if hyper[name].ndim > 1}
    for name in changes.keys() & arrays.keys():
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
    return ratio.nan_to_num(-1e300, posinf=-1e300).numpy(), after.to_spec() | arrays
