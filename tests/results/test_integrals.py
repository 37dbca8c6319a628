"""The one sum behind a result's integrals, and that it runs on the draws' device."""

import numpy as np
import pytest
import torch
from made_up import CHI_EFF, DEFAULT_SPINS, HEAVY, POWER_LAW

from flowpop import Cosmology, Factor, PopulationModel
from flowpop.population.coordinates import Support
from flowpop.population.expansion.frame import Frame
from flowpop.population.priors import as_hyper
from flowpop.population.summaries.point_sums import Points, point_sums
from flowpop.results.curves import rate_curves
from flowpop.results.marginals import marginals, trend_bands
from flowpop.results.possible import quoted_rates
from flowpop.validation.uncovered import share_of_detections, share_of_mergers

BOTH_SPINS = CHI_EFF | {"mu_chi_p": (0.3, 0.7), "sigma_chi_p": 0.2, "spin_covariance": 0.0}


def draws(model, values, count=3):
    specs = {n: {"uniform": list(v)} if isinstance(v, tuple) else v for n, v in values.items()}
    return model.prior(specs).sample(count)


@pytest.mark.parametrize(("coarse", "tolerance"), [(False, 1e-5), (True, 1e-4)])
def test_sums_by_row_and_by_bin_are_the_integrals_of_a_power_law(coarse, tolerance):
    def factors(hyper, domain):
        return [
            Factor(("mass_ratio",), lambda ratio: ratio ** hyper["beta"], smooth=True),
            Factor(("redshift",), lambda z: 1 + z),
        ]

    powers, redshifts = np.linspace(0, 3, 200), np.array([[0.0], [0.5]])
    ratios = (np.arange(20_000) + 0.5) / 20_000
    points = Points({"mass_ratio": ratios, "redshift": redshifts}, np.array([1 / 20_000]))
    arguments = factors, PopulationModel(), points, as_hyper({"beta": powers})
    whole = (1 + redshifts) / (powers + 1)
    np.testing.assert_allclose(point_sums(*arguments, coarse=coarse), whole, tolerance)
    (halves,) = point_sums(*arguments, [(ratios > 0.5).astype(int)], 2, coarse=coarse)
    np.testing.assert_allclose(halves[:, 0], whole / 2 ** (powers + 1), 10 * tolerance)


@pytest.mark.slow
def test_a_results_integrals_run_on_the_device_of_its_draws(stand_in, search, monkeypatch):
    model = PopulationModel(
        spin="gwtc3_default",
        subpopulations={"heavy": {"mass": "log_uniform_pair", "spin": "gaussian_chi_eff_chi_p"}},
        trends={"heavy_mu_chi_eff": {"with": "mass_ratio", "pivot": 0.5}},
    )
    values = POWER_LAW | DEFAULT_SPINS | HEAVY | {f"heavy_{n}": v for n, v in BOTH_SPINS.items()}
    mixed = draws(model, values | {"heavy_mu_chi_eff_slope": (-0.2, 0)})
    free = PopulationModel(frame=Frame(("H0",), Cosmology(), Support()))
    expanding = draws(free, POWER_LAW | {"H0": (90, 120), "delta_m": 3.0})

    def integrals(device):
        hyper, other = as_hyper(mixed, device), as_hyper(expanding, device)
        spins, maps = marginals(model, hyper)
        shares = [
            f(free, search.injections, other) for f in (share_of_mergers, share_of_detections)
        ]
        found = quoted_rates(model, hyper), rate_curves(model, hyper), trend_bands(model, hyper)
        return [x for one in (spins, maps, *found) for x in one.values()] + [
            torch.cat(shares).cpu()
        ]

    on_cpu, factors, devices = integrals("cpu"), PopulationModel.factors, set()

    def noting(self, hyper, domain, *roles):
        # One draw is looked at on the CPU, to see which coordinates a model has.
        if len(hyper["rate"]) > 1:
            devices.add(domain.device.type)
        return factors(self, hyper, domain, *roles)

    monkeypatch.setattr(PopulationModel, "factors", noting)
    for found, known in zip(integrals(stand_in), on_cpu, strict=True):
        np.testing.assert_allclose(found, known, rtol=1e-3)
    assert devices == {stand_in.type}
