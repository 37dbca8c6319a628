"""The manual's examples for other people's samplers, against a brute-force grid."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from mocks import worst_shift

from flowpop.results.statistics import quantiles

PAGE = Path(__file__).parents[2] / "docs" / "samplers.md"


@pytest.fixture(scope="module")
def examples():
    names = {}
    section = PAGE.read_text().split("## Other people's samplers")[1]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    return names


@pytest.fixture(scope="module")
def small(analysis):
    """Only the slope and the rate are free."""
    priors = {**analysis.priors, "beta": 1.1, "lamb": 2.9, "alpha": {"uniform": [1, 6]}}
    return analysis.replace(priors=priors)


@pytest.fixture(scope="module")
@torch.no_grad()
def truth(small):
    """ln Z, the quantiles and the highest ln L. The rate needs no further sums."""
    exact, centres = small.exact, (torch.arange(200, dtype=torch.float64) + 0.5) / 200
    hyper = small.prior.transform(torch.stack([centres, centres], 1).to(exact.device))
    integrals = exact.integrals(hyper)
    terms = [exact.combine(*integrals, rate.expand(200)) for rate in hyper["rate"]]
    values = torch.stack([t.log_likelihood.where(t.variance <= 1, -torch.inf) for t in terms]).cpu()
    weights = values.flatten().softmax(0).view(200, 200).numpy()
    levels = {
        name: quantiles(hyper[name].cpu().numpy(), weights.sum(axis))
        for axis, name in enumerate(["alpha", "rate"])
    }
    return values.logsumexp((0, 1)).item() - 2 * np.log(200), levels, values.max().item()


@pytest.mark.slow
def test_nautilus(examples, small, truth):
    pytest.importorskip("nautilus")
    result = examples["with_nautilus"](small, n_eff=300, n_live=200, n_networks=0, seed=1)
    assert result.certificate.passed
    assert worst_shift(result.quantiles, truth[1]) < 0.15
    assert result.log_evidence == pytest.approx(truth[0], abs=0.2)


@pytest.mark.slow
def test_emcee(examples, small, truth):
    pytest.importorskip("emcee")
    result = examples["with_emcee"](small, walkers=16, steps=200)
    assert result.certificate.passed
    assert worst_shift(result.quantiles, truth[1]) < 0.25


@pytest.mark.slow
def test_bilby(examples, small, truth, tmp_path):
    pytest.importorskip("bilby").core.utils.random.seed(1)
    settings = {"nlive": 80, "sample": "unif", "bound": "single", "dlogz": 0.5, "seed": 1}
    settings |= {"outdir": str(tmp_path), "check_point": False, "save": False}
    result = examples["with_bilby"](small, sampler="dynesty", **settings)
    assert result.certificate.passed
    assert worst_shift(result.quantiles, truth[1]) < 0.25
    assert result.log_evidence == pytest.approx(truth[0], abs=0.7)


def test_scipy(examples, small, truth):
    best = examples["best_fit"](small)
    assert small.exact.log_prob(best).item() == pytest.approx(truth[2], abs=0.03)
