import numpy as np
import pytest
import torch
from example_models import MODELS
from scipy import stats

from flowpop import InputError, PopulationModel
from flowpop.data.samples import SPINS
from flowpop.population.component import axes_of, product
from flowpop.population.coordinates import AXES, Support, as_columns
from flowpop.population.domain import Domain
from flowpop.population.summaries.drawing import draw_sources
from flowpop.population.summaries.rates import evolution


@pytest.fixture(params=MODELS)
def model(request):
    return PopulationModel(**MODELS[request.param])


def sobol(dimension, count):
    engine = torch.quasirandom.SobolEngine(dimension, scramble=True, seed=1)
    return engine.draw(count, dtype=torch.float64).numpy().T


def cover(count):
    """Even points over the whole support, and the volume that each stands for."""
    unit = sobol(7, count)
    mass = 2 * 50 ** unit[0]
    ratio = (2 / mass) ** (unit[1] ** 2)
    places = {"mass_1_source": mass, "mass_ratio": ratio, "redshift": 1.9 * unit[2]}
    places |= {"a_1": unit[3], "a_2": unit[4]}
    places |= {"cos_tilt_1": 2 * unit[5] - 1, "cos_tilt_2": 2 * unit[6] - 1}
    return places, mass * np.log(50) * ratio * np.log(mass / 2) * 2 * unit[1] / count


def test_masses_and_spins_are_normalised_and_the_rate_starts_at_one(model):
    hyper, (places, volumes) = model.prior().sample(6), cover(2**17)
    columns = as_columns(places, AXES)
    columns |= {"chi_eff": columns["cos_tilt_1"], "chi_p": columns["a_1"]}
    for part in (part for part in model.parts if part.role != "redshift"):
        factors = part.factors(hyper, Domain(model.support))
        spin_volume = (
            4 if axes_of(factors) & set(SPINS) else 2 if "chi_eff" in axes_of(factors) else 1
        )
        weights = volumes if part.role == "mass" else np.full(2**17, spin_volume / 2**17)
        density = product(factors, columns).expand(2**17, 6)
        np.testing.assert_allclose(weights @ density.numpy(), 1, atol=5e-3)
    np.testing.assert_allclose(evolution(model, np.zeros(1), hyper), 1)


def test_values_and_gradients_are_finite_out_to_the_corners_of_the_prior(model):
    prior = model.prior()
    inner = prior.sample_cube(200)
    cube = torch.cat([inner[:24], torch.where(inner > 0.7, 1.0, inner * (inner > 0.3))])
    cube = cube[prior.allowed(prior.transform(cube))][:48].requires_grad_()
    density = model.density(cover(512)[0], prior.transform(cube))
    assert density.isfinite().all()
    assert (density >= 0).all()
    assert torch.autograd.grad(density.sum(), cube)[0].isfinite().all()


@pytest.mark.parametrize(
    "name", [n for n, spec in MODELS.items() if PopulationModel(**spec).is_built_in]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_are_finite_over_the_whole_prior(name, dtype):
    model = PopulationModel(**MODELS[name])
    # Single precision is the one that overflows, and is far quicker.
    draws = model.prior().sample(3000 if dtype == torch.float32 else 200)
    hyper = {name: values.to(dtype) for name, values in draws.items()}
    places = {name: column.to(dtype) for name, column in as_columns(cover(256)[0], AXES).items()}
    (factors,) = model.factors(hyper, Domain(model.support, dtype))
    assert product(factors, places).isfinite().all()


# For models of χ_eff, even points give too noisy a truth: see test_effective_spins.py.
@pytest.mark.parametrize("name", [n for n in MODELS if "chi_eff" not in n and n != "widening"])
def test_drawn_sources_follow_the_density(name):
    model = PopulationModel(**MODELS[name])
    values = {name: column[1].item() for name, column in model.prior().sample(2).items()}
    drawn, (places, volumes) = draw_sources(model, values, 4000, seed=1), cover(2**17)
    weights = model.density(places, values)[:, 0].numpy() * volumes
    for axis, column in places.items():
        order = column.argsort()
        shares = np.interp(drawn[axis], column[order], weights[order].cumsum() / weights.sum())
        assert stats.kstest(shares, "uniform").statistic < 0.035, axis


def test_broken_power_law_has_dirichlet_shares_and_ordered_edges():
    prior = PopulationModel("broken_power_law_two_peaks").prior()
    draws = {name: column.numpy() for name, column in prior.sample(4000).items()}
    for share in (draws["lam_0"], draws["lam_1"], 1 - draws["lam_0"] - draws["lam_1"]):
        assert stats.kstest(share, stats.beta(1, 2).cdf).statistic < 0.02
    for unit in ((draws["mlow_1"] - 3) / 7, (draws["mlow_2"] - 3) / (draws["mlow_1"] - 3)):
        assert stats.kstest(unit, "uniform").statistic < 0.02


def test_default_spin_prior_keeps_a_seventh_of_its_box():
    fraction = PopulationModel(spin="gwtc3_default").prior().allowed_fraction
    assert fraction == pytest.approx(0.14, abs=0.005)


def test_mass_ranges_follow_the_support():
    wide = Support(mass_max=600)
    assert PopulationModel("broken_power_law_two_peaks", support=wide).prior().fixed["mmax"] == 300
    assert PopulationModel("power_law_peak_imbh", support=wide).prior().box["m_imbh"][1] == 600
    with pytest.raises(InputError, match=r"mmax.*past the injections' support"):
        PopulationModel().prior({"mmax": {"uniform": [50, 500]}})


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"alhpa": 3}, "Did you mean 'alpha'"),
        ({"alpha": {"unifrom": [0, 1]}}, "Did you mean 'uniform'"),
        ({"alpha": {"uniform": [2, 1]}}, "is empty"),
        ({"alpha": [1, 2]}, "must be a number or like"),
        ({"rate": {"log_uniform": [0, 1]}}, "positive bounds"),
        ({"lam": {"uniform": [0, 2]}}, "where it has a meaning"),
        ({"mmin": {"uniform": [1, 5]}}, "injections' support"),
    ],
)
def test_bad_priors(priors, message):
    with pytest.raises(InputError, match=message):
        PopulationModel().prior(priors)


def test_bad_functions():
    with pytest.raises(InputError, match="must take any of mass_1_source"):
        PopulationModel(lambda mass, slope: mass**slope)
    with pytest.raises(InputError, match="No prior is given for slope"):
        PopulationModel(lambda mass_1_source, slope: mass_1_source**slope).prior()
