"""The files in pycbc/ were written by PyCBC 2.11, in a short run of benchmarks/pycbc_search.py."""

import shutil
from pathlib import Path

import h5py
import mocks
import numpy as np
import pytest
import tomli_w
from oracle import COSMOLOGY
from pastro.closed_form_campaigns import integrals

import flowpop
from flowpop.data.injection_files import InjectionSet
from flowpop.data.tables import read_table
from flowpop.data.triggers import read_trigger_table, read_triggers
from flowpop.pastro import Campaign, FlowModel, FlowSettings
from flowpop.pastro.section import ForegroundSet
from flowpop.pastro.sources import ReferenceRate
from flowpop.population.reference import Reference

FILES = Path(__file__).parent / "pycbc"
BANK, STATMAP, FOUND = (FILES / f"{name}.hdf" for name in ("bank", "STATMAP", "HDFINJFIND"))
YEARS, GENERATED = 1200 / 31_557_600, 24_064
SUPPORT = {"mass_min": 12.0, "mass_max": 80.0, "redshift_max": 1.2}
FIXED = {"mmin": 12, "mmax": 80, "delta_m": 0, "lam": 0, "mpp": 35, "sigpp": 5}
DRAWN = {"rate": 25_000, "alpha": 2.35, "beta": 1, "lamb": 1, **FIXED}
EACH = DRAWN["rate"] * COSMOLOGY.comoving_volume(1.2).value / 1e9 * YEARS / GENERATED
TINY = {"members": 2, "steps": 10, "batch": 32}


@pytest.fixture(scope="module")
def foreground():
    population = ReferenceRate.of(Reference.from_spec(DRAWN | SUPPORT))
    return ForegroundSet(file=FOUND, total_generated=GENERATED).read(BANK, population)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "search"))


def analysis(**changes):
    tables = {
        "events": {"table": "STATMAP.hdf", "ifar_threshold_yr": 2e-6},
        "injections": {"file": "HDFINJFIND.hdf", "total_generated": GENERATED, **SUPPORT},
        "triggers": {"foreground": "HDFINJFIND.hdf", "background": "STATMAP.hdf"}
        | {"bank": "bank.hdf", "method": "kde", "fill_posteriors": True, "fill": TINY},
        "reference": DRAWN,
        "priors": FIXED | {"rate": {"log_uniform": [1e3, 1e6]}},
    }
    for name, keys in changes.items():
        merged = {} if keys is None else tables[name] | keys
        tables[name] = {key: value for key, value in merged.items() if value is not None}
    Path("a.toml").write_text(tomli_w.dumps({name: x for name, x in tables.items() if x}))
    return flowpop.Analysis.from_toml("a.toml", "cpu")


def test_the_slides_weights_give_the_false_alarm_rates_that_pycbc_states():
    slides, candidates = read_triggers(STATMAP, bank=BANK), read_trigger_table(STATMAP)[0]
    louder = (slides.statistic >= candidates["statistic"].to_numpy()[:, None]) @ slides.weight
    # PyCBC counts the candidate itself as one more trigger.
    assert louder + slides.weight.min() == pytest.approx(YEARS / candidates["ifar_yr"], rel=1e-6)
    with h5py.File(BANK) as bank:
        rows = slides.table["template_id"].astype(int)
        assert slides.table["chirp_mass"].tolist() == pytest.approx(bank["mchirp"][()][rows])
        assert slides.table["mass_ratio"].tolist() == pytest.approx(1 / bank["q"][()][rows])
        assert slides.table["chi_eff"].tolist() == pytest.approx(bank["spin1z"][()][rows])


def test_injections_that_are_weighted_to_their_own_draw_follow_equation_13(foreground):
    assert foreground.weight == pytest.approx(EACH, rel=2e-3)


def test_injections_in_vetoed_time_are_not_counted(folder):
    with h5py.File("HDFINJFIND.hdf", "r+") as file:
        missed = file.pop("missed/after_vetoes")[()]
        file["missed/after_vetoes"], simulated = missed[100:], len(file["injections/tc"])
    assert InjectionSet(file="HDFINJFIND.hdf", total_generated=2 * simulated, **SUPPORT).load(
        None
    ).total_generated == 2 * (simulated - 100)


def test_decimated_slides_are_fitted_whole_and_both_rates_add_up(foreground, device, tmp_path):
    slides = read_triggers(STATMAP, bank=BANK)
    campaign = Campaign.of(foreground, slides)
    assert campaign.coverage.columns == ("chirp_mass", "mass_ratio", "chi_eff")
    assert sum(campaign.coverage.left_out) == 10
    settings = FlowSettings(members=2, steps=60, batch=128)
    FlowModel.train(campaign, settings, device=device).save(tmp_path / "m.safetensors")
    counts = [rows.weight.sum() for rows in campaign.classes]
    assert integrals(FlowModel.load(tmp_path / "m.safetensors")) == pytest.approx(counts, rel=0.03)


def test_the_command_and_an_analysis_take_the_files_as_they_are(folder):
    loaded = analysis()
    with h5py.File(STATMAP) as file:
        assert len(loaded.events) == np.sum(file["foreground/ifar_exc"][()] > 2e-6) == 20
    # The reference is the draw itself, so every found injection stands for as many signals.
    expected = loaded.likelihood(exact=True).terms(DRAWN).expected.item()
    assert expected == pytest.approx(len(loaded.data.injections.samples) * EACH, rel=2e-3)

    Path("r.toml").write_text(tomli_w.dumps(DRAWN | SUPPORT))
    read_trigger_table(STATMAP)[0].query("ifar_yr > 2e-6").to_csv("c.csv", index=False)
    options = "--foreground HDFINJFIND.hdf --background STATMAP.hdf --bank bank.hdf --method kde"
    options += f" --candidates c.csv --reference r.toml --total-generated {GENERATED} --out p.csv"
    assert mocks.command("pastro", *options.split()).exit_code == 0
    assert read_table("p.csv")["p_astro"].tolist() == pytest.approx(
        [e.p_astro for e in loaded.events]
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"triggers": {"bank": None}}, "HDFINJFIND.hdf is PyCBC's.* bank"),
        ({"triggers": {"foreground": "STATMAP.hdf"}}, "the foreground is the injections"),
        ({"triggers": {"fill_posteriors": False}}, "STATMAP.hdf: the events have no samples"),
        ({"injections": {"mass_min": None}}, "State mass_min under"),
        ({"injections": {"total_generated": 100}}, "counts its 1,199 injections"),
        ({"injections": {"total_generated": None}}, "needs a total_generated"),
        ({"reference": None}, "need a population to stand for"),
        ({"reference": {"mmax": 50}}, r"rules out \d+% of the found injections"),
    ],
)
def test_a_fault_is_named(folder, changes, message):
    with pytest.raises(flowpop.InputError, match=message):
        analysis(**changes)


@pytest.mark.parametrize(
    ("rows", "message"),
    [(slice(50), "not among the 50 rows"), (np.arange(128) * 37 % 128, "do not resemble")],
)
def test_another_bank_is_refused(folder, rows, message):
    with h5py.File("bank.hdf", "r+") as file:
        for name in list(file):
            file[name] = file.pop(name)[()][rows]
    with pytest.raises(flowpop.InputError, match=message):
        analysis()
