"""Stop each command at each of its stages, repeat it, and compare with an uninterrupted run.

    python benchmarks/interruptions.py [COMMAND ...] [--signal NAME] [--jobs N]

The stages are read from the command's own progress lines. For each of SIGTERM, SIGINT and SIGKILL,
one job is stopped during start-up, repeated and stopped in its first stage, repeated and stopped in
its second, and so on; then it is left to finish. The script exits with 1 if anything is wrong.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import h5py
import tomli_w
from safetensors.numpy import load_file

FLOWPOP = [sys.executable, "-m", "flowpop"]
STATUSES = {signal.SIGTERM: 143, signal.SIGINT: 130, signal.SIGKILL: -signal.SIGKILL}
# A finished command exits with 3 if its small inputs deny it the certificate.
FINISHED = (0, 3)
_STAGE_LINE = re.compile(r"(.+?) \.\.\.( |$)")

_TRIGGERS = "--foreground foreground.h5 --background background.h5 --candidates events.csv"
# Each is run in the folder of the inputs.
COMMANDS = {
    "run": "run neural.toml --out {out}",
    "train-vt": "train vt plain.toml --out {out}/vt.safetensors",
    "train-pdet": "train pdet plain.toml --out {out}/pdet.safetensors",
    "pastro": f"pastro {_TRIGGERS} --quick --out {{out}}/p.csv --save-model {{out}}/m.safetensors",
    "sweep": "sweep plain.toml --thresholds 1,2 --out {out}",
    "simulate": "simulate --years 0.3 --injections 20000 --samples 400 --out {out}",
    "demo": "demo --quick --out {out}",
}
DEFAULT = ("run", "train-vt", "train-pdet", "pastro", "sweep")


class Moment(NamedTuple):
    """`delay` seconds after a stage starts for the `count`th time. No stage means start-up."""

    stage: str = ""
    count: int = 1
    delay: float = 0.0


class Attempt(NamedTuple):
    """One start of a command: its exit status, and each printed line with its time in seconds."""

    status: int
    lines: list[tuple[float, str]]
    signalled: bool

    @property
    def text(self):
        return "\n".join(line for _, line in self.lines)


def attempt(arguments, cache, folder=None, stop_at=None, number=signal.SIGTERM):
    """Run flowpop in `folder`, and send it the signal `number` at the moment `stop_at`, if any."""
    environment = os.environ | {"FLOWPOP_CACHE": str(cache), "OMP_NUM_THREADS": "1"}
    start, lines, count, signalled = time.monotonic(), [], 0, False
    with subprocess.Popen(
        [*FLOWPOP, *map(str, arguments)],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:

        def stop():
            time.sleep(stop_at.delay)
            alive = process.poll() is None
            process.send_signal(number)
            return alive

        if stop_at and not stop_at.stage:
            signalled = stop()
        for line in process.stdout:
            lines.append((time.monotonic() - start, line.rstrip()))
            if stop_at and (match := _STAGE_LINE.match(line)) and match[1] == stop_at.stage:
                count += 1
                signalled |= count == stop_at.count and stop()
    return Attempt(process.returncode, lines, signalled)


def moments(whole):
    """A moment in start-up and in each stage of an uninterrupted attempt, some way into it."""
    found, counts = [Moment(delay=whole.lines[0][0] / 2)], {}
    for (start, line), (end, _) in zip(whole.lines, whole.lines[1:], strict=False):
        if match := _STAGE_LINE.match(line):
            counts[match[1]] = counts.get(match[1], 0) + 1
            found.append(Moment(match[1], counts[match[1]], (end - start) / 2))
    # A repeat may be quicker, and must not finish before its signal comes.
    return [*found[:-1], found[-1]._replace(delay=found[-1].delay / 3)]


def contents(folder):
    """What must repeat of every file in `folder`. Pages and provenance hold times and paths."""
    found = {}
    for path in sorted(folder.rglob("*")):
        if path.suffix == ".safetensors":
            value = {name: array.tobytes() for name, array in load_file(path).items()}
        elif path.suffix == ".h5":
            value = _arrays(path)
        else:
            value = path.is_file() and path.suffix != ".html" and path.read_bytes()
        found[path.relative_to(folder).as_posix()] = value
    return found


def _arrays(path):
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return {
            name: file[name][()].tobytes()
            for name in names
            if isinstance(file[name], h5py.Dataset) and file[name].dtype.kind != "O"
        }


def write_inputs(folder):
    simulated = attempt(COMMANDS["simulate"].format(out=folder).split(), folder)
    assert simulated.status == 0, simulated.text
    tables = tomllib.loads((folder / "analysis.toml").read_text())
    tables["priors"] = {"mmin": 5, "delta_m": 4.5, "mmax": 87, "lam": 0.035, "mpp": 34, "sigpp": 4}
    tables["triggers"]["flow"] = {"members": 4, "steps": 200, "batch": 256, "width": 16}
    tables["inference"] = {
        "selection": "neural_vt",
        "smc": {"particles": 400},
        "vt": {"points": 3000, "steps": 800, "width": 32, "depth": 3},
        "pdet": {"steps": 600},
    }
    (folder / "neural.toml").write_text(tomli_w.dumps(tables))
    del tables["triggers"], tables["inference"]["selection"]
    tables["events"]["ifar_threshold_yr"] = 1.0
    (folder / "plain.toml").write_text(tomli_w.dumps(tables))


class Job:
    """A command, with an output folder and a cache of its own."""

    def __init__(self, command, inputs):
        home = Path(tempfile.mkdtemp(dir=inputs.parent))
        self.out, self.cache, self.inputs = home / "out", home / "cache", inputs
        self.arguments = [word.format(out=self.out) for word in COMMANDS[command].split()]

    def attempt(self, stop_at=None, number=signal.SIGTERM):
        return attempt(self.arguments, self.cache, self.inputs, stop_at, number)


def interrupt_everywhere(job, number, whole, expected):
    """The number of stops, the number of repeats that said they resumed, and the faults found."""
    faults, attempts = [], []
    for moment in moments(whole):
        attempts.append(stopped := job.attempt(moment, number))
        place = moment.stage or "start-up"
        if not stopped.signalled:
            return len(attempts) - 1, 0, [f"it ended before the signal in '{place}'"]
        if stopped.status != STATUSES[number]:
            faults.append(f"status {stopped.status} in '{place}'")
        if "Traceback" in stopped.text:
            faults.append(f"a traceback in '{place}'")
    attempts.append(last := job.attempt())
    if last.status != whole.status:
        faults.append(f"the last repeat gave status {last.status}: {last.lines[-1][1]}")
    else:
        found = contents(job.out)
        names = sorted(found.keys() | expected.keys())
        faults += [f"{name} differs" for name in names if found.get(name) != expected.get(name)]
    return len(attempts) - 1, sum("Resuming" in one.text for one in attempts), faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commands", nargs="*", metavar="COMMAND", help=", ".join(COMMANDS))
    parser.add_argument("--signal", action="append", choices=[number.name for number in STATUSES])
    parser.add_argument("--jobs", type=int, default=2, help="how many commands run at once")
    options = parser.parse_args()
    for name in set(options.commands) - set(COMMANDS):
        parser.error(f"there is no command {name}")
    numbers = [signal.Signals[name] for name in options.signal] if options.signal else STATUSES

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        write_inputs(inputs := Path(scratch) / "inputs")
        jobs = {command: Job(command, inputs) for command in options.commands or DEFAULT}
        outcomes = {}
        wholes = list(pool.map(Job.attempt, jobs.values()))
        for (command, job), whole in zip(jobs.items(), wholes, strict=True):
            assert whole.status in FINISHED, whole.text
            print(f"{command}: {'; '.join(one.stage or 'start-up' for one in moments(whole))}")
            for number in numbers:
                task = Job(command, inputs), number, whole, contents(job.out)
                outcomes[command, number.name] = pool.submit(interrupt_everywhere, *task)
        print("\n| Command | Signal | Stops | Repeats that resumed | Faults |\n" + "|---" * 5 + "|")
        for (command, name), outcome in outcomes.items():
            stops, resumed, faults = outcome.result()
            verdict = "; ".join(faults) or "none"
            print(f"| {command} | {name} | {stops} | {resumed} | {verdict} |", flush=True)
    return int(any(outcome.result()[2] for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
