"""What the benchmarks share: data, clocks, the peer, and the form of a result."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import tomli_w
import torch
from peers import gwpopulation_likelihood

import flowpop
from flowpop.analysis import loop
from flowpop.data.datasets import fetch
from flowpop.samplers.smc import SMC
from flowpop.sections import read_toml

RESULTS = Path(__file__).parent / "results"
AS_LVK = {"selection": "grid", "max_variance": 1}
"""The settings that give the posterior which other codes sample."""

# A child's peak memory counts its parent's, so a small process stands between.
_MEASURE = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)
sys.exit(status)
"""


class Figure(NamedTuple):
    """A measured value, and the range that it should lie in."""

    name: str
    value: float
    least: float = -float("inf")
    most: float = float("inf")

    @property
    def met(self):
        return self.least <= self.value <= self.most

    def __str__(self):
        bounds = (("≥", self.least), ("≤", self.most))
        target = " ".join(f"{sign} {end:g}" for sign, end in bounds if abs(end) < float("inf"))
        return f"| {self.name} | {self.value:.4g} | {target}{'' if self.met else ' MISSED'} |"


class Finished(NamedTuple):
    seconds: float
    gigabytes: float
    folder: Path

    @property
    def result(self):
        return flowpop.Result.load(self.folder)


@dataclass
class Bench:
    device: torch.device
    scratch: Path
    cache: Path = field(init=False)

    def __post_init__(self):
        self.empty_cache()

    def empty_cache(self):
        self.cache = Path(tempfile.mkdtemp(dir=self.scratch))

    def configuration(self, name, **tables):
        """The 'o3' or 'gwtc3' analysis, with further `tables`."""
        if "FLOWPOP_DATA" in os.environ:
            source = Path(os.environ["FLOWPOP_DATA"]).resolve() / "reference" / f"{name}.toml"
        else:
            source = fetch(f"{name}-compact", self.scratch / name, overwrite=True)
        settings = read_toml(source)
        for table, key in (("events", "table"), ("events", "posteriors"), ("injections", "file")):
            settings[table][key] = str(source.parent / settings[table][key])
        path = Path(tempfile.mkdtemp(dir=self.scratch)) / "analysis.toml"
        path.write_text(tomli_w.dumps(settings | tables))
        return path

    def analysis(self, name="o3", **tables):
        return flowpop.Analysis.from_toml(self.configuration(name, **tables), self.device)

    def reference(self, name):
        """An independent posterior, if $FLOWPOP_DATA holds one."""
        path = Path(os.environ.get("FLOWPOP_DATA", self.scratch)) / "reference/posteriors.json"
        return json.loads(path.read_text())[name] if path.exists() else None

    def seconds(self, function, budget=2.0):
        """The median time of a call, once it is warm."""
        function()
        times = []
        while sum(times) < budget or len(times) < 3:
            start = time.perf_counter()
            function()
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    @torch.no_grad()
    def per_point(self, likelihood, hyper, count=None, budget=2.0):
        part = {name: values[:count] for name, values in hyper.items()}
        return self.seconds(lambda: likelihood.log_prob(part), budget) / len(part["rate"])

    def peer_seconds(self, peer=None, hyper=None):
        """One call of gwpopulation, timed afresh, since a machine's speed drifts."""
        peer, hyper = peer or self._peer, hyper or self.o3_posterior
        points = [{name: values[n].item() for name, values in hyper.items()} for n in range(10)]
        return self.seconds(lambda: [peer(point) for point in points]) / len(points)

    def spin_peer_seconds(self):
        """The same with Default spins on GWTC-3: the yardstick of every run with spins."""
        return self.peer_seconds(*self.spin_peer)

    def command(self, *arguments):
        """Run `flowpop` from the shell, into a new folder."""
        out = Path(tempfile.mkdtemp(dir=self.scratch))
        return self.shell([*arguments, "--out", out, "--device", self.device], out)

    def shell(self, arguments, folder):
        """Run `flowpop` with exactly these `arguments`, in `folder`."""
        call = [sys.executable, "-m", "flowpop", *arguments]
        start = time.perf_counter()
        ran = subprocess.run(
            [sys.executable, "-c", _MEASURE, *map(str, call)],
            env=os.environ | {"FLOWPOP_CACHE": str(self.cache)},
            cwd=folder,
            capture_output=True,
            text=True,
        )
        if ran.returncode not in (0, 3):
            raise RuntimeError(ran.stderr)
        return Finished(time.perf_counter() - start, float(ran.stdout), folder)

    @cached_property
    def o3_posterior(self):
        return posterior(self.analysis(inference={"selection": "grid"}))

    @cached_property
    def spin_peer(self):
        """gwpopulation with Default spins on GWTC-3, and some points to call it at."""
        analysis = self.analysis("gwtc3", model={"spin": "gwtc3_default"})
        return gwpopulation_likelihood(analysis), analysis.prior.sample(10)

    @cached_property
    def _peer(self):
        return gwpopulation_likelihood(self.analysis())


def posterior(analysis, particles=2048):
    """Draws of the fast likelihood's posterior."""
    problem = analysis.problem()
    with torch.no_grad():
        return problem.log_likelihood.hyper(SMC(particles=particles).sample(problem).points)


def judged_run(analysis):
    """The loop's last sums and its judged draws, with no result made of them."""
    settings = analysis.settings
    position, judged = loop.finish(loop.start(*analysis.beginning, settings, None), settings, None)
    return position.sums, judged


def certified(name, result):
    return Figure(f"{name}: certified", result.certificate.passed, least=1)
