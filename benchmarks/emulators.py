"""The VT emulator: its accuracy and its cost."""

import time
from functools import partial

import numpy as np
import torch
from common import Figure, certified
from peers import gwpopulation_likelihood
from whole_runs import PEER_CALLS

import flowpop
from flowpop.integrals.integrator import integrate
from flowpop.simulation.run import O3_LIKE, RunSettings, simulate_catalog, simulate_search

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
    again = bench.command("run", bench.configuration("gwtc3", model=SPINS))
    yield Figure(f"The same again, with {again.result.provenance['selection']}: s", again.seconds)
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


@torch.no_grad()
def vt_cost(bench):
    """A cached VT emulator against the reduced sums, for a million simulated injections."""
    settings = RunSettings(injections=1_000_000, least_ifar_yr=1, samples=1000)
    injections = simulate_search(settings, seed=1).injections
    events = simulate_catalog(O3_LIKE, settings, seed=1).events
    analysis = flowpop.Analysis(events, injections, **SPINS, device=bench.device)
    yield Figure("Found injections", len(injections.samples))
    for label, selection in (
        ("Reduced sums", "grid"),
        ("New network", "neural_vt"),
        ("Cached network", "neural_vt"),
    ):
        start = time.process_time()
        choice = analysis.replace(inference={"selection": selection}).choice()
        yield Figure(f"{label}: CPU s before sampling", time.process_time() - start)
        if label == "New network":
            continue
        fast, hyper = choice.fast, choice.guide
        for part, call in (
            ("the selection alone", partial(integrate, fast.selection)),
            ("the events alone", partial(integrate, fast.events)),
            ("both", fast.integrals),
        ):
            start = time.process_time()
            for _ in range(10):
                call(hyper)
            seconds = (time.process_time() - start) / 10 / len(hyper["rate"])
            yield Figure(f"{label}: CPU µs a point, {part}", 1e6 * seconds)
        errors = [integrate(one.selection, hyper).log_value for one in (fast, choice.full)]
        yield Figure(f"{label}: error in ln VT, rms", _rms((errors[0] - errors[1]).cpu().numpy()))
