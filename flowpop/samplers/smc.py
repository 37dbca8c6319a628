"""Tempered sequential Monte Carlo, batched, on any device.

The particles live on two islands, and each island's proposals are fitted to the other's points:
a proposal fitted to the particles that it moves would bias them.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from flowpop.samplers import estimates
from flowpop.samplers.base import Draws, Problem
from flowpop.samplers.mixture import fit, fit_one
from flowpop.samplers.moves import LEAPFROGS, Moves, Particles, Step
from flowpop.samplers.randomness import generator_for, resample, uniform
from flowpop.samplers.target import Target, evaluate, to_cube
from flowpop.samplers.trail import WAYPOINT_SIZE, lay_trail
from flowpop.sections import Section

KEPT = 0.4
MEMORY = 4000
WARM = 0.5
COLD = 0.08


class SMC(Section):
    particles: int = Field(3000, ge=100, le=1_000_000)
    moves: Literal["auto", "pcn", "hmc"] = "auto"

    def sample(self, problem: Problem) -> Draws:
        target = Target(
            partial(evaluate, problem.log_likelihood), problem.dimension, problem.device
        )
        g = generator_for(problem.seed, 0, problem.device)
        full = math.ceil(self.particles / 2)
        n = min(full, max(250, full // 3))
        x, l, tried = target.draw_prior(2 * n, g)
        log_z = math.log(len(x) / tried)
        index = torch.arange(2 * max(n, len(x) // 2), device=x.device).view(-1, 2).T % len(x)
        p = memory = Particles(x[index], l[index])
        beta, angle, way = 0.0, 1.0, []
        kind = "hmc" if self.moves == "hmc" else "pcn"
        cur, pro = [], []
        final = False
        while not final:
            final = beta == 1
            new = 1.0 if final else estimates.next_beta(p.log_likelihood, beta, KEPT)
            lw = (new - beta) * p.log_likelihood
            log_z += float(lw.flatten().logsumexp(0)) - math.log(lw.numel())
            p = start = p.take(resample(lw, full if final else n, g))
            size = memory.log_likelihood.shape[1]
            memory = memory.take(resample((new - beta) * memory.log_likelihood, size, g))
            beta = new
            for block in range(100):
                size = estimates.distinct(memory.points) / 2
                other = memory.points.flip(0)
                moves = Moves(target, beta, fit(other, size, g), fit_one(other, size), g)
                seen = [memory] if block or final else []
                for name in ("independent", kind, "independent"):
                    if name == "independent":
                        step = moves.independent(p)
                        if final:
                            cur.append(step.current.flatten())
                            pro.append(step.proposed.flatten())
                    else:
                        step = getattr(moves, name)(p, angle)
                        rate = float(step.accepted.double().mean())
                        angle = min(
                            1.3, angle * math.exp(2 * (rate - (0.6 if name == "hmc" else 0.35)))
                        )
                    p = step.particles
                    seen.append(p)
                target.check()
                memory = Particles(*(torch.cat(c, 1)[:, -MEMORY:] for c in zip(*seen)))
                rho = float(estimates.correlations(start, p).max())
                if rho < (COLD if final else WARM) and (block >= 3 or not final):
                    break
            way.append(p.points.flatten(0, 1)[:: max(1, 2 * n // WAYPOINT_SIZE)][:WAYPOINT_SIZE])
            problem.progress("Sampling", 1.0 if final else 0.5 * beta**0.25)
        half = len(cur) // 3
        log_evidence, error = estimates.bridge(torch.stack(cur[half:]), torch.stack(pro[half:]))
        order = uniform(x, g, 2 * full).argsort()[: self.particles]
        points = p.points.flatten(0, 1)[order]
        trail = lay_trail(target, torch.stack(way[:-1]), points, log_evidence, g)
        size = 1 / ((1 - rho**2) / estimates.distinct(points) + rho**2 / (n / 2))
        return Draws(
            to_cube(points),
            p.log_likelihood.flatten()[order],
            log_evidence,
            error,
            size,
            rho < COLD,
            target.calls,
            *trail,
        )
