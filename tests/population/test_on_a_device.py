"""Models on other devices and in other precisions: networks, and nothing that waits for the CPU."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import flowpop
from flowpop import InputError, PopulationModel
from flowpop.cosmology import Cosmology
from flowpop.population.component import product
from flowpop.population.coordinates import AXES, Support, as_columns
from flowpop.population.domain import Domain
from flowpop.population.expansion.frame import Frame, in_source_frame
from flowpop.population.normalisation.checks import normalisation_faults, require_valid
from flowpop.population.priors import Uniform, as_hyper
from flowpop.population.registry import BUILT_IN
from flowpop.population.shapes import truncated_normal
from flowpop.results.stored_model import rebuilt
from flowpop.simulation.run import O3_LIKE

Z, Q = {"with": "redshift"}, {"with": "mass_ratio"}
BINS = {"name": "binned", "axes": ["mass_1_source", "redshift"], "bins": [5, 3]}
BUILT = {name: {role: name} for role, names in BUILT_IN.items() for name in names} | {
    "mass trends": {"trends": {"mmax": Z, "lam": Z, "beta": {"with": "mass_1_source"}}},
    "share trends": {"mass": "broken_power_law_two_peaks", "trends": {"lam_0": Z}},
    "spin trends": {"spin": "gaussian_chi_eff_chi_p", "trends": {"mu_chi_eff": Q, "mu_chi_p": Z}},
    "constrained trend": {"spin": "gwtc3_default", "trends": {"mu_chi": Q}},
    "mixture": {
        "subpopulations": {name: {"spin": "gaussian_chi_eff"} for name in "abc"},
        "trends": {"a_fraction": Z},
    },
    "bins": {"mass": BINS, "spin": "binned"},
    "mass plane": {"mass": {"name": "binned", "bins": 4}},
    "cosmology": {"frame": Frame(("H0",), Cosmology(), Support())},
}
PRIORS = {"H0": {"normal": [70, 5]}, "b_fraction": {"uniform": [0, 0.6]}}


def prior_of(model):
    missing = {n: {"uniform": [-0.01, 0.01]} for n, p in model.default_priors.items() if not p}
    return model.prior(missing | {n: p for n, p in PRIORS.items() if n in model.default_priors})


class NoHost(TorchDispatchMode):
    """Fails on any array on the CPU. A "meta" tensor has no values, so reading one fails too."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x)]
        assert all(x.is_meta or not x.ndim for x in tensors), operation
        return result


@pytest.mark.parametrize("name", BUILT)
def test_a_built_in_model_neither_reads_from_its_device_nor_copies_to_it(name):
    model = PopulationModel(**BUILT[name])
    prior = prior_of(model)
    assert prior.allowed_fraction > 0

    def step(domain, sources):
        hyper = prior.transform(torch.empty(5, prior.dimension, dtype=torch.float64, device="meta"))
        assert prior.allowed(hyper).shape == prior.log_density(hyper).shape == (5,)
        columns = dict.fromkeys(AXES, torch.empty(sources, 1, dtype=domain.dtype, device="meta"))
        if model.frame:
            columns, _ = in_source_frame(columns, model.frame.shifts(hyper), model.reach)
        for factors in model.factors({n: x.to(domain.dtype) for n, x in hyper.items()}, domain):
            assert product(factors, columns).shape == (sources, 5)

    # In double precision, what is interpolated for many sources looks for steps on the host.
    few = 100 if name == "delay_time" or any(part.trends for part in model.parts) else 5000
    for dtype, sources in ((torch.float32, 5000), (torch.float64, few)):
        domain = Domain(model.support, dtype, "meta")
        step(domain, sources)
        with NoHost():
            step(domain, sources)


@pytest.mark.slow
def test_a_trend_is_normalised_without_the_host(stand_in):
    model = PopulationModel(trends={"mmax": Z, "lam": Z})
    values = O3_LIKE | {"mmax_slope": [30, -20], "lam_slope": [0.1, -0.1], "alpha": 1.0}
    sources = model.places(1000) | {"mass_1_source": np.full(1000, 20), "mass_ratio": np.ones(1000)}

    def density(dtype, device):
        hyper = {name: x.to(dtype) for name, x in as_hyper(values, device).items()}
        columns = {n: x.to(dtype) for n, x in as_columns(sources, AXES, device).items()}
        return product(model.factors(hyper, Domain(model.support, dtype, device))[0], columns).cpu()

    np.testing.assert_allclose(
        density(torch.float32, stand_in), density(torch.float64, "cpu"), 2e-3
    )


def line(slope=-0.25):
    """A network that gives 0.25 + slope · x."""
    layer = nn.Linear(1, 1)
    layer.load_state_dict({"weight": torch.tensor([[slope]]), "bias": torch.tensor([0.25])})
    return nn.Sequential(layer, nn.Dropout(0.5))


LINE = line()


def through(network, x):
    return network(x[..., None])[..., 0]


class Holds(flowpop.Component):
    def __init__(self):
        self.networks = {"mean": [line()]}

    def priors(self, support):
        return {"sigma_chi_eff": Uniform(0.1, 1)}

    def mean(self, ratio):
        return through(self.networks["mean"][0], ratio)

    def factors(self, hyper, domain):
        def density(chi, ratio):
            return truncated_normal(self.mean(ratio), hyper["sigma_chi_eff"], -1.0, 1.0)(chi)

        return [flowpop.Factor(("chi_eff", "mass_ratio"), density)]


class Is(Holds, nn.Module):
    def __init__(self):
        nn.Module.__init__(self)
        self.network = line()

    def mean(self, ratio):
        return through(self.network, ratio.float())


def global_mean(ratio):
    return through(LINE, ratio)


def reads_a_global(chi_eff, mass_ratio, sigma_chi_eff):
    return torch.exp(-0.5 * ((chi_eff - global_mean(mass_ratio)) / sigma_chi_eff) ** 2)


def closure(mean):
    return lambda chi_eff, mass_ratio, sigma_chi_eff: torch.exp(
        -0.5 * ((chi_eff - mean(mass_ratio)) / sigma_chi_eff) ** 2
    )


class Forward(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = line()

    def forward(self, chi_eff, mass_ratio, sigma_chi_eff):
        return closure(partial(through, self.network))(chi_eff, mass_ratio, sigma_chi_eff)


class Joint(Holds):
    """Power Law + Peak and that spin model, as one component."""

    coordinates = ("mass_1_source", "mass_ratio", "chi_eff")
    masses = BUILT_IN["mass"]["power_law_peak"]()

    def priors(self, support):
        return self.masses.priors(support) | super().priors(support)

    def factors(self, hyper, domain):
        return [*super().factors(hyper, domain), *self.masses.factors(hyper, domain)]


NETWORKS = [
    *({"spin": spin} for spin in (Holds, Is, reads_a_global, Forward())),
    {"spin": closure(partial(through, line()))},
    {"mass": Joint},
]


def require_likelihood_of_a_line(analysis, models):
    events = [replace(event, p_astro=None) for event in analysis.events if event.ifar_yr > 10][:4]
    priors = O3_LIKE | {"sigma_chi_eff": 0.2}
    known = analysis.replace(
        events=events,
        reference=None,
        ifar_threshold_yr=10,
        spin="gaussian_chi_eff",
        trends={"mu_chi_eff": Q},
        priors=priors | {"mu_chi_eff": 0.25, "mu_chi_eff_slope": -0.25},
    )
    expected = known.likelihood(exact=True).terms({}).log_likelihood.item()
    for model in models:
        own = known.replace(**{"spin": "isotropic"} | model, trends={}, priors=priors)
        for exact, tolerance in ((True, 1e-4), (False, 0.03)):
            found = own.likelihood(exact).terms({}).log_likelihood
            assert found.item() == pytest.approx(expected, abs=tolerance), model
    assert LINE.training
    assert (LINE[0].weight.dtype, LINE[0].weight.device.type) == (torch.float32, "cpu")


@pytest.mark.slow
def test_a_model_may_hold_or_be_a_network(analysis):
    require_likelihood_of_a_line(analysis, NETWORKS)


@pytest.mark.slow
def test_a_network_moves_to_the_device(analysis, stand_in):
    require_likelihood_of_a_line(analysis, NETWORKS[1:3])


@pytest.mark.slow
def test_the_checks_run_on_the_device(stand_in):
    class Doubled(Holds):
        def factors(self, hyper, domain):
            assert domain.device == stand_in
            return [*super().factors(hyper, domain), flowpop.Factor((), lambda: torch.tensor(2.0))]

    model = PopulationModel(spin=Doubled)
    hyper = as_hyper(model.prior().sample(2), stand_in)
    assert len(normalisation_faults(model, hyper)) == 1
    with pytest.raises(InputError, match=r"integral over the support is (2\.00|1\.99)"):
        require_valid(model, hyper)


def test_declared_coordinates_are_enforced():
    with pytest.raises(InputError, match="already describes the spin"):
        PopulationModel(mass=Joint, spin="gwtc3_default")
    with pytest.raises(InputError, match="include one of redshift"):
        PopulationModel(redshift=Joint)
    model = PopulationModel(spin=type("Other", (Holds,), {"coordinates": ("chi_p",)}))
    with pytest.raises(InputError, match="depends on 'chi_eff'"):
        model.axes(model.prior().sample(1))


SPLINE = {"name": "spline", "coefficients": 6, "start": 3.123456789}


@pytest.mark.parametrize("models", [BUILT["bins"], {"subpopulations": {"a": {"mass": SPLINE}}}])
def test_a_model_is_rebuilt_from_its_description_and_not_its_name(models):
    model = PopulationModel(**models)
    hyper, stored = model.prior().sample(2), json.loads(json.dumps(model.to_spec()))
    again = rebuilt(stored | {"mass": "anything"})
    assert torch.equal(again.signature(hyper), model.signature(hyper))
    old = rebuilt(model.describe())
    np.testing.assert_allclose(old.signature(hyper), model.signature(hyper), rtol=1e-4)


@pytest.mark.parametrize(
    "spec", [{"name": "a.py:f"}, {"name": "spline", "pairing": "a.py:f"}, None]
)
def test_a_description_never_runs_code(spec):
    assert rebuilt(PopulationModel().describe() | {"components": {"main": {"mass": spec}}}) is None


def test_a_built_in_network_is_rebuilt_with_its_weights(monkeypatch):
    monkeypatch.setitem(BUILT_IN["spin"], "learnt", Holds)
    trained = Holds()
    trained.networks["mean"] = [line(0.5)]
    model = PopulationModel(spin=trained)
    hyper, weights = model.prior().sample(2), model.network_weights()
    assert weights["spin.networks.mean.0.0.weight"].item() == 0.5
    assert torch.equal(rebuilt(model.to_spec(), weights).signature(hyper), model.signature(hyper))
    with pytest.raises(InputError, match="stored weights"):
        rebuilt(model.to_spec())
