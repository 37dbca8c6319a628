"""The real data, written into each release's layout, must give the same likelihood."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch
from data import release_writers as writers

import flowpop
from flowpop.cosmology import Cosmology
from flowpop.data.events.pe_priors import PRESETS
from flowpop.data.events.pe_samples import convert_samples
from flowpop.data.injections.draws import DRAWS
from flowpop.data.native import write_injections
from flowpop.data.sources import EventsSection, InjectionsSection
from flowpop.errors import InputError

COSMOLOGY = Cosmology()


@pytest.fixture(scope="module")
def posteriors(shared):
    with h5py.File(shared / "data/gwtc3_posteriors.h5") as file:
        names = pd.read_csv(shared / "data/o3_events.csv")["name"]
        return {name: writers.read(file[name]) for name in names}


@pytest.fixture(scope="module")
def o3(shared):
    with h5py.File(shared / "data/o3_injections.h5") as file:
        return writers.read(file), file.attrs["total_generated"], file.attrs["analysis_time_yr"]


@pytest.fixture(scope="module")
def log_likelihood(shared, tmp_path_factory):
    """ln L of the O3 analysis at the reference points, with some of its inputs replaced."""
    points = json.loads((shared / "reference/likelihood.json").read_text())
    frame = pd.DataFrame([point["hyper"] for point in points])
    hyper = {name: torch.tensor(frame[name].to_numpy()) for name in frame}
    path, data = tmp_path_factory.mktemp("analysis") / "a.toml", shared / "data"

    def evaluate(injections=None, **events):
        events = {
            "table": data / "o3_events.csv",
            "posteriors": data / "gwtc3_posteriors.h5",
        } | events
        injections = injections or {"file": data / "o3_injections.h5"}
        settings = {"events": events, "injections": injections, "inference": {"max_variance": 1e6}}
        path.write_text(tomli_w.dumps(json.loads(json.dumps(settings, default=str))))
        exact = flowpop.Analysis.from_toml(path, device="cpu").likelihood(exact=True)
        return exact.log_prob(hyper).detach().numpy()

    return evaluate


@pytest.fixture(scope="module")
def expected(log_likelihood):
    values = log_likelihood()
    assert np.isfinite(values).all()
    assert np.ptp(values) > 1
    return values


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "options"),
    [
        (writers.write_o3, {}),
        (writers.write_o3, {"semianalytic": True}),
        (writers.write_o4, {"form": "cartesian", "semianalytic": True}),
        (writers.write_o4, {"form": "polar"}),
        (writers.write_o4, {"form": "factored"}),
        (writers.write_injection_summary, {}),
    ],
)
def test_injection_layouts(tmp_path, o3, log_likelihood, expected, write, options):
    path = tmp_path / "renamed.bin"
    write(path, *o3, **options)
    found = InjectionsSection(file=path).load(COSMOLOGY, 1.0)
    assert (found.mass_min, found.mass_max, found.redshift_max) == (2, 100, 1.9)
    assert len(found.gps_spans) == (4 if options.get("semianalytic") else 2)
    for name, values in found.samples.coordinates.items():
        np.testing.assert_allclose(values, o3[0][name], rtol=1e-6, atol=1e-9)
    if options.get("semianalytic"):
        # A third of these rows are labelled O2, and the O3 events must not meet those.
        with pytest.raises(InputError, match="No event is listed in O1 or O2"):
            log_likelihood({"file": path})
        path = tmp_path / "untimed.h5"
        write_injections(path, replace(found, gps=None, gps_spans=()))
    np.testing.assert_allclose(log_likelihood({"file": path}), expected, rtol=0, atol=1e-4)


def test_a_summary_without_densities_needs_its_draw(tmp_path, o3, log_likelihood, expected):
    path = tmp_path / "summary.h5"
    writers.write_injection_summary(path, *o3, with_density=False)
    with pytest.raises(InputError, match="State it as 'draw'"):
        InjectionsSection(file=path).load(COSMOLOGY, 1.0)
    with pytest.raises(InputError, match="outside the draw"):
        InjectionsSection(file=path, draw="o3_imbh").load(COSMOLOGY, 1.0)
    # The stored densities and the closed form differ by 1e-5 on average.
    found = log_likelihood({"file": path, "draw": "o3_bbh"})
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.005)


@pytest.mark.parametrize("cut", [0.2, 1.0, 10.0])
def test_a_summary_saved_after_a_cut_serves_no_lower_one(tmp_path, o3, cut):
    writers.write_injection_summary(tmp_path / "summary.h5", *o3, cut=cut)
    section = InjectionsSection(file=tmp_path / "summary.h5")
    assert section.load(COSMOLOGY).ifar_threshold_yr == cut
    assert len(section.load(COSMOLOGY, cut).samples) == len(o3[0]["prior"]) + 2000
    with pytest.raises(InputError, match="lacks the rows below"):
        section.load(COSMOLOGY, cut / 2)


def test_the_threshold_reaches_release_files(tmp_path, o3):
    count, path = len(o3[0]["prior"]), tmp_path / "o3.h5"
    writers.write_o3(path, *o3)
    sizes = [len(InjectionsSection(file=path).load(COSMOLOGY, cut).samples) for cut in (1, 5)]
    assert sizes == [count, count // 2]
    writers.write_o3(path, *o3, semianalytic=True)
    with pytest.raises(InputError, match="state the 'snr_threshold'"):
        InjectionsSection(file=path).load(COSMOLOGY, 5.0)
    found = InjectionsSection(file=path, snr_threshold=12).load(COSMOLOGY, 1.0)
    assert len(found.samples) == count - count // 3


def test_o3a_and_o3b_add_up_to_o3(tmp_path, o3, log_likelihood, expected):
    rows, total, years = o3
    for name, part, share, run in [
        ("a", slice(45_000), 0.56, writers.O3A),
        ("b", slice(45_000, None), 0.44, writers.O3B),
    ]:
        half = {key: values[part] for key, values in rows.items()}
        writers.write_o3(tmp_path / name, half, share * total, share * years, runs=[run])
    found = log_likelihood({"file": [tmp_path / "a", tmp_path / "b"]})
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def test_the_imbh_set_extends_the_bbh_set(tmp_path, o3, log_likelihood, expected):
    rng = np.random.default_rng(0)
    first, second = np.exp(rng.uniform(np.log([90, 10]), np.log(600), (20_000, 2)).T)
    mass, ratio = first[second < first], (second / first)[second < first]
    rows = {name: values[: len(mass)] for name, values in o3[0].items()}
    rows |= {"mass_1_source": mass, "mass_ratio": ratio}
    rows["prior"] = DRAWS["o3_imbh"].density(mass, ratio, rows["redshift"], COSMOLOGY)
    writers.write_o3(tmp_path / "imbh.h5", rows, 1e7, o3[2])
    writers.write_o3(tmp_path / "bbh.h5", *o3)
    files = [tmp_path / "imbh.h5", tmp_path / "bbh.h5"]
    union = InjectionsSection(file=files).load(COSMOLOGY, 1.0)
    assert (union.mass_min, union.mass_max, union.redshift_max) == (2, 600, 1.9)
    np.testing.assert_allclose(union.secondary_floors, [(100, 10)], rtol=0.01)
    np.testing.assert_allclose(log_likelihood({"file": files}), expected, rtol=0, atol=0.005)


@pytest.mark.parametrize(("name", "volume"), [("o3_bbh", 575.38), ("o3_imbh", 365.14)])
def test_draws_are_normalised(name, volume):
    draw = DRAWS[name]
    assert draw.volume(COSMOLOGY) == pytest.approx(volume, abs=0.01)
    u, v, w = np.random.default_rng(0).uniform(size=(3, 400_000))
    mass = draw.primary_min * (draw.mass_max / draw.primary_min) ** u
    ratio = (draw.secondary_min / mass) ** v
    cell = (
        mass * np.log(draw.mass_max / draw.primary_min) * ratio * np.log(mass / draw.secondary_min)
    )
    density = draw.density(mass, ratio, w * draw.redshift_max, COSMOLOGY)
    assert np.mean(density * cell) * draw.redshift_max * 1.996**2 == pytest.approx(1, abs=0.01)


def assert_same_shape(found, expected, tolerance):
    """A posterior's prior is known up to a constant, which shifts ln L."""
    assert np.ptp(found - expected) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "name", "keys"),
    [
        (writers.write_pesummary, "IGWN-GWTC3p0-v2-{}_PEDataRelease_mixed_nocosmo.h5", {}),
        (
            lambda *both: writers.write_pesummary(*both, split=True),
            "{}.h5",
            {"pe_prior": "nocosmo"},
        ),
        (writers.write_gwtc1, "{}_GWTC-1.hdf5", {}),
        (writers.write_bilby_json, "{}_result.json", {"pe_prior": "nocosmo"}),
        (writers.write_cogwheel, "LVCPrior/{}/run_0/samples.feather", {"pe_prior": "nocosmo"}),
    ],
)
def test_posterior_layouts(
    tmp_path, shared, posteriors, log_likelihood, expected, write, name, keys
):
    long_names = {"GW190412": "GW190412_053044", "GW190521": "GW190521_030229"}
    for event, rows in posteriors.items():
        write(tmp_path / name.format(long_names.get(event, event)), rows)
    section = EventsSection(table=shared / "data/o3_events.csv", posteriors=tmp_path, **keys)
    catalog = section.load(COSMOLOGY)
    assert len(catalog.files) == 60
    for event in catalog.events:
        for column, values in event.samples.coordinates.items():
            np.testing.assert_allclose(values[:1000], posteriors[event.name][column], 1e-6, 1e-9)
    # The stored prior was computed in astropy's Planck15, which moves it by up to 0.3%.
    assert_same_shape(log_likelihood(posteriors=tmp_path, **keys), expected, 0.02)
    if keys:
        with pytest.raises(InputError, match="does not say which prior"):
            section.model_copy(update={"pe_prior": None}).load(COSMOLOGY)


def test_cosmo_files_and_event_summaries(tmp_path, posteriors, log_likelihood):
    (tmp_path / "pe").mkdir()
    with (
        h5py.File(tmp_path / "native.h5", "w") as native,
        h5py.File(tmp_path / "s.h5", "w") as summary,
    ):
        summary.attrs.update(obs_run="O3", prior="LVCPrior(cosmo)")
        for event, rows in posteriors.items():
            z = rows["redshift"]
            volume = writers.LVK.differential_comoving_volume(z).value
            prior = rows["mass_1_source"] * (1 + z) ** 2 * volume / (1 + z)
            writers.write(native.create_group(event), rows | {"prior": prior})
            columns = writers.cogwheel_columns(rows)
            writers.write(summary.create_group(event), columns, ifar=5.0, pastro=1.0)
            writers.write_pesummary(tmp_path / f"pe/{event}_PEDataRelease_mixed_cosmo.h5", rows)
        writers.write(summary.create_group("quiet"), columns, ifar=0.5, pastro=1.0)
    expected = log_likelihood(posteriors=tmp_path / "native.h5")
    assert_same_shape(log_likelihood(posteriors=tmp_path / "pe"), expected, 1e-4)
    found = log_likelihood(table=tmp_path / "s.h5", posteriors=tmp_path / "s.h5")
    assert_same_shape(found, expected, 1e-4)
    with h5py.File(tmp_path / "s.h5", "a") as summary:
        summary["GW190412"].attrs["pastro"] = 0.7
    catalog = EventsSection(table=tmp_path / "s.h5", posteriors=tmp_path / "s.h5").load(COSMOLOGY)
    assert {event.name: event.p_astro for event in catalog.events}["GW190412"] == 0.7


@pytest.mark.parametrize("extension", ["json", "hdf5"])
def test_results_that_bilby_wrote_match_by_their_sampled_time(tmp_path, posteriors, extension):
    bilby = pytest.importorskip("bilby")
    rows = posteriors["GW190412"]
    frame = pd.DataFrame(writers.bilby_columns(rows)).assign(geocent_time=1239082262.17)
    result = bilby.core.result.Result(
        "mine", str(tmp_path), "dynesty", search_parameter_keys=[], posterior=frame, priors={}
    )
    result.save_to_file(extension=extension)
    (tmp_path / "events.csv").write_text("name,ifar_yr,pe_prior\nGW190412,10,cosmo\n")
    section = EventsSection(table=tmp_path / "events.csv", posteriors=tmp_path)
    (event,) = section.load(COSMOLOGY).events
    np.testing.assert_allclose(event.samples["mass_1_source"], rows["mass_1_source"], rtol=1e-6)
    prior = bilby.gw.prior.UniformSourceFrame(0.05, 0.3, writers.LVK, name="redshift")
    density = prior.prob(rows["redshift"]) * rows["mass_1_source"] * (1 + rows["redshift"]) ** 2
    assert np.ptp(np.log(event.samples.prior / density)) < 1e-4


def test_nocosmo_is_preferred_and_other_doubles_are_refused(tmp_path, posteriors):
    for kind in ("cosmo", "nocosmo"):
        writers.write_pesummary(tmp_path / f"GW190412_mixed_{kind}.h5", posteriors["GW190412"])
    table = tmp_path / "events.csv"
    table.write_text("name,ifar_yr\nGW190412,10\n")
    section = EventsSection(table=table, posteriors=tmp_path)
    assert section.load(COSMOLOGY).files[1].name == "GW190412_mixed_nocosmo.h5"
    writers.write_gwtc1(tmp_path / "GW190412_053044.hdf5", posteriors["GW190412"])
    with pytest.raises(InputError, match="has 3 posteriors"):
        section.load(COSMOLOGY)
    table.write_text("name,ifar_yr,posterior\nGW190412,10,GW190412_053044.hdf5\n")
    assert section.load(COSMOLOGY).files[1].name == "GW190412_053044.hdf5"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"m2": [20.0]}, "'m2' and 'd_luminosity' differ in length"),
        ({"m1": [30, np.nan]}, "'m1' must be finite and positive"),
        ({"prior": [1.0, 2.0]}, "has a column 'prior'"),
        ({"sample_weight": [1.0, 2.0]}, "'sample_weight' would be ignored"),
        ({"s1x": [0, 0]}, "spins are aligned"),
    ],
)
def test_faults_in_a_codes_samples(change, cause):
    columns = {"m1": [30, 31], "m2": [20, 21], "d_luminosity": [500, 600]}
    columns |= {f"s{i}{c}": [0.1 * (c != "y")] * 2 for i in "12" for c in "xyz"}
    with pytest.raises(InputError, match=f"^file, event.*{cause}"):
        convert_samples(columns | change, PRESETS["nocosmo"], "file, event")


@pytest.mark.parametrize("cosmology", [COSMOLOGY, Cosmology(75, 0.25)])
def test_dividing_by_the_ias_prior_leaves_flat_coordinates(cosmology):
    """Draw from the prior as cogwheel does: 1 / prior must then measure volume in θ."""
    rng, count = np.random.default_rng(0), 600_000
    second, first = np.sort(rng.uniform(10, 200, (2, count)), axis=0)
    q, chi_eff = second / first, rng.uniform(-1, 1, count)
    reach = [np.clip((1 + q) * chi_eff + sign * q, -1, 1) for sign in (-1, 1)]
    aligned = {"1": (s1z := rng.uniform(*reach)), "2": ((1 + q) * chi_eff - s1z) / q}
    columns = {"m1": first, "m2": second, "d_luminosity": 4000 * rng.uniform(size=count) ** (1 / 3)}
    for i, z in aligned.items():
        in_plane = np.sqrt(rng.uniform(size=count) * (1 - z**2))
        columns |= {f"s{i}z": z, f"s{i}x": in_plane, f"s{i}y": 0 * z}
    samples = convert_samples(columns, PRESETS["ias"], "draws").in_cosmology(cosmology)
    box = {"mass_1_source": (40, 120), "mass_ratio": (0.4, 1), "redshift": (0.2, 0.6)}
    box |= {"a_1": (0.2, 1), "a_2": (0.2, 1), "cos_tilt_1": (-1, 1), "cos_tilt_2": (-1, 1)}
    units = np.array([(samples[name] - low) / (high - low) for name, (low, high) in box.items()])
    weights = ((units >= 0) & (units <= 1)).all(axis=0) / samples.prior
    for power in (1, 2):
        moments = np.average(units**power, weights=weights, axis=1)
        np.testing.assert_allclose(moments, 1 / (power + 1), atol=0.008)
