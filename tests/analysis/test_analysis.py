import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from example_models import log_normal, near_equal
from mocks import worst_shift

from flowpop import Analysis, InputError
from flowpop.simulation.run import O3_LIKE


class Killed(Exception):
    pass


def without(events, **blanks):
    return [replace(event, **blanks) for event in events]


def test_one_threshold_cuts_events_and_injections(analysis):
    study = analysis.replace(ifar_threshold_yr=2.0)
    assert study.names == [event.name for event in analysis.events if event.ifar_yr > 2]
    assert len(study.data.injections.samples) == (analysis.injections.ifar_yr > 2).sum()
    assert len(study.names) < len(analysis.events)


def test_events_and_injections_that_do_not_belong_together(analysis):
    events, injections = analysis.events, analysis.injections
    for changes, message in (
        ({"injections": replace(injections, ifar_yr=None), "ifar_threshold_yr": 1}, "no ifar_yr"),
        ({"ifar_threshold_yr": 0.01}, "lacks the rows below it"),
        ({"events": [replace(events[0], gps=1e9), *events[1:]]}, "Outside the time.*S00000"),
        ({"events": [*events, events[2]]}, "more than once: S00002"),
        ({"events": without(events, ifar_yr=0.01)}, "No event has IFAR"),
        ({"redshift_max": 2.3}, "past that of the injections"),
        ({"reference": None}, r"p_astro needs \[reference\]"),
        ({"reference": {"rate": 20, "alpha": 2}}, "gives no value for beta"),
        ({"events": without(events, p_astro=None)}, "all_candidates_real"),
        ({"events": [replace(events[0], p_astro=None), *events[1:]]}, "but not S00000"),
    ):
        with pytest.raises(InputError, match=message):
            analysis.replace(**changes)


def test_a_new_threshold_must_reach_the_events(analysis, simulated_folder):
    with pytest.raises(InputError, match="no ifar_yr for S00000"):
        analysis.replace(events=without(analysis.events, ifar_yr=None)).sweep([0.5, 1.0])
    with pytest.raises(InputError, match=r"were read at IFAR > 0\.2 yr"):
        Analysis.from_toml(simulated_folder / "quick.toml").replace(ifar_threshold_yr=0.1)


def test_a_pipelines_p_astro_never_enters_the_likelihood(analysis):
    plain = analysis.replace(events=without(analysis.events, p_astro=None), ifar_threshold_yr=1)
    listed = plain.replace(events=without(plain.events, p_astro_pipeline=0.2))
    first, second = (one.likelihood(exact=True).log_prob(O3_LIKE) for one in (plain, listed))
    assert first == second > -math.inf


@pytest.mark.slow
def test_a_seed_gives_one_result_and_a_killed_run_continues_to_it(analysis, result, tmp_path):
    reports = []

    def killer(stage, fraction):
        if stage == "Sampling" and fraction > 0.3:
            raise Killed

    with pytest.raises(Killed):
        analysis.replace(progress=killer).run(tmp_path)
    resumed = analysis.replace(progress=lambda *report: reports.append(report)).run(tmp_path)
    assert min(done for stage, done in reports if stage == "Sampling") >= 0.3
    assert resumed.summary() == result.summary()

    changed = analysis.replace(priors=analysis.priors | {"mpp": 30})
    assert changed.run(tmp_path).summary() == changed.run().summary() != result.summary()
    assert analysis.replace(inference={"seed": 2}).run().quantiles != result.quantiles


@pytest.mark.slow
def test_every_path_gives_the_same_posterior(analysis, result):
    other = analysis.replace(inference={"selection": "separable", "seed": 5}).run()
    assert other.certificate.passed
    assert other.log_evidence == pytest.approx(result.log_evidence, abs=0.1)
    assert worst_shift(other.quantiles, result.quantiles) < 0.15


def test_inferred_p_astro_is_equation_6(analysis, result):
    terms = analysis.likelihood(exact=True).terms(result.draws)
    np.testing.assert_allclose(
        result.events["p_astro"], result.weights @ terms.p_astro.cpu().numpy(), atol=1e-4
    )
    np.testing.assert_allclose(
        result.draws["rate_z0p2"], result.draws["rate"] * 1.2 ** result.draws["lamb"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("mass", [log_normal, near_equal])
def test_a_users_function_gets_a_fast_path_and_a_certificate(analysis, mass):
    priors = {"lamb": 3, "rate": {"log_uniform": [1, 2000]}}
    settings = {"smc": {"particles": 200}}
    result = analysis.replace(mass=mass, priors=priors, inference=settings).run()
    assert result.provenance["selection"] == "grid"
    assert result.certificate.passed


def test_a_model_that_returns_nan_is_reported(analysis):
    def broken(mass_1_source, slope={"uniform": [-1, 1]}):  # noqa: B006
        return mass_1_source**-2 * torch.sqrt(slope)

    with pytest.raises(InputError, match="broken"):
        analysis.replace(mass=broken, priors={}).run()


@pytest.mark.slow
def test_leaving_out_by_reweighting_agrees_with_running_again(analysis):
    larger = analysis.replace(inference={"smc": {"particles": 3000}})
    whole = larger.run()
    table = larger.influence(whole, rerun=False)
    top = table[table["method"] == "reweighted"].iloc[0]
    rest = larger.replace(events=[e for e in analysis.events if e.name != top["name"]]).run()
    before, after = (one.posterior[top["parameter"]] for one in (whole, rest))
    assert top["influence"] > 0.25
    assert top[f"shift_{top['parameter']}"] == pytest.approx(
        (before.mean() - after.mean()) / before.std(), abs=0.12
    )
    with pytest.raises(InputError, match="not from this analysis"):
        analysis.influence(rest)


@pytest.mark.slow
def test_the_event_that_sets_an_edge_is_left_out_by_running_again(analysis):
    light = [e for e in analysis.events if np.quantile(e.samples["mass_1_source"], 0.9) < 45][:8]
    rows = light[0].samples
    moved = replace(rows, coordinates={**rows.coordinates, "mass_1_source": 80 + rows["a_1"]})
    edged = analysis.replace(
        events=[*light, replace(light[0], name="heavy", samples=moved, gps=None, p_astro=1.0)],
        priors=O3_LIKE | {"lam": 0, "alpha": 1, "mmax": {"uniform": [30, 100]}, "rate": 5},
        inference={"smc": {"particles": 300}},
    )
    top = edged.influence(edged.run()).iloc[0]
    assert (top["name"], top["parameter"], top["method"]) == ("heavy", "mmax", "rerun")
    assert top["influence"] > 3
