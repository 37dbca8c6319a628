"""A sampler's cube spans only the values below a constraint's cap, and the prior stays the same."""

import pytest
import torch

from flowpop import PopulationModel
from flowpop.population.assembly.caps import CappedCube
from flowpop.population.spins import DefaultGWTC3


class AnyBeta:
    def allowed(self, hyper):
        return hyper["sigma_chi"] < hyper["mu_chi"] * (1 - hyper["mu_chi"])


class Singular(AnyBeta, DefaultGWTC3):
    pass


def on_cube(priors=None, **spec):
    model = PopulationModel(**{"spin": "gwtc3_default"} | spec)
    prior = model.prior(priors or {})
    engine = torch.quasirandom.SobolEngine(prior.dimension, scramble=True, seed=1)
    return CappedCube(model, prior), prior, engine.draw(2**15, dtype=torch.float64)


@pytest.mark.parametrize(
    ("priors", "spec"),
    [
        ({}, {}),
        ({"sigma_chi": {"uniform": [0.01, 0.04]}}, {}),
        ({"sigma_chi": {"log_uniform": [0.005, 0.25]}}, {}),
        ({"mu_chi": 0.3}, {}),
        ({"xi_spin": {"uniform": ["sigma_chi", 1]}}, {}),
        ({}, {"spin": Singular}),
        ({"mu_chi_slope": {"uniform": [-0.1, 0.1]}}, {"trends": {"mu_chi": {"with": "redshift"}}}),
        ({}, {"subpopulations": {"other": {"spin": "gwtc3_default"}}}),
    ],
)
def test_the_prior_is_the_same_on_a_capped_cube(priors, spec):
    cube, prior, points = on_cube(priors, **spec)
    hyper, log_density = cube.transform(points)
    weights, plain = log_density.exp() * prior.allowed(hyper), prior.sample(2**14)
    assert weights.mean().item() == pytest.approx(prior.allowed_fraction, rel=0.03)
    for name in ("mu_chi", "sigma_chi", "xi_spin"):
        mean = weights @ hyper[name] / weights.sum()
        assert mean.item() == pytest.approx(plain[name].mean().item(), rel=0.015)
    torch.testing.assert_close(prior.transform(cube.uncapped(points)), hyper)


def test_default_spins_have_no_wall_where_their_mean_is_moderate():
    cube, prior, points = on_cube({"mu_chi": {"uniform": [0.1, 0.9]}})
    assert prior.allowed_fraction < 0.2 and prior.allowed(cube.transform(points)[0]).all()
