"""FullPop against gwpopulation-fullpop, and the three classes of merger in a simulated run."""

import json
from dataclasses import replace

import numpy as np
import pytest

import flowpop
from flowpop.analysis.loading import read_configuration, read_inputs
from flowpop.data.native import write_injections, write_posteriors
from flowpop.population.coordinates import Support
from flowpop.population.priors import as_hyper
from flowpop.results.classes import class_rates
from flowpop.simulation.run import FULLPOP_GWTC4, RunSettings, simulate_catalog, simulate_search

MODELS = {"mass": "fullpop", "spin": "fullpop"}
VALUES = {name: value for name, value in FULLPOP_GWTC4.items() if name not in MODELS}
SETTINGS = RunSettings(years=0.4, mass_min=1, injections=60_000, samples=600, least_ifar_yr=10)


@pytest.fixture(scope="module")
def run():
    """Many neutron stars, in a short run."""
    truth = FULLPOP_GWTC4 | {"rate": 4000.0, "mix1": 5.0, "mix2": 5.0, "alpha_2": -2.0}
    catalog, injections = (
        simulate_catalog(truth, SETTINGS, 2),
        simulate_search(SETTINGS, 2).injections,
    )
    fixed = {name: truth[name] for name in VALUES if name not in ("rate", "alpha_dip")}
    quick = {"smc": {"particles": 400}, "selection": "grid", "max_variance": np.inf}
    analysis = flowpop.Analysis(
        catalog.events, injections, **MODELS, priors=fixed, inference=quick, device="cpu"
    )
    return analysis, catalog.truth


def peer_density(samples, values):
    """The package's masses and spins, with R(z) dV / (1 + z), up to a constant."""
    from gwpopulation.models.redshift import PowerLawRedshift
    from gwpopulation.models.spin import iid_spin_orientation_gaussian_isotropic
    from gwpopulation_fullpop import mass, spin

    first = samples["mass_1_source"]
    table = {"mass_1": first, "mass_2": first * samples["mass_ratio"], **samples.coordinates}
    others = {"rate", "lamb", "amax", "mu_chi", "sigma_chi", "xi_spin", "mu_spin", "sigma_spin"}
    masses = mass.NotchFilterBinnedPairingMassDistribution()(
        table, **{name: value for name, value in values.items() if name not in others}
    )
    sizes = spin.iid_spin_magnitude_gaussian(table, values["mu_chi"], values["sigma_chi"], 1.0)
    tilts = iid_spin_orientation_gaussian_isotropic(
        table, *(values[name] for name in ("xi_spin", "sigma_spin", "mu_spin"))
    )
    volume = PowerLawRedshift(z_max=1.9, cosmo_model="Planck15_LAL")(table, lamb=values["lamb"])
    inside = (table["mass_2"] >= 1) & (first <= 100)
    return masses * first * sizes * tilts * volume * inside / samples.prior


def test_the_likelihood_is_that_of_gwpopulation_fullpop(run):
    pytest.importorskip("gwpopulation_fullpop", reason="pip install '.[benchmarks]'")
    pytest.importorskip("gwpopulation").set_backend("numpy")
    analysis, random = run[0].replace(priors={}), np.random.default_rng(0)
    hyper = {name: value * random.uniform(0.88, 1.12, 8) for name, value in VALUES.items()}
    terms = analysis.likelihood(exact=True).terms(hyper)
    ours = terms.event_log_likelihood.sum(1) - len(analysis.names) * terms.expected.log()

    def theirs(values):
        found = peer_density(analysis.data.injections.samples, values).sum()
        return sum(np.log(peer_density(e.samples, values).sum() / found) for e in analysis.events)

    points = [analysis.prior.fixed | {name: x[n] for name, x in hyper.items()} for n in range(8)]
    assert ours.std() > 1
    assert np.ptp(ours.numpy() - [theirs(point) for point in points]) < 0.03


def test_the_rates_of_the_classes_are_the_packages():
    model = flowpop.PopulationModel(**MODELS, support=Support(1, 300, 1.9))
    rates = class_rates(model, as_hyper(model.prior().fixed | VALUES))
    found = [rates[f"rate_{name}"].item() for name in ("bns", "nsbh", "bbh")]
    # The package's density, summed on 1,500 × 1,500 cells in the logarithms of the masses.
    assert found == pytest.approx([100.79, 21.30, 14.61], rel=0.005)


def test_black_holes_alone_have_no_classes(result):
    assert not {"rate_bns", "p_bns"} & {*result.draws, *result.events}


@pytest.mark.slow
def test_a_run_gives_each_events_class_and_the_rate_of_each(run, tmp_path):
    analysis, truth = run
    analysis.run().save(tmp_path)
    result = flowpop.Result.load(tmp_path)
    chances = result.events[["p_bns", "p_nsbh", "p_bbh"]].to_numpy()
    np.testing.assert_allclose(chances.sum(1), result.events["p_astro"])
    first = truth["true_mass_1_source"].to_numpy()
    classes = (first >= 2.5).astype(int) + (first * truth["true_mass_ratio"].to_numpy() >= 2.5)
    assert set(classes) == {0, 1, 2}
    assert np.mean(chances.argmax(1) == classes) > 0.8
    assert chances.sum(0) == pytest.approx(np.bincount(classes), abs=3)
    total = sum(result.draws[f"rate_{name}"] for name in ("bns", "nsbh", "bbh"))
    np.testing.assert_allclose(total, result.draws["rate"], rtol=0.01)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert list(summary["classes"]["bns"].values()) == pytest.approx(chances[:, 0])
    assert "P(NSBH)" in (tmp_path / "report.html").read_text()


def test_a_gwosc_list_keeps_its_neutron_stars_if_the_injections_reach_them(run, search, tmp_path):
    names = "GW150914_095045", "GW190425_081805"
    events = [replace(e, name=n, gps=None) for e, n in zip(run[0].events, names, strict=False)]
    (tmp_path / "events.csv").write_text(
        "id,commonName,version,catalog.shortName,GPS,far,mass_2_source\n"
        f"{names[0]}-v4,{names[0]},4,GWTC-2.1-confident,1126259462.4,1e-7,30\n"
        f"{names[1]}-v3,{names[1]},3,GWTC-2.1-confident,1240215503.0,0.03,1.3\n"
    )
    write_posteriors(tmp_path / "posteriors.h5", events)
    (path := tmp_path / "analysis.toml").write_text(
        '[events]\ntable = "events.csv"\nposteriors = "posteriors.h5"\nifar_threshold_yr = 10\n'
        '[injections]\nfile = "injections.h5"\n'
    )
    for injections, kept in (search.injections, 1), (run[0].injections, 2):
        write_injections(tmp_path / "injections.h5", injections)
        arguments, _ = read_inputs(read_configuration(path), path)
        assert [event.name for event in arguments["events"]] == list(names[:kept])
