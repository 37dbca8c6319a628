"""Files that released versions wrote. They are never regenerated: a new format adds a folder."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flowpop import Analysis, PDetEmulator, PopulationModel, Result, VTEmulator
from flowpop.emulators.vt import VTIntegrator
from flowpop.pastro import FlowModel
from flowpop.population.priors import as_hyper
from flowpop.results.report import render_report
from flowpop.results.result import FORMAT_VERSION

STORED = Path(__file__).parent / "stored"


def folders_with(file):
    """Run a test on each stored folder that holds a file of this name."""
    folders = sorted(path.parent for path in STORED.rglob(file))
    ids = [str(folder.relative_to(STORED)) for folder in folders]
    return pytest.mark.parametrize("folder", folders, ids=ids)


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def within(found, expected):
    """`found` without the keys that later versions added."""
    if not isinstance(expected, dict):
        return found
    return {key: within(found[key], part) for key, part in expected.items()}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_version_has_a_file_of_every_kind(version):
    checkpoints = [f"{kind}.safetensors" for kind in ("vt", "pdet", "pastro")]
    # Version 3 changed only the results.
    others = [*checkpoints, "inputs/posteriors.h5", "inputs/injections.h5"] * (version != 3)
    for file in ("result.h5", *others):
        assert (STORED / f"format_{version}" / file).exists()


@folders_with("injections.h5")
def test_posteriors_and_injections_give_the_likelihood_that_they_gave(folder, expected, device):
    exact = Analysis.from_toml(folder / "analysis.toml", device).likelihood(exact=True)
    assert exact.vt(expected["hyper"]).item() == pytest.approx(expected["vt"], rel=1e-4)
    log_likelihood = exact.terms(expected["hyper"]).log_likelihood.item()
    assert log_likelihood == pytest.approx(expected["log_likelihood"], abs=2e-3)


@pytest.mark.slow
@folders_with("result.h5")
def test_a_result_opens_whole(folder, expected):
    result = Result.load(folder / "result.h5")
    summary = result.summary()
    assert within(summary, expected["summary"]) == expected["summary"]
    assert render_report(result).count("<img") >= expected.get("figures", 8)


@folders_with("vt.safetensors")
def test_a_vt_emulator_gives_what_it_gave(folder, expected, device):
    emulator = VTEmulator.load(folder / "vt.safetensors")
    log_vt = VTIntegrator(emulator, device)(as_hyper(expected["hyper"], device)).log_value
    assert log_vt.item() == pytest.approx(expected["log_vt"], abs=1e-5)
    # If the model's densities had changed, it would open and yet be refused.
    signature = PopulationModel().signature(emulator.card["probes"])
    np.testing.assert_allclose(
        signature, emulator.signature, rtol=1e-4, atol=1e-7 * signature.max().item()
    )


@folders_with("pdet.safetensors")
def test_a_pdet_emulator_gives_what_it_gave(folder, expected):
    emulator = PDetEmulator.load(folder / "pdet.safetensors")
    chance = emulator(expected["source"], expected.get("ifar_threshold_yr", 1.0))
    assert chance.item() == pytest.approx(expected["p_det"], rel=1e-5)


# tests/pastro/test_pastro_stored.py tests those of every version further.
@pytest.mark.parametrize("folder", [STORED / "format_1"])
def test_a_pastro_model_gives_what_it_gave(folder, expected, device):
    model = FlowModel.load(folder / "pastro.safetensors", device)
    predicted = model.predict(pd.DataFrame([expected["candidate"]]))
    assert predicted["p_astro"].item() == pytest.approx(expected["p_astro"], rel=1e-5)
    assert model.reference.components[0]["rate"] == 220
