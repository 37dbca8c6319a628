"""Effective spins, trends, conditional functions and mixtures, against separately written sums."""

from dataclasses import replace

import numpy as np
import oracle
import pytest
import torch
from example_models import widening
from scipy import stats

import flowpop
from flowpop import InputError, PopulationModel
from flowpop.population.priors import Uniform
from flowpop.population.shapes import truncated_normal
from flowpop.simulation.run import O3_LIKE

CHI = {"mu_chi_eff": 0.06, "sigma_chi_eff": 0.15}
WITH_Z = {"with": "redshift", "pivot": 0.5}
HEAVY = {f"heavy_{name}": value for name, value in O3_LIKE.items() if name not in ("rate", "lamb")}
HEAVY |= {"heavy_alpha": 1.3, "heavy_mmin": 9.0, "heavy_mmax": 100.0, "heavy_fraction": 0.1}
HEAVY |= {"heavy_mu_chi_eff": 0.3, "heavy_sigma_chi_eff": 0.25}
TWO = {"heavy": {"mass": "power_law_peak", "spin": "gaussian_chi_eff"}}


@pytest.fixture(scope="module")
def confident(analysis):
    events = [replace(event, p_astro=None) for event in analysis.events if event.ifar_yr > 10][:8]
    return analysis.replace(events=events, reference=None, ifar_threshold_yr=10)


def plain(samples, **changes):
    return oracle.summands(samples, O3_LIKE | changes)


def heavy(samples):
    own = {name.removeprefix("heavy_"): value for name, value in HEAVY.items()}
    return plain(samples, **own) * oracle.chi_eff_ratio(samples, 0.3, 0.25)


def q_and_z_trends(s):
    mean = 0.06 - 0.4 * (s["mass_ratio"] - 0.5)
    return plain(s) * oracle.chi_eff_ratio(s, mean, 0.15 * np.exp(0.8 * (s["redshift"] - 0.5)))


def share_grows(s):
    share = 0.1 * np.exp(1.2 * (s["redshift"] - 0.5))
    return (1 - share) * plain(s) + share * heavy(s)


def slope_of_mass(s):
    """With no taper, the mass ratio's density has a closed form."""
    beta, least = (
        1.1 + 0.02 * (s["mass_1_source"] - 30),
        (5 / s["mass_1_source"]).clip(max=0.999999),
    )
    pairing = (beta + 1) * s["mass_ratio"] ** beta / (1 - least ** (beta + 1))
    return plain(s, delta_m=0, beta=0) * pairing * (1 - least)


CASES = {
    "chi_eff": (
        {"spin": "gaussian_chi_eff"},
        CHI,
        lambda s: plain(s) * oracle.chi_eff_ratio(s, 0.06, 0.15),
    ),
    "two trends in chi_eff": (
        {
            "spin": "gaussian_chi_eff",
            "trends": {
                "mu_chi_eff": {"with": "mass_ratio", "pivot": 0.5},
                "sigma_chi_eff": WITH_Z | {"log": True},
            },
        },
        CHI | {"mu_chi_eff_slope": -0.4, "sigma_chi_eff_slope": 0.8},
        q_and_z_trends,
    ),
    "a drifting peak": (
        {"trends": {"mpp": WITH_Z}},
        {"mpp_slope": 3.0},
        lambda s: oracle.summands_in_slices(s, lambda z: O3_LIKE | {"mpp": 34 + 3 * (z - 0.5)}),
    ),
    "an evolving beta": (
        {"mass": "power_law_peak_evolving_beta"},
        {"beta_z": 2.0},
        lambda s: oracle.summands_in_slices(s, lambda z: O3_LIKE | {"beta": 1.1 + 2 * z}),
    ),
    "beta with the primary's mass": (
        {"trends": {"beta": {"with": "mass_1_source", "pivot": 30}}},
        {"beta_slope": 0.02, "delta_m": 0},
        slope_of_mass,
    ),
    "a conditional function": (
        {"spin": widening},
        {"width": 0.2, "growth": 1.5},
        lambda s: plain(s) * oracle.chi_eff_ratio(s, 0, 0.2 * (1 + s["redshift"]) ** 1.5),
    ),
    "a pairing function": (
        {"mass": {"name": "power_law_peak", "pairing": lambda mass_ratio, k=2.5: mass_ratio**k}},
        {"beta": None},
        lambda s: plain(s, beta=2.5),
    ),
    "a mixture": ({"subpopulations": TWO}, HEAVY, lambda s: 0.9 * plain(s) + 0.1 * heavy(s)),
    "a mixture with a trend": (
        {"subpopulations": TWO, "trends": {"heavy_fraction": WITH_Z | {"log": True}}},
        HEAVY | {"heavy_fraction_slope": 1.2},
        share_grows,
    ),
}


def fixed(values):
    return {name: value for name, value in (O3_LIKE | values).items() if value is not None}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_exact_path_against_plain_numpy(confident, case):
    model, values, weights = CASES[case]
    analysis = confident.replace(**model, priors=fixed(values))
    expected = oracle.confident_likelihood(*analysis.data[:2], weights)
    terms = analysis.likelihood(exact=True).terms({})
    assert terms.log_likelihood.item() == pytest.approx(expected, abs=0.01)


def test_posteriors_with_only_aligned_components_serve_a_model_of_chi_eff(confident):
    def aligned(event):
        rows = event.samples
        columns = {name: rows[name] for name in ("mass_1_source", "mass_ratio", "redshift")}
        columns |= {f"chi_{n}": rows[f"a_{n}"] * rows[f"cos_tilt_{n}"] for n in (1, 2)}
        columns["prior"] = rows.prior * (2 * 0.998) ** 2
        return replace(event, samples=flowpop.Samples.from_columns(columns))

    whole = confident.replace(spin="gaussian_chi_eff", priors=fixed(CHI))
    partial = whole.replace(events=list(map(aligned, whole.events)))
    first, second = (a.likelihood(exact=True).terms({}).log_likelihood for a in (whole, partial))
    assert first.item() == pytest.approx(second.item(), abs=1e-6)
    with pytest.raises(InputError, match=r"no spin columns for chi_p.*models of chi_eff alone"):
        partial.replace(spin="gaussian_chi_eff_chi_p").likelihood(exact=True)


@pytest.mark.slow
def test_a_users_component_takes_a_trend(confident):
    class Magnitudes(flowpop.Component):
        def priors(self, support):
            return {"mean": Uniform(0, 1)}

        def factors(self, hyper, domain):
            normal = truncated_normal(hyper["mean"], torch.full_like(hyper["mean"], 0.3), 0.0, 1.0)
            return [flowpop.Factor((name,), lambda a: normal(a) / 2) for name in ("a_1", "a_2")]

    def weights(s):
        mean = 0.2 + 0.004 * s["mass_1_source"].clip(max=100)
        each = [
            stats.truncnorm.pdf(s[a], -mean / 0.3, (1 - mean) / 0.3, mean, 0.3)
            for a in ("a_1", "a_2")
        ]
        return plain(s) * 0.998**2 * each[0] * each[1]

    analysis = confident.replace(
        spin=Magnitudes,
        trends={"mean": {"with": "mass_1_source"}},
        priors=fixed({"mean": 0.2, "mean_slope": 0.004}),
    )
    expected = oracle.confident_likelihood(*analysis.data[:2], weights)
    for exact in (True, False):
        terms = analysis.likelihood(exact).terms({})
        assert terms.log_likelihood.item() == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_a_result_gives_each_subpopulations_rate_and_members(confident):
    priors = fixed(HEAVY | {"heavy_fraction": {"uniform": [0, 0.5]}})
    priors["rate"] = {"log_uniform": [1, 200]}
    result = confident.replace(subpopulations=TWO, priors=priors).run()
    assert result.certificate.passed
    draws = result.draws
    np.testing.assert_allclose(draws["heavy_rate"], draws["rate"] * draws["heavy_fraction"])
    np.testing.assert_allclose(
        draws["main_rate_z0p2"] + draws["heavy_rate_z0p2"], draws["rate_z0p2"]
    )
    membership, share = result.summary()["membership"], draws["heavy_fraction"]
    for event in confident.events:
        first, second = (
            (1 - share) * plain(event.samples).mean(),
            share * heavy(event.samples).mean(),
        )
        expected = result.weights @ (second / (first + second))
        assert membership["heavy"][event.name] == pytest.approx(expected, abs=0.01)
        assert membership["main"][event.name] == pytest.approx(1 - expected, abs=0.01)


def test_the_default_shares_are_flat_on_the_simplex():
    others = {name: {"redshift": "power_law"} for name in "abcdefgh"}
    draws = PopulationModel(subpopulations=others).prior().sample(2000)
    for name in "adh":
        assert stats.kstest(draws[f"{name}_fraction"], stats.beta(1, 8).cdf).statistic < 0.03


def test_the_prior_keeps_a_trending_width_positive_at_every_redshift():
    model = PopulationModel(spin="gaussian_chi_eff", trends={"sigma_chi_eff": WITH_Z})
    draws = model.prior({"sigma_chi_eff_slope": {"uniform": [-1, 1]}}).sample(500)
    ends = draws["sigma_chi_eff"] + draws["sigma_chi_eff_slope"] * torch.tensor([[-0.5], [1.4]])
    assert 0 < ends.min() < 0.02


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"trends": {"mpp": WITH_Z}}, "No prior is given for mpp_slope"),
        ({"trends": {"mmp": WITH_Z}}, "no parameter 'mmp' to give a trend"),
        ({"trends": {"mpp": {"with": "mass_ratio"}}}, "only with redshift"),
        ({"trends": {"lamb": {"with": "mass_1_source"}}}, "order redshift, masses, spins"),
        ({"trends": {"mpp": {"with": "z"}}}, "only with one of redshift"),
        ({"trends": {"mpp": WITH_Z | {"pivto": 1}}}, "Did you mean 'pivot'"),
        ({"trends": {"mpp": "redshift"}}, "must be like"),
        ({"subpopulations": {"heavy": {}}}, "needs a mass, spin or redshift"),
        ({"subpopulations": {"heavy": {"spins": "isotropic"}}}, "Did you mean 'spin'"),
        ({"subpopulations": {"a b": {"spin": "isotropic"}}}, "cannot name a sub-population"),
        (
            {"subpopulations": TWO, "trends": {"heavy_fraction": {"with": "mass_1_source"}}},
            "different mass models",
        ),
    ],
)
def test_bad_trends_and_subpopulations(model, message):
    with pytest.raises(InputError, match=message):
        PopulationModel(**model).prior()
