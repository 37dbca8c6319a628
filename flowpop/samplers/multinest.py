"""Nested sampling by the MultiNest library, one point at a time.

MultiNest writes no files here: results come through its callback, and a killed run resumes by
replaying a journal of likelihood calls. Its own resume would not restore its random numbers.
"""

import logging
import math
import signal
from contextlib import closing
from types import ModuleType
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from flowpop.errors import InputError
from flowpop.files import fingerprint
from flowpop.samplers import multinest_library
from flowpop.samplers.base import Draws, Problem
from flowpop.samplers.estimates import bridge, distinct
from flowpop.samplers.journal import Journal
from flowpop.samplers.moves import Moves
from flowpop.samplers.multinest_callbacks import Callbacks
from flowpop.samplers.particles import Particles
from flowpop.samplers.probit import LOG_ZERO, ProbitLikelihood, to_probit
from flowpop.samplers.randomness import generator_for, resample, shuffled
from flowpop.samplers.trail import WAYPOINT_SIZE, lay_trail
from flowpop.sections import Section
from flowpop.weights import kish_size

logger = logging.getLogger(__name__)

# The most posterior points that are returned.
_DRAWS = 3000
# The Metropolis steps whose proposals give the evidence.
_BRIDGE_STEPS = 8
# The stages between prior and posterior that the trail covers.
_WAYPOINTS = 5
_SEEDS = 30_000  # The range of MultiNest's generator.


class MultiNest(Section):
    """Nested sampling by MultiNest, for comparison with published work.

    Attributes:
        live_points: The number of live points, at least five for each parameter.
        tolerance: The run stops when the live points could add no more than this to ln Z.
        efficiency: A lower value gives wider, safer ellipsoids, and more calls.
        max_calls: A run that reaches this stops, with `Draws.trouble`.
    """

    live_points: int = Field(default=2048, ge=50, le=100_000)
    tolerance: float = Field(default=0.25, gt=0, le=10)
    efficiency: float = Field(default=0.3, gt=0, le=1)
    max_calls: int = Field(default=20_000_000, ge=1)

    def require(self) -> None:
        """Raise an `InputError` that says what to install, if MultiNest cannot run."""
        multinest_library.load()

    def sample(self, problem: Problem) -> Draws:
        """Draw from the posterior of `problem`, and estimate its evidence."""
        library = multinest_library.load()
        if self.live_points < 5 * problem.dimension:
            raise InputError(
                f"live_points = {self.live_points} is too few for {problem.dimension} parameters. "
                f"Use at least {5 * problem.dimension}."
            )
        generator = generator_for(problem.seed, "multinest", problem.device)
        likelihood = ProbitLikelihood(problem)

        # MultiNest redraws points where L = 0, so to it the rest is the whole prior.
        _, alive, tried = likelihood.draw_prior(2 * self.live_points, generator)
        support = len(alive) / tried
        run = self._run(library, problem, support)
        if not len(run.table):
            raise InputError(
                f"MultiNest had no result yet after max_calls = {self.max_calls:,}. Raise that."
            )

        table = torch.from_numpy(run.table).to(problem.device)
        cube, log_likelihood, weight = table[:, :-2], table[:, -2], table[:, -1]
        worth = kish_size(weight)
        chosen = resample(weight.log(), min(_DRAWS, math.ceil(worth)), generator)
        chosen = shuffled(chosen, generator)
        probit = to_probit(cube)
        log_evidence, error = _evidence(
            likelihood,
            Particles.of(probit, log_likelihood),
            weight,
            max(len(chosen) // 4, 16),
            generator,
        )
        nested = run.log_evidence + math.log(support)
        logger.info(
            "ln Z is %.2f by bridge sampling. MultiNest's own is %.2f.", log_evidence, nested
        )
        waypoints = _waypoints(probit, log_likelihood, log_likelihood[chosen].median())
        trail, density = lay_trail(waypoints, probit[chosen], generator)
        problem.progress("Sampling", 1.0)
        return Draws(
            points=cube[chosen],
            log_likelihood=log_likelihood[chosen],
            log_evidence=log_evidence,
            log_evidence_error=error,
            effective_size=min(worth, distinct(cube[chosen])),
            calls=run.calls + likelihood.calls,
            trail=trail,
            trail_log_density=density,
            trouble=f"MultiNest stopped at max_calls = {self.max_calls:,}."
            if run.stopped
            else None,
        )

    def _run(self, library: ModuleType, problem: Problem, support: float) -> Callbacks:
        settings = self.model_dump(exclude={"max_calls"})
        job = problem.key, problem.seed, problem.dimension, settings
        world = multinest_library.ranks_sharing(fingerprint(*job))
        rank, ranks = (world.rank, world.size) if world else (0, 1)
        key = fingerprint(*job, ranks)
        path = problem.state_dir and problem.state_dir / f"multinest.{rank}.journal"
        on_interrupt = signal.getsignal(signal.SIGINT)
        with closing(Journal(path, key)) as journal, torch.no_grad():
            shares = (math.ceil(total / ranks) for total in (self.live_points, self.max_calls))
            run = Callbacks(problem, journal, *shares)
            with multinest_library.in_use(library):
                library.run(
                    run.log_likelihood,
                    None,
                    problem.dimension,
                    importance_nested_sampling=False,
                    # Modes are still sampled. Listing them stops the process past a fixed number.
                    multimodal=False,
                    n_live_points=self.live_points,
                    evidence_tolerance=self.tolerance,
                    # Its volumes are fractions of the support, but its ellipsoids lie in the cube.
                    sampling_efficiency=self.efficiency / support,
                    seed=int(fingerprint(problem.seed), 16) % _SEEDS,
                    resume=False,
                    write_output=False,
                    log_zero=LOG_ZERO,
                    dump_callback=run.dump,
                    use_MPI=world is not None,
                )
        if signal.getsignal(signal.SIGINT) != on_interrupt:
            signal.signal(signal.SIGINT, on_interrupt)
        if world:
            _share(run, world)
        if run.failure:
            raise run.failure
        return run


def _evidence(
    likelihood: ProbitLikelihood,
    dead: Particles,
    weight: Tensor,
    chains: int,
    generator: torch.Generator,
) -> tuple[float, float]:
    """ln Z and its error, by bridge sampling from the posterior that MultiNest found.

    Its own is too high wherever ellipsoids clip the contours: by a nat on the O3 posterior.
    There are `chains` in each of two groups.
    """
    halves = torch.arange(len(weight) // 2 * 2, device=weight.device).view(-1, 2).T
    rows = halves.gather(1, resample(weight.log()[halves], chains, generator))
    particles = Particles.of(dead.points[rows], dead.log_likelihood[rows])
    others, worth = particles.points.flip(0), distinct(particles.points) / 2
    moves, weights = Moves.fitted(likelihood, 1.0, others, worth, generator), []
    for _ in range(_BRIDGE_STEPS):
        step = moves.independent(particles)
        particles = step.particles
        weights.append(torch.stack([step.current, step.proposed]).flatten(1))
    likelihood.check()
    # The first steps part the copies that resampling made.
    return bridge(*torch.stack(weights[_BRIDGE_STEPS // 2 :]).unbind(1))


def _share(run: Callbacks, world: Any) -> None:
    """Give every rank the first one's table, all ranks' calls, and news of a failure."""
    totals = np.empty(4)
    own = [run.calls, run.stopped, bool(run.failure), isinstance(run.failure, InputError)]
    world.Allreduce(np.array(own, dtype=np.float64), totals)
    run.calls, run.stopped = int(totals[0]), bool(totals[1])
    if totals[2] and not run.failure:
        kind = InputError if totals[3] else RuntimeError
        run.failure = kind("MultiNest failed on another rank. See that rank's message.")
    header = np.array([len(run.table), run.log_evidence])
    world.Bcast(header)
    run.log_evidence = float(header[1])
    if world.rank:
        run.table = np.empty((int(header[0]), run.table.shape[1]))
    world.Bcast(run.table)


def _waypoints(points: Tensor, log_likelihood: Tensor, typical: Tensor) -> Tensor:
    """Consecutive shells of dead points, from the prior to a `typical` posterior ln L."""
    order = log_likelihood.argsort(stable=True)[: int((log_likelihood <= typical).sum())]
    count = min(len(order) // _WAYPOINTS, WAYPOINT_SIZE) * _WAYPOINTS
    spread = torch.arange(count, device=points.device) * len(order) // count
    return points[order[spread]].unflatten(0, (_WAYPOINTS, -1))
