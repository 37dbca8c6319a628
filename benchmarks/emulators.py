"""The VT emulator: its accuracy and its cost."""

import numpy as np
import tomli_w
from common import Figure, certified
from peers import gwpopulation_likelihood
from scaling import written
from whole_runs import PEER_CALLS

import flowpop
from flowpop.sections import read_toml
from flowpop.simulation.run import O3_LIKE

SPINS = {"spin": "gwtc3_default"}


def _rms(values):
    return float(np.mean(np.square(values)) ** 0.5)


def neural_vt(bench):
    """Runs that train their own VT emulator, from the shell."""
    label, inference = "GWTC-3, Default spins, new neural_vt", {"selection": "neural_vt"}
    bench.empty_cache()
    run = bench.command("run", bench.configuration("gwtc3", model=SPINS, inference=inference))
    peer = bench.analysis("gwtc3", model=SPINS)
    peer_seconds = bench.peer_seconds(gwpopulation_likelihood(peer), run.result.draws)
    certificate = run.result.certificate
    yield Figure(f"{label}: s", run.seconds)
    ratio = PEER_CALLS * peer_seconds / run.seconds
    yield Figure(f"{label}: times {PEER_CALLS:,} gwpopulation calls", ratio, least=75)
    yield Figure(f"{label}: did not fail", certificate.status != "failed", least=1)
    yield Figure(f"{label}: kept the network", run.result.provenance["selection"] == "neural_vt", 1)
    yield Figure(f"{label}: ESS fraction", certificate.ess_fraction, least=0.9)
    yield Figure(f"{label}: effective samples", run.result.effective_size, least=2000)
    yield from _repeated(bench, "GWTC-3, Default spins", bench.configuration("gwtc3", model=SPINS))
    for name in ("o3", "gwtc3"):
        yield from _without_spins(bench, name)


def _without_spins(bench, name):
    """A prior one step wider than the shipped emulator's box makes the run train its own."""
    tables = {
        "priors": {"alpha": {"uniform": [-4.001, 12]}},
        "inference": {"selection": "neural_vt"},
    }
    bench.empty_cache()
    run, label = bench.command("run", bench.configuration(name, **tables)), f"{name}, new neural_vt"
    yield Figure(f"{label}: s", run.seconds)
    yield certified(label, run.result)
    yield Figure(f"{label}: ESS fraction", run.result.certificate.ess_fraction, least=0.95)
    (path,) = bench.cache.glob("emulators/*.safetensors")
    errors = flowpop.VTEmulator.load(path).card["rms_error"]
    yield Figure(f"{label}: ln VT over the prior, rms", errors["prior"], most=0.01)
    errors = run.result.diagnostics["fast_log_vt"] - run.result.diagnostics["log_vt"]
    yield Figure(f"{label}: ln VT over the posterior, rms", _rms(errors), most=0.002)


def vt_cost(bench):
    """Whole runs with Default spins, on 70 simulated events and a million found injections."""
    spins = {"mu_chi": 0.3, "sigma_chi": 0.03, "xi_spin": 0.6, "sigma_spin": 1.0}
    population, label = O3_LIKE | SPINS | spins, "A million injections"
    path, _, found = written(bench.scratch / "million", (70, 5000, 10**6), population, model=SPINS)
    yield Figure(f"{label}: found", found)
    bench.empty_cache()
    new = bench.command("run", _with_selection(path, "neural_vt"))
    yield Figure(f"{label}, training the network: s", new.seconds)
    yield from _repeated(bench, label, path)


def _with_selection(path, selection):
    other = path.with_name(f"{selection}.toml")
    other.write_text(tomli_w.dumps(read_toml(path) | {"inference": {"selection": selection}}))
    return other


def _repeated(bench, label, path, rounds=3):
    """Default runs, which find a cached network, against the sums. They take turns."""
    paths = path, _with_selection(path, "grid")
    runs = [[bench.command("run", one) for one in paths] for _ in range(rounds)]
    cached, sums = np.median([[run.seconds for run in pair] for pair in runs], axis=0)
    took_it = runs[0][0].result.provenance["selection"] == "neural_vt"
    yield Figure(f"{label}, repeated: auto takes the cached network", took_it, least=1)
    yield Figure(
        f"{label}, repeated: ESS fraction", runs[0][0].result.certificate.ess_fraction, 0.9
    )
    yield Figure(f"{label}, with the reduced sums: s", sums)
    yield Figure(f"{label}, with the cached network: s", cached, most=sums)
