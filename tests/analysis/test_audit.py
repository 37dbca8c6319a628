"""Inputs that do not belong together: the right result where the data allow it, else the cause."""

import math
import subprocess
import sys
from dataclasses import asdict, replace

import h5py
import numpy as np
import pandas as pd
import pytest
import tomli_w
from astropy.cosmology import FlatLambdaCDM
from data import release_writers as writers

from flowpop import Analysis, Cosmology, Event, Injections, InputError, Samples
from flowpop.data.audit.consistency import audit
from flowpop.data.conversions.times import OBSERVING_RUNS, duration_yr
from flowpop.data.native import write_injections, write_posteriors
from flowpop.data.samples import MAX_EVENTS
from flowpop.data.sources import EventsSection, InjectionsSection

O3A, O3B = OBSERVING_RUNS["O3a"], OBSERVING_RUNS["O3b"]
POINT = {"alpha": 3.0, "beta": 1.0, "mmin": 5.0, "mmax": 85.0, "delta_m": 4.0, "lam": 0.04}
POINT |= {"mpp": 34.0, "sigpp": 4.0, "lamb": 3.0, "rate": 17.0}
DRAWN = 150_000


def drawn_campaign(seed=0, mass=(2, 100), ratio_min=0.0, redshift_max=1.9):
    """A flat draw over O3, found with a chance that falls with redshift, twice as often in O3b."""
    rng = np.random.default_rng(seed)
    first = np.exp(rng.uniform(*np.log(mass), DRAWN))
    lowest = np.maximum(2 / first, ratio_min)
    ratio, redshift = rng.uniform(lowest, 1), rng.uniform(0, redshift_max, DRAWN)
    prior = 1 / (first * np.log(mass[1] / mass[0]) * (1 - lowest) * redshift_max)
    is_late = rng.uniform(size=DRAWN) < duration_yr([O3B]) / duration_yr([O3A, O3B])
    gps = np.where(is_late, rng.uniform(*O3B, DRAWN), rng.uniform(*O3A, DRAWN))
    found = rng.uniform(size=DRAWN) < np.where(is_late, 0.4, 0.2) * np.exp(-redshift)
    columns = {"mass_1_source": first, "mass_ratio": ratio, "redshift": redshift, "prior": prior}
    rows = Samples.from_columns({name: values[found] for name, values in columns.items()})
    facts = {"ifar_yr": rng.uniform(size=len(rows)) ** -4, "gps": gps[found]}
    years = duration_yr([O3A, O3B])
    return Injections(rows, DRAWN, years, 1.0, 2, 100, 1.9, gps_spans=(O3A, O3B), **facts)


def drawn_event(number, count=200, **facts):
    rng = np.random.default_rng(number)
    mass, ratio, redshift = rng.uniform([20, 0.6, 0.2], [40, 1, 0.5], (count, 3)).T
    columns = {"mass_1_source": mass, "mass_ratio": ratio, "redshift": redshift}
    known = {"gps": rng.uniform(*(O3A, O3B)[number % 2]), "ifar_yr": rng.uniform() ** -4}
    return Event(f"E{number}", Samples.from_columns(columns | {"prior": mass}), **known | facts)


@pytest.fixture(scope="module")
def campaign():
    return drawn_campaign()


@pytest.fixture(scope="module")
def events():
    return [drawn_event(number) for number in range(40)]


def audited(events, campaign, threshold_yr=None, cosmology=None):
    return audit(
        events,
        campaign,
        threshold_yr=threshold_yr,
        cosmology=cosmology or Cosmology(),
        redshift_max=None,
        has_reference=False,
        all_candidates_real=False,
    )


def exact(events, campaign, **keywords):
    settings = {"inference": {"max_variance": math.inf}, "device": "cpu"}
    return Analysis(events, campaign, **settings, **keywords).likelihood(exact=True)


def as_files(folder, events, campaign, event_keys=(), **tables):
    write_posteriors(folder / "posteriors.h5", events)
    write_injections(folder / "injections.h5", campaign)
    rows = [(event.name, event.gps, event.ifar_yr) for event in events]
    pd.DataFrame(rows, columns=["name", "gps", "ifar_yr"]).to_csv(folder / "e.csv", index=False)
    tables["events"] = {"table": "e.csv", "posteriors": "posteriors.h5", **dict(event_keys)}
    tables |= {"injections": {"file": "injections.h5"}, "inference": {"max_variance": 1e9}}
    (folder / "a.toml").write_text(tomli_w.dumps(tables))
    return folder / "a.toml"


def with_columns(campaign, **columns):
    return replace(campaign, samples=Samples.from_columns(campaign.samples.columns() | columns))


def test_runs_cut_the_injections_as_they_cut_the_events(tmp_path, events, campaign):
    def vt(*runs):
        path = as_files(tmp_path, events, campaign, {"runs": runs})
        return Analysis.from_toml(path, "cpu").likelihood(exact=True).vt(POINT).item()

    early, late, whole = vt("O3a"), vt("O3b"), vt("O3")
    assert early + late == pytest.approx(whole, rel=1e-9)
    assert late / early == pytest.approx(2 * duration_yr([O3B]) / duration_yr([O3A]), rel=0.15)
    untimed = as_files(tmp_path, events, replace(campaign, gps=None), {"runs": ["O3b"]})
    with pytest.raises(InputError, match="rows have no times, so it cannot be cut to O3b"):
        Analysis.from_toml(untimed, "cpu")


@pytest.mark.parametrize("has_times", [True, False])
def test_a_run_without_events_is_refused_after_replace_too(events, campaign, has_times):
    analysis = Analysis(events, campaign if has_times else replace(campaign, gps=None))
    with pytest.raises(InputError, match="No event is listed in O3a"):
        analysis.replace(events=events[1::2])
    assert analysis.replace(events=events[1::2], injections=campaign.during("O3b"))
    assert analysis.replace(events=events[1:6:2])


def test_another_cosmology_keeps_the_detector_frame(tmp_path, events, campaign):
    other = Cosmology(74, 0.28)
    converted = audited(events, campaign, cosmology=other)
    for before, after in (
        (events[0].samples, converted.events[0].samples),
        (campaign.samples, converted.injections.samples),
    ):
        frames = []
        for rows, astropy in ((before, writers.LVK), (after, FlatLambdaCDM(74, 0.28))):
            z, distance = rows["redshift"], astropy.luminosity_distance
            slope = (distance(z * 1.0001) - distance(z * 0.9999)).value / (2e-4 * z)
            density = rows.prior / (1 + z) / slope
            frames.append([rows["mass_1_source"] * (1 + z), distance(z).value, density])
        np.testing.assert_allclose(*frames, rtol=1e-5)

    in_memory = exact(events, campaign, cosmology=other).log_prob(POINT).item()
    path = as_files(tmp_path, events, campaign, cosmology=asdict(other))
    from_file = Analysis.from_toml(path, "cpu")
    assert from_file.likelihood(exact=True).log_prob(POINT).item() == pytest.approx(in_memory)
    original = exact(events, campaign).log_prob(POINT).item()
    assert abs(original - in_memory) > 1
    # Files that were written in the other cosmology say so, and convert back.
    rewritten = Analysis.from_toml(as_files(tmp_path, converted.events, converted.campaign), "cpu")
    for analysis in (from_file.replace(cosmology=Cosmology()), rewritten):
        assert analysis.likelihood(exact=True).log_prob(POINT).item() == pytest.approx(original)


def test_a_cosmology_under_another_name_is_not_ignored(tmp_path, events, campaign):
    as_files(tmp_path, events, campaign)
    with h5py.File(tmp_path / "injections.h5", "a") as file:
        file.attrs["H0"] = file.attrs.pop("hubble_constant")
    with pytest.raises(InputError, match="'H0' would be ignored"):
        InjectionsSection(file=tmp_path / "injections.h5").load(Cosmology())


def detector_frame_masses(campaign):
    rows = campaign.samples
    return with_columns(campaign, mass_1_source=rows["mass_1_source"] * (1 + rows["redshift"]))


def without_masses(campaign, low, high):
    mass = campaign.samples["mass_1_source"]
    return campaign.select((mass < low) | (mass > high))


def with_a_stray(campaign, mass):
    masses = np.r_[mass, campaign.samples["mass_1_source"][1:]]
    return replace(with_columns(campaign, mass_1_source=masses), mass_max=300)


def without_late_heavy_rows(campaign):
    return campaign.select((campaign.gps < O3B[0]) | (campaign.samples["mass_1_source"] < 50))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (detector_frame_masses, "outside the stated support, past mass_max"),
        (lambda c: replace(c, mass_min=5), "outside the stated support, past mass_min"),
        (lambda c: replace(c, redshift_max=1), "outside the stated support, past redshift_max"),
        (lambda c: replace(c, mass_max=300), "do not fill.*mass_max = 300"),
        (lambda c: replace(c, mass_max=110), "do not fill.*mass_max = 110"),
        (lambda c: with_a_stray(c, 299), "do not fill.*mass_max = 300"),
        (lambda c: with_a_stray(c, 900), "do not fill.*mass_max = 300"),
        (without_late_heavy_rows, "from GPS 1256655618 .*do not fill"),
        (lambda c: replace(c, mass_min=1), "do not fill.*mass_min = 1"),
        (lambda c: replace(c, redshift_max=2.3), "do not fill.*redshift_max = 2.3"),
        (lambda c: drawn_campaign(mass=(10, 100)), "do not fill.*mass_min = 2"),
        (lambda c: drawn_campaign(ratio_min=0.5), "do not fill.*mass_ratio = 0.5"),
        (lambda c: without_masses(c, 40, 50), "do not fill.*between (39.9|40)"),
        (lambda c: replace(c, analysis_time_yr=330), "longer than.*must be in years"),
        (lambda c: replace(c, analysis_time_yr=330, gps_spans=()), "must be in years"),
        (lambda c: replace(c, gps_spans=(O3A, O3A, O3B)), "periods overlap"),
        (lambda c: replace(c, gps_spans=(O3A,), analysis_time_yr=0.4), "have times outside"),
        (lambda c: replace(c, total_generated=len(c.samples)), "of nearby mergers are found"),
        (lambda c: c.select(c.ifar_yr > 2), r"was cut at IFAR > 2 yr"),
    ],
)
def test_injections_that_contradict_themselves(events, campaign, spoil, cause):
    with pytest.raises(InputError, match=cause):
        audited(events, spoil(campaign))


@pytest.mark.parametrize("seed", range(1, 9))
def test_sound_inputs_pass_at_any_size(events, seed):
    thinned = drawn_campaign(seed).select(slice(None, None, 2 ** (seed - 1)))
    assert len(audited(events, thinned).injections.samples) == len(thinned.samples)


def test_few_injections_of_one_density_must_fill_their_support_too(events):
    box = np.random.default_rng(0).uniform([20, 0.5, 0], [40, 1, 1], (5000, 3)).T
    columns = dict(zip(("mass_1_source", "mass_ratio", "redshift"), box, strict=True))
    rows = Samples.from_columns(columns | {"prior": np.full(5000, 0.1)})
    with pytest.raises(InputError, match="do not fill the support"):
        audited(events, Injections(rows, 1e5, 1.0, 1.0, 2, 100, 1.9))


def test_part_of_a_wider_draw_can_be_the_support(events, campaign):
    narrowed = audited(events, replace(campaign, mass_max=60, wider_draw=True))
    assert narrowed.injections.mass_max == 60


def test_a_list_cut_at_a_higher_threshold_is_refused(events, campaign):
    loud = [replace(event, ifar_yr=10 * event.ifar_yr) for event in events]
    with pytest.raises(InputError, match="seems cut at a higher threshold"):
        audited(loud, campaign)
    assert len(audited(loud, campaign, threshold_yr=10).events) == len(events)


def test_an_event_at_the_threshold_is_named(events, campaign, caplog):
    kept = audited([replace(events[0], ifar_yr=1.0), *events[1:]], campaign).events
    assert len(kept) == len(events) - 1
    assert "equals the threshold of 1 yr: E0." in caplog.text


def test_repeated_rows_are_one_sample_with_a_weight(events, campaign):
    def with_rows(rows):
        return [replace(event, samples=event.samples.select(rows)) for event in events]

    distinct = exact(with_rows(np.arange(10)), campaign)
    shuffled = np.random.default_rng(0).permutation(1000) % 10
    everything = np.tile(np.arange(len(campaign.samples)), 3)
    repeated = exact(with_rows(shuffled), campaign.select(everything, total_generated=3 * DRAWN))
    assert repeated.log_prob(POINT).item() == pytest.approx(distinct.log_prob(POINT).item())
    assert repeated.variance(POINT).item() == pytest.approx(distinct.variance(POINT).item(), 0.01)
    # A lone sample says nothing of its scatter, so each event adds a whole unit of variance.
    for rows in ([0], [0] * 50):
        assert exact(with_rows(rows), campaign).variance(POINT).item() > len(events)


def test_the_variance_with_repeats_is_the_scatter_between_reruns(campaign):
    rng, reruns = np.random.default_rng(0), []
    for number in range(300):
        event = drawn_event(number, count=100)
        rows = np.repeat(np.arange(100), rng.geometric(0.3, 100))
        reruns.append(replace(event, samples=event.samples.select(rows)))
    likelihood, no_rate = exact(reruns, campaign), POINT | {"rate": 1e-9}
    scatter = likelihood.terms(no_rate).event_log_likelihood[0].var().item()
    assert likelihood.variance(no_rate).item() / len(reruns) == pytest.approx(scatter, rel=0.25)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"name": "GW190521"}, {"name": "GW190521_030229"}),
        ({"name": "GW190828"}, {"name": "GW190828_063405"}),
        ({"name": "GW190828_063405"}, {"name": "gw190828_063405-v2"}),
        ({"name": "GW190828_063405"}, {"name": "GW190828_063406"}),
        ({"name": "GW190521"}, {"name": "S190521g", "gps": 1242442967.45}),
        ({"gps": 1242442967.4}, {"gps": 1242442967.45}),
        ({}, {"samples": drawn_event(50).samples.select(slice(None, None, 4))}),
    ],
)
def test_one_event_under_two_names(events, campaign, first, second):
    pair = [replace(drawn_event(50 + n, gps=None), **e) for n, e in enumerate((first, second))]
    with pytest.raises(InputError, match="one event, listed twice"):
        audited(events + pair, campaign)


def test_two_events_of_one_day_are_two(events, campaign):
    names = "GW190521", "GW190521_074359"
    pair = [replace(drawn_event(50 + n, gps=None), name=name) for n, name in enumerate(names)]
    assert len(audited(events + pair, campaign).events) == len(events) + 2


def test_too_many_events_are_refused_before_any_posterior_is_opened(tmp_path, events, campaign):
    table = tmp_path / "events.csv"
    table.write_text("name,ifar_yr\n" + "".join(f"E{n},2\n" for n in range(MAX_EVENTS + 1)))
    with pytest.raises(InputError, match=r"events\.csv selects 100,001 events"):
        EventsSection(table=table, posteriors=tmp_path / "absent.h5").load(Cosmology())
    with pytest.raises(InputError, match="100,001 events"):
        audited(events[:1] * (MAX_EVENTS + 1), campaign)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_more_rows_than_the_memory_holds(tmp_path, campaign):
    path = tmp_path / "huge.h5"
    write_injections(path, replace(campaign, total_generated=1e9, gps=None, ifar_yr=None))
    with h5py.File(path, "a") as file:
        for name in list(file):
            del file[name]
            file.create_dataset(name, (99_000_000,), float, chunks=(2**16,), fillvalue=0.5)
    script = f"""
import resource
from flowpop import Cosmology, InputError
from flowpop.data.sources import InjectionsSection
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 500_000_000,) * 2)
try:
    InjectionsSection(file={str(path)!r}).load(Cosmology())
except InputError as error:
    print(error)
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "huge.h5: too large for the memory" in ran.stdout


@pytest.mark.parametrize(
    "names", [("chi_1", "chi_2"), ("spin_1z", "spin_2z"), ("s1z", "s2z"), ("chi_eff",)]
)
def test_aligned_components_become_chi_eff(tmp_path, events, names):
    rows = events[0].samples
    first, second = np.random.default_rng(0).uniform(-0.5, 0.5, (2, len(rows)))
    chi_eff = (first + rows["mass_ratio"] * second) / (1 + rows["mass_ratio"])
    spins = dict(zip(names, (first, second) if len(names) == 2 else [chi_eff], strict=True))
    z, mass = rows["redshift"], rows["mass_1_source"] * (1 + rows["redshift"])
    sampled = {"mass_1": mass, "mass_ratio": rows["mass_ratio"]}
    with h5py.File(tmp_path / "E0_result.hdf5", "w") as file:
        columns = sampled | {"luminosity_distance": writers.distance(z)} | spins
        writers.write(file.create_group("posterior"), columns)
    (tmp_path / "events.csv").write_text("name,ifar_yr\nE0,5\n")
    section = EventsSection(table=tmp_path / "events.csv", posteriors=tmp_path, pe_prior="nocosmo")
    (converted,) = section.load(Cosmology()).events
    for samples in (converted.samples, Samples.from_columns(rows.columns() | spins)):
        assert not samples.has_spins
        np.testing.assert_allclose(samples.coordinates["chi_eff"], chi_eff)
    slope = (writers.distance(z + 1e-5) - writers.distance(z - 1e-5)) / 2e-5
    density = mass * (1 + z) * writers.distance(z) ** 2 * slope
    assert np.ptp(np.log(converted.samples.prior / density)) < 1e-5


@pytest.mark.parametrize("name", ["o3", "gwtc3", "o3_marginal"])
def test_the_public_analyses_pass_in_silence(shared, caplog, name):
    with caplog.at_level("WARNING", logger="flowpop"):
        analysis = Analysis.from_toml(shared / f"reference/{name}.toml", "cpu")
    assert (len(analysis.events), caplog.messages) == (69 if name == "gwtc3" else 59, [])


@pytest.mark.parametrize("name", ["o3_injections.h5", "o1o2o3_injections.h5"])
@pytest.mark.parametrize(
    "change",
    [{"mass_max": 119}, {"redshift_max": 3.5}, {"mass_min": 1}, {"analysis_time_yr": 333}],
    ids=str,
)
def test_the_public_injections_with_a_wrong_attribute(shared, name, change):
    real = InjectionsSection(file=shared / "data" / name).load(Cosmology())
    with pytest.raises(InputError, match=next(iter(change))):
        audited([drawn_event(0)], replace(real, **change))


def test_the_public_injections_serve_only_all_their_runs(shared):
    analysis = Analysis.from_toml(shared / "reference/gwtc3.toml", "cpu")
    for kept, absent in ((slice(10), "O3a or O3b"), (slice(10, None), "O1 or O2")):
        with pytest.raises(InputError, match=f"No event is listed in {absent}"):
            analysis.replace(events=sorted(analysis.events, key=lambda event: event.gps)[kept])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"mass_max": 119}, "do not fill"),
        ({"mass_max": 105}, "do not fill"),
        ({"redshift_max": 3.5}, "do not fill"),
        ({"snr_threshold": 6}, "only above SNR 9"),
    ],
)
def test_a_release_file_serves_only_what_it_holds(shared, tmp_path, keys, cause):
    with h5py.File(shared / "data/o3_injections.h5") as file:
        rows = {name: values[::4] for name, values in writers.read(file).items()}
    writers.write_o3(tmp_path / "release.h5", rows, 2e7, 0.9, semianalytic=True)
    with pytest.raises(InputError, match=cause):
        found = InjectionsSection(file=tmp_path / "release.h5", **keys).load(Cosmology(), 1.0)
        audited([drawn_event(0)], found)
