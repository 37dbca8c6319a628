import logging
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from flowpop.cli import app
from flowpop.data.tables import read_table
from flowpop.errors import InputError
from flowpop.pastro import TriggersSection
from flowpop.population.reference import Reference

TRIGGERS = "--foreground f.csv --background b.csv"
TINY = {"members": 2, "steps": 10, "batch": 32, "width": 4}


@pytest.fixture(autouse=True)
def folder(small_tables, search, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLOWPOP_CACHE", str(tmp_path / "cache"))
    for name, table in zip("fb", small_tables, strict=True):
        table.to_csv(f"{name}.csv", index=False)
    candidates = search.candidates(30)[0].assign(gps=1.25e9, p_astro=0.25, reference="stale")
    candidates.to_csv("c.csv", index=False)
    for rate in (220, 100):
        (tmp_path / f"{rate}.toml").write_text(f'[reference]\ndraw = "o3_bbh"\nrate = {rate}')
    return tmp_path


def pastro(options, status=0):
    result = CliRunner().invoke(app, ["pastro", "--candidates", "c.csv", *options.split()])
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.slow
def test_reference_travels_through_a_saved_model(device):
    train = f"{TRIGGERS} --quick --reference 220.toml --save-model m.safetensors"
    pastro(f"{train} --device {device} --out first.csv")
    pastro(f"--model m.safetensors --device {device} --out second.csv")
    first, second, given = map(read_table, ("first.csv", "second.csv", "c.csv"))
    pd.testing.assert_frame_equal(first, second)
    kept = ["name", "mass_1", "mass_2", "statistic", "gps"]
    pd.testing.assert_frame_equal(first[kept], given[kept])
    assert (first["p_astro_pipeline"] == 0.25).all()
    stored = Reference.from_json(first["reference"].iloc[0])
    assert stored.matches(Reference.from_spec({"draw": "o3_bbh", "rate": 220}))
    assert "another reference" in pastro("--model m.safetensors --reference 100.toml --out x", 2)
    read_table("b.csv")[1:].to_csv("b.csv", index=False)
    assert "other triggers" in pastro(f"{TRIGGERS} --model m.safetensors --out x", 2)


def test_weights_from_equations_13_and_14(small_tables):
    weights = 220 * 575.38 * 0.75 / 1e6, 1 / 200
    for name, table, weight in zip("fb", small_tables, weights, strict=True):
        table.assign(weight=weight).to_csv(f"{name}.csv", index=False)
        table.drop(columns="weight").to_csv(f"bare_{name}.csv", index=False)
    bare = "--foreground bare_f.csv --background bare_b.csv --method kde --out bare.csv"
    terms = "--rate 220 --volume-gpc3 575.38 --time-yr 0.75 --total-generated 1e6 --timeslides 200"
    assert "'weight' is missing" in pastro(bare, 2)
    pastro(f"{bare} {terms}")
    pastro(f"{TRIGGERS} --method kde --out weighted.csv")
    pd.testing.assert_frame_equal(read_table("bare.csv"), read_table("weighted.csv"))
    assert "reference" not in read_table("bare.csv")
    assert "Remove one" in pastro(f"{TRIGGERS} {terms} --out x", 2)


def test_an_earlier_result_is_not_taken_for_a_pipelines(folder):
    read_table("c.csv").drop(columns="p_astro").to_csv("c.csv", index=False)
    pastro(f"{TRIGGERS} --method kde --reference 220.toml --out p.csv")
    (folder / "p.csv").replace("c.csv")
    pastro(f"{TRIGGERS} --method kde --out p.csv")
    assert not {"reference", "p_astro_pipeline"} & set(read_table("p.csv"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{TRIGGERS} --out 220.toml", "exists"),
        (f"{TRIGGERS} --out c.csv --overwrite", "named twice"),
        (f"{TRIGGERS} --out x --method kd", "Did you mean 'kde'"),
        (f"{TRIGGERS} --out x --template mas_1", "'mass_1'"),
        (f"{TRIGGERS} --out x --rate 1 --rate 2", "once for each"),
        (f"{TRIGGERS} --out x --rate 1", "only rate"),
        (f"{TRIGGERS} --out x --noise-curve b.csv", "only method 'kde'"),
        ("--foreground f.csv --out x", "both foreground and background"),
        ("--foreground gone.csv --background b.csv --out x", "gone.csv cannot be read"),
        ("--model f.csv --out x", "f.csv cannot be read as a checkpoint"),
    ],
)
def test_bad_options_stop_before_training(folder, options, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert message in pastro(options, 2)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_section_keeps_the_events_order_and_reuses_its_model(folder, caplog, device):
    values = {"foreground": "f.csv", "background": "b.csv", "flow": TINY}
    inline = TriggersSection.parse(values, "a.toml", folder)
    listed = TriggersSection.parse(
        values | {"candidates": "c.csv", "reference": "100.toml"}, "a.toml", folder
    )
    events = read_table("c.csv").iloc[[7, 2, 19]]
    first = inline.evaluate(events, "events.csv", seed=1, device=device)
    with caplog.at_level(logging.INFO, "flowpop"):
        second = listed.evaluate(events[["name"]], "events.csv", seed=1, device=device)
    assert "trained earlier" in caplog.text
    pd.testing.assert_frame_equal(first.table, second.table)
    assert first.table["name"].tolist() == ["C7", "C2", "C19"]
    assert first.densities["candidates"].tolist() == events["statistic"].tolist()
    assert first.reference is None
    assert second.reference.components[0]["rate"] == 100
    assert {path.name for path in listed.files()} == {"f.csv", "b.csv", "c.csv", "100.toml"}
    inline.evaluate(events, "events.csv", seed=2, device=device)
    assert len(list((folder / "cache/pastro").iterdir())) == 2
    with pytest.raises(InputError, match=r"c\.csv lacks Z"):
        listed.evaluate(pd.DataFrame({"name": ["Z"]}), "events.csv")


def test_the_fitted_range_is_printed_and_stored(small_tables):
    for name, table in zip("fb", small_tables, strict=True):
        pd.concat([table, table[:7].assign(statistic=-np.inf)]).to_csv(f"{name}.csv", index=False)
    cut = f"{TRIGGERS} --least-statistic 36"
    section = {"foreground": "f.csv", "background": "b.csv", "least_statistic": 36, "flow": TINY}
    TriggersSection.parse(section, "a.toml").estimator().save("m.safetensors")
    for options in (
        f"{cut} --method kde",
        "--model m.safetensors",
        f"{TRIGGERS} --model m.safetensors",
    ):
        said = pastro(f"{options} --out p.csv --overwrite")
        assert "2,700 triggers with statistics from 36 to" in said
        assert "14 rows are left out (7 foreground, 7 background)" in said
    assert "remove least_statistic" in pastro(f"{cut} --model m.safetensors --out x", 2)


def test_a_killed_training_resumes_and_a_damaged_cache_is_rebuilt(folder, caplog, device):
    values = {"foreground": "f.csv", "background": "b.csv", "flow": TINY}
    section, events = TriggersSection.parse(values, "a.toml"), read_table("c.csv")
    caplog.set_level(logging.INFO, "flowpop")

    def p_astro(**options):
        caplog.clear()
        return section.evaluate(events, "c.csv", device=device, **options).table

    def interrupted():
        def stop(stage, done):
            if done > 0.5:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            p_astro(progress=stop)

    def truncate(pattern):
        (path,) = (folder / "cache/pastro").glob(pattern)
        path.write_bytes(path.read_bytes()[:-100])

    interrupted()
    resumed = p_astro()
    assert "Resuming" in caplog.text
    truncate("*.safetensors")
    interrupted()
    assert "is damaged, so it is trained again" in caplog.text
    truncate("*.training/*.safetensors")
    pd.testing.assert_frame_equal(p_astro(), resumed, check_exact=True)
    assert "starts again" in caplog.text
    # The cached model gains its rate densities when they are first wanted.
    model = section.estimator(device=device, rates=True)
    assert "trained earlier" in caplog.text
    assert (model.rate_densities(events)[0] > 0).any()
    assert len(list((folder / "cache/pastro").iterdir())) == 1


def test_section_loads_no_training_library():
    code = "import sys, flowpop.pastro; sys.exit(bool({'nflows', 'lightning'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
