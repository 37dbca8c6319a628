import subprocess
import sys

import closed_channels as closed
import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch
from astropy import units
from astropy.cosmology import FlatLambdaCDM, z_at_value
from mocks import command
from scipy.stats import kstest

from flowpop import ChannelEmulator, Cosmology, InputError, PopulationModel
from flowpop.learning.flows import ChainFlow, _fine_spline, _slope
from flowpop.learning.shipped import shipped
from flowpop.population.coordinates import Support
from flowpop.population.summaries.rates import evolution
from flowpop.population.synthesis import training
from flowpop.population.synthesis.batches import Batches, emphasis_on_tails
from flowpop.population.synthesis.settings import SynthesisSettings

BRIEF = {"steps": 5, "resamples": 2, "width": 8}
UNIVERSE = FlatLambdaCDM(67.9, 0.3065)


def mergers(count=600, seed=0, **columns):
    random = np.random.default_rng(seed)
    drawn = {name: random.uniform(8, 40, count) for name in ("mass_1_source", "mass_2_source")}
    return pd.DataFrame(drawn | {"redshift": random.uniform(0, 1.9, count)} | columns)


def learnt(table, **keys):
    return PopulationModel(synthesis={"table": table} | BRIEF | keys)


def card_of(model):
    return model.channels["main"].card


def test_any_flow_is_normalised_and_draws_from_its_own_density():
    flow, generator = ChainFlow(3, 1, 2, 8, 6, seed=4), torch.Generator().manual_seed(0)
    for weights in flow.parameters():
        weights.data += 0.1 * torch.randn(weights.shape, generator=generator)
    heights = torch.rand(flow.histograms.shape, generator=generator) + 0.5
    flow.histograms.copy_(heights / heights.mean(2, keepdim=True))
    points = torch.quasirandom.SobolEngine(3, scramble=True, seed=0).draw(2**15).expand(2, -1, -1)
    conditions = torch.full((2, 2**15, 1), 0.3)
    with torch.no_grad():
        density = flow(points, conditions).exp()
    assert density.mean(1).tolist() == pytest.approx([1, 1], abs=0.01)
    means = (density[..., None] * points).mean(1)
    assert torch.allclose(flow.sample(points, conditions).mean(1), means, atol=0.01)
    assert (means - 0.5).abs().max() > 0.02


def test_a_splines_slope_and_its_gradients_are_those_of_nflows():
    like = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
    points = torch.rand(500, **like)
    shape = [torch.randn(500, count, **like, requires_grad=True) for count in (6, 6, 7)]
    own, known = _slope(points, *shape).log(), _fine_spline(points, *shape)[1]
    torch.testing.assert_close(own, known)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), shape) for x in (own, known)))


def test_rows_in_the_tails_are_drawn_more_often_and_count_for_less():
    random, card = np.random.default_rng(0), card_of(learnt(mergers(), mass_blur=0))
    card = card.model_copy(update={"effective_rows": 20_000})
    values = np.sort(random.normal(3, 0.3, (20_000, 2)))[:, ::-1].copy()
    chances = random.uniform(1, 2, 20_000)
    emphasis = emphasis_on_tails(card, values, chances)
    batches = Batches(card, values, values, np.tile(chances, (2, 1)), emphasis, torch.device("cpu"))
    _, drawn, weights = batches.draw(200_000, torch.Generator().manual_seed(0))
    edge = np.quantile(values[:, 0], 0.999)
    share, is_heavy = np.average(values[:, 0] > edge, weights=chances), drawn[..., 0] > edge
    assert is_heavy.float().mean() > 10 * share
    assert (weights * is_heavy).mean() == pytest.approx(share, rel=0.06)
    assert weights.mean() == pytest.approx(1, abs=0.005)


@pytest.mark.slow
def test_a_channel_is_normalised_in_the_masses_and_in_the_spin(flows):
    emulator = flows["clusters"]
    unit = torch.quasirandom.SobolEngine(2, scramble=True, seed=0).draw(2**15, dtype=torch.float64)
    first, second = 2 * 50 ** unit.sort(descending=True).values.T
    sources = torch.stack([first, second / first, 2 * unit[:, 0] - 1], 1)
    masses = emulator.at_nodes(0 * first + 0.4, sources, (0, 1), nodes=slice(0, 13, 6))
    assert (second @ masses.double() * np.log(50) ** 2 / 2**16).tolist() == pytest.approx(
        [1] * 3, abs=0.015
    )
    sources[:, :2] = torch.tensor([20, 0.7])
    spins = emulator.at_nodes(0 * first + 0.4, sources, (2,), nodes=slice(0, 13, 6))
    assert (2 * spins.mean(0)).tolist() == pytest.approx([1] * 3, abs=0.002)
    weights = emulator.node_weights(torch.linspace(0, 1, 50)[:, None])
    assert weights.min() == 0 and weights.sum(0).tolist() == pytest.approx([1] * 50)


def test_it_is_near_the_truth_at_a_value_that_was_not_simulated(flows):
    model = PopulationModel(synthesis=flows["clusters"])
    assert 0 < closed.divergence(model, closed.CLUSTERS, {"mpp": 29.0}, 5000) < 0.03
    # Hard edges cost more, after so brief a training.
    model = PopulationModel(synthesis=flows["field"])
    assert 0 < closed.divergence(model, closed.FIELD, {"alpha": 3.0}, 5000) < 0.1
    growth = evolution(model, np.array([0.2, 1.0]), {"alpha": 3.0})[:, 0]
    assert growth.tolist() == pytest.approx([1.2**2.7, 2**2.7], rel=0.06)


def test_the_cards_held_out_fit_is_what_the_closed_form_allows(flows):
    card, true = flows["clusters"].card, PopulationModel(**closed.MODEL)
    assert card.left_out["mpp"][0] == 26 and abs(card.left_out["mpp"][1]) < 0.03
    assert card.largest_gap < 0.04
    logs = []
    for value in closed.GRIDS["mpp"]:
        channel = closed.CLUSTERS | {"mpp": value}
        drawn = closed.sources(channel, 4000, 5)
        logs.append(closed.mean_log_density(true, channel, drawn, ("mass", "spin")))
    assert card.held_out == pytest.approx(np.mean(logs) - 0.02, abs=3 * card.held_out_error)


def test_weights_count_and_rows_outside_the_support_do_not():
    table = mergers(6000)
    # With these weights, R(z) is 20 (1 + z)² and the lighter half of the primaries never merges.
    z, heavy = table["redshift"], table.iloc[:, :2].max(axis=1) > 30
    volume = 4 * np.pi * UNIVERSE.differential_comoving_volume(z).to_value("Gpc3/sr") / (1 + z)
    table["mergers_per_year"] = 20 * (1 + z) ** 2 * volume * 1.9 * heavy / heavy.sum()
    model = learnt(pd.concat([table, table.assign(mass_1_source=150), table.assign(redshift=3)]))
    channel = model.channels["main"]
    assert (channel.card.rows, channel.card.rows_inside) == (18_000, heavy.sum())
    assert channel.predicted_rate({"rate": np.ones(1)}) == pytest.approx(20, rel=0.15)
    assert evolution(model, np.array([1.0]), {"rate": 1.0}).item() == pytest.approx(4, rel=0.15)
    uniform = torch.rand(1, 1000, 2, generator=torch.Generator().manual_seed(0))
    heights = channel.emulator.flow.sample(uniform, 0 * uniform[..., :1], slice(1))[0, :, 0]
    assert (2 * 50**heights > 29).double().mean() > 0.99


def test_delays_are_convolved_with_star_formation():
    table = mergers(3000, delay_time_myr=1000.0).drop(columns="redshift")
    model, expected = learnt(table, stellar_mass=3e9), []
    for redshift in (0.0, 0.5, 1.5):
        ago = UNIVERSE.lookback_time(redshift) + 1 * units.Gyr
        born = 1 + z_at_value(UNIVERSE.lookback_time, ago).value
        expected.append(1e-6 * 0.015e9 * born**2.7 / (1 + (born / 2.9) ** 5.6))
    local = model.channels["main"].predicted_rate({"rate": np.ones(1)})
    growth = evolution(model, np.array([0.0, 0.5, 1.5]), {"rate": 1.0})[:, 0].numpy()
    assert local * growth == pytest.approx(expected, rel=0.04)
    assert "star formation" in card_of(model).facts()["Assumed"]


def test_missing_tilts_are_drawn_as_stated():
    table = mergers(2000, mass_1_source=20.0, mass_2_source=20.0, a_1=0.8, a_2=0.0)
    emulator = learnt(table, tilts="isotropic").channels["main"].emulator
    uniform = torch.rand(1, 1000, 3, generator=torch.Generator().manual_seed(0))
    spins = 2 * emulator.flow.sample(uniform, 0 * uniform[..., :1], slice(1))[0, :, 2] - 1
    assert kstest(spins, "uniform", (-0.4, 0.8)).pvalue > 0.01


def test_a_narrow_peak_is_blurred():
    table = mergers(3000, chi_eff=np.linspace(-0.3, 0.3, 3000))
    assert card_of(learnt(table)).blur == (0.005, 0.005, 0.005)
    table.loc[:200, "mass_2_source"] = table["mass_1_source"]
    assert card_of(learnt(table)).blur == (0.03, 0.03, 0.005)
    table.loc[:200, "mass_2_source"], table["chi_eff"] = 40.5, 0.0
    emulator = learnt(table).channels["main"].emulator
    *masses, spin = emulator.card.blur
    assert masses == [0.03, 0.03]
    # The atom at no spin becomes a normal density, which the second member has at half the width.
    place = torch.tensor([1.0]), torch.tensor([[25.0, 0.8, 0.0]])
    heights = [emulator.at_nodes(*place, (2,), member).item() for member in (0, 1)]
    assert heights == pytest.approx(np.array([1, 2]) / (spin * np.sqrt(2 * np.pi)), rel=0.08)


def test_a_setting_outside_the_table_is_refused(flows):
    model = PopulationModel(synthesis=flows["field"])
    assert model.prior().box["alpha"] == (1.5, 4.5)
    for prior in ({"uniform": [1, 4]}, 4.6):
        with pytest.raises(InputError, match=r"simulated only from 1\.5 to 4\.5"):
            model.prior({"alpha": prior})
    with pytest.raises(InputError, match="alpha reaches 5"):
        model.density(model.places(), {"alpha": 5.0})
    # Only three corners of the square were simulated.
    corners = learnt(mergers(a=[0, 0, 1] * 200, b=[0, 1, 0] * 200), parameters=["a", "b"])
    allowed = corners.allowed({"a": torch.tensor([0.4, 0.6]), "b": torch.tensor([0.5, 0.5])})
    assert allowed.tolist() == [True, False]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"synthesis": {"table": mergers(20)}}, "needs at least 50"),
        ({"synthesis": {"table": mergers(redshift=0.2)}}, "redshifts run only"),
        ({"synthesis": {"table": mergers(a=1), "parameters": ["a"]}}, "cannot be a parameter"),
        ({"synthesis": {"table": mergers(), "parameters": ["a"]}}, "needs the setting a"),
        ({"synthesis": {"table": mergers(weight=-1)}}, "weight"),
        ({"synthesis": {"table": mergers(), "blur": 0.1}}, "blur"),
        ({"synthesis": "field.csv"}, 'table = "field.csv"'),
        ({"synthesis": "cosmic"}, "cosmic_field"),
        ({"synthesis": "cosmic_field", "mass": "spline"}, "already describes the mass"),
        ({"synthesis": "cosmic_field", "spin": "gwtc3_default"}, "leave the spin model out"),
        ({"synthesis": "cosmic_field", "support": Support(mass_max=80)}, "cover only 2 to 80"),
        ({"synthesis": "cosmic_field", "support": Support(redshift_max=4)}, "ends at z = 3"),
        ({"synthesis": "cosmic_field", "trends": {"alpha_ce": {"with": "redshift"}}}, "alpha_ce"),
    ],
)
def test_a_mistake_is_named(model, cause):
    with pytest.raises(InputError, match=cause):
        PopulationModel(**model)


class Killed(Exception):
    pass


@pytest.mark.slow
def test_training_is_seeded_and_resumes(tmp_path):
    def train(seed=1, state_file=None, stop=2.0):
        def progress(stage, fraction):
            fractions.append(fraction)
            if fraction > stop:
                raise Killed

        fractions, spec = [], BRIEF | {"table": mergers(), "steps": 210, "seed": seed}
        place = SynthesisSettings.parse(spec, "synthesis"), Support(), Cosmology()
        emulator = training.train_channel(
            *place, device="cpu", state_file=state_file, progress=progress
        )
        return torch.cat([x.flatten() for x in emulator.state_dict().values()]), fractions[0]

    with pytest.raises(Killed):
        train(state_file=tmp_path / "state", stop=0.97)
    weights, start = train(state_file=tmp_path / "state")
    assert start == 200 / 210
    assert torch.equal(weights, train()[0])
    assert not torch.equal(weights, train(seed=2)[0])


def test_the_cache_follows_the_tables_contents(tmp_path, monkeypatch):
    trainings, train = [], training.train_channel
    monkeypatch.setattr(
        training, "train_channel", lambda *args, **keys: trainings.append(1) or train(*args, **keys)
    )
    for name, seed, keys, expected in (
        ("a.csv", 11, {}, 1),
        ("moved.csv", 11, {}, 1),
        ("a.csv", 12, {}, 2),
        ("a.csv", 12, {"mass_blur": 0.1}, 3),
    ):
        mergers(seed=seed).to_csv(tmp_path / name)
        learnt(tmp_path / name, **keys)
        assert len(trainings) == expected


@pytest.fixture
def configuration(simulated_folder, tmp_path):
    mergers(a=[1, 2, 3] * 200).to_csv(tmp_path / "table.csv")
    spec = {"synthesis": {"table": "table.csv", "parameters": ["a"], **BRIEF}}
    tables = {"injections": {"file": str(simulated_folder / "injections.h5")}}
    tables["model"] = {"subpopulations": {"other": spec}}
    (path := tmp_path / "analysis.toml").write_text(tomli_w.dumps(tables))
    return path


@pytest.mark.slow
def test_the_command_alone_and_under_torchrun(configuration, tmp_path):
    train = "train", "synthesis", configuration, "--device", "cpu", "--out"
    alone, shared = tmp_path / "alone.safetensors", tmp_path / "shared.safetensors"
    refused = command(*train, alone)
    assert refused.exit_code == 2 and "other" in refused.output
    assert "Held-out fit" in command(*train, alone, "--subpopulation", "other").output
    assert command(*train, alone, "--subpopulation", "other").exit_code == 2

    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    arguments = "-m", "flowpop", *train, shared, "--subpopulation", "other"
    printed = subprocess.check_output([*launch, *arguments], text=True, timeout=200)
    assert printed.count("Saved") == 1
    one, two = (ChannelEmulator.load(path).card.held_out for path in (alone, shared))
    assert one != two and one == pytest.approx(two, abs=0.05)


def test_the_shipped_channels_have_cards_that_agree_with_them():
    channels = shipped("channels")
    assert set(channels) == {"cosmic_field", "cbhbd_clusters"}
    for name, path in channels.items():
        page = path.with_suffix(".md").read_text(encoding="utf-8")
        assert all(fact in page for fact in ChannelEmulator.load(name).card.facts().values())
