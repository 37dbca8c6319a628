"""Binned models and array parameters, against closed forms and sums written in plain NumPy."""

from dataclasses import replace

import numpy as np
import oracle
import pytest
import torch
from scipy import integrate, stats

import flowpop
from flowpop.errors import InputError
from flowpop.population.normalisation.checks import normalisation_faults
from flowpop.population.priors import JointPrior, LogUniform, as_hyper, select
from flowpop.posterior import Posterior
from flowpop.results.binned import BinnedRates, binned_parts, binned_summaries
from flowpop.results.ranks import spearman
from flowpop.samplers.nuts import NUTS
from flowpop.simulation.run import O3_LIKE
from flowpop.sums.base import MOST_ERROR
from flowpop.sums.choice import first_sums
from flowpop.validation.empty_bins import empty_bin_findings

M1, M2, Q, Z = "mass_1_source", "mass_2_source", "mass_ratio", "redshift"
WIDTH = np.log(50) / 5
O3_LIKE_MASSES = {name: value for name, value in O3_LIKE.items() if name != "lamb"}


def binned(*axes, bins=5):
    return {"name": "binned", "axes": list(axes), "bins": bins}


@pytest.fixture(scope="module")
def triangle(analysis):
    return analysis.replace(mass=binned(M1, M2), priors={})


def rate_in_log_masses(values):
    """dR / d ln m1 d ln m2 at z = 0, on the 5 × 5 bins."""
    table = np.zeros((5, 5))
    table[np.tril_indices(5)] = np.exp(values["mass_bins"])
    return values["rate"] * table / (WIDTH**2 * (table.sum() - np.trace(table) / 2))


def summands(samples, values):
    first, ratio, redshift = (samples[name] for name in (M1, Q, Z))
    rows, columns = (np.digitize(m, np.geomspace(2, 100, 6)) - 1 for m in (first, first * ratio))
    inside = (rows < 5) & (columns >= 0) & (redshift <= 1.9)
    density = rate_in_log_masses(values)[rows % 5, columns % 5] * inside / (first * ratio)
    volume = 4e-9 * np.pi * oracle.COSMOLOGY.differential_comoving_volume(redshift).value
    density *= volume * (1 + redshift) ** (values["lamb"] - 1)
    return density / (2 * 0.998) ** 2 / samples.prior


def test_the_likelihood_with_marginal_events_is_the_plain_sum(triangle, monkeypatch):
    values = {"mass_bins": np.random.default_rng(0).normal(size=15), "mass_scatter": 1.0}
    values |= {"lamb": 2.0, "rate": 30.0}
    (reference,) = triangle.reference_population.components
    parametric = oracle.summands
    monkeypatch.setattr(
        oracle, "summands", lambda s, v: (summands if "mass_bins" in v else parametric)(s, v)
    )
    threshold = triangle.data.injections.ifar_threshold_yr - 1e-12
    inputs = triangle.data.events, triangle.injections, threshold
    log_likelihood, vt, variance, p_astro = oracle.likelihood(*inputs, values, reference)
    assert sum(0.05 < p < 0.95 for p in p_astro) >= 3
    exact, fast = (triangle.likelihood(exact).terms(values) for exact in (True, False))
    assert triangle.choice().selection == "binned"
    assert exact.log_likelihood.item() == pytest.approx(log_likelihood, abs=2e-3)
    assert exact.log_vt.exp().item() == pytest.approx(vt, rel=1e-5)
    assert exact.variance.item() == pytest.approx(variance, rel=1e-3)
    assert exact.p_astro[0].tolist() == pytest.approx(p_astro, abs=1e-4)
    assert fast.log_likelihood.item() == pytest.approx(log_likelihood, abs=0.02)
    assert fast.variance.item() == pytest.approx(variance, rel=0.01)


def test_a_bin_without_injections_cannot_raise_the_likelihood(analysis):
    """Its rate would cost no expected detections, so events' samples there must not count."""
    found = analysis.injections

    def in_cell(samples):
        heavy = np.digitize(samples[M1], np.geomspace(2, 100, 6)) == 4
        return heavy & (np.digitize(samples[Z], np.linspace(0, 1.9, 6)) == 2)

    rest = found.select(~in_cell(found.samples), total_generated=found.total_generated)
    own = analysis.replace(injections=rest, mass=binned(M1, Z), priors={})
    affected = {e.name for e in own.data.events if in_cell(e.samples).mean() > 0.3}
    bins = np.zeros((2, 5, 5))
    bins[1, 1, 3] = 20
    values = {"mass_bins": bins.reshape(2, -1), "rate": 20, "mass_scatter": 1, "beta": 1}
    for exact in (True, False):
        assert torch.allclose(*own.likelihood(exact).terms(values).event_log_likelihood, atol=1e-4)
    sums = own.exact.events.integrand, own.exact.selection.integrand
    (finding,) = empty_bin_findings(*sums, own.names, np.ones(len(own.names)))
    assert affected and affected <= finding.values.keys() and finding.denies


MODELS = {
    "m1, q": {"mass": binned(Q, M1, bins=[4, 6])},
    "m1, z": {"mass": binned(M1, Z)},
    "m1, m2, z": {"mass": binned(M1, M2, Z, bins=3)},
    "m1, q, chi_eff": {"mass": binned(M1, Q, "chi_eff", bins=3)},
    "chosen edges": {"mass": binned(M1, M2, Z) | {"edges": {M1: [7, 12, 40], Z: [0.2, 0.5]}}},
    "three sets of bins": {"mass": binned(M1, M2), "spin": binned(Q, "a_1"), Z: binned(Z)},
}


@pytest.mark.parametrize("spec", MODELS.values(), ids=MODELS)
def test_bins_are_normalised_and_their_fast_sums_and_gradients_are_right(analysis, spec):
    priors = {name: 1.5 for name in ("lamb", "beta") if name in model_of(spec).default_priors}
    own = analysis.replace(**spec, priors=priors | {"mass_scatter": 0.7})
    hyper = own.prior.sample(3)
    assert not normalisation_faults(own.model, select(hyper, slice(1)))
    fast, exact = (own.likelihood(exact).terms(hyper) for exact in (False, True))
    assert own.choice().selection == "binned"
    assert torch.allclose(fast.event_log_likelihood, exact.event_log_likelihood, atol=4e-3)
    assert torch.allclose(fast.log_vt, exact.log_vt, atol=2e-3)
    assert torch.allclose(fast.variance, exact.variance, rtol=0.02)

    posterior = own.choice().posterior
    point = (0.3 + 0.4 * own.prior.sample_cube(1)).to(own.exact.device).requires_grad_()
    step = 1e-6 * torch.linspace(-1, 1, point.shape[1]).to(point)
    (gradient,) = torch.autograd.grad(posterior(point).sum(), point)
    difference = (posterior(point + step) - posterior(point - step)).item() / 2
    assert (gradient @ step).item() == pytest.approx(difference, rel=1e-4)


WITH_PARAMETRIC = {
    "m1": {"mass": binned(M1)},
    "default spins": {"mass": binned(M1, M2), "spin": "gwtc3_default"},
    "a trend": {
        "mass": binned(M1, Z),
        "spin": "gaussian_chi_eff",
        "trends": {"mu_chi_eff": {"with": Q}},
    },
    "parametric masses": {"spin": binned(Q, "chi_eff")},
    "sub-populations": {
        "mass": binned(M1, Q),
        "subpopulations": {"other": {"mass": binned(M1), "spin": "gwtc4_default"}},
    },
}
TYPICAL = O3_LIKE | {"mass_scatter": 0.7, "other_mass_scatter": 0.7, "other_beta": 1.0}
TYPICAL |= {"mu_chi_eff": 0.05, "sigma_chi_eff": 0.15, "mu_chi_eff_slope": {"uniform": [-0.3, 0]}}
TYPICAL |= {"mu_chi": {"uniform": [0.3, 0.4]}, "sigma_chi": 0.03, "other_sigma_chi": 0.3}
TYPICAL |= {"alpha": {"uniform": [2, 4]}, "spin_scatter": 0.7, "rate": {"log_uniform": [1, 200]}}


@pytest.mark.parametrize("spec", WITH_PARAMETRIC.values(), ids=WITH_PARAMETRIC)
def test_bins_beside_parametric_models_have_the_exact_sums_and_gradients(analysis, spec):
    names = model_of(spec).default_priors
    own = analysis.replace(**spec, priors={n: x for n, x in TYPICAL.items() if n in names})
    points = (0.2 + 0.6 * own.prior.sample_cube(268)).to(own.exact.device)
    sums, points = first_sums(own.study).fitted(points[12:]), points[:12]
    with torch.no_grad():
        hyper = sums.posterior.hyper(points)
        reduced, full, exact = (one.terms(hyper) for one in (sums.fast, sums.full, own.exact))
    assert torch.allclose(full.log_likelihood, exact.log_likelihood, atol=0.03)
    assert torch.allclose(full.variance, exact.variance, rtol=0.02)
    assert len(sums.fast.events.integrand) < len(sums.full.events.integrand)
    assert (reduced.log_likelihood - exact.log_likelihood).std() < MOST_ERROR

    def with_gradient(likelihood):
        at = points[:3].clone().requires_grad_()
        values = Posterior(replace(likelihood, max_variance=np.inf))(at)
        return values.detach(), torch.autograd.grad(values.sum(), at)[0]

    (found, slope), (known, known_slope) = map(with_gradient, (sums.full, own.exact))
    assert torch.allclose(found, known, atol=0.03)
    assert (slope - known_slope).norm() < 0.01 * known_slope.norm()


def model_of(spec):
    return flowpop.PopulationModel(**spec)


def test_bins_with_a_redshift_axis_are_one_joint_rate():
    model, log_rates = model_of(MODELS["m1, z"]), np.random.default_rng(1).normal(size=(5, 5))
    hyper = as_hyper({"mass_scatter": 1, "beta": 0, "rate": 7, "mass_bins": [log_rates.ravel()]})
    rates = BinnedRates(model, binned_parts(model)["mass_bins"], hyper)
    expected = 7 * np.exp(log_rates) / np.exp(log_rates[0]).sum() / WIDTH
    assert rates.over([Z, M1])[0] == pytest.approx(expected)
    assert rates.over([M1])[0] == pytest.approx(expected[0])
    assert rates.over([Z])[0] == pytest.approx(WIDTH * expected.sum(1))
    # With beta = 0, the bin from 21 to 46 M☉ is flat in q above 2/m1.
    source = {M1: np.array([30.0]), Q: np.array([0.5]), Z: np.array([1.0])}
    area = integrate.quad(lambda t: 1 - np.exp(-t), 3 * WIDTH, 4 * WIDTH)[0] / WIDTH
    volume = model.cosmology.differential_volume(1.0) / 2
    density = 7 * model.density(source, hyper).item()
    assert density == pytest.approx(expected[2, 3] / 30 / area * volume)


def test_bins_under_spin_give_a_density_for_each_mass_ratio():
    model = model_of({"spin": binned(Q, "chi_eff", bins=[2, 4])})
    hyper = as_hyper({"spin_bins": [np.log([1, 1, 1, 1, 10, 20, 30, 40])]})
    rates = BinnedRates(model, binned_parts(model)["spin_bins"], hyper)
    expected = np.array([[0.5, 0.5, 0.5, 0.5], [0.2, 0.4, 0.6, 0.8]])
    assert rates.over([Q, "chi_eff"])[0] == pytest.approx(expected)
    assert rates.over(["chi_eff"])[0] == pytest.approx(expected.mean(0))


def test_equal_log_rates_are_one_population_whatever_the_edges(analysis):
    even, chosen = (
        analysis.replace(mass=binned(M1, Q, Z) | edges, priors={})
        for edges in ({}, {"edges": {M1: [1, 7, 12, 40], Q: [0.5], Z: [0.2, 0.5, 9]}})
    )
    lattice = binned_parts(chosen.model)["mass_bins"].component.lattice
    assert lattice.edges(M1).tolist() == pytest.approx([2, 7, 12, 40, 100])
    assert lattice.shape == (3, 4, 2)
    terms = (
        own.likelihood(exact=True).terms(
            {name: 0 * x + 20 for name, x in own.prior.sample(1).items()}
        )
        for own in (even, chosen)
    )
    torch.testing.assert_close(*(one.log_vt for one in terms), atol=1e-3, rtol=0)


def test_the_rank_correlation_is_that_of_draws():
    random = np.random.default_rng(0)
    cells = random.random((4, 6)) ** 4 * (1 + 9 * np.eye(4, 6))
    chosen = random.choice(cells.size, 200_000, p=cells.ravel() / cells.sum())
    draws = np.unravel_index(chosen, cells.shape) + random.random((2, len(chosen)))
    assert spearman(cells[None]).item() == pytest.approx(stats.spearmanr(*draws)[0], abs=0.01)


def test_a_correlation_is_found_and_bins_with_no_detections_are_marked(analysis):
    """The spins rise with q. Hardly any merger has q < 0.25, and no detector sees z > 1.4."""
    bins = {"spin": binned(Q, "chi_eff", bins=4), Z: binned(Z, bins=4)}
    own = analysis.replace(**bins, priors=O3_LIKE_MASSES | {"beta": 3.0, "rate": 150.0})
    hyper = own.prior.sample(16, seed=1)
    hyper["spin_bins"] = (
        torch.tensor(np.outer([0, -2, 0, 2], np.arange(4) - 1.5)).ravel().repeat(16, 1)
    )
    hyper["redshift_bins"] = 0 * hyper["redshift_bins"]
    draws = {name: x.numpy() for name, x in hyper.items()}
    maps = binned_summaries(own.model, draws, np.full(16, 1 / 16), hyper, own.study.found)
    assert maps[f"spin_bins:{Q},chi_eff:correlation"].min() > 0.1
    assert maps[f"spin_bins:{Q},chi_eff:ranges"][0, 0] >= 0.25
    assert not maps[f"spin_bins:{Q},chi_eff:informed"][0].any()
    assert maps[f"redshift_bins:{Z}:informed"][[0, -1]].tolist() == [True, False]


def test_the_autoregressive_prior_penalises_the_differences_between_neighbours():
    mask = np.tri(3, dtype=bool)
    prior = JointPrior({"x": flowpop.Autoregressive([4, mask], "s"), "s": LogUniform(0.1, 3)})
    unit = prior.sample_cube(20)
    hyper = prior.transform(unit)
    field = np.full((20, 4, 3, 3), np.nan)
    field[:, :, mask] = hyper["x"].reshape(20, 4, 6)
    squares = sum(np.nansum(np.diff(field, axis=axis) ** 2, (1, 2, 3)) for axis in (1, 2, 3))
    scale = hyper["s"].numpy()
    # The map from unit normals is right if it turns their sum of squares into that of the steps.
    assert squares / scale**2 == pytest.approx((stats.norm.ppf(unit[:, 1:]) ** 2).sum(1))
    assert np.abs(np.nansum(field, (1, 2, 3))).max() < 1e-9
    expected = -0.5 * squares / scale**2 - 23 * np.log(scale) - np.log(scale)
    assert np.ptp(prior.log_density(hyper).numpy() - expected) < 1e-8


COVARIANCE = np.array([[1.0, 0.6], [0.6, 2.0]])


def test_the_multivariate_normal_prior_has_its_density_and_moments():
    prior = JointPrior({"x": flowpop.MultivariateNormal(COVARIANCE, mean=[1, -1], scale=2)})
    hyper = prior.sample(4000)
    known = stats.multivariate_normal([1, -1], 4 * COVARIANCE)
    assert prior.log_density(hyper).numpy() == pytest.approx(known.logpdf(hyper["x"]))
    assert np.cov(hyper["x"].T) == pytest.approx(known.cov, rel=0.02)


class Quadratic(flowpop.Component):
    def priors(self, support):
        return {"terms": flowpop.MultivariateNormal(COVARIANCE)}

    def factors(self, hyper, domain):
        def evolution(redshift):
            slope, bend = hyper["terms"].T
            return torch.exp(slope * redshift.log1p() + bend * redshift.log1p() ** 2)

        return [flowpop.Factor(("redshift",), evolution)]


def test_a_users_array_parameter_reduces_to_the_power_law(analysis):
    own = analysis.replace(redshift=Quadratic)
    values = {"alpha": 3.0, "beta": 1.0, "rate": 20.0}
    known = analysis.exact.terms(values | {"lamb": [2.5, -1]}).log_likelihood
    values |= {"terms": [[2.5, 0], [-1, 0]]}
    assert torch.allclose(own.exact.terms(values).log_likelihood, known)
    assert torch.allclose(own.likelihood().terms(values).log_likelihood, known, atol=0.02)
    assert (own.settings.sampler, analysis.settings.sampler) == ("nuts", "smc")
    with pytest.raises(InputError, match=r"terms must have the shape \(batch, 2\)"):
        own.exact.terms(values | {"terms": [1.0, 2.0, 3.0]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mass": binned("mass_1")}, "no coordinate 'mass_1'"),
        ({"mass": binned(M1, M2, Q)}, "fix the third"),
        ({"mass": binned(Q)}, "need mass_1_source"),
        ({"mass": binned(M1, M1)}, "twice"),
        ({"mass": binned(M1, M2, bins=[4, 5])}, "equally many"),
        ({"mass": binned(M1, bins=2.5)}, "whole number"),
        ({"mass": binned(M1, M2, bins=10**6)}, "too many"),
        ({"mass": binned(M1) | {"bin": 3}}, "no option 'bin'"),
        ({"mass": binned(M1, Z), Z: "madau_dickinson"}, "already describe the redshift"),
        ({"spin": binned(M1)}, "need one of the axes"),
        ({"mass": binned(M1), "priors": {"mass_bins": 0}}, "array of 5 elements"),
        ({"mass": binned(M1), "priors": {"H0": {"uniform": [50, 90]}}}, "fixed cosmology"),
        ({"mass": binned(M1), "trends": {"beta": {"with": Z}}}, "cannot have trends"),
        ({"mass": binned(M1), "inference": {"selection": "neural_vt"}}, "No VT emulator serves"),
    ],
)
def test_faults_in_a_binned_model_are_named(analysis, changes, message):
    with pytest.raises(InputError, match=message):
        analysis.replace(**{"priors": {}} | changes).choice()


@pytest.mark.slow
@torch.no_grad()
def test_p_det_gives_the_vt_of_bins_within_the_noise_of_the_injections(analysis):
    binned_model = analysis.replace(mass=binned(M1, M2, bins=30), priors={"lamb": 2.0})
    emulated = binned_model.replace(inference={"selection": "neural_pdet"})
    hyper = binned_model.prior.sample(32)
    own, summed = emulated.likelihood().terms(hyper), binned_model.exact.terms(hyper)
    pulls = (own.log_vt - summed.log_vt) / summed.vt_variance.sqrt()
    assert 0.05 < pulls.square().median() < 2


@pytest.mark.slow
def test_the_smc_gives_bins_the_evidence_that_quadrature_does(analysis, monkeypatch):
    monkeypatch.delattr(NUTS, "_from_prior")
    priors = {"beta": 1.0, "lamb": 2.7, "mass_scatter": 3.0, "rate": 30.0}
    settings = {"max_variance": 50.0, "sampler": "smc", "smc": {"particles": 500}}
    own = analysis.replace(mass=binned(M1, bins=2), priors=priors, inference=settings)
    steps = np.linspace(-7, 3, 400)
    hyper = as_hyper(priors | {"mass_bins": np.outer(steps, [-0.5, 0.5])}, own.exact.device)
    values = own.exact.terms(hyper).log_likelihood.cpu().numpy() + stats.norm.logpdf(steps, 0, 3)
    known = values.max() + np.log(integrate.trapezoid(np.exp(values - values.max()), steps))
    assert own.run().log_evidence == pytest.approx(known, abs=0.05)


@pytest.mark.slow
def test_a_run_agrees_with_quadrature_and_saves_its_maps(analysis, tmp_path):
    """Two bins in m1 have one free number beside the rate, so the posterior is a 2-D integral."""
    priors = {"beta": 1.0, "lamb": 2.7, "mass_scatter": 3.0}
    settings = {
        "max_variance": 50.0,
        "nuts": {"chains": 12, "warmup": 50, "draws": 100},
    }
    own = analysis.replace(mass=binned(M1, bins=2), priors=priors, inference=settings)
    own.run().save(tmp_path)
    result = flowpop.Result.load(tmp_path)
    assert result.certificate.passed, result.certificate.verdict
    assert result.summary()["sampler"] == "nuts"
    assert list(result.quantiles) == ["rate", "rate_z0p2"]
    (chains,) = (found.values for found in result.certificate.findings if found.kind == "chains")
    assert chains["r_hat"] < 1.05 and chains["effective_size"] >= 1000 and not chains["divergences"]
    assert "Binned rates" in (tmp_path / "report.html").read_text()

    steps, rates = np.linspace(-7, 3, 120), np.geomspace(2, 500, 160)
    hyper = as_hyper(priors | {"mass_bins": np.outer(steps, [-0.5, 0.5])}, own.exact.device)
    integrals = own.exact.integrals(hyper)
    terms = (own.exact.combine(*integrals, rate * torch.ones_like(hyper["beta"])) for rate in rates)
    log_posterior = np.array([one.log_likelihood.tolist() for one in terms]) - steps**2 / 18
    weights = np.exp(log_posterior - log_posterior.max()).ravel()
    heavy = np.outer(rates * 1.2**2.7, 1 / (1 + np.exp(-steps))).ravel() / (np.log(50) / 2)
    known = np.quantile(heavy, [0.05, 0.5, 0.95], weights=weights, method="inverted_cdf")
    found = result.binned[f"mass_bins:{M1}:rate"][:, 1]
    assert found == pytest.approx(known, abs=0.12 * (known[2] - known[0]))
    asked = result.rate(mass_1_source=(200**0.5, None)).quantiles
    assert asked == pytest.approx(found * np.log(50) / 2, rel=0.02)
    assert result.with_priors(
        {"rate": {"log_uniform": [1, 1e4]}}
    ).log_bayes_factor == pytest.approx(np.log(10 / 4), abs=1e-6)
    expected = result.binned[f"mass_bins:{M1}:detections"].sum()
    assert expected == pytest.approx(result.events["p_astro"].sum(), rel=0.05)
    assert result.arrays["mass_bins"].shape == (len(result.weights), 2)


@pytest.mark.slow
def test_a_killed_run_on_a_device_resumes_to_the_same_result(analysis, stand_in, tmp_path):
    events = [replace(e, samples=e.samples.select(slice(96))) for e in analysis.events[:4]]
    nuts = {"chains": 2, "warmup": 50, "draws": 20, "max_draws": 20, "max_depth": 1}
    settings = {"nuts": nuts, "max_variance": 50.0, "refinements": 0}
    small = analysis.replace(events=events, mass=binned(M1, M2), priors={}, inference=settings)
    seen = []

    def die_once(stage, done):
        if stage == "Sampling":
            seen.append(done)
            if len(seen) == 5:
                raise KeyboardInterrupt

    watched = small.replace(progress=die_once)
    with pytest.raises(KeyboardInterrupt):
        watched.run(tmp_path)
    resumed, whole = watched.run(tmp_path), small.run()
    assert seen[5] == seen[4] > 0
    assert resumed.provenance["device"] == str(stand_in)
    assert np.array_equal(resumed.arrays["mass_bins"], whole.arrays["mass_bins"])

    def gradient(device):
        spinning = small.replace(spin="gwtc4_default", device=device)
        point = spinning.prior.sample_cube(2).to(device).requires_grad_()
        return torch.autograd.grad(first_sums(spinning.study).posterior(point).sum(), point)[
            0
        ].cpu()

    assert torch.allclose(gradient(stand_in), gradient("cpu"), rtol=1e-3, atol=1e-3)
