"""gwpopulation's injections, and the choice of searches in LVK's."""

import json

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from data import release_writers as writers
from mocks import command

from flowpop import Analysis, Cosmology, InputError
from flowpop.data.native import write_injections
from flowpop.data.sources import InjectionsSection

SUPPORT = {"mass_min": 2, "mass_max": 100, "redshift_max": 1.9}
FACTS = SUPPORT | {"ifar_threshold_yr": 1}


@pytest.fixture(scope="module")
def rows():
    """Rows that span LVK's BBH draw."""
    rng, count = np.random.default_rng(0), 3000
    mass = rng.uniform(2, 100, count)
    columns = {"mass_1_source": mass, "mass_ratio": rng.uniform(2 / mass, 1)}
    columns |= {"redshift": rng.uniform(0, 1.9, count), "prior": rng.uniform(0.5, 1, count)}
    columns |= {f"a_{i}": rng.uniform(0, 1, count) for i in "12"}
    return columns | {f"cos_tilt_{i}": rng.uniform(-1, 1, count) for i in "12"}


def load(path, **keys):
    return InjectionsSection(file=path, **keys).load(Cosmology(), 1.0)


def write_gwpopulation(path, rows, form, **numbers):
    columns = {name.removesuffix("_source"): values for name, values in rows.items()}
    if form in ("csv", "feather", "parquet"):
        getattr(pd.DataFrame(columns | numbers), f"to_{form}")(path)
        return
    with h5py.File(path, "w") as file:
        if form == "datasets":
            writers.write(file, columns | numbers)
        else:
            writers.write(file.create_group("injections"), columns, **numbers)


@pytest.mark.parametrize("form", ["datasets", "attributes", "csv", "feather", "parquet"])
def test_gwpopulations_injections(tmp_path, rows, form):
    path = tmp_path / "injections"
    write_gwpopulation(path, rows, form, total_generated=1e5, analysis_time=0.5)
    found = load(path, **FACTS)
    assert (found.total_generated, found.analysis_time_yr, found.mass_max) == (1e5, 0.5, 100)
    for name, values in rows.items():
        np.testing.assert_array_equal(found.samples.columns()[name], values)
    keys = "ifar_threshold_yr, mass_min, mass_max, redshift_max"
    with pytest.raises(InputError, match=f"does not state {keys}. State them"):
        load(path)
    assert f"Under [injections]: {keys}" in command("inspect", path).output


def test_what_is_stated_must_agree_with_the_file(tmp_path, rows):
    path, exposure = tmp_path / "found.csv", {"total_generated": 1e5, "analysis_time_yr": 0.5}
    write_gwpopulation(path, rows, "csv")
    assert load(path, **FACTS, **exposure).total_generated == 1e5
    with pytest.raises(InputError, match="cannot serve a threshold of 1 yr"):
        load(path, **SUPPORT, **exposure, ifar_threshold_yr=2)
    write_gwpopulation(path, rows, "csv", total_generated=2e5)
    with pytest.raises(InputError, match="states total_generated = 200000, which contradicts"):
        load(path, **FACTS, **exposure)
    write_gwpopulation(path, rows, "csv", total_generated=1e5, analysis_time=3e7)
    with pytest.raises(InputError, match="must be in years"):
        load(path, **FACTS)


@pytest.mark.parametrize(("name", "upstream"), [("o3", "vt.h5"), ("gwtc3", "GWTC3_injections.h5")])
def test_the_upstream_files_give_the_vt_of_their_copies(shared, name, upstream):
    points = json.loads((shared / "reference/likelihood.json").read_text())
    frame = pd.DataFrame([point["hyper"] for point in points])
    hyper = {key: torch.tensor(frame[key].to_numpy()) for key in frame}
    copy = Analysis.from_toml(shared / f"reference/{name}.toml", "cpu")
    direct = copy.replace(injections=load(shared / "data/upstream" / upstream, **FACTS))
    volumes = (each.likelihood(exact=True).vt(hyper) for each in (direct, copy))
    torch.testing.assert_close(*volumes, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("write", "names"),
    [
        (writers.write_o3, ("gstlal", "cwb")),
        (lambda *given: writers.write_o4(*given, form="polar"), ("cwb-bbh", "pycbc")),
    ],
)
def test_searches_can_be_chosen_and_are_named(tmp_path, rows, caplog, write, names):
    """The first search finds the even rows, and the second the odd ones."""
    path = tmp_path / "release.h5"
    write(path, rows, 1e5, 0.9)
    with caplog.at_level("INFO", logger="flowpop"):
        assert len(load(path).samples) == 3000
    assert f"found by the searches {', '.join(sorted(names))}." in caplog.text
    for start, name in enumerate(names):
        found = load(path, searches=[name.split("-")[0].upper()])
        np.testing.assert_allclose(found.samples["redshift"], rows["redshift"][start::2])
        write_injections(tmp_path / "copy.h5", found)
        assert load(tmp_path / "copy.h5").searches == (name,)
    with pytest.raises(InputError, match=r"has no search 'mbta'\. Choose from: cwb"):
        load(path, searches=["mbta"])
    shown = " ".join(command("inspect", path).output.split())
    for words in (f"Searches {min(names)}", "Span O3a O3b", "Support 2 to 100", "state nothing"):
        assert words in shown


def test_a_corner_that_one_run_lacks_is_left_out_of_all(tmp_path, rows):
    rng = np.random.default_rng(1)
    many = {name: np.tile(values, 8) for name, values in rows.items()}
    mass = many["mass_1_source"] = np.exp(rng.uniform(np.log(2), np.log(400), 24_000))
    writers.write_o3(
        tmp_path / "mixture.h5", many | {"mass_ratio": (2 / mass) ** rng.random(24_000)}, 1e6, 0.9
    )
    with h5py.File(tmp_path / "mixture.h5", "a") as file:
        stored = file["injections"]
        is_early = stored["gps_time"][()] < writers.O3B[0]
        corner = is_early & (stored["mass1_source"][()] > 100) & (stored["mass2_source"][()] < 10)
        stored["mass2_source"][corner] = rng.uniform(20, 100, corner.sum())
    found = load(tmp_path / "mixture.h5", mass_max=300)
    np.testing.assert_allclose(found.secondary_floors, [(100, 10)], rtol=0.01)
    assert not found.uncovered(found.samples).any()
    assert not load(tmp_path / "mixture.h5").secondary_floors


def test_a_campaigns_catalogue_is_known_by_its_runs_and_survives_a_cut(tmp_path, rows):
    o4a, o4b = (1368975618, 1389456018), (1396969218, 1422118818)
    writers.write_o3(tmp_path / "4.h5", rows, 1e5, 0.6, runs=[o4a])
    writers.write_o3(tmp_path / "5.h5", rows, 1e5, 1.4, runs=[o4a, o4b])
    write_injections(tmp_path / "cut.h5", load(tmp_path / "5.h5").during("O4a"))
    catalogs = [load(tmp_path / name).catalog for name in ("4.h5", "5.h5", "cut.h5")]
    assert catalogs == ["GWTC-4.0", "GWTC-5.0", "GWTC-5.0"]
