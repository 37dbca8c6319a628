import numpy as np
import pandas as pd
import pytest
from scipy import stats

from flowpop.data.triggers import Triggers
from flowpop.errors import InputError
from flowpop.pastro import Campaign, KdeModel
from flowpop.pastro.match import Waveforms
from flowpop.progress import silent

COLUMNS = ["chirp_mass", "mass_ratio", "chi_eff"]


def asd(frequency):
    return 4e-24 * np.sqrt((50 / frequency) ** 4 + 1 + (frequency / 300) ** 2)


@pytest.fixture
def noise_curve(tmp_path):
    pytest.importorskip("lalsimulation")
    frequency = np.geomspace(10, 2000, 2000)
    np.savetxt(tmp_path / "asd.txt", np.column_stack([frequency, asd(frequency)]))
    return tmp_path / "asd.txt"


def test_kde_is_scipys_on_the_tightest_neighbourhood():
    rng = np.random.default_rng(0)
    tables = [
        pd.DataFrame(
            {
                "chi_eff": rng.uniform(-1, 1, rows),
                "statistic": 60 + np.append(0, rng.exponential(scale, rows - 1)),
                "weight": rng.uniform(1, 2, rows) / rows,
            }
        )
        for rows, scale in ((500, 30), (3000, 4))
    ]
    campaign = Campaign.of(*map(Triggers, tables), least_statistic=60)
    radius = np.sort(np.abs(tables[0]["chi_eff"] - 0.2))[99] + 1e-12
    near = [table[np.abs(table["chi_eff"] - 0.2) <= radius] for table in tables]
    *points, at = (
        np.log1p(campaign.ranking.excess(np.array(statistic)))
        for statistic in (*(table["statistic"] for table in near), 62)
    )
    cut, rates = min(map(min, points)), []
    for table, values in zip(near, points, strict=True):
        kernels = stats.gaussian_kde(values - cut, weights=table["weight"])
        rates.append(table["weight"].sum() * kernels([at - cut, cut - at]).sum())
    candidates = pd.DataFrame({"chi_eff": 0.2, "statistic": [62, 1e4]})
    result = KdeModel(campaign).predict(candidates)
    assert result["p_astro"].tolist() == pytest.approx([rates[0] / sum(rates), 1], rel=0.005)
    assert result["p_astro_error"][0] > 0


def fft_match(first, second):
    import lal
    import lalsimulation

    frequency, strains = np.arange(2**14) / 16, []
    for chirp_mass, q, chi in (first, second):
        mass = chirp_mass * (1 + q) ** 0.2 / q**0.6 * lal.MSUN_SI
        strain = lalsimulation.SimIMRPhenomDGenerateFD(
            0, 0, 1 / 16, mass, mass * q, chi, chi, 15, 1024, lal.PC_SI, None, lalsimulation.NoNRT_V
        ).data.data[: 2**14] / asd(frequency + 1e-9)
        strains.append(strain / np.linalg.norm(strain))
    return np.abs(np.fft.fft(strains[0] * strains[1].conj(), 2**18)).max()


@pytest.mark.parametrize(("chirp_mass", "step"), [(4, 2e-4), (12, 4e-3), (40, 0.05), (150, 0.15)])
def test_match_agrees_with_a_full_resolution_fft(noise_curve, chirp_mass, step):
    template = np.array([chirp_mass, 0.6, 0.1])
    others = template + step * np.random.default_rng(1).normal(size=(8, 3)) * [chirp_mass, 1, 1]
    others = np.vstack([others, template])
    (distances,) = Waveforms(noise_curve, COLUMNS).distances(template[None], others, silent)
    expected = np.array([fft_match(template, other) for other in others])
    close = expected > 0.9
    assert expected[close].min() < 0.99
    assert np.exp(-distances[close]) == pytest.approx(expected[close], abs=0.01)
    assert stats.spearmanr(distances, expected).statistic < -0.95


def test_kde_by_match_recovers_p_astro(search, small_tables, noise_curve):
    candidates, truth = search.candidates(300)
    model = KdeModel(Campaign.of(*map(Triggers, small_tables)), noise_curve)
    assert np.corrcoef(model.predict(candidates)["p_astro"], truth)[0, 1] > 0.9


def test_match_refuses_what_it_cannot_use(noise_curve, tmp_path):
    with pytest.raises(InputError, match="needs the template columns"):
        Waveforms(noise_curve, ["duration"])
    with pytest.raises(InputError, match=r"chi_eff 1\.5 has no waveform"):
        next(Waveforms(noise_curve, COLUMNS).distances(*[np.array([[9, 1, 1.5]])] * 2, silent))
    (tmp_path / "words.txt").write_text("not a curve")
    with pytest.raises(InputError, match=r"words\.txt cannot be read"):
        Waveforms(tmp_path / "words.txt", COLUMNS)
