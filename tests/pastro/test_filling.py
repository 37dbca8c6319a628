"""Posteriors from triggers, against the simulator's exact ones."""

import shutil

import mocks
import numpy as np
import oracle
import pytest
import tomli_w
import torch

import flowpop
from flowpop.data.native import write_posteriors
from flowpop.data.triggers import Triggers, read_triggers, write_triggers
from flowpop.learning.flows import ConditionalFlow
from flowpop.pastro.source_map import SourceMap
from flowpop.population.coordinates import Support
from flowpop.sections import read_toml
from flowpop.simulation.run import O3_LIKE

DRAWN = O3_LIKE | {"rate": 220, "alpha": 2.35, "beta": 1, "lamb": 1, "lam": 0}
DRAWN |= {"mmin": 2, "mmax": 100, "delta_m": 0}


@pytest.fixture(scope="module")
def folder(simulated_folder, catalog, tmp_path_factory):
    """The small run, with the samples of every candidate below 1 yr withheld."""
    folder = shutil.copytree(simulated_folder, tmp_path_factory.mktemp("filled") / "run")
    write_posteriors(folder / "posteriors.h5", [e for e in catalog.events if e.ifar_yr > 1])
    return folder


def load(folder, device, **triggers):
    tables = read_toml(folder / "analysis.toml")
    tables["events"]["ifar_threshold_yr"] = 0.05
    fill = {"members": 2, "steps": 200, "batch": 384, "samples": 1000}
    tables["triggers"] |= {"method": "kde", "fill_posteriors": True, "fill": fill} | triggers
    tables["inference"] |= {"selection": "grid", "smc": {"particles": 300}}
    (folder / "filled.toml").write_text(tomli_w.dumps(tables))
    return flowpop.Analysis.from_toml(folder / "filled.toml", device)


@pytest.fixture(scope="module")
def filled(folder, device):
    return load(folder, device)


def test_the_flow_is_normalised_and_its_draws_follow_it(device):
    flow, generator = ConditionalFlow(2, 1, 1, 8, 4).double(), torch.Generator().manual_seed(0)
    last = flow.requires_grad_(False).links.layers[-1]
    last += 0.1 * torch.randn(last.shape, generator=generator)
    flow.scatter.fill_(0.7)
    flow.to(device)
    axis = torch.linspace(-12, 12, 241, dtype=torch.float64)
    grid = torch.cartesian_prod(axis, axis)[None].to(device)
    assert flow(grid, grid[..., :1] * 0 + 0.5)[0].exp().sum().item() * 0.01 == pytest.approx(
        1, 0.01
    )
    uniform, given = torch.rand(2, 1, 50, 2, generator=generator, dtype=torch.float64).to(device)
    assert torch.allclose(flow(flow.sample(uniform, given[..., :1]), given[..., :1])[1], uniform)


def test_every_point_is_a_source_inside_the_support():
    coordinates = SourceMap(Support(12, 80, 1.2), ("chi_eff",))
    random = np.random.default_rng(0)
    points = random.normal(0, 2, (2000, 4))
    points[:, 1] = np.log(random.uniform(10.5, 153, 2000))
    sources = coordinates.sources(points)
    assert Support(11.999, 80.001, 1.2).holds(sources).all()
    assert (sources["mass_1_source"] * sources["mass_ratio"]).min() < 12.01
    assert coordinates.points(sources) == pytest.approx(points, abs=1e-6)


@pytest.mark.slow
def test_filled_samples_respond_to_the_population_as_the_exact_ones_do(filled, catalog):
    def log_ratios(events):
        faint = [event.samples for event in events if event.ifar_yr < 1]
        changed = DRAWN | {"alpha": 3.5, "beta": 2, "lamb": 3}
        joined = mocks.samples(*(np.concatenate([s.columns()[n] for s in faint]) for n in names))
        starts = np.cumsum([0, *map(len, faint[:-1])])
        sums = (np.add.reduceat(oracle.summands(joined, v), starts) for v in (changed, DRAWN))
        return np.log(np.divide(*sums))

    names = "mass_1_source", "mass_ratio", "redshift", "prior"
    found, exact = log_ratios(filled.events), log_ratios(catalog.events)
    assert len(exact) > 10
    # The exact samples' own noise is about 0.05.
    assert np.abs(found - exact).mean() < 0.1 < exact.std() / 3
    assert abs(np.mean(found - exact)) < 0.05


@pytest.mark.slow
def test_the_result_marks_them_and_its_errors_include_the_flows(filled, catalog, tmp_path):
    result = filled.run()
    assert result.certificate.passed, result.certificate.verdict
    assert result.summary()["filled"] == [e.name for e in catalog.events if e.ifar_yr < 1]
    plain = filled.replace(trigger_fit={})
    plain._reached.append(filled._reached[0])
    without, added = plain.run().monte_carlo_error, result.provenance["fill_error"]["medians"]
    for name in mocks.FREE:
        assert 0.002 < added[name] / result.draws[name].std() < 0.3
        total = np.hypot(without.medians[name], added[name])
        assert result.monte_carlo_error.medians[name] == pytest.approx(total, rel=1e-6)


@pytest.mark.slow
def test_a_flow_that_is_not_trained_is_not_certified(folder, device):
    result = load(folder, device, fill={"members": 2, "steps": 1, "samples": 100}).run()
    assert not result.certificate.passed
    assert "misfit_filling" in [finding.kind for finding in result.certificate.findings]


def test_without_the_setting_a_missing_posterior_is_an_error(folder):
    with pytest.raises(flowpop.InputError, match=r"posteriors.h5 has no posterior for \d+ of"):
        load(folder, "cpu", fill_posteriors=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        # The template's mass ratio must not be taken for the source's.
        (lambda t: t.drop(columns="true_mass_ratio"), "spoilt.h5.*needs true_mass_1_source"),
        (lambda t: t.assign(true_mass_1_source=3 * t["true_mass_1_source"]), "source frame"),
        (lambda t: t[:400], r"worth \d+ injections"),
    ],
)
def test_a_foreground_that_cannot_serve_is_refused(folder, change, message):
    foreground = read_triggers(folder / "foreground.h5")
    write_triggers(folder / "spoilt.h5", Triggers(change(foreground.table), foreground.reference))
    with pytest.raises(flowpop.InputError, match=message):
        load(folder, "cpu", foreground="spoilt.h5")
