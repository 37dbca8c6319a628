"""The kernel density estimate of arXiv:2508.15350, Appendix A, as a baseline for the flows."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.special import expit, logsumexp

from flowpop.cosmology import Array
from flowpop.errors import InputError
from flowpop.pastro.campaign import MIN_TRIGGERS, Campaign, Rows
from flowpop.pastro.estimator import Estimator
from flowpop.pastro.match import Waveforms
from flowpop.progress import Progress, silent


class KdeModel(Estimator):
    """Kernels in ln ρ̃², reflected at the threshold, on the triggers with similar templates.

    The neighbourhood is the tightest with 100 triggers of each class: by waveform match if there
    is a `noise_curve`, and otherwise by distance in standardised template coordinates.
    """

    def __init__(
        self, campaign: Campaign, noise_curve: Path | None = None, progress: Progress = silent
    ) -> None:
        self.domain, self.reference, self.progress = campaign.domain, campaign.reference, progress
        if self.domain.threshold <= 0:
            raise InputError(
                f"The KDE needs a positive statistic, but the triggers start at "
                f"{self.domain.threshold:g}. Use the flow."
            )
        self.classes = campaign.foreground, campaign.background
        self.templates = np.concatenate([rows.templates for rows in self.classes])
        self.waveforms = Waveforms(noise_curve, self.domain.columns) if noise_curve else None
        self.densities = campaign.histograms()
        grid = self.densities["statistic"] = self.densities["edges"]
        for name, rows in zip(("foreground", "background"), self.classes, strict=True):
            log_fit = [self._kernels(rows, slice(None), statistic)[0] for statistic in grid]
            self.densities[f"{name}_fit"] = np.exp(log_fit) / grid

    def _p_astro(self, templates: Array, excess: Array) -> tuple[Array, Array]:
        log_odds, variance = np.zeros((2, len(excess)))
        for row, distances in enumerate(self._distances(templates)):
            parts = np.split(distances, [len(self.classes[0])])
            radius = max(np.partition(part, MIN_TRIGGERS - 1)[MIN_TRIGGERS - 1] for part in parts)
            signal, noise = (
                self._kernels(rows, part <= radius, self.domain.threshold + excess[row])
                for rows, part in zip(self.classes, parts, strict=True)
            )
            log_odds[row], variance[row] = signal[0] - noise[0], signal[1] + noise[1]
            self.progress("Kernel densities", (row + 1) / len(excess))
        # Past the loudest background, only the tails of two sets of kernels are left to compare.
        beyond = self.domain.threshold + excess > self.classes[1].statistic[-1]
        p_astro = np.where(beyond, 1.0, expit(log_odds))
        return p_astro, p_astro * (1 - p_astro) * np.sqrt(variance)

    def _distances(self, templates: Array) -> Iterator[Array]:
        """For each template, a measure that rises with its distance from each trigger's."""
        if self.waveforms:
            yield from self.waveforms.distances(templates, self.templates, self.progress)
            return
        features = self.domain.space.features(self.templates).T.copy()
        for point in self.domain.space.features(templates):
            yield ((features - point[:, None]) ** 2).sum(0)

    def _kernels(self, rows: Rows, near: np.ndarray | slice, at: float) -> tuple[float, float]:
        """ln of the rate per unit ln ρ̃², with Scott's bandwidth, and its Poisson variance."""
        threshold, weight = self.domain.threshold, rows.weight[near]
        points, where = np.log(rows.statistic[near] / threshold), np.log(at / threshold)
        mean = np.average(points, weights=weight)
        spread = np.sqrt(np.average((points - mean) ** 2, weights=weight))
        width = max(spread, 1e-6) * (weight.sum() ** 2 / (weight**2).sum()) ** -0.2
        direct, mirrored = (-0.5 * ((where + side * points) / width) ** 2 for side in (-1, 1))
        terms = np.logaddexp(direct, mirrored) + np.log(weight / (width * np.sqrt(2 * np.pi)))
        total = logsumexp(terms)
        return total, np.exp(2 * (terms - total)).sum()
