"""Break a copy of the package where a wrong answer would be silent. A test must notice each time.

FLOWPOP_DATA=... python tests/mutate.py
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EQUATION, CERTIFICATE = "likelihood/test_equation.py", "analysis/test_certificate.py"
RICHER, NORMALISED = "likelihood/test_richer_models.py", "population/test_normalisation.py"
READERS = "data/test_data_releases.py -k layouts"

# The fault, its file, the text replaced and its replacement, and the tests that should notice.
FAULTS = [
    (
        "The Jacobian from m2 to q",
        "population/pairing.py",
        "return mass * (height",
        "return (height",
        EQUATION,
    ),
    ("Time dilation", "population/model.py", "(redshift) / (1 + redshift)", "(redshift)", EQUATION),
    (
        "The 1 − p_astro term",
        "likelihood.py",
        "log1p(-self.p_astro)",
        "log(0 * self.p_astro)",
        EQUATION,
    ),
    ("The reference's rate", "analysis/exact.py", ' + hyper["rate"].log()', "", EQUATION),
    (
        "total_generated",
        "integrals/integrand.py",
        "_yr / injections.total_generated",
        "_yr / len(injections.samples)",
        EQUATION,
    ),
    ("The injections' threshold", "data/samples.py", "_yr > threshold_yr", "_yr > 0", EQUATION),
    ("The events' threshold", "analysis/audit.py", "_yr > threshold_yr]", "_yr > 0]", EQUATION),
    ("p_astro in the variance", "likelihood.py", "p_astro.square() * ", "", EQUATION),
    ("The rate's Jacobian", "posterior.py", " + log_jacobian", "", "likelihood -k evidence"),
    (
        "The certificate's weights",
        "validation/reweighting.py",
        "kept, error + fast",
        "kept, -error + fast",
        CERTIFICATE,
    ),
    (
        "The exact variance limit",
        "validation/reweighting.py",
        "kept = terms.variance <= exact.max_variance",
        "kept = terms.variance >= 0",
        CERTIFICATE,
    ),
    ("Emptied regions", "validation/reweighting.py", "_NATS = 2.0", "_NATS = 200.0", CERTIFICATE),
    (
        "The isotropic χ_eff's (1 + q)",
        "population/isotropic_spins.py",
        "* (1 + ratio) / MAX",
        "/ MAX",
        RICHER,
    ),
    ("A trend's pivot", "population/trends.py", "coordinate - self.pivot", "coordinate", RICHER),
    ("The main population's share", "population/shapes.py", "(1 - sum(", "(1 - 0 * sum(", RICHER),
    (
        "A function's Jacobian from m2 to q",
        "population/functions.py",
        "density * first if",
        "density if",
        NORMALISED,
    ),
    (
        "The tilts that a function leaves out",
        "population/functions.py",
        " * 2 ** len(left_out)",
        "",
        NORMALISED,
    ),
    ("The samples' (1 + z)", "data/pe_samples.py", "*= mass * (1 + redshift)", "*= mass", READERS),
    (
        "The injections' spin Jacobian",
        "data/releases.py",
        '["a_2"]) ** 2',
        '["a_2"])',
        READERS,
    ),
]


def is_noticed(file, old, new, tests):
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        for part in ("flowpop", "tests", "benchmarks"):
            shutil.copytree(ROOT / part, copy / part)
        shutil.copy(ROOT / "pyproject.toml", copy)
        source = (copy / "flowpop" / file).read_text()
        if source.count(old) != 1:
            raise SystemExit(f"{file} no longer holds {old!r} exactly once.")
        (copy / "flowpop" / file).write_text(source.replace(old, new))
        pytest = [sys.executable, "-m", "pytest", "-x", *f"tests/{tests}".split()]
        environment = os.environ | {"PYTHONPATH": name}
        ran = subprocess.run(pytest, cwd=copy, env=environment, capture_output=True)
    return ran.returncode == 1


def main():
    for file, old, tests in {
        tests: (file, old, tests) for _, file, old, _, tests in FAULTS
    }.values():
        if is_noticed(file, old, old, tests):
            raise SystemExit(f"tests/{tests} fails with nothing broken.")
    missed = 0
    for fault, *change in FAULTS:
        noticed = is_noticed(*change)
        missed += not noticed
        print(f"{'noticed' if noticed else 'MISSED ':8} {fault}", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
