"""Put deliberate faults into a copy of the package, and check that a test notices each one.

    FLOWPOP_DATA=... python tests/mutate.py [WORD ...]

Each fault would give a wrong answer with no error message: most drop a Jacobian or a normalising
constant. With words, only the faults whose descriptions contain one of them are tried. The exit
status is 1 if a fault goes unnoticed. It needs `fork`, so it does not run on Windows.
"""

import multiprocessing
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# These are imported once, before the forks, since that takes longer than most of the tests do.
LIBRARIES = ("torch", "numba", "pandas", "h5py", "scipy.stats", "astropy.cosmology", "pytest")


class Fault(NamedTuple):
    """The text `old`, in a `file` under flowpop/, becomes `new`. Then `test` must fail."""

    description: str
    file: str
    old: str
    new: str
    test: str


def noticed_by(file, test, *faults):
    """Faults, each a (description, file, old, new), that one test in a `file` of tests/ notices."""
    return [Fault(*fault, f"tests/{file}::{test}") for fault in faults]


EQUATION, RICHER = "likelihood/test_equation.py", "likelihood/test_richer_models.py"
COSMOLOGY, BINNED = "likelihood/test_free_cosmology.py", "likelihood/test_binned.py"
DENSITIES, SPINS = "population/test_densities.py", "population/test_effective_spins.py"
NORMALISED, CONSTANTS = "population/test_normalisation.py", "population/test_constants.py"
CERTIFICATE, READERS = "analysis/test_certificate.py", "data/test_data_releases.py"
CHANNELS = "synthesis/test_channel_training.py"

FRAME, FUNCTIONS = "population/expansion/frame.py", "population/assembly/functions.py"
PAIRING, ISOTROPIC = "population/normalisation/pairing.py", "population/isotropic_spins.py"
SPIN_DENSITY = "data/conversions/effective_spins.py"
BINS, LATTICE = "population/binned.py", "population/arrays/lattice.py"
ARRAYS, REWEIGHTING = "population/arrays/array_priors.py", "validation/reweighting.py"
EFFECTIVE, TRENDS = "population/effective_spins.py", "population/assembly/trends.py"

# fmt: off
FAULTS = [
    *noticed_by(
        CHANNELS, "test_a_channel_is_normalised_in_the_masses_and_in_the_spin",
        ("Channels: the Jacobian of the mass ratio",
         "population/synthesis/box.py", "1 / room]", "0 * room + 1]"),
    ),
    *noticed_by(
        CHANNELS, "test_weights_count_and_rows_outside_the_support_do_not",
        ("Channels: the time dilation in a table's rows",
         "population/synthesis/rows.py", "(redshift) / (1 + redshift)", "(redshift)"),
    ),
    *noticed_by(
        CHANNELS, "test_delays_are_convolved_with_star_formation",
        ("Channels: the range of redshifts over which a delay is spread",
         "population/synthesis/rows.py", "births * support.redshift_max", "births"),
    ),
    *noticed_by(
        "samplers/test_guided_steps.py", "test_a_wrong_network_leaves_the_posterior_as_it_is[1.0]",
        ("Guided steps: the Jacobian of their coordinates",
         "samplers/hamiltonian.py", " - self.sinh.outward(z)[1].log().sum(1)", ""),
    ),
    *noticed_by(
        EQUATION, "test_the_exact_path_against_plain_numpy[1.0]",
        ("Likelihood: time dilation",
         "population/model.py", "(redshift) / (1 + redshift)", "(redshift)"),
        ("Likelihood: the reference's rate", "sums/exact.py", ' + hyper["rate"].log()', ""),
        ("Likelihood: the injections' threshold",
         "data/samples.py", "_yr > threshold_yr", "_yr > 0"),
        ("Likelihood: the events' threshold",
         "data/audit/consistency.py", "_yr > threshold_yr]", "_yr > 0]"),
        ("Likelihood: p_astro in the variance", "likelihood.py", "p_astro.square() * ", ""),
    ),
    *noticed_by(
        EQUATION, "test_equation_5",
        ("Likelihood: the 1 − p_astro term",
         "likelihood.py", "log1p(-each)", "log(0 * each)"),
    ),
    *noticed_by(
        EQUATION, "test_the_selection_term_counts_the_missed_injections",
        ("Likelihood: total_generated", "integrals/integrand.py",
         "_yr / injections.total_generated", "_yr / len(injections.samples)"),
    ),
    *noticed_by(
        "likelihood/test_evaluators.py", "test_the_evidence_is_the_integral_over_the_stated_prior",
        ("Posterior: the rate's Jacobian", "posterior.py", " + log_jacobian", ""),
    ),
    *noticed_by(
        COSMOLOGY, "test_the_likelihood_is_that_of_each_fixed_cosmology[plain]",
        ("Cosmology: the redshifted mass's Jacobian", FRAME, "log() - 3 *", "log() - 2 *"),
        ("Cosmology: the distance's Jacobian", FRAME, "/ (distance + slope)", "/ slope"),
        ("Cosmology: H0 in the volume element",
         FRAME, '(distance / cosmology["H0"]).square()', "distance.square()"),
        ("Cosmology: the source-frame masses", FRAME, "[axis] / (1 + growth)", "[axis]"),
        ("Cosmology: dark energy", FRAME, '3 * cosmology["w0"]', '0 * cosmology["w0"] - 3'),
        ("Cosmology: the Jacobian between two fixed ones",
         "data/conversions/frames.py",
         "stretch * new.distance_derivative", "new.distance_derivative"),
    ),
    *noticed_by(
        COSMOLOGY, "test_a_stated_redshift_max_ends_the_population_in_every_cosmology",
        ("Cosmology: the volume within a redshift", FRAME, '["H0"] ** 3', '["H0"] ** 2'),
        ("Cosmology: samples that leave the support", FRAME, " * (held == shift)", ""),
    ),
    *noticed_by(
        SPINS, "test_the_isotropic_density_at_its_peak",
        ("Spins: 1 + q in the isotropic χ_eff", SPIN_DENSITY, "* (1 + ratio) / max", "/ max"),
    ),
    *noticed_by(
        SPINS, "test_the_isotropic_density_against_direct_sampling[axes1-0.6]",
        ("Spins: the Jacobian in the isotropic χ_p", ISOTROPIC, "(second) / weight", "(second)"),
    ),
    *noticed_by(
        SPINS, "test_the_isotropic_density_against_direct_sampling[axes2-0.6]",
        ("Spins: the Jacobian in the joint isotropic density",
         SPIN_DENSITY, "second_p / weight / ", "second_p / "),
    ),
    *noticed_by(
        SPINS, "test_the_bivariate_normal_against_scipy",
        ("Spins: the bivariate normal's truncation", EFFECTIVE, "inside * torch.exp", "torch.exp"),
    ),
    *noticed_by(
        CONSTANTS, "test_a_skew_normal_that_reaches_its_bounds_is_normalised",
        ("Spins: the skew-normal's truncation", EFFECTIVE, "(1 - peak) / above", "9 / above"),
    ),
    *noticed_by(
        RICHER, "test_the_exact_path_against_plain_numpy[chi_eff]",
        ("Spins: dividing by the isotropic density",
         "population/model.py", "divide(isotropic, effective,", "divide(isotropic, 1,"),
    ),
    *noticed_by(
        NORMALISED, "test_a_joint_function_of_both_masses_and_their_ratio",
        ("Functions: the Jacobian from m2 to q", FUNCTIONS, "density * first if", "density if"),
        ("Functions: the Jacobian of ln m2",
         FUNCTIONS, "log_first.exp(), second) * second", "log_first.exp(), second)"),
    ),
    *noticed_by(
        NORMALISED, "test_the_unit_of_a_mass_function_does_not_matter[1.0]",
        ("Functions: the Jacobian of ln m1", FUNCTIONS, "(mass) * mass", "(mass)"),
    ),
    *noticed_by(
        NORMALISED, "test_a_step_in_the_spins_with_or_without_unused_arguments",
        ("Functions: the tilts that one leaves out", FUNCTIONS,
         "(SPINS if self.axes[0] in SPINS else self.axes)", "self.axes"),
    ),
    *noticed_by(
        NORMALISED, "test_a_condition_that_switches_the_density_is_followed_at_every_sample",
        ("Functions: one normalisation for every value of a condition",
         "population/assembly/part.py",
         "if not added and self", "if not (added and factor.axes) and self"),
        ("Functions: interpolating a normalisation across a step",
         "population/normalisation/normalisers.py",
         "_EXACT_ROUGHNESS = 2e-3", "_EXACT_ROUGHNESS = 2e3"),
    ),
    *noticed_by(
        RICHER, "test_the_exact_path_against_plain_numpy[two trends in chi_eff]",
        ("Trends: the pivot", TRENDS, "coordinate - self.pivot", "coordinate"),
        ("Trends: the exponential form", TRENDS, "torch.exp(change)", "(1 + change)"),
    ),
    *noticed_by(
        CONSTANTS, "test_a_trend_leaves_the_masses_normalised_at_each_redshift[1.8]",
        ("Trends: one normalisation for every redshift",
         "population/assembly/part.py",
         "if not added and self", "if not (added and factor.axes) and self"),
    ),
    *noticed_by(
        RICHER, "test_the_exact_path_against_plain_numpy[a mixture with a trend]",
        ("Shares: the main population's", "population/shapes.py", "(1 - sum(", "(1 - 0 * sum("),
        ("Shares: their trend",
         "population/assembly/shares.py", "places[trend.axis])", "0 * places[trend.axis])"),
    ),
    *noticed_by(
        RICHER, "test_the_default_shares_are_flat_on_the_simplex",
        ("Shares: their flat prior",
         "population/assembly/simplex.py", "len(names) - index", "len(names)"),
    ),
    *noticed_by(
        CONSTANTS, "test_the_prior_density_of_three_shares_is_dirichlets",
        ("Shares: their prior's normalisation", "population/priors.py", " + simplexes", ""),
    ),
    *noticed_by(
        DENSITIES, "test_mass_ratio_is_normalised_inside_the_taper_and_above_it",
        ("Pairing: the Jacobian from m2 to q", PAIRING, "return mass * (height", "return (height"),
    ),
    *noticed_by(
        CONSTANTS, "test_two_different_tapers_leave_the_masses_normalised",
        ("Pairing: two different tapers", PAIRING, " * reciprocal(second(m))", ""),
    ),
    *noticed_by(
        RICHER, "test_the_exact_path_against_plain_numpy[a pairing function]",
        ("Pairing: a function's Jacobian", FUNCTIONS, " * second / first", " * second"),
    ),
    *noticed_by(
        BINNED, "test_the_likelihood_with_marginal_events_is_the_plain_sum",
        ("Bins: the half cells at m2 = m1", LATTICE, " - np.eye(count) / 2", ""),
        ("Bins: dividing by a cell's volume", BINS, " / volumes.clamp(min=1e-30)", ""),
        ("Bins: the Jacobian from ln m2 to q",
         BINS, '"mass_2_source" if "mass_2_source" in self.lattice.axes else ', ""),
    ),
    *noticed_by(
        CONSTANTS, "test_cells_in_mass_and_mass_ratio_have_their_areas",
        ("Bins: the cells that the least mass cuts", LATTICE, " + np.expm1(-reach)", ""),
    ),
    *noticed_by(
        BINNED, "test_bins_with_a_redshift_axis_are_one_joint_rate",
        ("Bins: the normalisation of q^β", BINS, "(1 + at_start * torch", "(1 + 0 * torch"),
        ("Bins: the rate at z = 0", BINS, "volumes)[..., :1]", "volumes)[..., -1:]"),
    ),
    *noticed_by(
        CONSTANTS, "test_spins_that_are_not_binned_are_uniform",
        ("Bins: the spins that they leave out", BINS, "high - low for", "1 for"),
    ),
    *noticed_by(
        BINNED, "test_the_autoregressive_prior_penalises_the_differences_between_neighbours",
        ("CAR prior: the widths of its modes", ARRAYS, "**-0.5", "**-1.0"),
        ("CAR prior: the scale in its normalisation",
         ARRAYS, "math.pi) * scale)", "math.pi) * scale**0)"),
    ),
    *noticed_by(
        CONSTANTS, "test_the_autoregressive_prior_is_normalised",
        ("CAR prior: its determinant", ARRAYS, "self._widths.log().sum().item()", "0.0"),
    ),
    *noticed_by(
        CERTIFICATE, "test_a_small_error_is_reweighted_away",
        ("Certificate: its weights", REWEIGHTING, "change, -torch.inf", "-change, -torch.inf"),
    ),
    *noticed_by(
        CERTIFICATE, "test_a_limit_that_shapes_the_answer_is_applied_exactly_and_reported",
        ("Certificate: the exact variance limit", REWEIGHTING,
         "terms.limited_variance <= max_variance", "terms.variance >= 0"),
    ),
    *noticed_by(
        CERTIFICATE, "test_an_emptied_region_fails_though_the_weights_are_even[0.5]",
        ("Certificate: a region wrongly ruled out",
         "validation/missed_regions.py", "_NATS = 2.0", "_NATS = 200.0"),
    ),
    *noticed_by(
        READERS, "test_dividing_by_the_ias_prior_leaves_flat_coordinates",
        ("Readers: 1 + z in the samples' prior",
         "data/events/pe_samples.py", "*= mass * (1 + redshift)", "*= mass"),
    ),
    *noticed_by(
        READERS, "test_injection_layouts[write_o3-options0]",
        ("Readers: the injections' spin Jacobian",
         "data/injections/releases.py", '["a_2"]) ** 2', '["a_2"])'),
    ),
]
# fmt: on


def with_fault(fault):
    """The source of the fault's file, with the fault in it."""
    source = (ROOT / "flowpop" / fault.file).read_text()
    if source.count(fault.old) != 1:
        raise ValueError(f"{fault.file} does not hold {fault.old!r} exactly once: update FAULTS.")
    return source.replace(fault.old, fault.new)


class Outcomes:
    """A pytest plug-in that notes why tests failed, and which were skipped."""

    def __init__(self):
        self.failures, self.skipped = [], []

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.failures.append(report.longrepr.reprcrash.message.strip().splitlines()[0])
        elif report.skipped:
            self.skipped.append(report.nodeid)


def run_pytest(folder, tests):
    """Run tests on the package in `folder`. It imports flowpop, so call it in a new process."""
    import pytest

    os.chdir(folder)
    sys.path.insert(0, str(folder))
    outcomes = Outcomes()
    with (folder / "pytest.log").open("w") as sys.stdout:
        status = pytest.main(["--tb=line", *tests], plugins=[outcomes])
    if status and not outcomes.failures:
        raise RuntimeError((folder / "pytest.log").read_text())
    return outcomes


def outcomes_of(folder, *tests):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(run_pytest, folder, tests).result()


def count_missed(faults, copy):
    """Try each fault in the `copy` of the repository, and return how many went unnoticed."""
    sound = outcomes_of(copy, *dict.fromkeys(fault.test for fault in faults))
    if sound.failures:
        raise SystemExit(f"With nothing broken:\n{(copy / 'pytest.log').read_text()}")
    # Otherwise Python could take one fault's bytecode for that of the next in the same file.
    sys.dont_write_bytecode = True
    missed = 0
    for fault in faults:
        if fault.test in sound.skipped:
            print(f"skipped  {fault.description}, whose test needs FLOWPOP_DATA")
            continue
        broken = copy / "flowpop" / fault.file
        broken.write_text(with_fault(fault))
        failures = outcomes_of(copy, fault.test).failures
        shutil.copy2(ROOT / "flowpop" / fault.file, broken)
        missed += not failures
        verdict = f"noticed  {fault.description}" if failures else f"MISSED   {fault.description}"
        print(verdict, *(f"({reason[:70]})" for reason in failures[:1]), flush=True)
    return missed


def main(words):
    faults = [f for f in FAULTS if not words or any(word in f.description for word in words)]
    if not faults:
        raise SystemExit("No fault's description contains any of these words.")
    for library in LIBRARIES:
        import_module(library)
    with tempfile.TemporaryDirectory() as name:
        for part in ("flowpop", "tests", "benchmarks"):
            shutil.copytree(ROOT / part, Path(name, part))
        shutil.copy(ROOT / "pyproject.toml", name)
        return int(count_missed(faults, Path(name)) > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
