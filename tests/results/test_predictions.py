"""The background and the expected detections, against answers that are known another way."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from astropy import constants, units
from astropy.cosmology import FlatLambdaCDM
from made_up import CHI_EFF, POWER_LAW, made_up
from mocks import campaign, command, samples
from scipy.integrate import quad

from flowpop import Cosmology, InputError, PDetEmulator, PopulationModel
from flowpop.data.native import write_injections
from flowpop.population.coordinates import Support
from flowpop.population.expansion.frame import Frame
from flowpop.results.background import radiated_energy

LOW_HZ = 1e-3


def mean_chirp_power(alpha, beta, mmin, mmax, **_):
    """The mean of M_chirp^(5/3) over two power laws."""
    nodes, weights = np.polynomial.legendre.leggauss(60)
    unit, weights = (nodes + 1) / 2, weights / 2
    mass = mmin * (mmax / mmin) ** unit[:, None]
    ratio = mmin / mass + (1 - mmin / mass) * unit
    pairs, primaries = ratio**beta * weights, mass[:, 0] ** (1 - alpha) * weights
    each = (pairs * mass ** (5 / 3) * ratio / np.cbrt(1 + ratio)).sum(1) / pairs.sum(1)
    return primaries @ each / primaries.sum()


def inspiral_background(draw, redshifts, changes=lambda z: {}):
    """Phinney's closed form, arXiv:astro-ph/0108028, in astropy's units and cosmology."""
    universe = FlatLambdaCDM(draw.get("H0", 67.9), 0.3065)

    def mergers(z):
        mass = mean_chirp_power(**draw | changes(z))
        return mass * (1 + z) ** (draw["lamb"] - 4 / 3) / universe.efunc(z)

    rate = draw["rate"] * quad(mergers, *redshifts, epsrel=1e-4)[0] / units.Gpc**3 / units.yr
    power = (np.pi * constants.G * units.M_sun) ** (5 / 3) * (LOW_HZ * units.Hz) ** (2 / 3)
    return (8 / 9 * power * rate / (constants.c**2 * universe.H0**3)).decompose().to_value("")


def each_draw(result):
    return pd.DataFrame(result.draws).to_dict("records")


@pytest.mark.parametrize("free", [False, True])
def test_the_background_at_low_frequency_is_the_inspirals(result, free):
    frame = Frame(("H0",), Cosmology(), Support()) if free else None
    plain = made_up(result, POWER_LAW | ({"H0": (50, 100)} if free else {}), 4, frame=frame)
    near, far = (
        np.array([inspiral_background(draw, ends) for draw in each_draw(plain)])
        for ends in ((0, 1.9), (1.9, 10))
    )
    whole, measured = plain.background(LOW_HZ), plain.background(LOW_HZ, redshift_max=1.9)
    np.testing.assert_allclose(whole.draws, near + far, rtol=0.005)
    np.testing.assert_allclose(measured.draws, near, rtol=0.005)
    assert whole.extrapolated == pytest.approx(np.mean(far / (near + far)), abs=0.005)
    assert measured.extrapolated == 0


def test_past_the_injections_a_trend_stays_where_it_ended(result):
    values = POWER_LAW | {"alpha_slope": (-1, -0.5)}
    drifting = made_up(result, values, 2, trends={"alpha": {"with": "redshift"}})
    known = [
        inspiral_background(
            d, (0, 10), lambda z, d=d: {"alpha": d["alpha"] + d["alpha_slope"] * min(z, 1.9)}
        )
        for d in each_draw(drifting)
    ]
    np.testing.assert_allclose(drifting.background(LOW_HZ).draws, known, rtol=0.005)


@pytest.mark.parametrize(("mass", "ratio"), [(30, 1.0), (80, 0.3)])
def test_the_spectrum_is_that_of_lals_waveform(mass, ratio):
    lal, waves = pytest.importorskip("lal"), pytest.importorskip("lalsimulation")
    masses, distance = (mass * lal.MSUN_SI, mass * ratio * lal.MSUN_SI), 1e25
    strain = waves.SimIMRPhenomBGenerateFD(0, 1, *masses, 0, 5, 1024, distance).data.data
    frequency = np.arange(10, len(strain))
    # LAL gives one polarisation seen face on. Both, averaged over directions, are 4/5 of its power.
    flux = np.pi * lal.C_SI**3 / (2 * lal.G_SI) * frequency**3 * 0.8 * abs(strain[10:]) ** 2
    known = 4 * np.pi * distance**2 * flux / (lal.MSUN_SI * lal.C_SI**2)
    found = radiated_energy(np.array(mass), np.array(ratio), frequency)
    # LAL continues the ringdown's tail past the waveform's end.
    emitted = found > 0
    np.testing.assert_allclose(found[emitted], known[emitted], rtol=0.002)
    assert found[emitted][-1] < found.max() / 20


def test_a_runs_own_injections_expect_its_signals(analysis, result, tmp_path):
    answer = result.detections(analysis.injections)
    assert answer.extrapolated == 0
    assert answer.draws.mean() == pytest.approx(result.events["p_astro"].sum(), rel=0.03)
    hyper = {name: x[::10] for name, x in result.hyper(answer.rows).items()}
    known = analysis.exact.terms(hyper).expected.cpu()
    np.testing.assert_allclose(answer.draws[::10], known, rtol=0.005)

    write_injections(tmp_path / "found.h5", analysis.injections)
    result._write(tmp_path / "result.h5")
    asked = (
        "detections",
        tmp_path,
        tmp_path / "found.h5",
        "--years",
        3,
        "--out",
        tmp_path / "n.csv",
    )
    assert "signals in 3 yr at IFAR > 0.05 yr" in command("ask", *asked).stdout
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "n.csv")["detections"], 10 * answer.draws, 1e-3
    )
    assert "is extrapolated" in " ".join(command("ask", "background", tmp_path).stdout.split())
    assert result.detections(analysis.injections, ifar_threshold_yr=10).draws.mean() < known.mean()


def test_with_a_free_cosmology_detections_are_the_likelihoods(analysis, result):
    free = analysis.replace(priors=analysis.priors | {"H0": {"uniform": [50, 100]}})
    values = POWER_LAW | {"H0": (50, 100)}
    moving = made_up(result, values, 4, frame=free.model.frame, support=free.model.support)
    known = free.exact.terms(moving.hyper(slice(None))).expected.cpu()
    np.testing.assert_allclose(moving.detections(analysis.injections).draws, known, rtol=1e-6)


def test_impossible_spins_add_nothing_to_the_background(result):
    spins = {"mu_chi_eff": 0.5, "sigma_chi_eff": 0.3, "mu_chi_p": 0.8, "sigma_chi_p": 0.3}
    values = POWER_LAW | {"beta": 1.0}
    fast = made_up(
        result, values | spins | {"spin_covariance": 0.0}, 2, spin="gaussian_chi_eff_chi_p"
    )
    plain = made_up(result, values, 2)
    kept, whole = (one.background(25).draws for one in (fast, plain))
    # Which spins are possible depends a little on q, which the background weights differently.
    share = fast.draws["rate_z0p2"] / plain.draws["rate_z0p2"]
    assert share.max() < 0.9
    np.testing.assert_allclose(kept / whole, share, rtol=0.02)


def test_a_p_det_expects_what_its_own_quadrature_gives(result):
    spinning = made_up(result, POWER_LAW | CHI_EFF, 3, spin="gaussian_chi_eff")
    pdet, hyper = PDetEmulator.load("gwtc3_pdet"), spinning.hyper(slice(None))
    known = pdet.vt(spinning.model, hyper) * hyper["rate"]
    np.testing.assert_allclose(spinning.detections("gwtc3_pdet").draws, known, rtol=0.01)


def everything_found(redshift_max, mass_max=100.0):
    """A campaign that misses nothing: drawn evenly in ln m1, ln m2 and z."""
    unit = np.random.default_rng(0).random((3, 40_000))
    height = np.log(mass_max / 2)
    light, heavy = 2 * np.exp(height * np.sort(unit[:2], axis=0))
    rows = samples(
        heavy, light / heavy, redshift_max * unit[2], 2 / (height**2 * light * redshift_max)
    )
    return campaign(rows, len(heavy), redshift_max=redshift_max, mass_max=mass_max)


def test_a_deeper_campaign_is_answered_with_its_extrapolated_share(result):
    plain = made_up(result, POWER_LAW | {"alpha": 1.0, "lamb": 1.0}, 2)
    near, whole = (quad(Cosmology().differential_volume, 0, z)[0] for z in (1.9, 4))
    answer = plain.detections(everything_found(4.0))
    np.testing.assert_allclose(answer.draws, whole * plain.draws["rate"], rtol=0.04)
    assert answer.extrapolated == pytest.approx(1 - near / whole, abs=0.02)
    ended = replace(plain, provenance=plain.provenance | {"injections_redshift_max": 4.0})
    np.testing.assert_allclose(
        ended.detections(everything_found(4.0)).draws, near * plain.draws["rate"], rtol=0.04
    )


def test_what_cannot_be_predicted_is_refused(result):
    plain = made_up(result, POWER_LAW, 2)
    for ask, cause in (
        (lambda: plain.background(0), "frequency must be a positive number"),
        (lambda: plain.background(25, redshift_max=1000), "up to 100"),
        (lambda: plain.detections("o3_pdet", years=-1), "years must be"),
        (lambda: plain.detections("o3_pdat"), "o3_pdet"),
        (lambda: plain.detections("o3_pdet", ifar_threshold_yr=0.1), "serves thresholds"),
        (lambda: plain.detections(everything_found(1.9, 50.0)), "mass_1_source from 50"),
    ):
        with pytest.raises(InputError, match=cause):
            ask()


def test_bins_in_redshift_are_not_extrapolated(bins_in_redshift):
    with pytest.raises(InputError, match=r"no rate past z = 1\.9"):
        bins_in_redshift.background(25)
    assert (bins_in_redshift.background(25, redshift_max=1.9).draws > 0).all()


@pytest.fixture
def bins_in_redshift(result):
    model = PopulationModel(redshift={"name": "binned", "bins": 4})
    hyper = {name: values.numpy() for name, values in model.prior().sample(2).items()}
    return replace(
        result,
        draws={name: values for name, values in hyper.items() if values.ndim == 1},
        arrays={name: values for name, values in hyper.items() if values.ndim == 2},
        weights=np.full(2, 0.5),
        provenance=result.provenance | {"priors": model.prior().to_spec()},
        given_model=model,
    )
