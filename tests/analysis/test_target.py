"""`target()` and `certify()`: the way in and out for other people's samplers."""

import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from mocks import worst_shift

import flowpop
from flowpop.errors import InputError
from flowpop.results.comparison import log_bayes_factor
from flowpop.results.tables import verdict
from flowpop.validation.drift import drift


@pytest.fixture(scope="module")
def target(analysis):
    return analysis.target()


@pytest.fixture(scope="module")
def draws(target, result):
    return result.posterior[target.names].to_numpy()


@pytest.fixture(scope="module")
def points(target, draws):
    """Some near the posterior, and some from the whole prior."""
    cube = np.random.default_rng(0).random((30, len(target.names)))
    return np.concatenate([draws[:20], target.prior_transform(cube)])


def test_one_point_and_a_batch_give_the_exact_likelihood(analysis, target, points):
    exact = analysis.likelihood(exact=True).log_prob(dict(zip(target.names, points.T, strict=True)))
    exact, one_by_one = exact.cpu().numpy(), [target.log_likelihood(x) for x in points]
    assert all(type(value) is float for value in one_by_one)
    assert 20 < np.isfinite(exact).sum() < len(points)
    np.testing.assert_allclose(one_by_one, target.log_likelihood(points), atol=2e-3)
    # Where hundreds of signals are expected, ln L is little else, with the relative error of VT.
    assert one_by_one == pytest.approx(exact, abs=0.1, rel=5e-4)


def test_the_prior_has_its_closed_form(target):
    assert target.names == ["alpha", "beta", "lamb", "rate"]
    cube = np.array([0.25, 1, 0.5, 0.5])
    x = target.prior_transform(cube)
    np.testing.assert_allclose(x, [0, 7, 0, 200**0.5], atol=1e-12)
    np.testing.assert_allclose(target.prior_transform(np.tile(cube, (20, 1))), np.tile(x, (20, 1)))
    density = -np.log(16 * 9 * 20 * 200**0.5 * np.log(200))
    assert target.log_prior(x) == pytest.approx(density)
    assert target.log_prior(np.tile(x, (20, 1))) == pytest.approx(density)


@pytest.mark.parametrize("rate", [-3.0, 1e4, np.nan])
def test_outside_the_prior_everything_is_minus_infinity(target, draws, rate):
    outside = draws[:20].copy()
    outside[:, -1] = rate
    for function in (target.log_prior, target.log_likelihood, target.log_posterior):
        assert function(outside[0]) == -np.inf
        assert (function(outside) == -np.inf).all()


def test_a_wrong_shape_names_the_parameters(target):
    with pytest.raises(InputError, match="alpha, beta, lamb, rate"):
        target.log_likelihood(np.ones((4, 7)))


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_works_in_a_pool(target, points, method):
    threads = torch.get_num_threads()
    # A parent that has used several threads is what makes a forked worker hang.
    torch.set_num_threads(2)
    expected = target.log_likelihood(points)
    with multiprocessing.get_context(method).Pool(1) as pool:
        found = pool.map_async(target.log_likelihood, [points[0], points]).get(120)
    torch.set_num_threads(threads)
    np.testing.assert_allclose(np.hstack(found), np.hstack([expected[0], expected]), atol=2e-3)


def test_a_users_local_function_can_be_pickled(analysis):
    def slope(mass_1_source, alpha={"uniform": [1, 5]}):  # noqa: B006
        return mass_1_source**-alpha

    priors = {"mmin": 5.0, "delta_m": 3.0, "beta": 1.0, "lamb": 3.0}
    settings = {"selection": "exact", "max_variance": 100.0}
    own = analysis.replace(mass=slope, priors=priors, inference=settings)
    copy = pickle.loads(pickle.dumps(own.target()))
    expected = own.exact.log_prob({"alpha": 3.0, "rate": 50.0}).item()
    assert copy.log_likelihood([3.0, 50.0]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_weighted_draws_give_a_full_result_without_an_evidence(analysis, result, draws, tmp_path):
    # Draws above the median of alpha come thrice, each with a third of the weight.
    draws = draws[:250]
    high = draws[draws[:, 0] > np.median(draws[:, 0])]
    given = np.concatenate([draws, high, high])
    weights = np.where(given[:, 0] >= high[:, 0].min(), 1 / 3, 1.0)
    analysis.certify(given, weights=weights).save(tmp_path)
    found = flowpop.Result.load(tmp_path)
    assert found.certificate.passed
    assert (
        worst_shift(found.quantiles, {"alpha": np.quantile(draws[:, 0], [0.05, 0.5, 0.95])}) < 0.03
    )
    summary = found.summary()
    assert (summary["log_evidence"], summary["sampler"]) == (None, "external")
    assert summary["monte_carlo_error"]["medians"]["alpha"] > 0
    assert "nan" not in " ".join(verdict(found).lines)
    with pytest.raises(InputError, match="no evidence"):
        log_bayes_factor(found, result)


@pytest.mark.parametrize(
    ("shift", "stretch", "drifts"), [(0, 1, False), (0.6, 1, True), (0, 0.5, True), (0, 1.7, True)]
)
def test_draws_of_the_wrong_place_or_width_drift(shift, stretch, drifts):
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(2000, 6, generator=generator, dtype=torch.float64)
    points[:, 2] = shift + stretch * points[:, 2]
    trouble = drift(lambda x: -x.square().sum(1) / 2, points, "uvwxyz", generator)
    assert (trouble is not None) == drifts


def test_draws_of_the_prior_are_not_certified(analysis, target):
    from_prior = target.prior_transform(np.random.default_rng(0).random((60, 4)))
    assert analysis.certify(from_prior).certificate.status == "failed"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: (x.T,), "4 columns"),
        (lambda x: (x[:, ::-1],), "outside the prior"),
        (lambda x: (x[:5].repeat(100, axis=0),), "worth only 5"),
        (lambda x: (x, np.ones(3)), "weights of shape"),
        (lambda x: (x, -np.arange(len(x))), "logarithms"),
    ],
)
def test_unusable_draws_are_refused(analysis, draws, change, message):
    with pytest.raises(InputError, match=message):
        analysis.certify(*change(draws))
