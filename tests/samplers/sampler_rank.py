"""One rank of a launch: samples, resumes, meets an error, and saves what it saw."""

import math
import os
import sys
from pathlib import Path

import torch
from sampler_targets import TARGETS, assert_identical

from flowpop.errors import InputError
from flowpop.samplers.base import Problem
from flowpop.samplers.multinest import MultiNest
from flowpop.samplers.smc import SMC

name, folder = sys.argv[1], Path(sys.argv[2])
rank = os.environ.get("RANK") or os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
sampler = SMC(particles=501, moves="hmc") if name == "smc" else MultiNest(live_points=100)
known, cpu, batches = TARGETS["walled"], torch.device("cpu"), []


def counted(cube):
    batches.append(len(cube))
    return known.log_likelihood(cube)


def undefined_on_the_second_rank(cube):
    broken = rank == "1" and (name == "smc" or len(cube) == 1)
    return known.log_likelihood(cube) * (math.nan if broken else 1)


problem = Problem(counted, known.dimension, cpu, key="a", state_dir=folder / "state")
draws = sampler.sample(problem)
seen = {"draws": vars(draws), "points": sum(batches), "singles": batches.count(1)}
batches.clear()
assert_identical(sampler.sample(problem), draws)
seen["points_resumed"], seen["singles_resumed"] = sum(batches), batches.count(1)
try:
    sampler.sample(Problem(undefined_on_the_second_rank, known.dimension, cpu))
except InputError as error:
    seen["error"] = f"{type(error).__name__}: {error}"
torch.save(seen, folder / f"{rank}.pt")
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
