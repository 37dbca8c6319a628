import json
from dataclasses import replace

import closed_channels as closed
import mocks
import numpy as np
import pytest
import stand_in_device
import torch
from device_work import is_read

import flowpop
from flowpop.integrals.direct import Direct
from flowpop.population.priors import as_hyper
from flowpop.results import plots
from flowpop.results.uncertainty import simulation_error
from flowpop.simulation.run import O3_LIKE, simulate_catalog
from flowpop.sums.choice import first_sums
from flowpop.validation.channel_errors import channel_findings, median_shifts, table_and_blur

pytestmark = pytest.mark.slow

TRUTH = {"alpha": 3.0, "clusters_mpp": 33.0, "clusters_fraction": 0.15, "rate": 20.0}
QUICK = {"smc": {"particles": 400}, "max_variance": np.inf, "selection": "grid"}


@pytest.fixture(scope="module")
def marginal():
    return simulate_catalog(closed.CLOSED | closed.VALUES | TRUTH, mocks.SMALL, seed=2)


@pytest.fixture(scope="module")
def known(marginal, search, device):
    """A simulated run with marginal events, under the channels' closed forms."""
    return flowpop.Analysis(
        mocks.with_true_p_astro(marginal),
        search.injections,
        **closed.CLOSED,
        priors=closed.VALUES | closed.SETTINGS,
        reference=mocks.SMALL.reference,
        inference=QUICK,
        device=device,
    )


@pytest.fixture(scope="module")
def learnt(known, flows):
    others = {"clusters": {"synthesis": flows["clusters"]}}
    return known.replace(
        spin="isotropic", synthesis=flows["field"], subpopulations=others, priors={}
    )


@pytest.fixture(scope="module")
def inferred(learnt):
    return learnt.run()


def test_the_posterior_is_that_of_the_closed_forms(inferred, known):
    true = known.run()
    assert inferred.certificate.passed, inferred.certificate.verdict
    assert (inferred.events["p_astro"] < 0.5).any()
    for name, (_, median, _) in true.quantiles.items():
        sampling = 1.25 * true.draws[name].std() * np.sqrt(2 / true.effective_size)
        error = np.hypot(simulation_error(inferred, name), sampling)
        assert abs(inferred.quantiles[name][1] - median) < 3 * error < true.draws[name].std()
    for column in ("p_astro", "clusters_probability"):
        assert (inferred.events[column] - true.events[column]).abs().mean() < 0.04
    assert inferred.log_evidence == pytest.approx(true.log_evidence, abs=1.5)


def test_fractions_of_mergers_and_of_detections(inferred, learnt):
    rows = slice(0, 20)
    hyper, draws = inferred.hyper(rows), {n: x[rows] for n, x in inferred.draws.items()}
    share = draws["clusters_fraction"]
    exact = learnt.likelihood(exact=True)
    detected = (
        share * (exact.vt(hyper | {"clusters_fraction": 1.0}) / exact.vt(hyper)).cpu().numpy()
    )
    assert draws["clusters_detected_fraction"] == pytest.approx(detected, abs=0.005)

    z = np.linspace(0, 1.9, 400)
    volume = flowpop.Cosmology().differential_volume(z) / (1 + z)
    field, clusters = (volume @ (1 + z) ** slope for slope in (2.7, 1.5))
    merging = share * clusters / (share * clusters + (1 - share) * field)
    assert draws["clusters_merger_fraction"] == pytest.approx(merging, rel=0.12)
    assert draws["main_merger_fraction"] + draws["clusters_merger_fraction"] == pytest.approx(1)


def test_the_other_flows_are_weighed_as_the_exact_likelihood_would(inferred, learnt):
    exact, stored = learnt.likelihood(exact=True), inferred.other_flows
    hyper, logs = as_hyper(inferred.hyper(stored["rows"][::8]), exact.device), []
    for model in map(exact.model.with_member, range(len(stored["log_ratios"]))):
        events, selection = (
            Direct(own.integrand.with_model(model, hyper), exact.device)
            for own in (exact.events, exact.selection)
        )
        logs.append(replace(exact, events=events, selection=selection).log_prob(hyper).cpu())
    true = (torch.stack(logs) - logs[0]).numpy()
    # A third of an error, added in quadrature, would change it by 5%.
    assert (stored["log_ratios"][:, ::8] - true).std(1).mean() < true.std(1).mean() / 3
    assert stored["log_ratios"][:, ::8] == pytest.approx(true, abs=0.1)


def test_a_tilted_likelihood_shifts_a_normal_median_by_its_slope():
    values = np.random.default_rng(0).standard_normal(20_000)
    slopes = np.array([0, -0.1, 0.3, -0.4])
    shifts = median_shifts(np.tile(values, (4, 1)), slopes[:, None] * values)
    assert table_and_blur(shifts) == pytest.approx([0.125**0.5, -0.1], abs=0.01)


def test_a_blur_or_a_table_that_matters_is_reported(learnt):
    errors = {"fine": np.array([0.3, 0.2]), "blurred": np.array([0.1, -0.4])}
    found = channel_findings(learnt.model, errors | {"rough": np.array([1.2, 0])}, {})
    assert {one.kind: (list(one.values), one.denies) for one in found} == {
        "blur": (["blurred"], False),
        "rough_channel": (["rough"], True),
    }


def test_a_saved_result_has_its_flows_and_their_errors(inferred, tmp_path):
    inferred.save(tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["simulation_error"].keys() >= summary["quantiles"].keys() | {"log_evidence"}
    assert 0 < summary["simulation_error"]["rate"]["table"] < inferred.draws["rate"].std()
    page = (tmp_path / "report.html").read_text()
    assert "Held-out fit" in page and "Simulation error" in page

    loaded = flowpop.Result.load(tmp_path)
    assert len(plots.channels(loaded).axes) == 8
    answer = loaded.rate()
    assert answer.draws == pytest.approx(loaded.draws["rate_z0p2"][answer.rows], rel=0.01)
    stated = np.hypot(*loaded.simulation_errors["rate_z0p2"])
    assert answer.simulation_error == pytest.approx(stated, rel=0.2)
    narrowed = loaded.with_priors({"alpha": {"uniform": [2, 4]}})
    assert narrowed.other_flows["log_ratios"].min() < -1e10


def test_beside_a_parametric_population_and_an_event_that_nothing_explains(learnt, flows):
    loud = [event for event in learnt.data.events if event.p_astro > 0.99][:5]
    coordinates = loud[0].samples.coordinates
    stray = {"mass_1_source": np.linspace(85, 95, 400), "mass_ratio": np.linspace(0.1, 0.2, 400)}
    odd = replace(
        loud[0],
        name="odd",
        samples=replace(loud[0].samples, coordinates=coordinates | stray),
        gps=None,
    )
    field = {"synthesis": flows["field"]}
    beside = learnt.replace(
        events=[*loud[1:], odd],
        synthesis=None,
        subpopulations={"field": field},
        priors=O3_LIKE | {"mmax": 60, "rate": {"log_uniform": [0.1, 100]}, "field_alpha": 3},
    ).run()
    named = {one.kind: one for one in beside.certificate.findings}
    assert list(named["unexplained"].values) == ["odd"]
    assert beside.events["field_probability"].iloc[-1] == pytest.approx(
        beside.events["p_astro"].iloc[-1]
    )


def test_the_reference_population_may_be_the_channels(learnt):
    terms = learnt.replace(reference=TRUTH).likelihood(exact=True).terms(TRUTH)
    assert terms.p_astro[0].tolist() == pytest.approx([e.p_astro for e in learnt.data.events])


def test_other_peoples_samplers_and_gradients(learnt):
    exact, target = learnt.likelihood(exact=True), learnt.target()
    point = np.array([TRUTH[name] for name in target.names])
    assert target.log_likelihood(point) == pytest.approx(exact.log_prob(TRUTH).item(), abs=0.2)
    alpha = torch.tensor([2.9], dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(exact.log_prob(TRUTH | {"alpha": alpha}), alpha)
    ends = exact.log_prob(TRUTH | {"alpha": torch.tensor([2.899, 2.901], dtype=torch.float64)})
    assert slope.item() == pytest.approx(ends.diff().item() / 0.002, rel=1e-3)


def test_training_and_a_run_on_another_device(known, stand_in, monkeypatch):
    spec = {"table": closed.table(closed.CLUSTERS, "mpp", 200), "parameters": ["mpp"]}
    spec |= {"steps": 3, "resamples": 2, "width": 4}
    events = [replace(e, samples=e.samples.select(slice(64))) for e in known.events[:3]]
    total = known.injections.total_generated * 1000 / len(known.injections.samples)
    small = known.replace(
        events=events,
        injections=known.injections.select(slice(1000), total_generated=total),
        spin="isotropic",
        synthesis=spec,
        subpopulations={},
        priors={},
        inference={"smc": {"particles": 100}, "refinements": 0},
    )
    point = {"mpp": 30.0, "rate": 2.0}
    on_cpu = small.replace(device="cpu").likelihood(exact=True).log_prob(point).item()
    assert small.likelihood(exact=True).log_prob(point).item() == pytest.approx(on_cpu, abs=1e-3)
    assert small.run().provenance["device"] == str(stand_in)

    points, sums = small.prior.sample_cube(16).to(stand_in), first_sums(small.study)
    sums.posterior(points)
    on_device = stand_in_device._run

    def watched(operation, *arguments, **options):
        assert not is_read(operation, arguments, options)
        return on_device(operation, *arguments, **options)

    monkeypatch.setattr(stand_in_device, "_run", watched)
    sums.posterior(points)
