"""Splines, steps, copulas, delays and users' sums of products, against separately written sums."""

from dataclasses import replace

import numpy as np
import oracle
import pytest
import torch
from scipy import integrate, interpolate, stats

from flowpop import InputError, PopulationModel
from flowpop.integrals.groups import Layout
from flowpop.population.component import product
from flowpop.population.coordinates import as_columns
from flowpop.population.domain import Domain
from flowpop.population.priors import as_hyper
from flowpop.results.stored_model import rebuilt
from flowpop.simulation.run import O3_LIKE

CHI = {"mu_chi_eff": 0.06, "sigma_chi_eff": 0.15}
TILTED = {"mu_chi": 0.2, "sigma_chi": 0.3, "xi_spin": 0.6, "mu_spin": 0.4, "sigma_spin": 0.8}
BUMPS = [0.3, -1.0, 0.8, 1.5, -0.4, 0.6]
SPINS = ("a_1", "a_2", "cos_tilt_1", "cos_tilt_2")
# The oracle's summands have isotropic spins, with this density.
ISOTROPIC = 1 / (2 * 0.998) ** 2


@pytest.fixture(scope="module")
def confident(analysis):
    events = [replace(event, p_astro=None) for event in analysis.events if event.ifar_yr > 10][:8]
    return analysis.replace(events=events, reference=None, ifar_threshold_yr=10)


def plain(samples, **changes):
    return oracle.summands(samples, O3_LIKE | changes)


def normal(x, mean, width, low=-1, high=1):
    return stats.truncnorm.pdf(x, (low - mean) / width, (high - mean) / width, mean, width)


def bumps(x, low, high):
    """exp of the cubic B-spline with the coefficients `BUMPS`."""
    spline = interpolate.BSpline(np.arange(-3, 7) / 3, BUMPS, 3)
    return np.exp(spline((np.clip(x, low, high) - low) / (high - low)))


def normalised_bumps(x, low, high):
    return bumps(x, low, high) / integrate.quad(bumps, low, high, (low, high))[0]


def coefficients(axis):
    return {f"{axis}_f_{index}": value for index, value in enumerate(BUMPS)}


def of_chi_eff(samples, density):
    chi = oracle.effective_spins(samples)["chi_eff"]
    return plain(samples) * density(chi) / oracle.isotropic_chi_eff(chi, samples["mass_ratio"])


def ratios_at(masses, count=2000, **changes):
    """Mass ratios, and the share of each primary's partners at each, (masses, ratios)."""
    v, ratios = O3_LIKE | changes, (np.arange(count) + 0.5) / count
    weights = ratios ** v["beta"] * oracle.smoothing(np.outer(masses, ratios), 5.0, v["delta_m"])
    return ratios, weights / (weights.sum(1, keepdims=True) + 1e-300)


MASSES = np.geomspace(5.05, 100, 3000)


def spline_pairing(s):
    ratios, shares = ratios_at(MASSES)
    mean = np.interp(s["mass_1_source"], MASSES, shares @ bumps(ratios, 0, 1))
    return plain(s) * bumps(s["mass_ratio"], 0, 1) / mean


def spline_trends(s):
    nodes, place = np.linspace(np.log(0.02), 0, 4), np.log(s["mass_ratio"].clip(0.02))
    mean, log_width = (
        interpolate.CubicSpline(nodes, values, bc_type="natural")(place)
        for values in ([0.3, 0.4, 0.2, 0.0], np.log([0.3, 0.1, 0.25, 0.15]))
    )
    return plain(s) * oracle.chi_eff_ratio(s, mean, np.exp(log_width))


def stepped(s):
    heavy = s["mass_1_source"] >= 28
    return plain(s) * oracle.chi_eff_ratio(
        s, np.where(heavy, 0.2, 0.06), np.where(heavy, 0.4, 0.15)
    )


def delayed(s):
    redshifts = np.expm1(np.linspace(0, np.log(21), 4000))
    ages = oracle.COSMOLOGY.age(redshifts).to_value("Myr")

    def rate(age):
        delays = np.geomspace(80, age - ages[-1], 4000)
        stretch = 1 + np.interp(age - delays, ages[::-1], redshifts[::-1])
        return integrate.simpson(stretch**2.7 / (1 + (stretch / 2.9) ** 5.6) * delays**-1.3, delays)

    rates = np.array([rate(age) for age in ages[:1500:5]])
    return plain(s, lamb=0) * np.interp(s["redshift"], redshifts[:1500:5], rates / rates[0])


def below(axis, s):
    """The cumulative distribution of one coordinate, at the samples."""
    if axis == "chi_eff":
        chi = oracle.effective_spins(s)["chi_eff"]
        return stats.truncnorm.cdf(chi, -1.06 / 0.15, 0.94 / 0.15, 0.06, 0.15)
    if axis == "mass_ratio":
        ratios, shares = ratios_at(MASSES)
        cumulative = np.cumsum((oracle.primary(MASSES, O3_LIKE) * MASSES) @ shares)
        return np.interp(s[axis], ratios + ratios[0], cumulative / cumulative[-1])
    grid = np.linspace(0, 1.9, 4000) if axis == "redshift" else np.geomspace(5, 100, 40_000)
    if axis == "redshift":
        density = oracle.COSMOLOGY.differential_comoving_volume(grid).value * (1 + grid) ** 2
    else:
        density = oracle.primary(grid, O3_LIKE)
    cumulative = integrate.cumulative_trapezoid(density, grid, initial=0)
    return np.interp(s[axis], grid, cumulative / cumulative[-1])


def copula(first, second, kappa):
    def weights(s):
        a, b, whole = (1 - np.exp(-kappa * x) for x in (below(first, s), below(second, s), 1))
        frank = kappa * whole * (1 - a) * (1 - b) / (whole - a * b) ** 2
        return plain(s) * oracle.chi_eff_ratio(s, 0.06, 0.15) * frank

    model = {"spin": "gaussian_chi_eff", "copula": [first, second]}
    return model, CHI | {"copula_kappa": kappa}, weights


def tilted(s, lowest=-1, second=(0.2, 0.3, 0.4, 0.8)):
    first, other = s["cos_tilt_1"], s["cos_tilt_2"]
    aligned = normal(first, 0.4, 0.8, lowest) * normal(other, *second[2:], lowest)
    tilts = (0.6 * aligned + 0.4 / (1 - lowest) ** 2) * (np.minimum(first, other) > lowest)
    sizes = normal(s["a_1"], 0.2, 0.3, 0) * normal(s["a_2"], *second[:2], 0)
    return plain(s) * sizes * tilts / ISOTROPIC


def bell(x, mean, width):
    return torch.exp(-0.5 * ((x - mean) / width) ** 2)


def some_still(a_1, a_2, cos_tilt_1, cos_tilt_2, share=0.3, narrow=0.1):
    moving = bell(a_1, 0.4, 0.3) * bell(a_2, 0.4, 0.3) * torch.exp(cos_tilt_1 + cos_tilt_2)
    return share * bell(a_1, 0, narrow) * bell(a_2, 0, narrow) + (1 - share) * moving / 20


def some_still_weights(s):
    def area(mean, width):
        return width * np.sqrt(2 * np.pi) * np.diff(stats.norm.cdf([0, 1], mean, width)).item()

    total = 0.3 * 4 * area(0, 0.1) ** 2 + 0.7 / 20 * (area(0.4, 0.3) * 2 * np.sinh(1)) ** 2
    return plain(s) * some_still(*(torch.tensor(s[n]) for n in SPINS)).numpy() / total / ISOTROPIC


def past_the_peak(chi_eff, mass_1_source, mpp, wide=0.4):
    return torch.where(mass_1_source < mpp, bell(chi_eff, 0, 0.15), 3 * bell(chi_eff, 0, wide))


def with_a_negative_addend(chi_eff, mass_ratio, pull=0.9):
    return 1 + pull * chi_eff * mass_ratio


HEIGHTS = (
    1 + torch.rand(8, 10, generator=torch.Generator().manual_seed(1), dtype=torch.float64) ** 4 * 9
)


def histogram(chi_eff, mass_1_source):
    row = ((mass_1_source - 2) / 98 * 8).long().clamp(0, 7)
    return HEIGHTS[row, ((chi_eff + 1) * 5).long().clamp(0, 9)]


def histogram_weights(s):
    rows = HEIGHTS.numpy()[((s["mass_1_source"] - 2) / 98 * 8).astype(int).clip(0, 7)]
    return of_chi_eff(
        s, lambda chi: rows[np.arange(len(chi)), ((chi + 1) * 5).astype(int)] / rows.mean(1) / 2
    )


CASES = {
    "a spline in chi_eff": (
        {"spin": {"name": "spline", "coefficients": 6}},
        coefficients("chi_eff"),
        lambda s: of_chi_eff(s, lambda chi: normalised_bumps(chi, -1, 1)),
    ),
    "splines in the magnitudes and one tilt": (
        {"spin": {"name": "spline", "axis": ["a", "cos_tilt_1"]}},
        coefficients("a") | coefficients("cos_tilt_1"),
        lambda s: (
            (plain(s) / ISOTROPIC / 2 * normalised_bumps(s["cos_tilt_1"], -1, 1))
            * (normalised_bumps(s["a_1"], 0, 1) * normalised_bumps(s["a_2"], 0, 1))
        ),
    ),
    "a spline in redshift": (
        {"redshift": "spline"},
        coefficients("redshift"),
        lambda s: plain(s) * bumps(np.log1p(s["redshift"]), 0, np.log(2.9)) / bumps(0, 0, 1),
    ),
    "a spline in the mass ratio": (
        {"mass": {"name": "spline", "axis": "mass_ratio"}},
        coefficients("mass_ratio"),
        spline_pairing,
    ),
    "spline trends": (
        {
            "spin": "gaussian_chi_eff",
            "trends": {name: {"with": "mass_ratio", "shape": "spline"} for name in CHI},
        },
        {"mu_chi_eff": 0.3, "sigma_chi_eff": 0.3}
        | {f"mu_chi_eff_node{n}": x for n, x in ((2, 0.4), (3, 0.2), (4, 0.0))}
        | {f"sigma_chi_eff_node{n}": x for n, x in ((2, 0.1), (3, 0.25), (4, 0.15))},
        spline_trends,
    ),
    "two steps at one mass": (
        {
            "spin": "gaussian_chi_eff",
            "trends": {n: {"with": "mass_1_source", "shape": "step", "at": "edge"} for n in CHI},
        },
        CHI | {"mu_chi_eff_above": 0.2, "sigma_chi_eff_above": 0.4, "edge": 28},
        stepped,
    ),
    "delays": (
        {"redshift": "delay_time"},
        {"lamb": None, "delay_slope": -1.3, "delay_min": 80},
        delayed,
    ),
    "a copula of q and chi_eff": copula("mass_ratio", "chi_eff", -9.0),
    "a copula of m1 and chi_eff": copula("mass_1_source", "chi_eff", 4.0),
    "a copula of z and chi_eff": copula("chi_eff", "redshift", 6.0),
    "a copula of m1 and z": copula("mass_1_source", "redshift", -3.0),
    "a minimum tilt": (
        {"spin": {"name": "gwtc4_default", "minimum_tilt": True}},
        TILTED | {"t_min": -0.4},
        lambda s: tilted(s, -0.4),
    ),
    "two bodies that differ": (
        {
            "spin": {
                "name": "gwtc4_default",
                "identical_magnitudes": False,
                "identical_tilts": False,
            }
        },
        TILTED | {"mu_chi_2": 0.5, "sigma_chi_2": 0.2, "mu_spin_2": -0.2, "sigma_spin_2": 1.5},
        lambda s: tilted(s, second=(0.5, 0.2, -0.2, 1.5)),
    ),
    "a sum of products": ({"spin": some_still}, {}, some_still_weights),
    "a function that reads the mass model's peak": (
        {"spin": past_the_peak},
        {},
        lambda s: (
            plain(s) * oracle.chi_eff_ratio(s, 0, np.where(s["mass_1_source"] < 34, 0.15, 0.4))
        ),
    ),
    "a negative addend": (
        {"spin": with_a_negative_addend},
        {},
        lambda s: of_chi_eff(s, lambda chi: (1 + 0.9 * chi * s["mass_ratio"]) / 2),
    ),
    "a histogram": ({"spin": histogram}, {}, histogram_weights),
}


def fixed(values):
    return {name: value for name, value in (O3_LIKE | values).items() if value is not None}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_both_paths_against_plain_numpy(confident, case):
    model, values, weights = CASES[case]
    analysis = confident.replace(
        **model, priors=fixed(values), inference={"selection": "separable"}
    )
    expected = oracle.confident_likelihood(*analysis.data[:2], weights)
    # A table blurs a hard edge over one cell, which errs by the noise of the few samples there.
    for exact, nats in ((True, 0.01), (False, 0.2 if "t_min" in values else 0.05)):
        terms = analysis.likelihood(exact).terms({})
        assert terms.log_likelihood.item() == pytest.approx(expected, abs=nats), exact


@pytest.mark.parametrize("case", [n for n, c in CASES.items() if not callable(c[0].get("spin"))])
def test_a_stored_description_builds_the_same_model(case):
    model, values = PopulationModel(**CASES[case][0]), fixed(CASES[case][1])
    assert torch.equal(rebuilt(model.to_spec()).signature(values), model.signature(values))


@pytest.mark.parametrize("kappa", [-20.0, 0.0, 20.0])
@pytest.mark.parametrize("first", ["mass_ratio", "mass_1_source"])
def test_a_copula_leaves_both_marginals_unchanged(first, kappa):
    model = PopulationModel(spin="gaussian_chi_eff", copula=[first, "chi_eff"])
    hyper = as_hyper(O3_LIKE | CHI | {"copula_kappa": kappa})
    factors = model.subpopulations["main"]["spin"].factors(hyper, Domain(model.support))
    ratios, shares = ratios_at(MASSES)
    weights = (oracle.primary(MASSES, O3_LIKE) * MASSES)[:, None] * shares / shares.size
    places, weights = (
        (ratios, weights.sum(0)) if first == "mass_ratio" else (MASSES, weights.sum(1))
    )
    chi = np.linspace(-1, 1, 801)
    columns = {first: torch.tensor(places)[:, None, None], "chi_eff": torch.tensor(chi)[:, None]}
    conditional = product(factors, columns)[..., 0].numpy()
    np.testing.assert_allclose(integrate.simpson(conditional, chi), 1, rtol=5e-3)
    np.testing.assert_allclose(weights @ conditional / weights.sum(), normal(chi, 0.06, 0.15), 5e-3)


def test_three_equal_pairings_are_the_plain_model():
    plain, extended = (PopulationModel(f"{x}broken_power_law_two_peaks") for x in ("", "extended_"))
    values = plain.prior().sample(8)
    own = {f"{n}_peak_{k}": values[n] for n in ("beta", "mlow_2", "delta_m_2") for k in (1, 2)}
    torch.testing.assert_close(extended.signature(values | own), plain.signature(values))
    # With all mergers in the first peak, only its pairing counts.
    values |= {"lam_0": 0.0, "lam_1": 1.0}
    steep = extended.signature(values | own | {"beta_peak_1": 5.0, "beta_peak_2": -1.0})
    torch.testing.assert_close(steep, plain.signature(values | {"beta": 5.0}))


def test_the_skew_normal_with_chi_p_is_a_product():
    values = as_hyper(O3_LIKE | CHI | {"eps_chi_eff": -0.4, "mu_chi_p": 0.2, "sigma_chi_p": 0.25})
    places = {"chi_eff": np.linspace(-1, 1, 9), "chi_p": np.linspace(0, 1, 9)}
    alone, both = (
        product(
            model.factors(values, Domain(model.support), ["spin"])[0], as_columns(places, places)
        )
        for model in (PopulationModel(spin=f"skew_normal_chi_eff{x}") for x in ("", "_chi_p"))
    )
    np.testing.assert_allclose((both / alone)[:, 0], normal(places["chi_p"], 0.2, 0.25, 0))


def in_place(a_1, a_2, cos_tilt_1, cos_tilt_2, width=0.3):
    density = torch.distributions.Normal(0.2, width).log_prob(a_1).exp()
    density *= torch.exp(-(a_2**2 + cos_tilt_1**2 - cos_tilt_2) / (2 * width**2))
    return density / (2 + cos_tilt_1)


def through_numpy(a_1, a_2):
    return a_1 * torch.from_numpy(np.cos(a_2.numpy()))


@pytest.mark.parametrize(
    ("function", "terms", "most_axes"),
    [(some_still, 2, 1), (past_the_peak, 2, 1), (in_place, 1, 1), (through_numpy, 1, 2)],
)
def test_the_sums_and_products_in_a_function_are_found(function, terms, most_axes):
    model = PopulationModel(spin=function)
    hyper = model.prior().sample(2)
    layout = Layout(model, hyper)
    assert len(layout.terms) == terms
    assert max(len(g.axes) for g in layout.groups(hyper, Domain(model.support))) == most_axes


def test_a_prior_of_a_parameter_serves_every_node_of_its_spline():
    trends = {"sigma_chi_eff": {"with": "redshift", "shape": "spline", "nodes": [0, 0.5, 1]}}
    model = PopulationModel(spin="gaussian_chi_eff", trends=trends)
    box = model.prior({"sigma_chi_eff": {"log_uniform": [0.01, 1]}, "sigma_chi_eff_node3": 0.2}).box
    assert [box[f"sigma_chi_eff{x}"] for x in ("_node2", "_node3")] == [(0.01, 1), (0.2, 0.2)]


def test_a_subpopulations_function_reads_its_own_or_the_shared_parameter():
    for own, source in (({}, "mpp"), ({"mass": "power_law_peak"}, "heavy_mpp")):
        model = PopulationModel(subpopulations={"heavy": {"spin": past_the_peak, **own}})
        assert model.subpopulations["heavy"]["spin"].sources["mpp"] == source


_CHI = {"spin": "gaussian_chi_eff"}
_COPULA = _CHI | {"copula": ["mass_ratio", "chi_eff"]}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"copula": ["mass_ratio", "chi_eff"]}, "no density in chi_eff"),
        ({"copula": ["mass_ratio", "mass_1_source"]}, "two roles"),
        ({"copula": "frank"}, "must be like"),
        (
            _COPULA | {"trends": {"mpp": {"with": "redshift", "shape": "step"}}},
            "changes with redshift",
        ),
        (_COPULA | {"subpopulations": {"heavy": {"mass": "power_law_peak"}}}, "cannot share"),
        (_CHI | {"trends": {"mu_chi_eff": {"with": "redshift", "shape": "wave"}}}, "shape 'wave'"),
        (_CHI | {"trends": {"mu_chi_eff": {"with": "redshift", "nodes": 4}}}, "a line, has no key"),
        ({"trends": {"mpp": {"with": "redshift", "shape": "spline", "nodes": [1, 0]}}}, "rising"),
        ({"spin": {"name": "spline", "axis": "mass_ratio"}}, "cannot have the axis"),
        ({"spin": {"name": "spline", "axis": ["a", "a_1"]}}, "twice"),
        ({"mass": {"name": "spline", "axis": "chi_eff"}}, "axis of a spline under mass"),
        ({"spin": past_the_peak, "trends": {"mpp": {"with": "redshift"}}}, "cannot have a trend"),
    ],
)
def test_a_model_that_cannot_be_built_says_why(model, message):
    with pytest.raises(InputError, match=message):
        built = PopulationModel(**model)
        built.signature(built.prior().sample(1))
