"""Files that released versions wrote. They are never regenerated: a new format adds a folder."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flowpop import PDetEmulator, PopulationModel, Result, VTEmulator
from flowpop.emulators.vt import VTIntegrator
from flowpop.pastro import FlowModel
from flowpop.population.priors import as_hyper
from flowpop.results.report import render_report

STORED = Path(__file__).parent / "stored"
VERSIONS = sorted(STORED.iterdir())


@pytest.fixture
def folder():
    """Each version has a result. The checkpoints of later ones are tested with their own code."""
    return STORED / "format_1"


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def within(found, expected):
    """`found` without the keys that later versions added."""
    if not isinstance(expected, dict):
        return found
    return {key: within(found[key], part) for key, part in expected.items()}


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_result_opens_whole(folder, expected):
    result = Result.load(folder / "result.h5")
    summary = result.summary()
    assert within(summary, expected["summary"]) == expected["summary"]
    assert render_report(result).count("<img") >= expected.get("figures", 8)


def test_a_vt_emulator_gives_what_it_gave(folder, expected, device):
    emulator = VTEmulator.load(folder / "vt.safetensors")
    log_vt = VTIntegrator(emulator, device)(as_hyper(expected["hyper"], device)).log_value
    assert log_vt.item() == pytest.approx(expected["log_vt"], abs=1e-5)
    # If the model's densities had changed, it would open and yet be refused.
    signature = PopulationModel().signature(emulator.card["probes"])
    np.testing.assert_allclose(
        signature, emulator.signature, rtol=1e-4, atol=1e-7 * signature.max().item()
    )


def test_a_pdet_emulator_gives_what_it_gave(folder, expected):
    chance = PDetEmulator.load(folder / "pdet.safetensors")(expected["source"], 1.0)
    assert chance.item() == pytest.approx(expected["p_det"], rel=1e-5)


def test_a_pastro_model_gives_what_it_gave(folder, expected, device):
    model = FlowModel.load(folder / "pastro.safetensors", device)
    predicted = model.predict(pd.DataFrame([expected["candidate"]]))
    assert predicted["p_astro"].item() == pytest.approx(expected["p_astro"], rel=1e-5)
    assert model.reference.components[0]["rate"] == 220
