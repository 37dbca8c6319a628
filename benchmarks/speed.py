"""The time of one likelihood point on O3 data, against gwpopulation in the same process."""

import itertools
import math
from functools import partial

import numpy as np
import torch
from common import Figure, certified, posterior
from peers import gwpopulation_likelihood


@torch.no_grad()
def _error(name, analysis, hyper, most=math.inf):
    part = {name: values[:1000] for name, values in hyper.items()}
    fast, exact = (analysis.likelihood(exact).terms(part) for exact in (False, True))
    errors = fast.log_likelihood - exact.log_likelihood
    yield Figure(f"{name}: error, nat", errors[errors.isfinite()].std().item(), most=most)
    if ruled_out := int(errors.isinf().sum()):
        yield Figure(f"{name}: of 1,000 draws, those with an exact likelihood of zero", ruled_out)


def _against_peer(bench, name, measure, least=-math.inf, peer=None, hyper=None):
    """`measure` gives seconds a point. It takes turns with the peer: machines drift in speed."""
    own, peers = np.transpose([(measure(), bench.peer_seconds(peer, hyper)) for _ in range(3)])
    yield Figure(f"{name}: µs a point", 1e6 * np.median(own))
    yield Figure(f"{name}: times gwpopulation", np.median(peers / own), least)


def speed(bench):
    hyper = bench.o3_posterior
    if bench.device.type == "cuda":
        hyper = {name: values.repeat(64) for name, values in hyper.items()}
    yield Figure("gwpopulation, JAX, jitted: µs a point", 1e6 * bench.peer_seconds())
    for selection, least, most, count in (
        ("grid", 1000, 0.03, None),
        ("neural_vt", 1000, math.inf, None),
        ("separable", -math.inf, 0.05, 1024),
        ("exact", 8, None, 512),
    ):
        analysis = bench.analysis(inference={"selection": selection})
        measure = partial(bench.per_point, analysis.likelihood(), hyper, count)
        yield from _against_peer(bench, selection, measure, least)
        if most:
            yield from _error(selection, analysis, hyper, most)
        if selection == "grid":
            yield from _kernel(bench, analysis.likelihood().integrals, measure())
    numpy_peer = gwpopulation_likelihood(bench.analysis(), "numpy")
    yield Figure("gwpopulation, NumPy: µs a point", 1e6 * bench.peer_seconds(numpy_peer))


def _kernel(bench, grid, seconds):
    matrix = torch.rand(2048, 2048, device=bench.device)
    peak = 2 * 2048**3 / bench.seconds(lambda: matrix @ matrix)
    useful = 2 * (grid.sums.multiply_adds + grid.squares.multiply_adds) / seconds
    yield Figure("Matrix multiplication, float32: GFLOP/s", peak / 1e9)
    yield Figure("grid: share of that rate", useful / peak)


@torch.no_grad()
def single(bench):
    problem = bench.analysis().problem()
    fused = problem.single()
    cube = bench.analysis().study.prior.sample_cube(64).to(bench.device)
    points = itertools.cycle([point[None].clone() for point in cube])
    measure = partial(bench.seconds, lambda: fused(next(points)).item())
    yield from _against_peer(bench, "One point at a time", measure, 50)


def models(bench):
    broken = bench.analysis(model={"mass": "broken_power_law_two_peaks"})
    hyper = posterior(broken)
    name = "Broken Power Law + 2 Peaks"
    yield from _against_peer(bench, name, partial(bench.per_point, broken.likelihood(), hyper), 300)
    yield from _error(name, broken, hyper)
    run = bench.command("run", bench.configuration("o3", model={"mass": broken.mass}))
    yield certified(name, run.result)
    yield Figure(f"{name}: whole run, s", run.seconds)

    mass, inference = "power_law_peak_evolving_beta", {"selection": "separable"}
    evolving = bench.analysis(model={"mass": mass}, inference=inference)
    hyper, name = posterior(evolving, 512), "Evolving β, separable"
    yield from _against_peer(bench, name, partial(bench.per_point, evolving.likelihood(), hyper))
    yield from _error(name, evolving, hyper, 0.05)

    for selection in ("separable", "auto"):
        inference = {"max_variance": 4.0, "selection": selection}
        spinning = bench.analysis(model={"spin": "gwtc3_default"}, inference=inference)
        hyper, name = posterior(spinning, 1024), f"Default spins, {spinning.path.selection}"
        measure = partial(bench.per_point, spinning.likelihood(), hyper)
        peer = gwpopulation_likelihood(spinning)
        yield from _against_peer(bench, name, measure, 40, peer, hyper)
        yield from _error(name, spinning, hyper, 0.05 if selection == "separable" else math.inf)
