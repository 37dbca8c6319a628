"""Saved work and networks serve only the model that they were made for, and NaN is never zero."""

import numpy as np
import pytest
import torch
from mocks import PRIORS

from flowpop import InputError
from flowpop.population.component import Component, Factor
from flowpop.population.priors import Uniform
from flowpop.simulation.run import O3_LIKE


class Killed(Exception):
    pass


class Switching(Component):
    """χ_eff is narrower below the mass `split`."""

    def __init__(self, split):
        self.split = split

    def priors(self, support):
        return {}

    def factors(self, hyper, domain):
        def density(chi_eff, mass):
            width = torch.where(mass < self.split, 0.1, 0.25)
            return torch.exp(-0.5 * (chi_eff / width) ** 2) / (width * (2 * torch.pi) ** 0.5)

        return [Factor(("chi_eff", "mass_1_source"), density)]


@pytest.fixture(scope="module")
def quick(analysis):
    return analysis.replace(inference={"smc": {"particles": 200}, "max_variance": 20})


@pytest.fixture(scope="module")
def edited(quick):
    """Two analyses whose models have one name, and agree at all of the model's fixed sources."""
    before, after = (quick.replace(spin=Switching(split)) for split in (9.5, 12))
    assert torch.equal(*(one.model.signature(O3_LIKE) for one in (before, after)))
    return before, after


@pytest.mark.slow
def test_an_edited_model_does_not_resume_the_old_posterior(edited, tmp_path):
    before, after = edited
    old = before.replace().run(tmp_path)
    new = after.replace().run(tmp_path)
    assert new.summary() == after.replace().run().summary()
    assert abs(new.log_evidence - old.log_evidence) > 0.05


@pytest.mark.slow
def test_an_edit_that_only_the_posterior_meets_is_noticed(quick, tmp_path):
    def with_step(height, place):
        def rate(redshift, lamb={"uniform": [0, 6]}):  # noqa: B006
            return (1 + redshift) ** (lamb + height * ((lamb - place).abs() < 0.03))

        return quick.replace(redshift=rate, inference={"smc": {"particles": 400}})

    # The step lies between two of the prior draws that make an analysis's key.
    drawn = with_step(0, 0).prior.sample(64)["lamb"].sort().values[8:32]
    place = drawn[drawn.diff().argmax() :][:2].mean().item()
    before, after = with_step(0, place), with_step(1, place)
    assert before.key == after.key
    old = before.run(tmp_path)
    assert after.run(tmp_path).summary() == after.replace().run().summary() != old.summary()


def test_a_vt_emulator_is_refused_for_an_edited_model(edited, tmp_path):
    before, after = edited
    emulator = before.replace(inference={"vt": {"points": 256, "steps": 20}}).train_vt()
    emulator.save(tmp_path / "vt.safetensors")
    named = {"checkpoint": str(tmp_path / "vt.safetensors")}
    assert before.replace(inference=named).choice().selection == "neural_vt"
    with pytest.raises(InputError, match="same name that gives another VT"):
        after.replace(inference=named).choice()


def holed(lamb, value):
    """`value` where lamb is in a gap that none of the trial draws of the prior falls in."""
    return torch.where((lamb - 3).abs() < 0.005, value, 1.0)


@pytest.mark.parametrize("value", [torch.nan, -1.0])
@pytest.mark.parametrize("role", ["redshift", "mass", "spin"])
def test_a_model_that_is_undefined_for_some_parameters_is_an_error(analysis, role, value):
    def redshift(redshift, gap={"uniform": [2.5, 3.5]}):  # noqa: B006
        return (1 + redshift) ** 3 * torch.where(redshift > 0.3, holed(gap, value), 1)

    def mass(mass_1_source, mass_ratio, gap={"uniform": [2.5, 3.5]}):  # noqa: B006
        return mass_1_source**-2 * mass_ratio * torch.where(mass_ratio > 0.9, holed(gap, value), 1)

    def spin(chi_eff, gap={"uniform": [2.5, 3.5]}):  # noqa: B006
        return (1 - chi_eff**2) ** 4 * torch.where(chi_eff > 0.2, holed(gap, value), 1)

    priors = {"rate": {"log_uniform": [1, 1e4]}} | ({} if role == "mass" else PRIORS)
    with pytest.raises(InputError, match=r"(NaN|negative).* gap = (2\.99|3\.00|3\b)"):
        analysis.replace(**{role: locals()[role]}, priors=priors).run()


class Holed(Component):
    def priors(self, support):
        return {"lamb": Uniform(-6, 6)}

    def factors(self, hyper, domain):
        lamb = hyper["lamb"]
        return [Factor(("redshift",), lambda z: (1 + z) ** lamb * holed(lamb, torch.nan))]


def test_every_way_to_the_likelihood_names_the_parameters(analysis):
    study = analysis.replace(redshift=Holed)
    point, message = O3_LIKE | {"lamb": 3.001}, r"NaN.* alpha = 3\.5, beta = .*lamb = 3\.001"
    with pytest.raises(InputError, match=message):
        study.exact.log_prob(point)
    with pytest.raises(InputError, match=r"NaN.* lamb = (2\.99|3\.00)"):
        study.run()
    target = study.replace(inference={"selection": "exact"}).target()
    row = [point[name] for name in target.names]
    for points in (row, [row] * 20):
        with pytest.raises(InputError, match=message):
            target.log_likelihood(points)


def test_a_model_that_is_nan_only_at_a_node_or_in_single_precision_is_right(quick):
    def plain(redshift, lamb={"uniform": [0, 6]}):  # noqa: B006
        return (1 + redshift) ** lamb

    def awkward(chi_eff):
        return torch.sin(chi_eff + 1) / (chi_eff + 1) * (1 - chi_eff**2) ** 4

    def overflowing(redshift, lamb={"uniform": [0, 6]}):  # noqa: B006
        return plain(redshift, lamb) * (torch.exp(20 * lamb) / torch.exp(20 * lamb))

    study = quick.replace(redshift=overflowing, spin=awkward)
    hyper = O3_LIKE | {"lamb": np.array([3.0, 4.6, 5.5])}
    true = quick.replace(redshift=plain, spin=awkward).exact.vt(hyper).cpu()
    assert study.likelihood().vt(hyper).cpu() == pytest.approx(true, rel=0.02)


@pytest.mark.slow
def test_a_job_that_is_always_stopped_within_the_exact_check_still_ends(analysis, tmp_path):
    study = analysis.replace(inference={"smc": {"particles": 2000}})
    starts = []

    def stop_after_a_batch(stage, fraction):
        if stage == "Checking against exact Monte Carlo" and fraction < 1:
            heard.append(fraction)
            if len(heard) == 2:
                raise Killed

    for _ in range(12):
        heard = []
        try:
            resumed = study.replace(progress=stop_after_a_batch).run(tmp_path)
            break
        except Killed:
            starts.append(heard[0])
    assert len(starts) > 1 and starts == sorted(set(starts))
    assert resumed.summary() == study.run().summary()


@pytest.mark.slow
def test_influence_takes_a_result_with_p_det(quick):
    study = quick.replace(inference={"selection": "neural_pdet", "pdet": {"steps": 100}})
    result = study.run()
    assert set(study.influence(result, rerun=False)["name"]) == set(study.names)
    fewer = study.injections.select(slice(50, None))
    for other in (study.replace(injections=fewer), study.replace(spin=Switching(12))):
        with pytest.raises(InputError, match="not from this analysis"):
            other.influence(result)
