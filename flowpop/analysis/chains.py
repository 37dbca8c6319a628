"""What a result reports of the no-U-turn sampler's chains."""

import torch
from torch import Tensor

from flowpop.population.priors import as_hyper
from flowpop.posterior import Posterior
from flowpop.results.binned import BinnedRates, binned_parts
from flowpop.samplers.base import Draws
from flowpop.samplers.diagnostics import r_hat_and_effective_size
from flowpop.samplers.nuts import HIGHEST_R_HAT, ChainDraws
from flowpop.validation.certificate import Finding


@torch.no_grad()
def reported_quantities(posterior: Posterior, points: Tensor) -> Tensor:
    """The quantities that a result shows: the parameters, but for bins the marginal rates.

    Args:
        posterior: What is sampled.
        points: Points of its unit cube, (batch, dimension).

    Returns:
        Their values on the CPU, (batch, quantities).
    """
    model, hyper = posterior.likelihood.model, as_hyper(posterior.hyper(points))
    columns = {name: hyper[name][:, None] for name in posterior.prior.sampled}
    columns |= {name: hyper[name] for name in posterior.prior.arrays}
    for name, part in binned_parts(model).items():
        rates = BinnedRates(model, part, hyper)
        marginals = (rates.over(axes) for axes in rates.views() if len(axes) == 1)
        columns[name] = torch.cat([torch.from_numpy(own) for own in marginals], dim=1)
    return torch.cat(list(columns.values()), dim=1)


def chain_findings(posterior: Posterior, draws: Draws) -> list[Finding]:
    """A finding with R-hat, the effective size and the divergences, if `draws` come from NUTS.

    R-hat is the largest, and the effective size the smallest, over the `reported_quantities`.
    """
    if not isinstance(draws, ChainDraws):
        return []
    length, count, _ = draws.chains.shape
    r_hats, sizes = r_hat_and_effective_size(draws.reported)
    r_hat, size = float(r_hats.max()), float(sizes.min())
    what = " and the marginal rates" * bool(binned_parts(posterior.likelihood.model))
    message = (
        f"{count} chains made {length:,} draws each, with {draws.divergences:,} divergences. Over "
        f"the parameters{what}, R-hat is at most {r_hat:.3f}, and the effective sample size "
        f"before reweighting is at least {size:,.0f}."
    )
    denies = r_hat > HIGHEST_R_HAT
    message += " Raise warmup and max_draws under [inference.nuts]." * denies
    values = {"r_hat": r_hat, "effective_size": size, "divergences": draws.divergences}
    return [Finding("chains", values, message, denies)]
