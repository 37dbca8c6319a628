"""The Python calls that no command in `commands.py` stands for, on the same two simulated runs."""

import tempfile
from pathlib import Path

import torch
from commands import SIZES
from common import Figure
from reports import timed

import flowpop
from flowpop.simulation.run import O3_LIKE


def _calls(folder, device):
    """Each call's name and its time. A call may use what an earlier one gave."""
    analysis, seconds = timed(flowpop.Analysis.from_toml, folder / "analysis.toml", device)
    exact, more = timed(analysis.likelihood, exact=True)
    yield "from_toml and likelihood(exact=True)", seconds + more
    fast, seconds = timed(analysis.likelihood)
    yield "likelihood()", seconds
    result, seconds = timed(analysis.run)
    yield "run(), after that", seconds
    target, seconds = timed(analysis.target)
    yield "target()", seconds
    near = {name: result.draws[name][:1000] for name in result.sampled}
    few, wide = {name: x[:100] for name, x in near.items()}, analysis.prior.sample(1000)
    alpha = torch.tensor(few["alpha"], device=device, requires_grad=True)
    points = result.posterior[list(target.names)].to_numpy()[:1000]
    pdet = flowpop.PDetEmulator.load("o3_pdet")
    calls = {
        "log_prob, 1,000 posterior points": lambda: fast.log_prob(near),
        "log_prob, 1,000 prior points": lambda: fast.log_prob(wide),
        "exact log_prob, 100 points": lambda: exact.log_prob(few),
        "gradient, 100 points": lambda: fast.log_prob(few | {"alpha": alpha}).sum().backward(),
        "target, 1,000 points one at a time": lambda: [target.log_posterior(x) for x in points],
        "certify, 1,000 draws": lambda: analysis.certify(points),
        "save": lambda: result.save(folder / "result"),
        "Result.load": lambda: flowpop.Result.load(folder / "result"),
        "event_samples": lambda: result.event_samples(result.events["name"][0]),
        "rate": lambda: result.rate(m1=(20, 50)),
        "rate in a range of χ_eff": lambda: result.rate(chi_eff=(None, 0)),
        "percentile": lambda: result.percentile("m1", 99),
        "draw, 10,000 mergers": lambda: result.draw(10_000),
        "with_priors": lambda: result.with_priors({"beta": {"uniform": [0, 7]}}),
        "latex": result.latex,
        "PDetEmulator.vt": lambda: pdet.vt(analysis.model, O3_LIKE),
        "draw_detected, 10,000": lambda: pdet.draw_detected(analysis.model, O3_LIKE, 10_000),
    }
    for name, call in calls.items():
        yield name, timed(call)[1]


def calls(bench):
    for size, sizes in SIZES.items():
        folder = Path(tempfile.mkdtemp(dir=bench.scratch))
        bench.shell(["simulate", *sizes.split(), "--seed", "5", "--out", "."], folder)
        for name, seconds in _calls(folder, bench.device):
            yield Figure(f"{size}, {name}: s", seconds)
