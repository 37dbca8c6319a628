"""The fast sums where a population has features that are narrower than a table's cells."""

import pickle

import numpy as np
import pytest
import torch

import flowpop
from flowpop.integrals.fitting import TableFitter
from flowpop.integrals.groups import Layout
from flowpop.integrals.integrand import Integrand, SampleSet
from flowpop.integrals.integrator import integrate
from flowpop.integrals.reduction import Guide, Reduction
from flowpop.integrals.tables import Tables, even
from flowpop.integrals.tabulated import Tabulated
from flowpop.population.component import Factor, summed
from flowpop.population.domain import Domain
from flowpop.population.priors import as_hyper, select
from flowpop.simulation.run import O3_LIKE
from flowpop.sums.fit import event_probe


def tables_of(model, hyper, nodes):
    layout = Layout(model, hyper)
    groups = layout.groups(hyper, Domain(model.support))
    return Tables(layout, dict.fromkeys(groups, nodes), Domain(model.support, torch.float32))


def sums_over(model, hyper, mass, ratio, nodes):
    columns = {"mass_1_source": mass, "mass_ratio": ratio, "redshift": np.full_like(mass, 0.2)}
    samples = flowpop.Samples(columns, np.ones_like(mass), np.ones_like(mass))
    integrand = Integrand.of(model, [SampleSet(samples, 1.0, len(mass), "made up")], hyper)
    return Tabulated(integrand, tables_of(model, hyper, nodes)), model.density(columns, hyper).sum(
        0
    )


def test_equal_masses_at_the_foot_of_two_tapers_are_not_far_too_likely():
    model = flowpop.PopulationModel(mass="broken_power_law_two_peaks")
    hyper = model.prior({"delta_m_1": 0.01, "delta_m_2": 6.0}).sample(64)
    hyper["mlow_1"] = hyper["mlow_2"] = torch.linspace(5.05, 5.25, 64, dtype=torch.float64)
    # Placed nodes are uneven. Here a narrow cell comes just before each wide one.
    nodes = torch.cat([*even(129), even(129)[0][1:] - 1e-4]).sort().values
    mass = np.linspace(5.3, 6.0, 200)
    sums, true = sums_over(model, hyper, mass, np.full_like(mass, 0.997), (nodes,))
    assert (integrate(sums, hyper).log_value[:, 0] - true.log()).max() < 3


def test_a_few_peaks_that_the_tables_miss_do_not_bend_the_fitted_weights():
    model, random = flowpop.PopulationModel(), np.random.default_rng(0)
    wide = {"mpp": random.uniform(30, 40, 400), "sigpp": random.uniform(4, 8, 400), "lam": 0.5}
    narrow = wide | {"sigpp": np.where(np.arange(400) < 6, 0.25, wide["sigpp"])}
    guide, mass = as_hyper(O3_LIKE | narrow), random.uniform(25, 45, 8000)
    full, _ = sums_over(model, guide, mass, random.uniform(0.6, 1, 8000), even(8193))
    # The first points of a guide are held out of the fit.
    twice = select(guide, torch.arange(-128, 400))
    reduced = Reduction(full, Guide(twice, full.most_points)).reduced(
        384, tables_of(model, guide, even(129))
    )
    # Read through fine tables, the fitted rows should give the narrow peaks their true sums.
    errors = (
        integrate(full.on(reduced.integrand), guide).log_value - integrate(full, guide).log_value
    )
    assert errors[:6].abs().max().item() == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize(
    ("width", "careful", "terms"), [(1.0, False, 1), (0.03, False, 2), (1.0, True, 2)]
)
def test_the_tilts_have_one_table_unless_their_peak_may_be_too_narrow_for_it(
    analysis, width, careful, terms
):
    own = analysis.replace(spin="gwtc4_default", device="cpu")
    spins = {"mu_chi": 0.3, "sigma_chi": 0.3, "xi_spin": 0.6, "sigma_spin": width}
    guide = as_hyper(O3_LIKE | spins | {"mu_spin": np.linspace(-0.5, 0.9, 64)})
    exact = own.exact.events
    probes = [event_probe(own.study), (own.study.found.integrand, -np.ones(1))]
    tables = TableFitter(probes, guide, exact.device, careful).tables(0.01, 1025, 10**6)
    assert len(tables.layout.terms) == terms
    # A `Target` holds its tables, and is sent to other processes.
    assert pickle.loads(pickle.dumps(tables)).key == tables.key
    found, true = (
        integrate(x, guide).log_value for x in (Tabulated(exact.integrand, tables), exact)
    )
    assert (found - true).sum(1).std() < 0.05


def test_narrow_tilts_on_one_side_of_a_step_get_tables_too(analysis):
    step = {"sigma_spin": {"with": "mass_1_source", "shape": "step", "at": "edge"}}
    own = analysis.replace(spin="gwtc4_default", trends=step, device="cpu")
    guide = own.prior.sample(16)
    guide["sigma_spin"] = torch.full_like(guide["sigma_spin"], 0.02)
    probes = [event_probe(own.study), (own.study.found.integrand, -np.ones(1))]
    tables = TableFitter(probes, guide, own.exact.device).tables(0.01, 1025, 10**6)
    assert len(tables.layout.terms) == 2


def test_only_a_small_sum_is_left_whole_and_never_a_product(analysis):
    model = analysis.model
    layout = Layout(model, analysis.prior.sample(1))
    tilts = [Factor((f"cos_tilt_{body}",), torch.ones_like) for body in (1, 2)]
    axes = {
        name: {group.axes for group in layout.grouped([[summed(terms)]])} - {("redshift",)}
        for name, terms in {"product": [tilts], "sum": [tilts, tilts]}.items()
    }
    assert axes["product"] == {("cos_tilt_1",), ("cos_tilt_2",)}
    assert axes["sum"] == {("cos_tilt_1", "cos_tilt_2")}
