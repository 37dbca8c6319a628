"""Saying before a run that it will be slow: about how long it will take, and what would cure it."""

import logging
import time

import torch

from flowpop.analysis.config import Inference
from flowpop.integrals.tabulated import Tabulated
from flowpop.population.domain import Domain
from flowpop.progress import duration
from flowpop.sums.base import Sums

logger = logging.getLogger(__name__)

_SLOW_SECONDS = 60
# A whole run costs about as much as this many points of its first sums, times the square of the
# number of parameters. NUTS takes about this many gradients for each warm-up step and draw.
_POINTS_FOR_SMC, _GRADIENTS_FOR_NUTS = 1000, 30
_TIMED_POINTS = 256


def warn_if_slow(sums: Sums, settings: Inference) -> None:
    """Time the first `sums` of a run, and log a warning if the run would take over a minute."""
    dimension = sums.study.prior.dimension
    if settings.sampler == "nuts":
        points, nuts = settings.nuts.chains, settings.nuts
        calls = _GRADIENTS_FOR_NUTS * (nuts.warmup + nuts.draws)
    else:
        points, calls = _TIMED_POINTS, _POINTS_FOR_SMC * dimension**2 // _TIMED_POINTS
    if (seconds := calls * _seconds(sums, points, settings.sampler == "nuts")) > _SLOW_SECONDS:
        logger.warning("This run will take roughly %s. %s", duration(seconds), _cure(sums))


def _seconds(sums: Sums, points: int, gradient: bool) -> float:
    """The time of one call, after one that is not counted since it loads compiled code."""
    cube = sums.study.prior.sample_cube(points).to(sums.study.device)
    for some in (cube[:16], cube):
        start = time.perf_counter()
        with torch.set_grad_enabled(gradient):
            total = sums.posterior(some.clone().requires_grad_(gradient)).sum()
            if total.requires_grad:
                total.backward()
        total.item()  # A GPU has finished only once its result is read.
    return time.perf_counter() - start


def _cure(sums: Sums) -> str:
    model, events = sums.study.model, sums.fast.events
    if sums.selection == "exact":
        return 'Every sum is exact. The default, selection = "auto", is far quicker.'
    if sums.study.is_moved_by_nuts:
        return (
            "Bins take thousands of gradients. They are quickest with no parametric model of the "
            "masses or spins beside them, so bin those too, or lower draws under [inference.nuts]."
        )
    factors = model.factors(sums.study.prior.sample(1), Domain(model.support))
    for group in events.tables.layout.grouped(factors) if isinstance(events, Tabulated) else ():
        if len(group.axes) > 2 and not (group.fixed or model.channels):
            return (
                f"One factor depends on {', '.join(group.axes)} at once, so it is computed at "
                "every sample. Write it in torch as a sum of products, each of whose factors has "
                "one or two coordinates."
            )
    for part in (part for part in model.parts if part.component.is_adaptive):
        return (
            f"{part} is normalised numerically at every point. A flowpop.Component with a formula "
            "for its integral is quicker."
        )
    count = sums.study.prior.dimension
    return f"The time grows as the square of the {count} parameters. Fix some under [priors]."
