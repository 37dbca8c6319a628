"""`flowpop fetch`, against a server that these tests start."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from data import release_writers as writers
from mocks import command, worst_shift

import flowpop
from flowpop.cosmology import Cosmology
from flowpop.data.datasets import DATASETS
from flowpop.data.reading.downloads import Downloader, Remote
from flowpop.data.sources import EventsSection, InjectionsSection
from flowpop.errors import InputError

BODY = np.random.default_rng(0).bytes(1_000_000)
REMOTE = Remote("a+b.h5", "", f"md5:{hashlib.md5(BODY).hexdigest()}")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, unquote(self.path[1:])
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.resumes else 0
        server.asked.append((name, start))
        server.agent = self.headers["User-Agent"]
        fault = server.faults.pop(0) if server.faults else None
        if name not in server.files or fault == "busy":
            self.send_error(429 if fault else 404)
            return
        body = server.files[name][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:150_000] if fault == "drop" else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWPOP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.asked = {REMOTE.name: BODY}, [], []
        server.resumes, server.pauses = True, []
        monkeypatch.setattr(time, "sleep", server.pauses.append)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch(server, name, out):
    return command("fetch", name, "--out", out, "--mirror", server.url)


@pytest.mark.parametrize("resumes", [True, False])
def test_an_interrupted_download_carries_on_and_is_cached(server, resumes):
    server.faults, server.resumes, fractions = ["drop"] * 5, resumes, []
    downloader = Downloader(server.url, lambda stage, fraction: fractions.append(fraction))
    with pytest.raises(InputError, match="run the command again"):
        downloader.get(REMOTE)
    assert downloader.get(REMOTE).read_bytes() == BODY
    assert (server.asked[-1][1] > 500_000) == resumes
    assert fractions[-1] == 1
    downloader.get(REMOTE)
    assert len(server.asked) == 6


def test_a_wrong_checksum_is_refused_and_a_spoilt_cache_is_mended(server):
    server.files[REMOTE.name] = BODY[::-1]
    with pytest.raises(InputError, match="checksum"):
        Downloader(server.url).get(REMOTE)
    server.files[REMOTE.name] = BODY
    Downloader(server.url).get(REMOTE).write_bytes(b"spoilt")
    assert Downloader(server.url).get(REMOTE).read_bytes() == BODY


def test_a_rate_limit_is_waited_out(server):
    server.faults = ["busy"]
    assert Downloader(server.url).get(REMOTE).read_bytes() == BODY
    assert 60 in server.pauses
    assert server.agent == f"flowpop/{flowpop.__version__}"


def test_bad_requests_get_one_message_and_write_nothing(server, tmp_path):
    for name, cause in [("gwtc3-compcat", "mean 'gwtc3-compact'"), ("gwtc3-compact", "404")]:
        result = fetch(server, name, tmp_path / "out")
        assert (result.exit_code, cause in result.output) == (2, True)
    assert len(server.asked) == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_fetch_and_then_run_gives_the_reference_posterior(server, shared, tmp_path):
    server.files = {path.name: path.read_bytes() for path in (shared / "data/upstream").iterdir()}
    assert fetch(server, "gwtc3-compact", tmp_path).exit_code == 0
    assert command("run", tmp_path / "analysis.toml", "--out", tmp_path / "out").exit_code == 0
    result = flowpop.Result.load(tmp_path / "out")
    expected = json.loads((shared / "reference/posteriors.json").read_text())["gwtc3"]
    assert result.provenance["emulator"] == "gwtc3_power_law_peak_vt"
    assert result.log_evidence == pytest.approx(expected["log_evidence"], abs=0.3)
    assert worst_shift(result.quantiles, expected["quantiles"]) <= 0.08


@pytest.mark.parametrize(("name", "reference"), [("gwtc3-compact", "gwtc3"), ("o3-compact", "o3")])
def test_the_compact_sets_are_the_reference_analyses(server, shared, tmp_path, name, reference):
    server.files = {path.name: path.read_bytes() for path in (shared / "data/upstream").iterdir()}
    result = fetch(server, name, tmp_path)
    assert result.exit_code == 0, result.output
    points = json.loads((shared / "reference/likelihood.json").read_text())
    frame = pd.DataFrame([point["hyper"] for point in points])
    hyper = {key: torch.tensor(frame[key].to_numpy()) for key in frame}
    paths = tmp_path / "analysis.toml", shared / f"reference/{reference}.toml"
    found, expected = (flowpop.Analysis.from_toml(path, device="cpu") for path in paths)
    assert found.injections.fingerprint() == expected.injections.fingerprint()
    values = [each.likelihood(exact=True).log_prob(hyper) for each in (found, expected)]
    assert values[0].isfinite().any()
    torch.testing.assert_close(*values, rtol=0, atol=1e-9)
    again = fetch(server, name, tmp_path)
    assert (again.exit_code, "--overwrite" in again.output) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gwtc3", "gwtc4", "gwtc5", "gwtc4-fullpop"])
def test_zenodo_releases(server, shared, tmp_path, name):
    release, files = DATASETS[name], tmp_path / "files"
    files.mkdir()
    names = ["GW150914", "GW190521", "GW200129_065458", "GW190521_074359"]
    stems = [
        "IGWN-GWTC2p1-v2-GW150914_095045_PEDataRelease_mixed_nocosmo.h5",
        "IGWN-GWTC2p1-v2-GW190521_030229_PEDataRelease_mixed_nocosmo.h5",
        "IGWN-GWTC4p0-1a206db3d_721-GW200129_065458-combined_PEDataRelease.hdf5",
        "IGWN-GWTC2p1-v2-GW190521_074359_PEDataRelease_mixed_nocosmo.h5",
    ]
    with h5py.File(shared / "data/gwtc3_posteriors.h5") as file:
        rows = {event: writers.read(file[event]) for event in names}
    for event, stem in zip(names, stems, strict=True):
        writers.write_pesummary(files / stem, rows[event])
    (files / stems[0].replace("nocosmo", "cosmo")).write_bytes(b"not needed")
    with h5py.File(shared / "data/o3_injections.h5") as file:
        drawn = writers.read(file)
    if name == "gwtc3":
        writers.write_o3(files / release.injection_file, drawn, 7e7, 2, semianalytic=True)
    else:
        # Every fifth row becomes heavy, with a secondary of 10 M☉ or more, as in O3's mixture.
        rng, heavy = np.random.default_rng(0), slice(None, None, 5)
        mass = drawn["mass_1_source"][heavy] = rng.uniform(90, 600, len(drawn["prior"][heavy]))
        drawn["mass_ratio"][heavy], drawn["prior"][heavy] = (10 / mass) ** rng.random(len(mass)), 1
        if release.neutron_stars:
            light = slice(1, None, 5)
            mass = drawn["mass_1_source"][light] = 60 ** rng.random(len(drawn["prior"][light]))
            drawn["mass_ratio"][light] = (1 / mass) ** rng.random(len(mass))
            drawn["prior"][light] = 1
            rows["GW170817"] = rows[names[0]] | {"mass_1_source": np.full(1000, 1.5)}
            writers.write_gwtc1(files / "GW170817_GWTC-1.hdf5", rows["GW170817"])
            with h5py.File(files / "GW170817_GWTC-1.hdf5", "a") as file:
                file.move("Overall_posterior", "IMRPhenomPv2NRT_highSpin_posterior")
                del file["IMRPhenomPv2_posterior"]
        writers.write_o4(files / release.injection_file, drawn, 7e7, 2, "cartesian", True)
    server.files = {path.name: path.read_bytes() for path in files.iterdir()}
    entries = [
        {"key": key, "checksum": f"md5:{hashlib.md5(body).hexdigest()}"}
        for key, body in server.files.items()
    ]
    for n, record in enumerate(release.posterior_records):
        listing = {"files": entries[n :: len(release.posterior_records)]}
        server.files[f"zenodo-{record}.json"] = json.dumps(listing).encode()
    server.files[f"zenodo-{release.injection_record}.json"] = json.dumps(
        {"files": entries}
    ).encode()
    listed = pd.read_csv(shared / "data/gwosc_events.csv").set_index("commonName")
    last = ["GW170817", "GW190412"] if release.neutron_stars else ["GW190814"] * 2
    for catalog, event in zip(release.catalogs, [*names[:3], *last], strict=False):
        server.files[f"{catalog}.csv"] = listed.loc[[event, "GW190403_051519"]].to_csv().encode()

    result = fetch(server, name, tmp_path / "out")
    assert result.exit_code == 0, result.output
    out = tmp_path / "out"
    catalog = EventsSection(table=out / "events.csv", posteriors=out / "posteriors.h5").load(
        Cosmology()
    )
    assert {event.name for event in catalog.events} == {*names[:3], *last[: release.neutron_stars]}
    for event in catalog.events:
        np.testing.assert_allclose(event.samples["redshift"], rows[event.name]["redshift"], 1e-6)
        assert event.p_astro is None
    injections = InjectionsSection(file=out / "injections.h5").load(Cosmology())
    # GWTC-3 leaves out what cWB alone found: here the odd rows, unless they are of O1 or O2.
    index = np.arange(len(drawn["prior"]))
    kept = (index % 2 == 0) | (index % 3 == 0) | (name != "gwtc3")
    if release.neutron_stars:
        # Its threshold is 4 yr, and the even rows have an IFAR of 2 yr.
        kept = (index % 2 == 1) | (index % 3 == 0)
    density = injections.samples.prior / injections.samples.weight
    np.testing.assert_allclose(density, drawn["prior"][kept])
    assert injections.searches == (("gstlal",) if name == "gwtc3" else ("cwb-bbh", "pycbc"))
    assert {asked for asked, _ in server.asked if "PEDataRelease" in asked} == set(stems[:3])
    analysis = flowpop.Analysis.from_toml(out / "analysis.toml", device="cpu")
    if name == "gwtc3":
        assert (analysis.injections.mass_max, analysis.injections.secondary_floors) == (100, ())
    elif release.neutron_stars:
        assert (analysis.mass, analysis.spin, analysis.ifar_threshold_yr) == ("fullpop",) * 2 + (4,)
        assert (analysis.injections.mass_min, analysis.injections.mass_max) == (1, 300)
    else:
        assert (analysis.mass, analysis.spin) == ("broken_power_law_two_peaks", "gwtc4_default")
        assert analysis.injections.mass_max == 300
        np.testing.assert_allclose(analysis.injections.secondary_floors, [(100, 10)], rtol=0.01)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's always full device")
def test_a_download_to_a_full_disk_names_its_file(server, tmp_path):
    folder = tmp_path / "cache/downloads"
    folder.mkdir(parents=True)
    (folder / f"{REMOTE.name}.part").symlink_to("/dev/full")
    with pytest.raises(InputError, match=r"a\+b.h5 cannot be written: No space left"):
        Downloader(server.url).get(REMOTE)
