"""The match between template waveforms, which measures how alike they look to a detector.

It is approximated well enough to choose neighbours, and fast enough to compare every candidate with
every trigger. Only the dominant (2,2) harmonic is used.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.integrate import cumulative_trapezoid

from flowpop.cosmology import Array
from flowpop.errors import InputError
from flowpop.progress import Progress

# The frequencies over which waveforms are compared, and the number of bins that they are split
# into.
_BAND_HZ = (15.0, 1024.0)
_FREQUENCIES = 96
# The step in frequency with which the slope of the phase is measured.
_NUDGE_HZ = 1e-4
# How many pairs of templates are compared at once, which bounds the memory.
_PAIRS = 1_000_000


class Waveforms:
    """IMRPhenomD waveforms on a coarse frequency grid, whitened by a detector's noise.

    Args:
        noise_curve: A text or .npy file of frequencies in Hz and the noise's amplitude or power
            spectral density.
        columns: The names of the template columns. They must include detector-frame `chirp_mass`
            and `mass_ratio`, or `mass_1` and `mass_2`.
    """

    def __init__(self, noise_curve: Path, columns: Sequence[str]) -> None:
        try:
            import lalsimulation  # noqa: F401
        except ImportError:
            raise InputError(
                "The waveform match needs lalsuite: pip install 'flowpop[waveforms]'."
            ) from None
        self.columns = tuple(columns)
        if not (
            {"chirp_mass", "mass_ratio"} <= set(columns) or {"mass_1", "mass_2"} <= set(columns)
        ):
            raise InputError(
                "The waveform match needs the template columns chirp_mass and mass_ratio, or "
                f"mass_1 and mass_2, but the triggers have {', '.join(columns)}."
            )
        frequency, asd = _read_noise_curve(noise_curve)
        low, high = max(frequency[0], _BAND_HZ[0]), min(frequency[-1], _BAND_HZ[1])
        edges = np.geomspace(low, high, _FREQUENCIES + 1)
        self.frequency = np.sqrt(edges[1:] * edges[:-1])
        # ∫ df / S over each bin, so that a narrow line costs only its own width.
        inverse = (asd.min() / asd) ** 2
        integral = cumulative_trapezoid(inverse, frequency, initial=0)
        self.whitening = np.sqrt(np.diff(np.interp(edges, frequency, integral)))

    def distances(self, templates: Array, others: Array, progress: Progress) -> Iterator[Array]:
        """For each of `templates` in turn, yield −ln(match) with all the `others`, as (others,).

        The match is the overlap of the amplitudes times exp(−σ²/2), where σ² is the variance of the
        phase difference that is left after the best shift in time and phase. That is exact to
        second order in the difference, and every sum in it is a matrix product.

        Args:
            templates: Templates, as (rows, columns).
            others: Templates, as (others, columns).
            progress: A function that is told how many waveforms have been computed.
        """
        ours = self._tabulate(templates, progress)
        distinct, rows = np.unique(others, axis=0, return_inverse=True)
        amplitude, phase = self._tabulate(distinct, progress)
        first, second = amplitude * phase, amplitude * phase**2
        f, step = self.frequency / 100, max(1, _PAIRS // len(distinct))
        for start in range(0, len(templates), step):
            a, p = (values[start : start + step] for values in ours)
            overlap = np.maximum(a @ amplitude.T, 1e-100)
            mean_f, mean_ff = (a * f) @ amplitude.T / overlap, (a * f**2) @ amplitude.T / overlap
            mean_d, mean_df = ((b @ first.T - (b * p) @ amplitude.T) / overlap for b in (a, a * f))
            mean_dd = (a @ second.T - 2 * (a * p) @ first.T + (a * p**2) @ amplitude.T) / overlap
            removed = (mean_df - mean_d * mean_f) ** 2 / np.maximum(mean_ff - mean_f**2, 1e-12)
            yield from ((mean_dd - mean_d**2 - removed) / 2 - np.log(overlap))[:, rows.ravel()]

    def _tabulate(self, templates: Array, progress: Progress) -> tuple[Array, Array]:
        """Unit-norm amplitudes and unwrapped phases, as (templates, frequencies)."""
        import lal
        import lalsimulation

        grid = lal.CreateREAL8Vector(2 * _FREQUENCIES)
        grid.data = np.add.outer(self.frequency, [0, _NUDGE_HZ]).ravel()
        amplitude, phase = np.zeros((2, len(templates), _FREQUENCIES))
        steps = np.diff(self.frequency)
        for row, (mass_1, mass_2, spin_1, spin_2) in enumerate(self._sources(templates)):
            strain = lalsimulation.SimIMRPhenomDFrequencySequence(
                grid, 0, 0, mass_1 * lal.MSUN_SI, mass_2 * lal.MSUN_SI, spin_1, spin_2,
                lal.PC_SI, None, lalsimulation.NoNRT_V,
            ).data.data  # fmt: skip
            amplitude[row], phase[row] = np.abs(strain[::2]), np.angle(strain[::2])
            # The grid is too coarse to follow the phase, but its slope counts the turns between.
            slope = np.angle(strain[1::2] * strain[::2].conj()) / _NUDGE_HZ
            turns = ((slope[1:] + slope[:-1]) / 2 * steps - np.diff(phase[row])) / (2 * np.pi)
            phase[row, 1:] += 2 * np.pi * turns.round().cumsum()
            if row % 1000 == 0:
                progress("Waveforms", row / len(templates))
        progress("Waveforms", 1.0)
        amplitude *= self.whitening
        return amplitude / (np.linalg.norm(amplitude, axis=1, keepdims=True) + 1e-100), phase

    def _sources(self, templates: Array) -> Array:
        """Detector-frame masses and aligned spins."""
        named = dict(zip(self.columns, templates.T, strict=True))
        if "mass_1" in named and "mass_2" in named:
            masses = np.array([named["mass_1"], named["mass_2"]])
        else:
            q = np.where(named["mass_ratio"] > 0, named["mass_ratio"], np.nan)
            masses = named["chirp_mass"] * (1 + q) ** 0.2 / q**0.6 * np.array([q**0, q])
        chi_eff = named.get("chi_eff", np.zeros(len(templates)))
        spins = np.array([named.get(name, chi_eff) for name in ("spin1z", "spin2z")])
        # IMRPhenomD ends at about 4e4 Hz M☉ / total mass, so a heavier one has nothing in band.
        heaviest = 3e4 / self.frequency[0]
        good = (masses.min(0) >= 0.5) & (masses.sum(0) <= heaviest) & (np.abs(spins).max(0) <= 1)
        if not good.all():
            values = ", ".join(
                f"{name} {column[np.argmin(good)]:g}" for name, column in named.items()
            )
            raise InputError(
                f"The template with {values} has no waveform: masses must be at least 0.5 and sum "
                f"to at most {heaviest:.0f} solar masses, and spins lie in [-1, 1]."
            )
        return np.concatenate([masses, spins]).T


def _read_noise_curve(path: Path) -> tuple[Array, Array]:
    try:
        curve = np.load(path) if path.suffix == ".npy" else np.loadtxt(path)
        frequency, noise = np.asarray(curve if len(curve) == 2 else curve.T, dtype=float)
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise InputError(
            f"{path} cannot be read as two columns, frequency and noise amplitude: {error}"
        ) from None
    usable = (noise > 0) & np.isfinite(noise) & np.isfinite(frequency)
    frequency, noise = frequency[usable], noise[usable]
    in_band = (frequency > _BAND_HZ[0]) & (frequency < _BAND_HZ[1])
    if np.count_nonzero(in_band) < 2 or (np.diff(frequency) <= 0).any():
        raise InputError(f"{path} needs rising frequencies in Hz, between {_BAND_HZ} at least.")
    # No detector's amplitude spectrum is this small, so it is the power spectrum.
    return frequency, np.sqrt(noise) if noise.min() < 1e-35 else noise
