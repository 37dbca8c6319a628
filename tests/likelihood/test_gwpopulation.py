"""The exact likelihood against gwpopulation's, on simulated data and, where present, on O3.

The two differ by a constant, so what is compared is how ln L changes from point to point.
"""

from dataclasses import replace

import numpy as np
import pytest
from peers import gwpopulation_likelihood

from flowpop import Analysis
from flowpop.simulation.run import O3_LIKE

pytest.importorskip("gwpopulation", reason="needs gwpopulation: pip install '.[benchmarks]'")

POINTS = 8
CHI_EFF = {"mu_chi_eff": 0.06, "sigma_chi_eff": 0.11}

# The changes to the default analysis, and typical values of the parameters that they add.
CASES = {
    "masses": ({}, {}),
    "madau_dickinson": (
        {"redshift": "madau_dickinson"},
        {"gamma": 2.7, "kappa": 5.6, "z_peak": 0.9},
    ),
    "default_spins": (
        {"spin": "gwtc3_default"},
        {"mu_chi": 0.3, "sigma_chi": 0.03, "xi_spin": 0.6, "sigma_spin": 1.2},
    ),
    "chi_eff": ({"spin": "gaussian_chi_eff"}, CHI_EFF),
    "chi_eff_chi_p": (
        {"spin": "gaussian_chi_eff_chi_p"},
        CHI_EFF | {"mu_chi_p": 0.2, "sigma_chi_p": 0.2, "spin_covariance": -0.3},
    ),
    "free_H0": ({"priors": {"H0": {"uniform": [20, 140]}}}, {"H0": np.linspace(45, 110, POINTS)}),
}


@pytest.fixture(scope="module")
def simulated(search, catalog):
    """gwpopulation takes every event as a signal, so this has only the confident ones."""
    events = [replace(event, p_astro=None) for event in catalog.events]
    return Analysis(events, search.injections, ifar_threshold_yr=10, device="cpu")


def disagreement(analysis, changes, values):
    """The scatter, in nats, of the difference between the two ln L over some nearby points."""
    analysis = analysis.replace(**changes)
    peer = gwpopulation_likelihood(analysis, "numpy")
    random = np.random.default_rng(0)
    hyper = {name: v * random.uniform(0.85, 1.14, POINTS) for name, v in (O3_LIKE | values).items()}
    terms = analysis.likelihood(exact=True).terms(hyper)
    ours = terms.event_log_likelihood.sum(1) - len(analysis.names) * terms.expected.log()
    theirs = [peer({name: v[index] for name, v in hyper.items()}) for index in range(POINTS)]
    assert ours.std() > 0.5
    return np.std(ours.numpy() - theirs)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_on_simulated_data(simulated, case):
    assert disagreement(simulated, *CASES[case]) < 0.002


# test_free_cosmology.py compares a free cosmology on O3, with all three of its parameters.
@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case != "free_H0"])
def test_on_o3(shared, case):
    o3 = Analysis.from_toml(shared / "reference/o3.toml", "cpu")
    assert disagreement(o3, *CASES[case]) < 0.03
