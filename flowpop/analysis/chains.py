"""What a result reports of the no-U-turn sampler's chains."""

import torch
from torch import Tensor

from flowpop.population.priors import as_hyper
from flowpop.posterior import Posterior
from flowpop.results.binned import BinnedRates, binned_parts
from flowpop.samplers.base import Draws
from flowpop.samplers.diagnostics import r_hat_and_effective_size
from flowpop.samplers.nuts import ChainDraws
from flowpop.validation.certificate import Finding

# Above this the chains plainly disagree. The sampler holds its own coordinates to the same.
_DENYING_R_HAT = 1.05
_DRAWS_AT_ONCE = 512


@torch.no_grad()
def chain_findings(posterior: Posterior, draws: Draws) -> list[Finding]:
    """R-hat, effective sizes and divergences, if `draws` are those of Markov chains.

    They are measured on what a result shows: the parameters, but of bins the marginal rates.
    """
    if not isinstance(draws, ChainDraws):
        return []
    length, count, _ = draws.chains.shape
    parts = [_shown(posterior, own) for own in draws.chains.flatten(0, 1).split(_DRAWS_AT_ONCE)]
    r_hats, sizes = r_hat_and_effective_size(torch.cat(parts).unflatten(0, (length, count)))
    r_hat, size = float(r_hats.max()), float(sizes.min())
    what = " and the marginal rates" * bool(binned_parts(posterior.likelihood.model))
    message = (
        f"{count} chains made {length:,} draws each, with {draws.divergences:,} divergences. Over "
        f"the parameters{what}, R-hat is at most {r_hat:.3f}, and the effective sample size "
        f"before reweighting is at least {size:,.0f}."
    )
    denies = r_hat > _DENYING_R_HAT
    message += " Raise warmup and draws under [inference.nuts]." * denies
    values = {"r_hat": r_hat, "effective_size": size, "divergences": draws.divergences}
    return [Finding("chains", values, message, denies)]


def _shown(posterior: Posterior, points: Tensor) -> Tensor:
    """The quantities that a result shows, at these points of the cube, as (points, quantities)."""
    model, hyper = posterior.likelihood.model, as_hyper(posterior.hyper(points))
    columns = {name: hyper[name][:, None] for name in posterior.prior.sampled}
    columns |= {name: hyper[name] for name in posterior.prior.arrays}
    for name, part in binned_parts(model).items():
        rates = BinnedRates(model, part, hyper)
        marginals = (rates.over(axes) for axes in rates.views() if len(axes) == 1)
        columns[name] = torch.cat([torch.from_numpy(own) for own in marginals], dim=1)
    return torch.cat(list(columns.values()), dim=1)
