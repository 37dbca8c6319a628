"""Saved models of every format give what they gave. The files are never regenerated."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flowpop.errors import InputError
from flowpop.learning.storage import load_tensors, save_tensors
from flowpop.pastro import FlowModel

STORED = Path(__file__).parents[1] / "product/stored"

# Candidates with what the release that wrote each file gave for them.
EXPECTED = {
    "format_1": {
        "chirp_mass": [30, 8, 60],
        "mass_ratio": [0.75, 0.9, 0.5],
        "chi_eff": [-0.2, 0.1, 0.3],
        "statistic": [65, 58, 150.1135001719849],
        "p": [0.53770978, 0.063189925, 0.99892329],
        "error": [0.019985343, 0.0063515782, 0.0016512561],
        "foreground": [0.020785759, 0.080173040, 0.00067301667],
        "background": [0.017848271, 1.1879455, 9.0027411e-07],
    },
    "format_2": {
        "chi_eff": [0.1, -0.5, 0.0],
        "statistic": [62, 68, 90],
        "p": [0.25918144, 0.30925733, 0.98982795],
        "error": [0.028988767, 0.18296053, 0.026636919],
        "foreground": [0.64605752, 0.25255557, 0.65837137],
        "background": [1.8466269, 0.56409629, 0.0067658083],
    },
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_model_gives_what_it_gave_and_can_be_saved_again(name, tmp_path, device):
    stored, table = STORED / name / "pastro.safetensors", pd.DataFrame(EXPECTED[name])
    FlowModel.load(stored, device).save(tmp_path / "again.safetensors")
    for path in stored, tmp_path / "again.safetensors":
        model = FlowModel.load(path, device)
        result = model.predict(table)
        found = result["p_astro"], result["p_astro_error"], *model.rate_densities(table)
        np.testing.assert_allclose(found, table[["p", "error", "foreground", "background"]].T, 1e-6)
        assert result["past_background"].tolist() == [False, False, True]
        assert model.reference.components[0]["rate"] == 220
        assert {"edges", "foreground_fit", "background_histogram"} <= set(model.densities)


def test_a_newer_or_incomplete_model_is_named(tmp_path):
    tensors, about = load_tensors(STORED / "format_2/pastro.safetensors", "pastro")
    save_tensors(tmp_path / "new.safetensors", "pastro", tensors, about | {"format": 3})
    with pytest.raises(InputError, match=r"new\.safetensors was written by a newer"):
        FlowModel.load(tmp_path / "new.safetensors")
    del tensors["ranking/knots"]
    save_tensors(tmp_path / "part.safetensors", "pastro", tensors, about)
    with pytest.raises(InputError, match=r"part\.safetensors is not a complete"):
        FlowModel.load(tmp_path / "part.safetensors")
