"""H0, Om0 and w0 as parameters."""

import json
from dataclasses import replace

import mocks
import numpy as np
import pytest
import torch
from peers import gwpopulation_likelihood

import flowpop
from flowpop.cosmology import Cosmology, DarkEnergyCosmology
from flowpop.errors import InputError
from flowpop.integrals.fitting import TableFitter
from flowpop.integrals.integrator import Batch, integrate
from flowpop.integrals.reduction import thinned
from flowpop.integrals.tabulated import Tabulated
from flowpop.population.coordinates import Support
from flowpop.population.expansion.frame import Frame, shifted, values_of
from flowpop.population.priors import as_hyper, select
from flowpop.population.summaries.drawing import draw_sources
from flowpop.population.summaries.rates import volume
from flowpop.results.plots.expansion import hubble_parameter
from flowpop.results.predictive import compare_with_population
from flowpop.sections import read_toml
from flowpop.simulation.run import O3_LIKE, RunSettings, simulate_catalog
from flowpop.simulation.signals import FoundSignals
from flowpop.validation.uncovered import (
    share_of_detections,
    share_of_mergers,
    uncovered_population,
)

FREE = {"H0": {"uniform": [20, 140]}, "Om0": {"uniform": [0, 1]}, "w0": {"uniform": [-3, -0.3]}}
FILES = values_of(Cosmology())


def joint_masses(mass_1_source, mass_2_source, slope=2.0):
    # It fades before 100 M☉, where only a fixed cosmology would end it.
    return (mass_1_source + mass_2_source) ** -(2 + slope) * torch.exp(-((mass_1_source / 65) ** 8))


MODELS = {
    "plain": {},
    "trends": {
        "spin": "gaussian_chi_eff",
        "trends": {"mpp": {"with": "redshift"}, "mu_chi_eff": {"with": "mass_1_source"}},
        "priors": {"mpp_slope": 2.0, "mu_chi_eff_slope": 1e-3}
        | {"mu_chi_eff": 0.05, "sigma_chi_eff": 0.2},
    },
    "spins": {
        "spin": "gwtc3_default",
        "priors": {"mu_chi": 0.3, "sigma_chi": 0.03, "xi_spin": 0.6, "sigma_spin": 1.2},
    },
    "function": {
        "subpopulations": {"other": {"mass": joint_masses}},
        "priors": {"other_fraction": 0.3},
    },
}


def pair(analysis, name, **changes):
    """A model with everything fixed, and the same with a free cosmology."""
    spec = MODELS[name] | changes
    priors = O3_LIKE | spec.pop("priors", {})
    return (analysis.replace(**spec, priors=priors | free) for free in ({}, FREE))


def test_shifts_are_those_of_a_universe_of_matter_alone():
    """There, the comoving distance is 2 (c/H0) (1 − 1/√(1 + z))."""
    frame = Frame(("H0",), Cosmology(70, 1), Support())
    hubble, written = torch.tensor([10.0, 70, 200]).double(), torch.linspace(0, 1.9, 50).double()
    shift, weight = frame.shifts({"H0": hubble}).at(written[:, None])
    before = (1 + written[:, None]).sqrt()
    root = (1 + (1 + 4 * (before**2 - before) * hubble / 70).sqrt()) / 2
    moved = shifted({"redshift": written[:, None]}, shift)["redshift"]
    torch.testing.assert_close(moved, root**2 - 1, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(weight[0], torch.ones(3).double(), atol=1e-5, rtol=0)
    assert frame.farthest_redshift({"H0": hubble}) == pytest.approx(root[-1, -1] ** 2 - 1)


@pytest.mark.parametrize("name", MODELS)
def test_the_likelihood_is_that_of_each_fixed_cosmology(analysis, name):
    """A fixed cosmology converts the samples by other code. The reference stays as it is."""
    fixed, free = pair(analysis, name)
    for cosmology, tolerance in (
        (Cosmology(), 1e-6),
        (Cosmology(130, 0.6), 1e-3),
        (DarkEnergyCosmology(35, 0.1, -2.0), 1e-3),
    ):
        expected = fixed.replace(cosmology=cosmology).exact.terms({})
        for found, known in zip(free.exact.terms(values_of(cosmology)), expected, strict=True):
            torch.testing.assert_close(found, known, atol=tolerance, rtol=tolerance / 10)


@pytest.mark.parametrize("name", ["open", "paired"])
def test_a_small_hubble_constant_may_put_masses_past_the_injections(analysis, device, name):
    """The mass function is normalised up to 100 M☉, but has no edge there to measure H0 with."""

    def flat(mass_1_source):
        return torch.ones_like(mass_1_source)

    def even_pairs(mass_2_source):
        return torch.ones_like(mass_2_source)

    mass = flat if name == "open" else {"name": flat, "pairing": even_pairs}
    priors = {"mmin": 2.0, "delta_m": 0.0, "lamb": 1.0, "rate": 1.0}
    priors |= {"beta": 0.0} if name == "open" else {}
    free = analysis.replace(mass=mass, priors=priors | {"H0": FREE["H0"]})
    rows = free.data.injections.samples

    # p(m1, q) = m1 / (98 (m1 − 2)), and R(z)/(1 + z) = 1.
    files, true = Cosmology(), Cosmology(25)
    redshift = true.redshift(files.luminosity_distance(rows["redshift"]))
    growth = (1 + rows["redshift"]) / (1 + redshift)
    first = rows["mass_1_source"] * growth
    jacobian = growth * files.distance_derivative(rows["redshift"])
    jacobian /= true.distance_derivative(redshift)
    density = first / (98 * (first - 2)) * true.differential_volume(redshift) * jacobian
    summands = density * rows.weight / rows.prior / ((2 * 0.998) ** 2 if rows.has_spins else 1)
    assert summands[first > 100].sum() > 0.1 * summands.sum()
    exposure = free.data.injections.analysis_time_yr / free.data.injections.total_generated
    known = exposure * summands[first <= 200].sum()
    assert free.exact.vt({"H0": 25.0}).item() == pytest.approx(known, rel=1e-3)
    fixed = analysis.replace(mass=mass, priors=priors).exact.vt({}).item()
    assert free.exact.vt({"H0": FILES["H0"]}).item() == pytest.approx(fixed, rel=1e-4)


def test_mmax_may_pass_the_injections_only_if_the_cosmology_is_inferred(analysis):
    assert analysis.replace(priors=FREE).prior.box["mmax"] == (50, 200)
    assert analysis.replace(priors={"H0": 70}).prior.box["mmax"] == (50, 100)
    broken = analysis.replace(priors=FREE, mass="broken_power_law_two_peaks")
    assert broken.prior.fixed["mmax"] == 200


def test_a_stated_redshift_max_ends_the_population_in_every_cosmology(analysis):
    fixed, free = pair(analysis, "plain", redshift_max=0.6)
    for cosmology in Cosmology(40), Cosmology(120):
        known = fixed.replace(cosmology=cosmology)
        values = values_of(cosmology)
        torch.testing.assert_close(
            free.exact.vt(values), known.exact.vt(O3_LIKE), rtol=1e-5, atol=0
        )
        whole = volume(free.model, O3_LIKE | values)
        torch.testing.assert_close(whole, volume(known.model, O3_LIKE), rtol=1e-6, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_tables_follow_the_moving_rows(analysis, device, name):
    _, free = pair(analysis, name, redshift_max=1.5)
    free = free.replace(priors=free.priors | {"mmax": 140.0})
    exact = free.exact.selection
    exact, hyper = exact.on(thinned(exact.integrand, 4000)), as_hyper(free.prior.sample(16), device)
    fitter = TableFitter([(exact.integrand, np.array([-50.0]))], hyper, device)
    fast = Tabulated(exact.integrand, fitter.tables(0.01, 1025, 10**6))
    known = integrate(exact, hyper)
    assert known.log_value.std() > 0.05
    for found, expected in zip(integrate(fast, hyper), known, strict=True):
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    # Sixteen points are read by the compiled loop, and three by plain torch.
    rows = slice(0, len(fast.integrand))
    by_row, few = (fast.summands(Batch(x), rows).double() for x in (hyper, select(hyper, slice(3))))
    torch.testing.assert_close(few.sum(0), by_row[:, :3].sum(0), rtol=1e-4, atol=0)
    torch.testing.assert_close(by_row.sum(0), fast.sums(Batch(hyper))[0, 0], rtol=1e-4, atol=0)


def test_the_gradient_is_the_slope(analysis):
    _, free = pair(analysis, "plain")
    point = {name: torch.tensor(1.2 * x).double().requires_grad_() for name, x in FILES.items()}
    gradients = torch.autograd.grad(free.exact.vt(point).log().sum(), list(point.values()))
    for (name, value), gradient in zip(point.items(), gradients, strict=True):
        below, above = free.exact.vt(point | {name: value.item() + np.array([-1e-6, 1e-6])}).log()
        assert gradient.item() == pytest.approx((above - below).item() / 2e-6, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "spins"])
def test_differences_in_log_likelihood_are_cosmo_models(shared, name):
    pytest.importorskip("gwpopulation")
    analysis = flowpop.Analysis.from_toml(shared / "reference/o3.toml", "cpu")
    analysis = analysis.replace(**MODELS[name] | {"priors": FREE})
    values = O3_LIKE | {"mmax": 100.0} | MODELS[name].get("priors", {})
    peer, random = gwpopulation_likelihood(analysis, "numpy"), np.random.default_rng(0)
    hyper = {key: value * random.uniform(0.85, 1.14, 8) for key, value in values.items()}
    for key, ends in (("H0", (40, 140)), ("Om0", (0.1, 0.9)), ("w0", (-1.5, -0.7))):
        hyper[key] = random.uniform(*ends, 8)
    terms = analysis.exact.terms(hyper)
    ours = terms.event_log_likelihood.sum(1) - len(analysis.events) * terms.expected.log()
    theirs = [peer({key: x[n] for key, x in hyper.items()}) for n in range(8)]
    assert ours.std() > 1
    assert np.std(ours.numpy() - theirs) < 0.03


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"priors": {"H0": {"uniform": [0, 200]}}}, "H0 runs from 0 to 200"),
        ({"priors": {"Om0": {"uniform": [0, 2]}}}, "Om0 runs from 0 to 2"),
        ({"priors": {"h0": 70}}, "no parameter 'h0'.*H0"),
    ],
)
def test_what_cannot_be_done_is_refused(analysis, changes, message):
    with pytest.raises(InputError, match=message):
        analysis.replace(**changes).choice()


@pytest.mark.slow
def test_p_det_follows_the_cosmology_as_the_injections_do(analysis):
    priors = mocks.PRIORS | {"H0": {"uniform": [40, 100]}}
    free = analysis.replace(priors=priors, inference={"selection": "neural_pdet"})
    values = O3_LIKE | {"H0": [45.0, 70.0, 95.0]}
    own, summed = (free.likelihood(exact).terms(values) for exact in (False, True))
    assert summed.log_vt[2] - summed.log_vt[0] > 5 * summed.vt_variance.max().sqrt()
    assert ((own.log_vt - summed.log_vt).abs() < 2.5 * summed.vt_variance.sqrt()).all()


def test_a_models_own_w0_stays_its_own(analysis):
    def bump(mass_1_source, w0):
        return torch.exp(-mass_1_source / w0)

    assert analysis.replace(mass=bump, priors={"w0": {"uniform": [5, 20]}}).model.frame is None


def test_the_share_outside_the_injections_is_what_a_wider_campaign_finds(analysis):
    heavy = O3_LIKE | {"alpha": 1.0, "mmax": 100.0, "lam": 0.0}
    _, free = pair(analysis, "plain")
    model, injections = free.model, free.data.injections
    cosmologies = {"H0": np.array([67.9, 120]), "Om0": 0.3065, "w0": -1.0}
    hyper = as_hyper(heavy | cosmologies)
    mergers = share_of_mergers(model, injections, hyper)
    detections = share_of_detections(model, injections, hyper)
    assert max(mergers[0], detections[0]) < 1e-4

    def beyond(mass, redshift):
        written = Cosmology().redshift(Cosmology(120).luminosity_distance(redshift))
        return np.mean(mass * (1 + redshift) / (1 + written) > 100)

    true_model = free.replace(cosmology=Cosmology(120), priors={}).model
    drawn = draw_sources(true_model, heavy, 5000)
    assert mergers[1] == pytest.approx(beyond(drawn["mass_1_source"], drawn["redshift"]), rel=0.15)
    found, _ = FoundSignals(true_model, heavy, 9.0**2).draw(3000, np.random.default_rng(0))
    known = beyond(found["mass_1_source"], found["redshift"])
    assert detections[1] == pytest.approx(known, rel=0.3)

    (inside,) = uncovered_population(model, injections, hyper, torch.tensor([1.0, 0]).double(), 400)
    assert not inside.denies
    (finding,) = uncovered_population(
        model, injections, hyper, torch.tensor([0, 1.0]).double(), 400
    )
    assert finding.denies
    assert finding.values["detections"] == pytest.approx(detections[1].item())


@pytest.mark.slow
@pytest.mark.parametrize("hubble", [40.0, 110.0])
def test_a_simulated_hubble_constant_is_recovered(search, hubble):
    """The masses are known here, so that some hundreds of events measure H0 well."""
    sizes = {"years": 8.0, "least_ifar_yr": 1.0, "samples": 200}
    truth = O3_LIKE | {"mmax": 70.0, "lam": 0.1, "rate": 8.0}
    catalog = simulate_catalog(truth | {"H0": hubble}, mocks.SMALL.model_copy(update=sizes), seed=1)
    analysis = flowpop.Analysis(
        mocks.with_true_p_astro(catalog),
        replace(search.injections, analysis_time_yr=8.0, gps_spans=()),
        priors=truth | {"H0": {"uniform": [20, 200]}},
        reference=mocks.SMALL.reference,
        ifar_threshold_yr=1.0,
        device="cpu",
    )
    scan = np.linspace(hubble - 20, hubble + 30, 21)
    chance = analysis.exact.terms({"H0": scan}).log_likelihood.softmax(0).numpy()
    mean = chance @ scan
    deviation = np.sqrt(chance @ (scan - mean) ** 2)
    assert abs(mean - hubble) < 3 * deviation < abs(hubble - 67.9)


@pytest.fixture(scope="module")
def sirens(analysis):
    inference = {"selection": "neural_vt", "smc": {"particles": 400}}
    priors = O3_LIKE | {"H0": FREE["H0"], "rate": {"log_uniform": [1, 200]}}
    small = {"vt": mocks.SMALL_VT | {"points": 500, "steps": 200}}
    return analysis.replace(priors=priors, inference=inference | small)


@pytest.fixture(scope="module")
def sirens_result(sirens):
    return sirens.run()


@pytest.mark.slow
def test_the_neural_vt_takes_the_cosmology(sirens, sirens_result):
    assert sirens_result.certificate.passed, sirens_result.certificate.verdict
    assert sirens_result.provenance["selection"] == "neural_vt"
    assert sirens.choice().emulator.card["inputs"] == ["H0"]
    fast, exact = (sirens_result.diagnostics[name] for name in ("fast_log_vt", "log_vt"))
    assert np.std(fast - exact) < 0.1 * np.std(exact)


def test_a_stored_result_shows_its_cosmology(sirens_result, tmp_path):
    sirens_result.save(tmp_path)
    result = flowpop.Result.load(tmp_path)
    assert "Cosmology" in (tmp_path / "report.html").read_text()
    assert "uncovered_population" in [finding.kind for finding in result.certificate.findings]
    assert result.curves["redshift"][-1] == 1.9 < result.model.support.redshift_max
    now, earlier = hubble_parameter(result, np.array([0.0, 1.0])).T
    assert np.median(now) == pytest.approx(result.quantiles["H0"][1], rel=0.02)
    np.testing.assert_allclose(earlier / now, np.sqrt(1 + 7 * 0.3065))
    # The volume within a redshift goes as H0⁻³.
    count = result.rate(redshift=(0, 1))
    scaled = count.draws * result.draws["H0"][count.rows] ** 3 / result.draws["rate"][count.rows]
    np.testing.assert_allclose(scaled, scaled[0], rtol=1e-3)


def test_reweighted_events_are_in_the_inferred_cosmology(analysis):
    def medians(one):
        hyper = as_hyper(one.prior.sample(4), one.exact.device)
        sums = one.exact.events, one.exact.selection
        table = compare_with_population(hyper, np.ones((4, len(one.names))), one.data.events, *sums)
        return table.events[["mass_1_source_reweighted", "redshift_reweighted"]]

    priors = O3_LIKE | {"lamb": {"uniform": [3, 3.001]}}
    known = medians(analysis.replace(priors=priors, cosmology=Cosmology(120)))
    found = medians(analysis.replace(priors=priors | {"H0": 120}))
    np.testing.assert_allclose(found, known, rtol=0.01)


@torch.no_grad()
def test_a_single_point_moves_the_rows_too(sirens, device):
    problem, point = sirens.problem(), torch.tensor([[0.7, 0.4]]).double().to(device)
    alone = problem.single()(point).item()
    assert alone == pytest.approx(problem.log_likelihood(point).item(), abs=0.01)


def test_simulate_takes_a_true_cosmology(tmp_path):
    (tmp_path / "true.toml").write_text("H0 = 150\nw0 = -0.8\n")
    sizes = "--years", 0.05, "--injections", 1000, "--samples", 20
    ran = mocks.command(
        "simulate", "--population", tmp_path / "true.toml", "--out", tmp_path, *sizes
    )
    assert ran.exit_code == 0, ran.output
    truth = json.loads((tmp_path / "truth.json").read_text())
    assert (truth["H0"], truth["w0"], "Om0" in truth) == (150, -0.8, False)
    priors = read_toml(tmp_path / "analysis.toml")["priors"]
    assert priors == {"H0": {"uniform": [20, 162]}, "w0": {"uniform": [-3, -0.3]}}
    with pytest.raises(InputError, match=r"H0 is 0\.7"):
        simulate_catalog(O3_LIKE | {"H0": 0.7}, RunSettings(), seed=1)
