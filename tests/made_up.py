"""Results whose draws are chosen rather than inferred, so that their answers are known."""

from dataclasses import replace

import numpy as np

from flowpop import PopulationModel
from flowpop.population.priors import as_hyper
from flowpop.results.curves import rate_curves
from flowpop.results.identity import signature
from flowpop.results.marginals import marginals, trend_bands
from flowpop.results.possible import quoted_rates
from flowpop.results.prior_bands import prior_bands

POWER_LAW = {"delta_m": 0.0, "lam": 0.0, "mpp": 35.0, "sigpp": 4.0}
POWER_LAW |= {"alpha": (2, 4), "beta": (0.5, 3), "mmin": (4, 7), "mmax": (70, 95)}
POWER_LAW |= {"lamb": (1, 4), "rate": (10, 30)}
DEFAULT_SPINS = {"mu_chi": (0.2, 0.35), "sigma_chi": (0.01, 0.03)}
DEFAULT_SPINS |= {"xi_spin": (0.2, 1), "sigma_spin": (0.3, 2)}
CHI_EFF = {"mu_chi_eff": (-0.05, 0.15), "sigma_chi_eff": (0.06, 0.2)}
HEAVY = {"heavy_mmin": 10.0, "heavy_m1_min": (25, 35), "heavy_mmax": (80, 100)}
HEAVY |= {"heavy_fraction": (0.02, 0.2)}


def made_up(result, values, count=8, pictures=False, **models):
    """`result` with another model, whose draws fill the ranges in `values`."""
    model = PopulationModel(**models)
    prior = model.prior(
        {n: {"uniform": list(v)} if isinstance(v, tuple) else v for n, v in values.items()}
    )
    hyper = prior.sample(count)
    draws = {name: hyper[name].numpy() for name in prior.sampled} | quoted_rates(model, hyper)
    changes = {}
    if pictures:
        spins, maps = marginals(model, hyper)
        curves = {"draw": np.arange(count), **rate_curves(model, hyper), **spins}
        shares = dict.fromkeys(model.subpopulations, 1 / len(model.subpopulations))
        changes = {
            "curves": curves,
            "maps": maps,
            "prior_bands": prior_bands(model, prior),
            "trends": trend_bands(model, hyper),
            "events": result.events.assign(**{f"{n}_probability": x for n, x in shares.items()}),
        }
    return replace(
        result,
        draws=draws,
        weights=np.full(count, 1 / count),
        effective_size=count,
        provenance=result.provenance | {"model": model.describe(), "priors": prior.to_spec()},
        signature=signature(model, as_hyper(hyper)),
        probes={},
        diagnostics={n: np.resize(x, (count, *x.shape[1:])) for n, x in result.diagnostics.items()},
        **changes,
    )
