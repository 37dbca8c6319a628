"""The samplers on O3 data: scatter between seeds, quantile errors, calls and CPU time.

    FLOWPOP_DATA=... python benchmarks/sampling.py
    FLOWPOP_DATA=... python benchmarks/sampling.py --mass spline --seeds 1

Exits with 1 if the default SMC misses a target on the reference model.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import tomli_w
from scipy.stats import chi2

import flowpop
from flowpop.samplers.base import Draws, Problem
from flowpop.samplers.multinest import MultiNest
from flowpop.samplers.smc import SMC
from flowpop.sections import read_toml

SAMPLERS = {
    "auto": SMC(),
    "pcn": SMC(moves="pcn"),
    "hmc": SMC(moves="hmc"),
    "multinest": MultiNest(),
}
REFERENCE_MODEL = {"mass": "power_law_peak", "spin": "isotropic"}


def load(reference: Path, model: dict[str, str], device: str | None) -> Problem:
    settings = read_toml(reference / "o3.toml")
    for table, key in (("events", "table"), ("events", "posteriors"), ("injections", "file")):
        settings[table][key] = str(reference / settings[table][key])
    settings["model"] = model
    if model["spin"] != "isotropic":
        settings["inference"] = {"max_variance": 4.0}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "analysis.toml"
        path.write_text(tomli_w.dumps(settings))
        return flowpop.Analysis.from_toml(path, device=device).problem()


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


def quantile_errors(problem: Problem, draws: Draws, expected: dict) -> np.ndarray:
    """(parameter, quantile), as fractions of the reference's 90% width."""
    hyper = problem.log_likelihood.hyper(draws.points)
    return np.array(
        [
            (np.quantile(hyper[name].cpu(), [0.05, 0.5, 0.95]) - known) / (known[2] - known[0])
            for name, known in expected.items()
            if name in hyper
        ]
    )


def report(name: str, problem: Problem, seeds: int, reference: dict | None) -> bool:
    """Print one sampler's figures, and return whether it met the targets."""
    runs, total, inside = zip(
        *(timed(SAMPLERS[name], replace(problem, seed=seed)) for seed in range(1, seeds + 1)),
        strict=True,
    )
    evidence = np.array([run.log_evidence for run in runs])
    error = np.sqrt(np.mean([run.log_evidence_error**2 for run in runs]))
    calls, least = [run.calls for run in runs], min(run.effective_size for run in runs)
    met = all(run.converged for run in runs) and least >= 2000
    print(f"{name}: {sum(run.converged for run in runs)} of {seeds} converged")
    print(f"  calls           {np.mean(calls):,.0f} (most {max(calls):,})")
    print(f"  CPU seconds     {np.mean(total):.1f}, of which {np.mean(inside):.1f} in batched ln L")
    print(f"  effective size  at least {least:,.0f}")
    print(f"  ln Z            {evidence.mean():.3f}, reported error {error:.4f}")
    if seeds > 1:
        scatter = evidence.std(ddof=1)
        chance = chi2(seeds - 1).sf((seeds - 1) * (scatter / error) ** 2)
        print(f"  ln Z scatter    {scatter:.4f}; as large with probability {chance:.2f}")
        met &= scatter <= 0.15 and 0.001 < chance < 0.999
    if reference:
        errors = np.array([quantile_errors(problem, run, reference["quantiles"]) for run in runs])
        worst, averaged = abs(errors).max(), abs(errors.mean(0)).max()
        print(f"  ln Z reference  {reference['log_evidence']}")
        print(f"  worst quantile  {worst:.1%} of its width; {averaged:.1%} averaged over seeds")
        met &= worst <= 0.08 and abs(evidence - reference["log_evidence"]).max() <= 0.3
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=["auto", "pcn", "hmc"])
    parser.add_argument("--seeds", type=int, default=10, help="for the first; the others run once")
    parser.add_argument("--device")
    for part, default in REFERENCE_MODEL.items():
        parser.add_argument(f"--{part}", default=default)
    options = parser.parse_args()
    if "FLOWPOP_DATA" not in os.environ:
        parser.error("set FLOWPOP_DATA to the folder with data/ and reference/")

    folder = Path(os.environ["FLOWPOP_DATA"]).resolve() / "reference"
    model = {part: getattr(options, part) for part in REFERENCE_MODEL}
    problem = load(folder, model, options.device)
    posteriors = json.loads((folder / "posteriors.json").read_text())
    reference = posteriors["o3"] if model == REFERENCE_MODEL else None
    print(f"{problem.dimension} parameters on {problem.device}")
    first, *others = options.samplers
    met = report(first, problem, options.seeds, reference)
    for name in others:
        report(name, problem, 1, reference)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
