"""Exports are right, are read back, and survive a full disk. Comparisons set like beside like."""

import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
from made_up import CHI_EFF, DEFAULT_SPINS, HEAVY, POWER_LAW, made_up
from mocks import command

from flowpop import Cosmology, InputError, PopulationModel, Result
from flowpop.data.list_layouts import read_event_list
from flowpop.population.coordinates import Support
from flowpop.population.expansion.frame import Frame
from flowpop.results.comparison import differing_priors, load_posterior
from flowpop.results.latex import latex_table
from flowpop.results.meanings import row_names
from flowpop.results.plots.corner_plot import corner_groups

EXPORTS = {
    "a.csv": "csv",
    "a.h5": "popsummary",
    "a.json": "bilby",
    "a.hdf5": "bilby",
    "a.nc": "arviz",
}
DRIFTING = {"mpp": {"with": "redshift", "pivot": 1.0}}
PEAKED = POWER_LAW | {"lam": 0.3, "mpp": 40.0, "mpp_slope": (9.9, 10.1)}


@pytest.fixture(params=EXPORTS)
def exported(request, tmp_path):
    """A function that exports a result in one format, and reads it back."""
    kind = EXPORTS[request.param]
    pytest.importorskip({"bilby": "bilby", "arviz": "h5netcdf"}.get(kind, "flowpop"))

    def there_and_back(result):
        result.export(tmp_path / request.param, kind, overwrite=True)
        return load_posterior(tmp_path / request.param)

    return there_and_back


@pytest.fixture(scope="module")
def rich(result):
    values = PEAKED | {"beta": {"truncated_normal": [1, 2, 0, 4]}}
    values |= {n.replace("heavy", "Heavy"): x for n, x in HEAVY.items()} | {"H0": (60, 80)}
    support = Support(3, 120, 1.5)
    return made_up(
        result,
        values,
        4,
        pictures=True,
        trends=DRIFTING,
        subpopulations={"Heavy": {"mass": "log_uniform_pair"}},
        support=support,
        frame=Frame(("H0",), Cosmology(), support),
    )


def test_an_export_is_read_back_with_its_whole_model(rich, exported):
    back = exported(rich)
    np.testing.assert_equal(back.draws, rich.draws)
    for key in ("mass_1", "mass_1_rate", "mass_1_rate_Heavy", "redshift_rate"):
        np.testing.assert_allclose(back.curves[key][0], rich.curves[key][0], rtol=1e-4, atol=1e-20)
    assert back.cautions == []


def test_parameters_may_have_the_names_that_exports_use(result, exported):
    def power_law(redshift, draw, chain, weight, log_prior, draw_, wt):
        return (1 + redshift) ** (draw + chain + weight + log_prior + draw_ + wt)

    names = ("draw", "chain", "weight", "log_prior", "draw_", "wt")
    values = {n: x for n, x in POWER_LAW.items() if n != "lamb"} | dict.fromkeys(names, (-1, 1))
    own = made_up(result, values, 4, redshift=power_law)
    failed = replace(own.certificate, status="failed")
    back = exported(
        replace(own, certificate=failed).with_model(PopulationModel(redshift=power_law))
    )
    np.testing.assert_equal(back.draws, own.draws)
    np.testing.assert_array_equal(back.weights, 1)
    # The function has a built-in model's name, and must not be drawn as that.
    assert back.curves == {}
    assert "it is failed" in back.cautions[0]


def peak_of(file, key):
    grid = file[f"posterior/rates_on_grids/{key}"]
    masses, rates = grid["positions"][0], grid["rates"][0]
    return masses[masses > 22][rates[masses > 22].argmax()]


def test_popsummary_has_the_curves_at_redshift_zero(result, tmp_path):
    made_up(result, PEAKED, 4, trends=DRIFTING).export(tmp_path / "a.h5", "popsummary")
    with h5py.File(tmp_path / "a.h5") as file:
        # The peak is at 40 + 10 (z − 1), and the grid has steps of 0.75 M☉ there.
        assert peak_of(file, "mass_1") == pytest.approx(30, abs=0.7)
        assert peak_of(file, "rate_vs_mass_1_at_z0-2") == pytest.approx(32, abs=0.7)


@pytest.mark.slow
def test_a_users_model_is_exported_without_its_code(analysis, tmp_path):
    def rising(redshift, lamb={"uniform": [0, 6]}):  # noqa: B006
        return (1 + redshift) ** lamb

    analysis.replace(redshift=rising, inference={"smc": {"particles": 200}}).run()._write(
        tmp_path / "result.h5"
    )
    loaded = Result.load(tmp_path)
    loaded.export(tmp_path / "a.h5", "popsummary")
    with h5py.File(tmp_path / "a.h5") as file:
        local = file["posterior/rates_on_grids/mass_1/rates"][()]
    growth = 1.2 ** loaded.draws["lamb"][loaded.curves["draw"], None]
    np.testing.assert_allclose(local * growth, loaded.curves["mass_1_rate"], 1e-4, 1e-20)
    older = replace(loaded, curves={k: x for k, x in loaded.curves.items() if "local" not in k})
    with pytest.raises(InputError, match="--analysis"):
        older.export(tmp_path / "b.h5", "popsummary")


def test_a_row_of_a_comparison_means_one_thing(result, tmp_path):
    def own(mass_1_source, mass_ratio, alpha):
        return mass_1_source**alpha

    spins = POWER_LAW | DEFAULT_SPINS
    third = made_up(result, spins, spin="gwtc3_default")
    fourth = made_up(result, spins | {"sigma_chi": (0.1, 0.3)}, spin="gwtc4_default")
    both = {"third": third, "fourth": fourth}
    assert {"sigma_chi", "mu_chi"}.isdisjoint(corner_groups(both)[0])
    assert differing_priors(third, fourth) == {}
    assert latex_table(both).count(r"\mu_\chi") == 2
    for label, one in both.items():
        one._write(tmp_path / f"{label}.h5")
    printed = command("compare", tmp_path / "third.h5", tmp_path / "fourth.h5").stdout
    assert "sigma_chi (variance)" in printed
    assert "sigma_chi (deviation)" in printed
    assert printed.count("xi_spin") == printed.count("alpha") == 1

    def trending(**trend):
        values = POWER_LAW | CHI_EFF | {"mu_chi_eff_slope": (-0.1, 0.1)}
        return made_up(result, values, spin="gaussian_chi_eff", trends={"mu_chi_eff": trend})

    rows = row_names(
        {
            "q": trending(**{"with": "mass_ratio", "pivot": 0.5}),
            "z": trending(**{"with": "redshift", "pivot": 0.5}),
            "own": made_up(result, {"alpha": (-3, -2)}, mass=own),
        }
    )
    assert rows["q"]["mu_chi_eff"] == "mu_chi_eff (at mass_ratio = 0.5)"
    assert rows["z"]["mu_chi_eff_slope"] == "mu_chi_eff_slope (in redshift)"
    assert [one["alpha"] for one in rows.values()] == ["alpha", "alpha", "alpha (own)"]
    assert {one["lamb"] for one in rows.values()} == {"lamb"}


@pytest.mark.parametrize("reference", [0.625, np.nan])
def test_exported_events_are_read_back_with_the_reference_p_astro(result, reference, tmp_path):
    events = result.events.assign(p_astro_reference=reference, p_astro=0.25, gps=np.nan)
    replace(result, events=events).export(tmp_path / "events.csv", "events")
    table = read_event_list(tmp_path / "events.csv")[1]
    assert list(table["name"]) == list(events["name"])
    np.testing.assert_allclose(table["ifar_yr"].astype(float), events["ifar_yr"])
    assert set(map(float, table.get("p_astro", []))) == {0.625} & {reference}


FULL_DISK = """
import resource, sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
import numpy as np
from flowpop import Event, InputError, Result, Samples
from flowpop.data.native import write_posteriors
from flowpop.data.triggers import write_triggers
from flowpop.samplers.journal import Journal

ones = np.ones(1000)
samples = Samples({"mass_1_source": 9 * ones, "mass_ratio": ones, "redshift": ones}, ones, ones)
result, folder = Result.load(sys.argv[1]), Path(sys.argv[2])
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
for name, kind in zip(sys.argv[3::2], sys.argv[4::2]):
    try:
        if kind == "save":
            result.save(folder, overwrite=True)
        elif kind == "posteriors":
            write_posteriors(folder / name, [Event("GW1", samples)])
        elif kind == "triggers":
            write_triggers(folder / name, SimpleNamespace(table=result.posterior, reference=None))
        elif kind == "journal":
            with closing(Journal(folder.parent / name, "key")) as journal:
                for _ in range(1000):
                    journal.record(0.5, 1.0)
        else:
            result.export(folder / name, kind, overwrite=True)
    except InputError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files, as only Unix can")
def test_a_full_disk_gives_one_message_and_loses_nothing(result, tmp_path):
    pytest.importorskip("bilby"), pytest.importorskip("h5netcdf")
    result._write(tmp_path / "result.h5")
    folder, kinds = tmp_path / "out", EXPORTS | {"b.csv": "events", "result.h5": "save"}
    kinds |= {"posteriors.h5": "posteriors", "triggers.h5": "triggers"}
    folder.mkdir()
    for name in kinds:
        (folder / name).write_text("old")
    arguments = [tmp_path, folder, *(word for pair in kinds.items() for word in pair)]
    script = [sys.executable, "-B", "-c", FULL_DISK, *map(str, arguments), "calls", "journal"]
    ran = subprocess.run(script, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert ran.stdout.splitlines() == [
        f"{path} cannot be written: File too large."
        for path in (*(folder / name for name in kinds), tmp_path / "calls")
    ]
    assert {path.name: path.read_text() for path in folder.iterdir()} == dict.fromkeys(kinds, "old")
