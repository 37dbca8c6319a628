"""The samplers on real data: calls, CPU time, scatter between seeds, and errors of quantiles.

    FLOWPOP_DATA=... python benchmarks/sampling.py
    FLOWPOP_DATA=... python benchmarks/sampling.py --cases gwtc4 --seeds 3
    FLOWPOP_DATA=... python benchmarks/sampling.py --cases o3 --sampler multinest --seeds 1

Quantiles are compared with the reference result where there is one, and else with an independent
run of four times the particles. Exits with 1 if a run has trouble or under 2,000 effective samples,
if a quantile is off by over 8% of its 90% width, or if the narrow bump gets the wrong share.
"""

import argparse
import json
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import flowpop
from flowpop.samplers.base import Draws, Problem
from flowpop.samplers.multinest import MultiNest
from flowpop.samplers.smc import SMC


def bump(
    mass_1_source,
    centre={"uniform": [6, 2000]},  # noqa: B006
    height={"log_uniform": [1e-6, 1e6]},  # noqa: B006
):
    """A narrow bump that the data favour, under a prior that nearly always puts it elsewhere."""
    peak = torch.exp(-0.5 * (torch.log(mass_1_source / centre) / 0.08) ** 2)
    return (mass_1_source / 20) ** -3 * (1 + height * peak)


# The posterior's share at centres below 60 M☉, by a brute-force grid.
BUMP_SHARE = 0.61
SAMPLERS = {"smc": SMC(), "hmc": SMC(moves="hmc"), "multinest": MultiNest()}
CASES = {
    "o3": ("o3", {}),
    "spins": ("gwtc3", {"spin": "gwtc3_default"}),
    "gwtc4": ("gwtc3", {"mass": "broken_power_law_two_peaks", "spin": "gwtc4_default"}),
    "spline": ("o3", {"mass": "spline"}),
    "bump": ("o3", {"mass": bump, "priors": {"beta": 1.1, "mmin": 5, "delta_m": 4.5, "lamb": 3}}),
}


def timed(sampler: SMC | MultiNest, problem: Problem) -> tuple[Draws, float, float]:
    """The draws, all CPU seconds, and those spent in batched likelihood values."""
    inside = 0.0

    def log_likelihood(points):
        nonlocal inside
        start = time.process_time()
        values = problem.log_likelihood(points)
        inside += time.process_time() - start
        return values

    start = time.process_time()
    draws = sampler.sample(replace(problem, log_likelihood=log_likelihood))
    return draws, time.process_time() - start, inside


def quantiles(problem: Problem, draws: Draws) -> dict[str, np.ndarray]:
    """The 5, 50 and 95% points of each parameter that varies."""
    hyper = problem.log_likelihood.hyper(draws.points)
    return {
        name: np.quantile(values.cpu(), [0.05, 0.5, 0.95])
        for name, values in hyper.items()
        if values.min() < values.max()
    }


def check_quantiles(problem: Problem, runs: list[Draws], expected: dict) -> bool:
    """Print the worst error of any run, as a share of the `expected` 90% width."""
    worst, name = max(
        (abs(found - expected[name]).max() / (expected[name][2] - expected[name][0]), name)
        for run in runs
        for name, found in quantiles(problem, run).items()
        if name in expected
    )
    print(f"  worst quantile  {worst:.1%} of its width ({name})")
    return worst <= 0.08


def check_bump(problem: Problem, runs: list[Draws]) -> bool:
    """Print each run's share of centres below 60 M☉."""
    centres = (problem.log_likelihood.hyper(run.points)["centre"] for run in runs)
    shares = np.array([(centre < 60).double().mean().item() for centre in centres])
    print(f"  centre < 60     {shares.min():.1%} to {shares.max():.1%}, for {BUMP_SHARE:.0%}")
    return abs(shares - BUMP_SHARE).max() < 0.04


def report(case: str, folder: Path, options: argparse.Namespace) -> bool:
    """Print one case's figures, and return whether it met the targets."""
    data, changes = CASES[case]
    analysis = flowpop.Analysis.from_toml(folder / f"{data}.toml", device=options.device)
    problem = analysis.replace(**changes).problem()
    sampler, seeds = SAMPLERS[options.sampler], range(1, options.seeds + 1)
    runs, total, inside = zip(
        *(timed(sampler, replace(problem, seed=n)) for n in seeds), strict=True
    )
    evidence = np.array([run.log_evidence for run in runs])
    error = np.sqrt(np.mean([run.log_evidence_error**2 for run in runs]))
    calls, least = [run.calls for run in runs], min(run.effective_size for run in runs)
    troubles = [run.trouble for run in runs if run.trouble]
    print(f"{case}: {problem.dimension} parameters on {problem.device}", *troubles, sep="\n  ")
    print(f"  calls           {np.mean(calls):,.0f} ({min(calls):,} to {max(calls):,})")
    print(f"  CPU seconds     {np.mean(total):.1f}, of which {np.mean(inside):.1f} in batched ln L")
    print(f"  effective size  at least {least:,.0f}")
    scatter = f", scatter {evidence.std(ddof=1):.3f}" if len(runs) > 1 else ""
    print(f"  ln Z            {evidence.mean():.3f}{scatter}, reported error {error:.3f}")
    if case == "bump":
        right = check_bump(problem, runs)
    elif case == "o3":
        reference = json.loads((folder / "posteriors.json").read_text())["o3"]
        print(f"  ln Z reference  {reference['log_evidence']}")
        right = check_quantiles(problem, runs, reference["quantiles"])
        right &= abs(evidence - reference["log_evidence"]).max() <= 0.3
    else:
        long = SMC(particles=12_000).sample(replace(problem, seed=0))
        print(f"  ln Z long run   {long.log_evidence:.3f} ± {long.log_evidence_error:.3f}")
        right = check_quantiles(problem, runs, quantiles(problem, long)) and long.converged
    return right and least >= 2000 and not troubles


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sampler", choices=SAMPLERS, default="smc")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--device")
    options = parser.parse_args()
    if "FLOWPOP_DATA" not in os.environ:
        parser.error("set FLOWPOP_DATA to the folder with data/ and reference/")
    folder = Path(os.environ["FLOWPOP_DATA"]).resolve() / "reference"
    met = [report(case, folder, options) for case in options.cases]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
