"""What a run says of its priors and events, and when that denies the certificate."""

from dataclasses import replace

import numpy as np
import pytest

from flowpop import Analysis, Result
from flowpop.simulation.run import O3_LIKE


def finding(result, kind):
    (found,) = (one for one in result.certificate.findings if one.kind == kind)
    return found


def with_event(analysis, index, samples):
    events = list(analysis.events)
    events[index] = replace(events[index], samples=samples)
    return analysis.replace(events=events), events[index].name


@pytest.mark.slow
def test_a_rate_against_its_priors_edge_is_not_certified(analysis, tmp_path):
    result = analysis.replace(
        priors=analysis.priors | {"rate": {"log_uniform": [30, 900]}, "lamb": 3}
    ).run()
    assert result.certificate.status == "unreliable"
    assert "The rate piles against the edge of its prior, 30" in result.certificate.verdict
    assert {"kind": "piled_prior", "values": {"rate": 30}, "denies": True}.items() <= (
        result.summary()["certificate"]["findings"][0].items()
    )
    result.save(tmp_path)
    assert Result.load(tmp_path).certificate == result.certificate
    assert "The rate piles" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_another_parameter_against_an_edge_is_named(analysis):
    result = analysis.replace(priors=analysis.priors | {"alpha": {"uniform": [-4, 2]}}).run()
    assert finding(result, "piled_prior").values["alpha"] == 2
    assert not finding(result, "piled_prior").denies


@pytest.mark.slow
def test_an_under_sampled_marginal_event_is_named(analysis):
    index = int(np.argmin([abs(event.p_astro - 0.3) for event in analysis.events]))
    thin, name = with_event(analysis, index, analysis.events[index].samples.select(slice(8)))
    assert finding(thin.run(), "few_samples").values[name] <= 8


@pytest.mark.slow
def test_a_real_event_with_one_sample_is_not_certified(analysis):
    index = int(np.argmax([event.p_astro for event in analysis.events]))
    rows = analysis.events[index].samples
    thin, name = with_event(analysis, index, rows.select([rows["mass_ratio"].argmax()] * 50))
    result = thin.replace(inference={"max_variance": 10}).run()
    assert result.certificate.status == "unreliable"
    assert finding(result, "few_samples").values == {name: pytest.approx(1)}


@pytest.mark.slow
def test_an_event_pushed_out_of_the_support(shared, device):
    analysis = Analysis.from_toml(shared / "reference/o3.toml", device)
    index = next(
        n
        for n, event in enumerate(analysis.events)
        if event.name.startswith("GW190521_03") or event.name == "GW190521"
    )
    rows = analysis.events[index].samples
    heavier = {**rows.coordinates, "mass_1_source": 1.4 * rows["mass_1_source"]}
    moved, name = with_event(analysis, index, replace(rows, coordinates=heavier))
    result = moved.replace(inference={"smc": {"particles": 500}, "selection": "grid"}).run()
    assert not result.certificate.passed
    assert finding(result, "outside_support").values == {name: pytest.approx(0.98, abs=0.01)}


def test_the_reference_never_follows_the_model(shared, device):
    analysis = Analysis.from_toml(shared / "reference/o3_marginal.toml", device)
    near = analysis.replace(redshift_max=0.8)
    p_astro = near.likelihood(exact=True).terms(O3_LIKE).p_astro[0]
    assert p_astro[near.names.index("GW190805_211137")].item() == pytest.approx(0.49, abs=0.01)
    other = analysis.replace(cosmology=replace(analysis.cosmology, hubble_constant=74))
    np.testing.assert_allclose(other.log_reference, analysis.log_reference, atol=1e-6)


@pytest.mark.slow
def test_a_cut_is_a_note_only_if_the_priors_are_not_the_models_own(analysis):
    spins = {"xi_spin": 0.5, "sigma_spin": 1.0}
    settings = {"smc": {"particles": 100}, "max_variance": 50}
    for own, is_noted in (({}, False), ({"mu_chi": {"uniform": [0, 0.8]}}, True)):
        priors = analysis.priors | {"alpha": 3.5, "beta": 1.1} | spins | own
        run = analysis.replace(spin="gwtc3_default", priors=priors, inference=settings).run()
        (cut,) = (one for one in run.certificate.findings if one.kind == "cut_prior")
        assert (cut.message in run.certificate.notes) == is_noted
