"""Build the wheel, install it outside the checkout, and use it there as a newcomer would."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

USE = """
from pathlib import Path

import flowpop

assert Path(flowpop.__file__).is_relative_to(Path.cwd()), flowpop.__file__
assert flowpop.Result.load("demo").certificate.passed
assert flowpop.VTEmulator.load("o3_power_law_peak_vt").box["alpha"] == (-4, 12)
assert flowpop.PDetEmulator.load("o3_pdet").support.mass_max == 100
assert (Path(flowpop.__file__).parent / "checkpoints/o3_pdet.md").exists()
"""

with tempfile.TemporaryDirectory() as name:
    folder = Path(name).resolve()
    environment = os.environ | {"PYTHONPATH": str(folder / "site"), "FLOWPOP_CACHE": name}

    def python(*arguments):
        subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, check=True)

    # By way of the source distribution, so that both hold every file.
    python("-m", "build", "--quiet", "--outdir", "dist", ROOT)
    (wheel,) = folder.glob("dist/*.whl")
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", "site", wheel)
    python("site/bin/flowpop", "demo", "--quick", "--out", "demo")
    python("-c", USE)
