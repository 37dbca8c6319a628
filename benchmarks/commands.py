"""Every command from the shell, on a small and on a large simulated run."""

import tempfile
from pathlib import Path

from common import Figure

SIZES = {
    "Small": "--years 0.5 --injections 50000 --samples 1000",
    "Large": "--years 4 --injections 500000 --samples 5000",
}

# In order, since later commands read what earlier ones wrote.
COMMANDS = {
    "simulate": "simulate {sizes} --seed 5 --out .",
    "inspect": "inspect posteriors.h5",
    "pastro": "pastro {triggers} --out flow.csv",
    "pastro --method kde": "pastro {triggers} --method kde --out kde.csv",
    "run": "run analysis.toml --out result",
    "validate": "validate analysis.toml",
    "influence": "influence analysis.toml result --out influence.csv",
    "compare": "compare result result --label a --label b --out compare.html",
    "export": "export result --format popsummary --out popsummary.h5",
    "ask rate": "ask rate result --where m1=20:50",
    "ask percentile": "ask percentile result m1 99",
    "train vt": "train vt analysis.toml --out vt.safetensors",
    "train pdet": "train pdet analysis.toml --out pdet.safetensors",
}
_TRIGGERS = "--foreground foreground.h5 --background background.h5 --candidates events.csv"


def commands(bench):
    for size, sizes in SIZES.items():
        bench.empty_cache()
        folder = Path(tempfile.mkdtemp(dir=bench.scratch))
        for name, line in COMMANDS.items():
            arguments = line.format(sizes=sizes, triggers=_TRIGGERS).split()
            yield Figure(f"{size}, {name}: s", bench.shell(arguments, folder).seconds)
