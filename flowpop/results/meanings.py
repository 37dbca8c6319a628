"""What a parameter's name means in its model, so that only like is compared with like."""

import re
from collections.abc import Mapping

from flowpop.population.coordinates import Support
from flowpop.population.expansion.frame import LIMITS
from flowpop.population.registry import BUILT_IN, DEFAULTS
from flowpop.results.posterior import Posterior

# Built-in models mean the same by a name, but for these.
_SENSES = {
    ("gwtc3_default", "mu_chi"): "mean",
    ("gwtc3_default", "sigma_chi"): "variance",
    ("gwtc4_default", "mu_chi"): "peak",
    ("gwtc4_default", "sigma_chi"): "deviation",
    ("fullpop", "mu_chi"): "peak",
    ("fullpop", "sigma_chi"): "deviation",
    **{("fullpop", name): "of FullPop" for name in ("alpha_1", "alpha_2")},
    **{
        (model, name): "skew normal"
        for model in ("skew_normal_chi_eff", "skew_normal_chi_eff_chi_p")
        for name in ("mu_chi_eff", "sigma_chi_eff")
    },
    ("power_law_peak_evolving_beta", "beta"): "at redshift = 0",
}
_UNIVERSAL = (
    "rate",
    "rate_z0p2",
    "rate_bns",
    "rate_nsbh",
    "rate_bbh",
    "copula_kappa",
    "fraction",
    *LIMITS,
)


def parameters_of(role: str, model: str) -> set[str]:
    """The parameters of the built-in `model`, whose name may end in its options. Else none."""
    build = BUILT_IN[role].get(re.split("[( ]", model)[0])
    return set(build().priors(Support())) if build else set()


def meaning(posterior: Posterior, name: str) -> str:
    """Words that set this parameter apart from others of its name. Usually none are needed."""
    description = posterior.model_description
    trends, further = description.get("trends", {}), description.get("subpopulations", {})
    stem = name.removesuffix("_slope") if name.removesuffix("_slope") in trends else name
    owner = max((n for n in ("main", *further) if stem.startswith(f"{n}_")), key=len, default="")
    own, table = stem.removeprefix(f"{owner}_"), further.get(owner, description)
    models = {role: str(table[role]) for role in DEFAULTS if role in table}
    known = {model: parameters_of(role, model) for role, model in models.items()}
    if built_in := [model for model, names in known.items() if own in names]:
        # A spline's coefficients belong to its knots, which its name gives.
        words = [
            _SENSES.get((built_in[0].split("(")[0], own), built_in[0] if "_f_" in f"_{own}" else "")
        ]
    else:
        # Nothing says that a user's function means by a name what another model does.
        words = [
            m for role, m in models.items() if m not in BUILT_IN[role] and own not in _UNIVERSAL
        ]
    shaped = (trends.get(n, {}) for n in (name, re.sub(r"_(above|step|node\d+)$", "", name)))
    if other := next((one for one in shaped if "shape" in one), None):
        nodes = " at " + ", ".join(f"{x:.3g}" for x in other["nodes"]) if "nodes" in other else ""
        words = [f"of a {other['shape']} in {other['with']}{nodes}"]
    elif trend := trends.get(stem):
        axis = trend["with"]
        slope = f"{'of the log, ' * bool(trend['log'])}in {axis}"
        words.append(f"at {axis} = {trend['pivot']:g}" if stem == name else slope)
    elif f"{name}_slope" in posterior.draws:
        words.append("with an unknown trend")
    return ", ".join(filter(None, words))


def row_names(posteriors: Mapping[str, Posterior]) -> dict[str, dict[str, str]]:
    """For each posterior and parameter, its name, with its meaning wherever another's differs."""
    meanings = {label: {n: meaning(one, n) for n in one.draws} for label, one in posteriors.items()}

    def row(name: str, words: str) -> str:
        agreed = all(other.get(name, words) == words for other in meanings.values())
        return name if agreed or not words else f"{name} ({words})"

    return {
        label: {n: row(n, words) for n, words in own.items()} for label, own in meanings.items()
    }
