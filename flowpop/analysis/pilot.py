"""The pilot run: a quick run on few samples, which shows where the fast sums must be accurate."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowpop.analysis.exact import as_sum
from flowpop.analysis.inputs import Inputs
from flowpop.files import fingerprint
from flowpop.integrals.fitting import TableFitter
from flowpop.integrals.integrand import Integrand
from flowpop.integrals.reduction import thinned
from flowpop.integrals.tabulated import Tabulated
from flowpop.population.priors import Hyper, select
from flowpop.posterior import Posterior
from flowpop.progress import Progress, Stage
from flowpop.samplers.base import NoSupport, Problem
from flowpop.samplers.smc import SMC

PILOT_SAMPLER = SMC(particles=500, pilot=True)
"""The sampler of a pilot run."""

# A pilot run with a lower effective sample size may have missed part of the posterior.
_LEAST_EFFECTIVE_SIZE = 80
# The rows that are kept for each event: of its samples, and of the injections.
_SAMPLES, _INJECTIONS = 128, 96
# Small catalogues keep as many injections as one of this many events would.
_LEAST_EVENTS = 40
# The error in ln L that each table may make, in nats, and the least nodes along a mass.
_TABLE_ERROR, _TABLE_NODES = 0.3, 257
# The variance of a thinned sum is rough, so the variance limit is this much looser.
_SLACK = 1.3
_GUIDE_POINTS = 1024
# A corrective guide picks draws in proportion to their errors, up to this many nats. It then moves
# each by up to this share of the distance between two others.
_MOST_ERROR, _NEARBY = 4.0, 0.2


class Located(NamedTuple):
    """Rough posterior draws on the unit cube, and whether their chains mixed well."""

    points: Tensor
    mixed: bool


class Pilot:
    """A rough posterior of an analysis, from thinned sums and coarse tables.

    Args:
        inputs: The analysis.
        detected: The sum that gives VT, if it is not the one over the injections.

    Attributes:
        probes: The thinned events and the thinned VT, as `TableFitter` takes them.
        posterior: The rough posterior.
    """

    def __init__(self, inputs: Inputs, detected: Integrand | None = None) -> None:
        exact = inputs.exact
        self._inputs, self._key = inputs, fingerprint(inputs.key, detected is None)
        if detected is None:
            detected = as_sum(exact.selection).integrand
        p_astro = exact.p_astro.cpu().numpy()
        events = thinned(as_sum(exact.events).integrand, _SAMPLES)
        found = thinned(detected, _INJECTIONS * max(len(p_astro), _LEAST_EVENTS))
        self.probes = [(events, p_astro), (found, np.array([-max(p_astro.sum(), 1)]))]
        fitter = TableFitter(self.probes, inputs.prior.sample(24), exact.device)
        tables = fitter.tables(_TABLE_ERROR, _TABLE_NODES, len(events) + len(found))
        rough = replace(exact, events=Tabulated(events, tables), selection=Tabulated(found, tables))
        self.posterior = Posterior(rough, _SLACK)

    def run(self, state_dir: Path | None) -> Located:
        """Sample it. If the thinned sums allow no population at all, the draws are the prior's."""
        inputs, prior = self._inputs, self._inputs.prior
        device, seed = inputs.exact.device, inputs.settings.seed + 1
        if prior.sampled:
            progress = renamed(inputs.progress, "Locating the posterior")
            problem = Problem(
                self.posterior, prior.dimension, device, seed, self._key, state_dir, progress
            )
            # Thinning may have dropped the only samples that the population reaches.
            with suppress(NoSupport):
                draws = PILOT_SAMPLER.sample(problem)
                return Located(draws.points, draws.effective_size >= _LEAST_EFFECTIVE_SIZE)
        return Located(prior.sample_cube(PILOT_SAMPLER.particles).to(device), False)

    @torch.no_grad()
    def guide(self, points: Tensor) -> Hyper:
        """Hyper-parameters that cover these posterior draws, for fitting the fast sums at.

        They are in random order. A third more are tried, and the least likely are dropped.
        """
        tried = self.posterior.evaluate(around(points, 4 * _GUIDE_POINTS // 3))
        # `evaluate` replaces a point that breaks a constraint, so even the worst one is valid.
        order = tried.log_density.nan_to_num(-1e300).argsort(descending=True, stable=True)
        return select(tried.hyper, order[:_GUIDE_POINTS].sort().values)

    @torch.no_grad()
    def corrective_guide(self, draws: Tensor, errors: Tensor) -> Hyper:
        """`guide`, and as many points again where earlier fast sums were worst, in random order.

        The largest errors come from narrow features, which only a few draws have. A fit that saw
        them as rarely as the posterior does would keep too few samples for them.

        Args:
            draws: Posterior draws on the unit cube, (draws, dimension).
            errors: The earlier error in ln L at each, (draws,).
        """
        generator = torch.Generator().manual_seed(0)
        errors = errors.cpu()
        chance = (errors - errors.median()).abs().clamp(1e-9, _MOST_ERROR)
        picked = torch.multinomial(chance, _GUIDE_POINTS, replacement=True, generator=generator)
        worst = self.posterior.hyper(_moved(draws, picked, _NEARBY, generator))
        usual = self.guide(draws)
        order = torch.randperm(2 * _GUIDE_POINTS, generator=generator).to(draws.device)
        return select({name: torch.cat([worst[name], usual[name]]) for name in usual}, order)


def renamed(progress: Progress, name: str) -> Progress:
    """`progress`, with every stage reported under this `name`."""
    return lambda stage, fraction: progress(Stage(name, getattr(stage, "detail", "")), fraction)


def around(points: Tensor, count: int, seed: int = 0) -> Tensor:
    """`count` points of the cube that cover `points` and reach well into their tails.

    Each is one of `points`, moved part of the way along the difference of two others.
    """
    generator = torch.Generator().manual_seed(seed)
    return _moved(points, torch.randint(len(points), (count,), generator=generator), 1.0, generator)


def _moved(points: Tensor, rows: Tensor, reach: float, generator: torch.Generator) -> Tensor:
    normal = torch.special.ndtri(points.cpu().clamp(1e-6, 1 - 1e-6))
    first, second = normal[torch.randint(len(normal), (2, len(rows)), generator=generator)]
    shares = reach * torch.rand(len(rows), 1, generator=generator, dtype=normal.dtype)
    return torch.special.ndtr(normal[rows] + shares * (first - second)).to(points.device)
