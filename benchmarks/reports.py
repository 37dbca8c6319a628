"""The time and the size of a report, and the time that a result takes to answer a question."""

import time

import numpy as np
from common import Figure, judged_run

import flowpop
from flowpop.analysis.recording import record

SPINS = {"spin": "gwtc3_default"}
TWO_POPULATIONS = SPINS | {
    "subpopulations": {"heavy": {"mass": "log_uniform_pair", "spin": "gaussian_chi_eff"}},
    "trends": {"heavy_mu_chi_eff": {"with": "mass_ratio", "pivot": 0.7}},
}
HEAVY_PRIORS = {
    "heavy_mu_chi_eff_slope": {"uniform": [-1, 1]},
    "heavy_sigma_chi_eff": {"uniform": [0.1, 0.5]},
    "heavy_fraction": {"uniform": [0, 0.2]},
}
INFERENCE = {"max_variance": 4.0, "refinements": 0}


def timed(function, *arguments, **keywords):
    start = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - start


def reports(bench):
    """GWTC-3. The first report includes importing matplotlib, as a command's does."""
    for name, tables in (
        ("Default spins", {"model": SPINS}),
        ("Spins and two populations", {"model": TWO_POPULATIONS, "priors": HEAVY_PRIORS}),
    ):
        analysis, folder = (
            bench.analysis("gwtc3", inference=INFERENCE, **tables),
            bench.scratch / name,
        )
        sums, judged = judged_run(analysis)
        result, seconds = timed(record, analysis, sums, judged, 0.0)
        yield Figure(f"{name}: recording the result, with its errors, s", seconds)
        yield Figure(f"{name}: writing the three files, s", timed(result.save, folder)[1], most=5)
        yield Figure(
            f"{name}: the report, MB", (folder / "report.html").stat().st_size / 1e6, most=5
        )


def questions(bench):
    """A stored result of GWTC-3 with Default spins."""
    bench.analysis("gwtc3", model=SPINS, inference=INFERENCE).run().save(bench.scratch / "asked")
    result = flowpop.Result.load(bench.scratch / "asked")
    for axis, cut in (("m1", 20), ("q", 0.7), ("chi_eff", 0), ("chi_p", 0.3)):
        below, seconds = timed(result.rate, **{axis: (None, cut)})
        both = below.draws + result.rate(**{axis: (cut, None)}).draws
        error = np.abs(both / result.draws["rate_z0p2"][below.rows] - 1).max()
        yield Figure(f"The rate below {axis} = {cut}, s", seconds, most=5)
        yield Figure("With the rate above, its worst error in the total, %", 100 * error, most=0.5)
    for question in (
        "rate --where chi_eff=:0",
        "percentile m1 99",
        "percentile chi_eff 5",
        "draw --out mergers.csv",
        "reweight --prior beta=0:7",
        "event GW190521",
        "latex",
        "background",
        "detections o3_pdet",
    ):
        first, *others = question.split()
        ran = bench.shell(["ask", first, "asked", *others], bench.scratch)
        yield Figure(f"flowpop ask {question}, s", ran.seconds, most=5)
