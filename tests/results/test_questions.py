import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from made_up import CHI_EFF, DEFAULT_SPINS, HEAVY, POWER_LAW, made_up
from mocks import command
from scipy import stats
from scipy.integrate import quad

from flowpop import Cosmology, InputError, PopulationModel, Result
from flowpop.population.coordinates import Support
from flowpop.population.expansion.frame import Frame
from flowpop.population.isotropic_spins import isotropic_density
from flowpop.population.summaries.spanning import corrected
from flowpop.results.curves import rate_curves
from flowpop.results.identity import probes, signature
from flowpop.results.latex import latex_table

FORMAT_1 = Path(__file__).parents[1] / "product/stored/format_1/result.h5"
TARGET = 0.005


def primaries_below(mass, draws):
    low, high, power = draws["mmin"], draws["mmax"], 1 - draws["alpha"]
    return (np.clip(mass, low, high) ** power - low**power) / (high**power - low**power)


def normal(mean, width, low=-1, high=1):
    return stats.truncnorm((low - mean) / width, (high - mean) / width, mean, width)


def share(result, **region):
    return result.rate(**region).draws / result.draws["rate_z0p2"]


def each_draw(result):
    return pd.DataFrame(result.draws).to_dict("records")


@pytest.fixture(scope="module")
def plain(result):
    return made_up(result, POWER_LAW)


@pytest.fixture(scope="module")
def mixture(result):
    heavy = {"heavy": {"mass": "log_uniform_pair", "spin": "gaussian_chi_eff"}}
    values = POWER_LAW | DEFAULT_SPINS | HEAVY | {f"heavy_{n}": v for n, v in CHI_EFF.items()}
    return made_up(result, values, 4, spin="gwtc3_default", subpopulations=heavy)


@pytest.fixture(scope="module")
def saved(result, tmp_path_factory):
    folder = tmp_path_factory.mktemp("asked")
    result._write(folder / "result.h5")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("ends", [(0, 1000), (5, 10), (20, 21), (45, 1000), (68, 1000)])
def test_rates_in_mass_match_a_power_law(plain, ends):
    known = primaries_below(ends[1], plain.draws) - primaries_below(ends[0], plain.draws)
    np.testing.assert_allclose(share(plain, m1=ends), known, rtol=TARGET)


@pytest.mark.parametrize(
    ("axis", "cut", "ratio"),
    [
        ("q", 0.4, lambda mass: 0.4),
        ("m2", 20, lambda mass: 20 / mass),
        ("total_mass", 30, lambda mass: 30 / mass - 1),
    ],
)
def test_rates_in_both_masses_match_quadrature(plain, axis, cut, ratio):
    def above(mass, alpha, beta, mmin, mmax, **_):
        least = mmin / mass
        pairs = (1 - np.clip(ratio(mass), least, 1) ** (beta + 1)) / (1 - least ** (beta + 1))
        return pairs * (1 - alpha) * mass**-alpha / (mmax ** (1 - alpha) - mmin ** (1 - alpha))

    known = [
        quad(lambda m, d=d: above(m, **d), d["mmin"], d["mmax"], points=[15, 20], limit=200)[0]
        for d in each_draw(plain)
    ]
    np.testing.assert_allclose(share(plain, **{axis: (cut, None)}), known, rtol=TARGET)
    np.testing.assert_allclose(1 - share(plain, **{axis: (None, cut)}), known, atol=TARGET)


def test_rates_at_a_redshift_and_over_a_range(plain):
    draws, volume = plain.draws, Cosmology().differential_volume
    np.testing.assert_allclose(plain.rate(z=1).draws, draws["rate"] * 2 ** draws["lamb"], TARGET)
    known = [quad(lambda z, k=k: volume(z) * (1 + z) ** (k - 1), 0, 1)[0] for k in draws["lamb"]]
    yearly = plain.rate(redshift=(None, 1))
    np.testing.assert_allclose(yearly.draws, draws["rate"] * known, rtol=TARGET)
    assert yearly.unit == "yr⁻¹"


def test_a_free_hubble_constant_scales_the_volume(result):
    frame = Frame(("H0",), Cosmology(), Support())
    free = made_up(
        result, POWER_LAW | {"H0": (50, 100), "mmin": 5.0, "delta_m": 3.0}, 4, frame=frame
    )
    draws, volume = free.draws, Cosmology().differential_volume
    known = [quad(lambda z, k=k: volume(z) * (1 + z) ** (k - 1), 0, 1)[0] for k in draws["lamb"]]
    known = known * draws["rate"] * (67.9 / draws["H0"]) ** 3
    np.testing.assert_allclose(free.rate(z=(0, 1)).draws, known, rtol=TARGET)


def test_rates_in_magnitudes_and_tilts_match_their_distributions(result):
    spinning = made_up(result, POWER_LAW | DEFAULT_SPINS, 4, spin="gwtc3_default")
    d = spinning.draws
    size = d["mu_chi"] * (1 - d["mu_chi"]) / d["sigma_chi"] - 1
    fast = stats.beta(d["mu_chi"] * size, (1 - d["mu_chi"]) * size).sf(0.5)
    tilted = (1 - d["xi_spin"]) / 2 + d["xi_spin"] * normal(1, d["sigma_spin"]).cdf(0)
    found = share(spinning, a_1=(0.5, None), cos_tilt_2=(None, 0), m1=(20, None))
    np.testing.assert_allclose(found, fast * tilted * (1 - primaries_below(20, d)), rtol=TARGET)


def test_a_rate_in_chi_eff_follows_its_trend(result):
    trends = {"mu_chi_eff": {"with": "mass_1_source", "pivot": 10}}
    values = POWER_LAW | CHI_EFF | {"mu_chi_eff_slope": (0.002, 0.008)}
    trending = made_up(result, values, 4, spin="gaussian_chi_eff", trends=trends)
    edges, known = np.geomspace(4, 100, 2001), []
    for d in each_draw(trending):
        means = d["mu_chi_eff"] + d["mu_chi_eff_slope"] * ((edges[1:] + edges[:-1]) / 2 - 10)
        known.append(np.diff(primaries_below(edges, d)) @ normal(means, d["sigma_chi_eff"]).sf(0.3))
    np.testing.assert_allclose(share(trending, chi_eff=(0.3, None)), known, rtol=TARGET)


def test_isotropic_spins_are_symmetric_and_uniform(plain):
    np.testing.assert_allclose(share(plain, chi_eff=(None, 0)), 0.5, rtol=TARGET)
    np.testing.assert_allclose(share(plain, a_2=(0.9, None)), 0.098 / 0.998, rtol=TARGET)


@pytest.mark.parametrize(("axis", "cut"), [("chirp_mass", 20), ("chi_eff", 0.1), ("chi_p", 0.3)])
def test_the_regions_of_a_mixture_add_up_to_the_total(mixture, axis, cut):
    total = sum(share(mixture, **{axis: ends}) for ends in ((None, cut), (cut, None)))
    np.testing.assert_allclose(total, 1, rtol=TARGET)


def test_a_subpopulation_can_be_asked_alone(mixture):
    d = mixture.draws
    area = [np.log(x / 10) ** 2 for x in (d["heavy_m1_min"], 50, d["heavy_mmax"])]
    known = d["heavy_rate_z0p2"] * (area[2] - area[1]) / (area[2] - area[0])
    np.testing.assert_allclose(
        mixture.rate(subpopulation="heavy", m1=(50, None)).draws, known, TARGET
    )
    assert not mixture.rate(subpopulation="heavy", m1=(None, 20)).draws.any()
    assert not mixture.rate(m1=(None, 20), m2=(30, None), chi_eff=(0, 1)).draws.any()


@pytest.mark.parametrize("percent", [1, 50, 99, 99.9])
def test_percentiles_match_a_power_law(plain, percent):
    low, high, power = plain.draws["mmin"], plain.draws["mmax"], 1 - plain.draws["alpha"]
    known = (low**power + percent / 100 * (high**power - low**power)) ** (1 / power)
    np.testing.assert_allclose(plain.percentile("m1", percent).draws, known, rtol=TARGET)


def test_drawn_sources_follow_their_own_posterior_draws(mixture):
    sources = mixture.draw(6000, redshift=0.2)
    assert len(sources) == 6000
    assert stats.chisquare(np.bincount(sources["draw"])).pvalue > 1e-3
    main, heavy = (sources[sources["subpopulation"] == name] for name in ("main", "heavy"))
    assert len(heavy) / 6000 == pytest.approx(mixture.draws["heavy_fraction"].mean(), abs=0.015)
    d = {name: values[main["draw"]] for name, values in mixture.draws.items()}
    assert stats.kstest(primaries_below(main["mass_1_source"], d), "uniform").pvalue > 1e-3
    d = {name: values[heavy["draw"]] for name, values in mixture.draws.items()}
    levels = normal(d["heavy_mu_chi_eff"], d["heavy_sigma_chi_eff"]).cdf(heavy["chi_eff"])
    assert stats.kstest(levels, "uniform").pvalue > 1e-3


def test_an_events_samples_are_its_own_times_the_population(analysis, result, saved):
    signals = [event for event in analysis.data.events if event.ifar_yr > 1]
    event = max(signals, key=lambda event: event.samples["mass_ratio"].std())
    stored, rows = Result.load(saved).event_samples(event.name), event.samples
    hyper = result.hyper(result.curves["draw"])
    weights = analysis.model.density(rows.coordinates, hyper).numpy() / rows.prior[:, None]
    weights = (weights / weights.sum(0)).mean(1)
    for axis in ("mass_2_source", "mass_ratio", "redshift", "a_1"):
        assert stored[axis].mean() == pytest.approx(
            weights @ rows[axis], abs=0.1 * rows[axis].std()
        )
    assert abs(stored["mass_ratio"].mean() - rows["mass_ratio"].mean()) > 0.01
    row = result.events.set_index("name").loc[event.name]
    ends = row[["chi_eff_reweighted_q05", "chi_eff_reweighted_q95"]].to_numpy(float)
    assert stored["chi_eff"].between(*ends).mean() == pytest.approx(0.9, abs=0.03)


def test_other_priors_turn_a_flat_posterior_into_themselves(result):
    flat = made_up(result, POWER_LAW, 2048)
    after = flat.with_priors({"alpha": {"uniform": [2, 3]}, "lamb": {"normal": [2.5, 0.4]}})
    np.testing.assert_allclose(after.quantiles["alpha"], [2.05, 2.5, 2.95], atol=0.02)
    np.testing.assert_allclose(after.quantiles["lamb"], [1.842, 2.5, 3.158], atol=0.03)
    assert after.log_bayes_factor == pytest.approx(0, abs=0.02)
    assert flat.draws["alpha"][after.curves["draw"]].max() < 3
    assert r"\mathcal{N}(2.5, 0.4)" in after.latex()


@pytest.mark.parametrize(
    ("question", "message"),
    [
        (lambda r: r.rate(mass=(1, 2)), "no coordinate 'mass'"),
        (lambda r: r.rate(m1=30), "needs a range"),
        (lambda r: r.rate(m1=(30, 20)), "is empty"),
        (lambda r: r.rate(m1=(5, 9), mass_1_source=(6, 7)), "bounded twice"),
        (lambda r: r.rate(z=3), "redshifts from 0 to 1.9"),
        (lambda r: r.rate(z=float("nan")), "redshifts from 0 to 1.9"),
        (lambda r: r.rate(subpopulation="heavy"), "no sub-population"),
        (lambda r: r.percentile("q", 100), "from 0.1 to 99.9"),
        (lambda r: r.percentile("q", 50, m1=(5, 20), m2=(30, 40)), "no mergers"),
        (lambda r: r.draw(10, m1=(5, 20), m2=(30, 40)), "no mergers"),
        (lambda r: r.rate(m1=(120, None)), "mass_1_source from 2 to 100, and says nothing"),
        (lambda r: r.rate(m2=(None, 1.5)), "mass_2_source from 2 to 100, and says nothing"),
        (lambda r: r.rate(total_mass=(200, None)), "from 4 to 200, and says nothing"),
        (lambda r: r.rate(chirp_mass=(90, 120)), "to 87.055.*says nothing"),
        (lambda r: r.rate(q=(None, 0.01)), "from 0.02 to 1, and says nothing"),
        (lambda r: r.rate(a_1=(1, 2)), "from 0 to 1, and says nothing"),
        (lambda r: r.rate(z=(1.9, None)), "redshifts from 0 to 1.9"),
        (lambda r: r.rate(m2=(60, None), q=(None, 0.5)), "no injection was drawn there"),
        (lambda r: r.rate(m1=(None, 10), q=(None, 0.1)), "no injection was drawn there"),
        (lambda r: r.percentile("q", 50, m1=(200, 300)), "says nothing"),
        (lambda r: r.draw(10, m1=(200, 300)), "says nothing"),
        (lambda r: r.draw(10**9), "Ask for 1 to"),
        (lambda r: r.event_samples("GW150914"), "no event"),
        (lambda r: r.with_priors({"alpha": {"uniform": [0, 20]}}), "outside the old one"),
        (lambda r: r.with_priors({"alpha": {"uniform": [10, 12]}}), "effective draws"),
        (lambda r: r.with_priors({"alpha": 3.0}), "cannot fix or free"),
        (lambda r: r.with_priors({"alhpa": {"uniform": [2, 4]}}), "Did you mean 'alpha'"),
    ],
)
def test_a_question_with_no_answer_is_refused(result, question, message):
    with pytest.raises(InputError, match=message):
        question(result)


def test_a_users_model_is_never_run_or_mistaken_for_a_built_in_one(
    result, simulated_folder, tmp_path
):
    def power_law(redshift, lamb):
        return 1 + lamb * redshift

    own = made_up(result, POWER_LAW, redshift=power_law)
    with pytest.raises(InputError, match="not built in"):
        own.rate()
    with pytest.raises(InputError, match="not the model"):
        own.with_model(PopulationModel())
    known = own.draws["rate"] * (1 + own.draws["lamb"])
    given = own.with_model(PopulationModel(redshift=power_law))
    np.testing.assert_allclose(given.rate(z=1).draws, known, rtol=TARGET)

    code = tmp_path / "mine.py"
    code.write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "def line(redshift, lamb):\n    return 1 + lamb * redshift\n"
    )
    own.provenance["model"]["redshift"] = f"{code}:line"
    own._write(tmp_path / "result.h5")
    assert "--analysis" in command("ask", "rate", tmp_path).stderr
    assert not (tmp_path / "ran").exists()
    file = Path(shutil.copy(simulated_folder / "quick.toml", tmp_path))
    file.write_text(file.read_text().replace('redshift = "power_law"', 'redshift = "mine.py:line"'))
    command(
        "ask", "rate", tmp_path, "--where", "z=1", "--analysis", file, "--out", tmp_path / "r.csv"
    )
    np.testing.assert_allclose(pd.read_csv(tmp_path / "r.csv")["rate"], known, rtol=TARGET)


def test_a_model_must_give_the_stored_density_at_the_data(analysis, result, tmp_path):
    def switching_at(split):
        def switch(chi_eff, mass_1_source):
            return torch.exp(-0.5 * (chi_eff / torch.where(mass_1_source < split, 0.3, 0.5)) ** 2)

        return switch

    own, edited = (PopulationModel(spin=switching_at(split)) for split in (9.5, 12))
    earlier = made_up(result, POWER_LAW, spin=switching_at(9.5))
    # No fixed source lies between the two, and a result of flowpop 0.2 has only those.
    earlier.with_model(edited)
    at_data = probes(own, earlier.hyper(slice(None)), *analysis.data[:2])
    replace(earlier, probes=at_data)._write(tmp_path / "result.h5")
    loaded = Result.load(tmp_path)
    assert loaded.with_model(own).model is own
    with pytest.raises(InputError, match="not the model"):
        loaded.with_model(edited)
    assert result.probes["density"].shape[1] > 2000


@pytest.mark.slow
def test_regions_add_up_where_some_effective_spins_are_impossible(result):
    spins = {"mu_chi_eff": 0.5, "sigma_chi_eff": 0.2, "mu_chi_p": 0.7, "sigma_chi_p": 0.2}
    values = POWER_LAW | spins | {"spin_covariance": 0.0}
    fast = made_up(result, values, 2, pictures=True, spin="gaussian_chi_eff_chi_p")
    np.testing.assert_allclose(share(fast), 1, rtol=TARGET)
    # A sum over magnitudes and tilts meets only possible spins, so it tests the boundary too.
    for axis, cut in (("a_1", 0.8), ("chi_p", 0.7), ("m1", 10)):
        total = sum(share(fast, **{axis: ends}) for ends in ((None, cut), (cut, None)))
        np.testing.assert_allclose(total, 1, rtol=0.01)
    nominal = fast.draws["rate"] * 1.2 ** fast.draws["lamb"]
    assert (fast.draws["rate_z0p2"] / nominal < 0.95).all()
    curves = fast.curves
    pairs = {
        "chi_eff": normal(0.5, 0.2).rvs(20_000, 1),
        "chi_p": normal(0.7, 0.2, 0).rvs(20_000, 2),
    }
    whole = rate_curves(PopulationModel(), fast.hyper(slice(None)))["mass_ratio_rate"]
    for index in (20, 45):
        sources = pairs | {"mass_ratio": np.full(20_000, curves["mass_ratio"][index])}
        known = np.mean(isotropic_density(sources, ("chi_eff", "chi_p")) > 0)
        np.testing.assert_allclose(
            curves["mass_ratio_rate"][:, index] / whole[:, index], known, 0.025
        )
    np.testing.assert_allclose(curves["redshift_rate"][:, 0], fast.rate(z=0).draws, rtol=0.02)
    above = curves["chi_p_rate"][:, curves["chi_p"] > 0.7].sum(1) / len(curves["chi_p"])
    np.testing.assert_allclose(above, fast.rate(chi_p=(0.7, None)).draws, rtol=0.02)


def with_draws(result, name, prior, distribution):
    """A result whose parameter `name` has this `prior`, and draws of this `distribution`."""
    flat = made_up(result, POWER_LAW | {name: prior}, 2000)
    draws = distribution.rvs(2000, random_state=0)
    moved = replace(flat, draws=flat.draws | {name: draws})
    return replace(moved, signature=signature(PopulationModel(), moved.hyper(slice(None))))


def test_priors_that_lean_on_a_tail_without_draws_are_refused(result):
    informed = with_draws(result, "lamb", {"normal": [2.7, 0.5]}, stats.norm(2.85, 0.42))
    with pytest.raises(InputError, match="heavy tail"):
        informed.with_priors({"lamb": {"uniform": [0.2, 5.2]}})
    # Where the data decide, the prior can be taken out again.
    measured = with_draws(result, "lamb", {"normal": [2.7, 0.5]}, stats.norm(2.85, 0.2))
    flat = measured.with_priors({"lamb": {"uniform": [0.2, 5.2]}})
    precision = 0.2**-2 - 0.5**-2
    known = stats.norm((2.85 / 0.2**2 - 2.7 / 0.5**2) / precision, precision**-0.5)
    np.testing.assert_allclose(flat.quantiles["lamb"], known.ppf([0.05, 0.5, 0.95]), atol=0.03)
    assert flat.certificate.passed


def test_other_priors_are_judged_again(result):
    before = with_draws(result, "rate", {"log_uniform": [1, 200]}, stats.lognorm(0.35, scale=18))
    assert before.with_priors({"rate": {"log_uniform": [5, 100]}}).certificate.passed
    piled = before.with_priors({"rate": {"log_uniform": [25, 200]}})
    assert piled.certificate.status == "unreliable"
    assert "piles against the edge of its prior, 25" in piled.certificate.verdict
    assert "not certified" in piled.latex()

    limit = before.certificate.max_variance
    variance = np.where(before.draws["alpha"] > 3.8, 0.9 * limit, 0.0)
    certificate = replace(before.certificate, removed_fraction=0.03)
    diagnostics = before.diagnostics | {"limited_variance": variance}
    noisy = replace(before, diagnostics=diagnostics, certificate=certificate)
    judged = noisy.with_priors({"alpha": {"uniform": [3.5, 4]}}).certificate
    assert (judged.status, judged.noisy_fraction) == ("noise_limited", pytest.approx(0.4, abs=0.02))
    # That no draw was past the limit does not show that none would be under other priors.
    unseen = replace(noisy, certificate=replace(certificate, removed_fraction=0.0))
    assert unseen.with_priors({"alpha": {"uniform": [3.5, 4]}}).certificate.removed_fraction > 0


def test_a_cut_prior_is_found_again_and_marked(result):
    trends = {"sigpp": {"with": "redshift"}}
    values = POWER_LAW | {"sigpp": 3.8, "sigpp_slope": (-4, 4)}
    before = made_up(result, values, 512, trends=trends)
    # The width reaches zero at z = 1.9 for a slope of −2.
    cut = before.with_priors({"sigpp_slope": {"uniform": [-3, 1]}})
    (finding,) = (one for one in cut.certificate.findings if one.kind == "cut_prior")
    assert finding.values == pytest.approx({"sigpp_slope": 0.25}, abs=0.005)
    assert cut.latex().count("(prior cut)") == 1
    whole = cut.with_priors({"sigpp_slope": {"truncated_normal": [0, 2, -1, 1]}}).latex()
    assert "(prior cut)" not in whole
    assert r"$\mathcal{N}(0, 2)$ on $[-1, 1]$" in whole


def test_a_region_in_a_gap_of_the_injections_is_refused(plain):
    gapped = replace(plain, provenance=plain.provenance | {"secondary_floors": [[50, 10]]})
    with pytest.raises(InputError, match="no injection was drawn there"):
        gapped.rate(m1=(60, None), m2=(None, 8))
    assert gapped.rate(m1=(60, None), m2=(None, 12)).draws.all()


def test_a_stored_spline_is_rebuilt(result):
    spline = {"name": "spline", "coefficients": 6, "start": 3.5}
    stored = made_up(result, {"delta_m": (1, 5), "alpha": (2, 4)}, 4, mass=spline)
    np.testing.assert_allclose(share(stored), 1, rtol=TARGET)


def test_format_1_answers_what_it_can_and_says_what_it_lacks():
    old = Result.load(FORMAT_1)
    total = old.rate()
    np.testing.assert_allclose(total.draws, old.draws["rate_z0p2"][total.rows], rtol=TARGET)
    with pytest.raises(InputError, match="earlier flowpop"):
        old.event_samples(old.events["name"][0])


def test_a_latex_table_keeps_users_text_as_text(result, mixture):
    failed = replace(result, certificate=replace(result.certificate, status="failed"))
    table = latex_table({r"50% & \input{x}": mixture, "$a_b$": failed})
    assert r"50\% \& \textbackslash{}input\{x\} & \$a\_b\$ (not certified)" in table
    assert r"$\mu_\mathrm{eff}\ \mbox{(heavy)}$ & $" in table
    assert table.isascii()
    rows = [line for line in table.splitlines() if line.endswith(r"\\")]
    assert {row.count(" & ") for row in rows} == {2}
    known = replace(result, draws={"alpha": np.linspace(2, 4, 2001)}, weights=np.ones(2001))
    assert r"$\alpha$ & $\mathcal{U}(-4, 12)$ & $3.00^{+0.90}_{-0.90}$ \\" in known.latex()


def test_the_command_line_asks_the_same_questions(result, saved, tmp_path):
    def ask(question, *arguments):
        ran = command("ask", question, saved, *arguments)
        assert ran.exit_code == 0, ran.stderr
        return ran.stdout

    known = repr(result.rate(m1=(20, 50), q=(0.5, None)))
    assert known in ask("rate", "--where", "m1=20:50", "--where", "q=0.5:")
    assert known in ask("rate", "--where", "M1 > 20", "--where", "m1<=50", "--where", "0.5<q<1")
    assert known in ask("rate", "--where", "50 ≥ m1 ≥ 20", "--where", ".5<q")
    assert "M☉" in ask("percentile", "m1", "99")
    name = result.events.nlargest(1, "p_astro")["name"].item()
    ask("event", name, "--out", tmp_path / "event.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "event.csv"), result.event_samples(name))
    ask("reweight", "--prior", "alpha = −.5 : 3.5", "--out", tmp_path / "draws.csv")
    assert pd.read_csv(tmp_path / "draws.csv")["alpha"].max() < 3.5
    assert ask("latex") == result.latex()
    ask("draw", "--count", 50, "--where", "z=:0.5", "--out", tmp_path / "sources.csv")
    assert pd.read_csv(tmp_path / "sources.csv")["redshift"].between(0, 0.5).sum() == 50
    for bad in (("--where", "m1"), ("--prior", "alpha"), ("--out", tmp_path / "event.csv")):
        refused = command("ask", "rate", saved, *bad)
        assert (refused.exit_code, len(refused.stderr.splitlines())) == (2, 1)


def test_a_median_is_right_wherever_a_draw_puts_the_lowest_mass(result):
    many = made_up(result, POWER_LAW, 256)
    median = many.percentile("m1", 50).draws
    low, high, power = many.draws["mmin"], many.draws["mmax"], 1 - many.draws["alpha"]
    np.testing.assert_allclose(median, ((low**power + high**power) / 2) ** (1 / power), TARGET)


def test_a_few_draws_stand_for_hundreds(result, monkeypatch):
    values = POWER_LAW | DEFAULT_SPINS | {"mmin": 5.0}
    many, summed = made_up(result, values, 400, spin="gwtc3_default"), []

    def counting(rough, terms, precise, tolerance):
        return corrected(
            rough, terms, lambda rows: summed.append(len(rows)) or precise(rows), tolerance
        )

    monkeypatch.setattr("flowpop.results.sources.corrected", counting)
    monkeypatch.setattr("flowpop.results.integration.corrected", counting)
    d = values | many.draws
    tilted = (1 - d["xi_spin"]) / 2 + d["xi_spin"] * normal(1, d["sigma_spin"]).cdf(0)
    found = share(many, m1=(20, None), cos_tilt_2=(None, 0))
    errors = found / (tilted * (1 - primaries_below(20, d))) - 1
    assert np.quantile(abs(errors), 0.99) < TARGET
    below = primaries_below(many.percentile("m1", 90).draws, d)
    np.testing.assert_allclose(1 - below, 0.1, rtol=2 * TARGET)
    assert len(summed) == 2 and max(summed) < 200


def test_a_region_that_few_points_reach_is_summed_at_every_draw():
    terms, known = np.random.default_rng(0).random((5, 100)), np.linspace(1, 2, 100)
    for few in (terms, terms[:0]):
        assert (corrected(few.sum(0), few, known.__getitem__, 1e-3) == known).all()
