"""A small search for black holes with PyCBC's own programs, on simulated noise with glitches.

    PYTHON benchmarks/pycbc_search.py FOLDER [--size FRACTION]

PYTHON is that of an environment with PyCBC; flowpop is not needed there. Two independent stretches
of H1 and L1 data are searched, `fitted` and `held_out`. Each leaves two files in FOLDER:

    NAME-STATMAP.hdf      the candidates and the time slides, of data that hold `POPULATION`
    NAME-HDFINJFIND.hdf   the found and missed injections, of further data

`search.json` has what PyCBC's files do not say: the draws that were made, and the true population.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
from astropy.cosmology import FlatLambdaCDM
from pycbc import psd
from pycbc.detector import Detector
from pycbc.filter import sigma
from pycbc.inject import InjectionSet
from pycbc.io import FieldArray
from pycbc.waveform import get_fd_waveform

DETECTORS, NOISE_CURVE = ("H1", "L1"), "aLIGOMidLowSensitivityP1200087"
SAMPLE_RATE, LOW_HZ, PAD_S, JOB_S = 512, 25.0, 8, 16_000
YEAR_S = 31_557_600
SUPPORT = {"mass_min": 12.0, "mass_max": 80.0, "redshift_max": 1.2}
MAX_SPIN = 0.998
# p(m1) ∝ m1^−alpha, p(m2 | m1) ∝ m2^beta and R(z) = rate (1 + z)^lamb, with isotropic spins. The
# rate is about a thousand times the real one, since the data last hours and not a year.
POPULATION = {"rate": 25_000.0, "alpha": 2.6, "beta": 1.5, "lamb": 2.0}
INJECTED = {"alpha": 2.35, "beta": 1.0, "lamb": 1.0}
# As in LVK's campaigns, a source with a lower expected network SNR is counted but not simulated.
HOPELESS_SNR = 5.0
INJECTION_SPACING_S, GLITCH_SPACING_S = 4.0, 15.0
# For each stretch: its GPS start, and the seconds of data for the search and for the injections.
STRETCHES = {"fitted": (1.40e9, 12_000, 80_000), "held_out": (1.41e9, 12_000, 16_000)}

BANK = """
[variable_params]
mchirp =
q =
spin1z =
[static_params]
approximant = IMRPhenomD
f_lower = 25
[prior-mchirp]
name = uniform_log10
min-mchirp = 10
max-mchirp = 100
[prior-q]
name = uniform
min-q = 1
max-q = 3
[prior-spin1z]
name = uniform
min-spin1z = -0.5
max-spin1z = 0.5
[waveform_transforms-mass1+mass2]
name = mchirp_q_to_mass1_mass2
[waveform_transforms-spin2z]
name = custom
inputs = spin1z
spin2z = spin1z
"""

REDSHIFTS = np.linspace(0, SUPPORT["redshift_max"], 4001)
COSMOLOGY = FlatLambdaCDM(H0=67.9, Om0=0.3065)
DISTANCES = COSMOLOGY.luminosity_distance(REDSHIFTS).value
VOLUMES = 4e-9 * np.pi * COSMOLOGY.differential_comoving_volume(REDSHIFTS).value


def run(program, options):
    """Run one of PyCBC's programs."""
    subprocess.run([Path(sys.executable).with_name(program), *options.split()], check=True)


def noise_power(length, step_hz):
    return psd.from_string(NOISE_CURVE, length, step_hz, 15.0)


def power_law(slope, low, high, random, count):
    """Draws from a density ∝ x^slope between `low` and `high`, and that density."""
    first, last = low ** (slope + 1), high ** (slope + 1)
    values = (first + random.random(count) * (last - first)) ** (1 / (slope + 1))
    return values, (slope + 1) * values**slope / (last - first)


def redshift_shape(lamb):
    return VOLUMES * (1 + REDSHIFTS) ** (lamb - 1)


def draw(count, random, alpha, beta, lamb):
    """Sources in PyCBC's columns. `sampling_pdf` is their density, as LVK's injections state it."""
    low, high = SUPPORT["mass_min"], SUPPORT["mass_max"]
    first, first_density = power_law(-alpha, low, high, random, count)
    second, second_density = power_law(beta, low, first, random, count)
    shape = redshift_shape(lamb) / np.trapezoid(redshift_shape(lamb), REDSHIFTS)
    below = np.r_[0, np.cumsum((shape[1:] + shape[:-1]) / 2 * np.diff(REDSHIFTS))]
    redshift = np.interp(random.random(count), below, REDSHIFTS)
    sources = {
        "mass1": first * (1 + redshift),
        "mass2": second * (1 + redshift),
        "distance": np.interp(redshift, REDSHIFTS, DISTANCES),
        "sampling_pdf": first_density * second_density * np.interp(redshift, REDSHIFTS, shape),
        "inclination": np.arccos(random.uniform(-1, 1, count)),
        "dec": np.arcsin(random.uniform(-1, 1, count)),
        **{
            name: random.uniform(0, 2 * np.pi, count)
            for name in ("ra", "polarization", "coa_phase")
        },
    }
    for body in "12":
        size, direction = random.uniform(0, MAX_SPIN, count), random.normal(size=(3, count))
        components = size * direction / np.linalg.norm(direction, axis=0)
        sources |= {f"spin{body}{axis}": x for axis, x in zip("xyz", components, strict=True)}
        sources["sampling_pdf"] /= 4 * np.pi * MAX_SPIN * size**2
    return sources


def is_hopeful(sources, time):
    """Whether the network SNR at this GPS `time`, without spins, is above `HOPELESS_SNR`."""
    totals, power = np.geomspace(20, 400, 40), noise_power(1025, 0.25)
    band = {"approximant": "IMRPhenomD", "delta_f": 0.25, "f_lower": LOW_HZ, "f_final": 256}
    waves = (get_fd_waveform(mass1=m / 2, mass2=m / 2, **band)[0][:1025] for m in totals)
    at_one_mpc = [sigma(wave, power, LOW_HZ) for wave in waves]
    total, cosine = sources["mass1"] + sources["mass2"], np.cos(sources["inclination"])
    best = np.interp(total, totals, at_one_mpc) / sources["distance"]
    best *= 2 * np.sqrt(sources["mass1"] * sources["mass2"]) / total
    sky = sources["ra"], sources["dec"], sources["polarization"], time
    patterns = (Detector(name).antenna_pattern(*sky) for name in DETECTORS)
    response = sum((a * (1 + cosine**2) / 2) ** 2 + (b * cosine) ** 2 for a, b in patterns)
    return best * np.sqrt(response) > HOPELESS_SNR


def write_sources(path, sources, times, drawn_at):
    # Turning each source with the Earth keeps the response that it had at the time `drawn_at`.
    earth = Detector(DETECTORS[0], reference_time=drawn_at)
    turned = (sources["ra"] + earth.gmst_estimate(times) - earth.gmst_estimate(drawn_at)) % (
        2 * np.pi
    )
    fixed = {
        "approximant": "IMRPhenomPv2",
        "f_lower": LOW_HZ - 2,
        "f_ref": LOW_HZ,
        "taper": "start",
    }
    table = FieldArray.from_kwargs(**sources | {"ra": turned, "tc": times})
    InjectionSet.write(str(path), table, static_args=fixed, injtype="cbc")


def write_population(path, start, seconds, random):
    """The mergers of `POPULATION` during the search. Returns how many were simulated."""
    shape = {name: POPULATION[name] for name in INJECTED}
    volume = np.trapezoid(redshift_shape(shape["lamb"]), REDSHIFTS)
    sources = draw(random.poisson(POPULATION["rate"] * volume * seconds / YEAR_S), random, **shape)
    kept = is_hopeful(sources, start)
    times = np.sort(random.uniform(start, start + seconds, kept.sum()))
    write_sources(path, {name: x[kept] for name, x in sources.items()}, times, start)
    return len(times)


def write_injections(path, start, seconds, random):
    """Evenly spaced injections. Returns the number of draws, the hopeless ones included."""
    slots = np.arange(start + 2, start + seconds - 2, INJECTION_SPACING_S)
    sources = draw(100 * len(slots), random, **INJECTED)
    kept = np.flatnonzero(is_hopeful(sources, start))[: len(slots)]
    times = slots + random.uniform(-0.25, 0.25, len(slots))
    write_sources(path, {name: x[kept] for name, x in sources.items()}, times, start)
    return int(kept[-1]) + 1


def write_strain(path, detector, start, seconds, random):
    """Gaussian noise, with glitches that are short bursts whose SNR follows a power law."""
    white = random.normal(size=seconds * SAMPLE_RATE)
    time = np.arange(-SAMPLE_RATE, SAMPLE_RATE) / SAMPLE_RATE
    for first in random.integers(len(white) - len(time), size=round(seconds / GLITCH_SPACING_S)):
        hertz, cycles = np.exp(random.uniform(np.log([35, 0.4]), np.log([150, 3])))
        phase = 2 * np.pi * (hertz * time + random.random())
        burst = np.exp(-((hertz * time / cycles) ** 2)) * np.cos(phase)
        snr = 4 * (1 + random.pareto(2.5))
        white[first : first + len(time)] += snr * burst / np.linalg.norm(burst)
    power = noise_power(16 * SAMPLE_RATE // 2 + 1, 1 / 16)
    hertz = np.fft.rfftfreq(len(white), 1 / SAMPLE_RATE)
    colour = np.sqrt(np.interp(hertz, power.sample_frequencies, power) * SAMPLE_RATE / 2)
    with h5py.File(path, "w") as file:
        channel = file.create_group(f"{detector}:STRAIN")
        channel["0"] = np.fft.irfft(np.fft.rfft(white) * colour)
        channel["segments/start"], channel["segments/end"] = [start], [start + seconds]


def coincidences(folder, sources, start, seconds, random, slides=""):
    """Filter new data that hold `sources`, and write their coincident triggers to coinc.hdf."""
    bank, strain = folder / "bank.hdf", folder / "strain.hdf"
    for detector in DETECTORS:
        parts = []
        for first in range(start, start + seconds, JOB_S):
            last, margin = min(first + JOB_S, start + seconds), 16
            outer = first - margin - PAD_S, last - first + 2 * (margin + PAD_S)
            write_strain(strain, detector, outer[0], 2 ** int(np.ceil(np.log2(outer[1]))), random)
            parts.append(folder / f"{detector}-INSPIRAL-{first}.hdf")
            # PyCBC 2.11 cannot inject without a rejector. So wide a window rejects nothing.
            run(
                "pycbc_inspiral",
                f"""--hdf-store {strain} --channel-name {detector}:STRAIN --pad-data {PAD_S}
                --gps-start-time {first - margin} --gps-end-time {last + margin}
                --trig-start-time {first} --trig-end-time {last} --injection-file {sources}
                --sample-rate {SAMPLE_RATE} --strain-high-pass 15 --low-frequency-cutoff {LOW_HZ}
                --segment-length 128 --segment-start-pad 8 --segment-end-pad 4
                --psd-model {NOISE_CURVE} --psd-inverse-length 4
                --bank-file {bank} --approximant IMRPhenomD --snr-threshold 3.8 --chisq-bins 8
                --newsnr-threshold 3.8 --cluster-window 1 --cluster-function symmetric
                --injection-filter-rejector-trigger-window {JOB_S} --output {parts[-1]}""",
            )
        files = f"--trigger-files {' '.join(map(str, parts))} --bank-file {bank}"
        run("pycbc_coinc_mergetrigs", f"{files} --output-file {folder / detector}.hdf")
        for path in strain, *parts:
            path.unlink()
    run(
        "pycbc_coinc_findtrigs",
        f"""--trigger-files {folder}/H1.hdf {folder}/L1.hdf --template-bank {bank}
        --pivot-ifo H1 --fixed-ifo L1 --coinc-threshold 0.002 {slides}
        --ranking-statistic quadsum --sngl-ranking newsnr --output-file {folder}/coinc.hdf""",
    )


def search(folder, name, start, seconds, injected_seconds):
    """Search one stretch, and return what is known of it."""
    random, sources = np.random.default_rng(start), folder / "sources.hdf"
    statmap, shared = folder / f"{name}-STATMAP.hdf", "--ifos H1 L1 --cluster-window 1"
    simulated = write_population(sources, start, seconds, random)
    slides = "--timeslide-interval 10 --loudest-keep-values [6.2:10,5.8:5]"
    coincidences(folder, sources, start, seconds, random, slides)
    run("pycbc_coinc_statmap", f"--coinc-files {folder}/coinc.hdf {shared} --output-file {statmap}")

    later = start + 2 * seconds
    generated = write_injections(sources, later, injected_seconds, random)
    coincidences(folder, sources, later, injected_seconds, random)
    run(
        "pycbc_coinc_statmap_inj",
        f"""--zero-lag-coincs {folder}/coinc.hdf --full-data-background {statmap} {shared}
        --output-file {folder}/ranked.hdf""",
    )
    run(
        "pycbc_coinc_hdfinjfind",
        f"""--trigger-files {folder}/ranked.hdf --injection-files {sources} --injection-window 0.1
        --output-file {folder}/{name}-HDFINJFIND.hdf""",
    )
    for scratch in "sources", "coinc", "ranked", *DETECTORS:
        (folder / f"{scratch}.hdf").unlink()
    return {"total_generated": generated, "simulated_signals": simulated}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=float, default=1.0, help="the share of the data to search")
    options = parser.parse_args()
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "bank.hdf").exists():
        (folder / "bank.ini").write_text(BANK)
        run(
            "pycbc_brute_bank",
            f"""--input-config {folder}/bank.ini --output-file {folder}/placed.hdf --seed 1
            --minimal-match 0.92 --tolerance 0.02 --buffer-length 4 --sample-rate {SAMPLE_RATE}
            --low-frequency-cutoff {LOW_HZ} --psd-model {NOISE_CURVE} --tau0-threshold 0.5
            --tau0-cutoff-frequency {LOW_HZ} --tau0-start 0 --tau0-end 3 --tau0-crawl 3""",
        )
        run(
            "pycbc_coinc_bank2hdf",
            f"--bank-file {folder}/placed.hdf --output-file {folder}/bank.hdf",
        )
    facts = {"support": SUPPORT, "population": POPULATION, "injected": INJECTED}
    for name, (start, *lengths) in STRETCHES.items():
        facts[name] = search(folder, name, int(start), *(round(options.size * x) for x in lengths))
    (folder / "search.json").write_text(json.dumps(facts, indent=2))


if __name__ == "__main__":
    main()
