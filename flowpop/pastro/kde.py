"""The kernel density estimate of arXiv:2508.15350, Appendix A, as a baseline for the flows."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit, ndtr

from flowpop.cosmology import Array
from flowpop.pastro.campaign import MIN_TRIGGERS, Campaign
from flowpop.pastro.estimator import Estimator
from flowpop.pastro.match import Waveforms
from flowpop.pastro.reach import BackgroundReach
from flowpop.progress import Progress, silent
from flowpop.weights import kish_size

# A value this many interquartile ranges above the upper quartile is an outlier.
_FAR = 8


class KdeModel(Estimator):
    """p_astro from kernel density estimates (KDEs) of the triggers near each candidate.

    For each candidate it takes the smallest neighbourhood of templates that has 100 triggers of
    each class. It estimates both classes' densities there with normal kernels in ln(1 + excess),
    reflected at the quietest trigger. It is less accurate than `FlowModel`, and its errors are too
    small, so use it as a cross-check.

    Args:
        campaign: The triggers.
        noise_curve: A file of frequencies in Hz and noise amplitudes. With it, neighbours are the
            templates of highest waveform match. Without it, they are the nearest in standardised
            coordinates.
        progress: A function that is told how far `predict` is.

    Examples:
        >>> import pandas as pd
        >>> from flowpop.data.triggers import Triggers
        >>> rng = np.random.default_rng(0)
        >>> def triggers(statistic):
        ...     columns = {"chi_eff": rng.uniform(-1, 1, 1000), "statistic": statistic}
        ...     return Triggers.from_columns(columns, weight=0.01)
        >>> signals = triggers(60 * (1 + rng.pareto(1.5, 1000)))
        >>> noise = triggers(60 + rng.exponential(2, 1000))
        >>> model = KdeModel(Campaign.of(signals, noise))
        >>> candidates = pd.DataFrame({"chi_eff": [0.1, 0.1], "statistic": [61, 90]})
        >>> (model.predict(candidates)["p_astro"] > 0.5).tolist()
        [False, True]
    """

    def __init__(
        self, campaign: Campaign, noise_curve: Path | None = None, progress: Progress = silent
    ) -> None:
        self.coverage, self.ranking = campaign.coverage, campaign.ranking
        self.reference, self._progress = campaign.reference, progress
        self.reach = BackgroundReach.of(*campaign.classes, self.coverage.space)
        self._waveforms = Waveforms(noise_curve, self.coverage.columns) if noise_curve else None
        self._templates = np.concatenate([rows.templates for rows in campaign.classes])
        self._weight = np.concatenate([rows.weight for rows in campaign.classes])
        statistic = np.concatenate([rows.statistic for rows in campaign.classes])
        self._points = self._scaled(statistic)
        self._is_signal = np.arange(len(statistic)) < len(campaign.foreground)
        # Rows below the point where the odds start to rise do not count towards a neighbourhood.
        self._ranked = self.ranking.emphasis[self.ranking.place(statistic)] == 1
        self._loudest = campaign.background.statistic[-1]
        self.densities = campaign.histograms()
        self.densities |= self._fitted_histograms()

    def _scaled(self, statistic: Array) -> Array:
        """ln(1 + excess), which is close to ln(ρ̃² / threshold)."""
        return np.log1p(self.ranking.excess(statistic))

    def _p_astro(self, templates: Array, statistic: Array) -> tuple[Array, Array]:
        log_odds, variance = np.zeros((2, len(statistic)))
        scaled = self._scaled(statistic)
        for row, (near, at) in enumerate(zip(self._neighbours(templates), scaled, strict=True)):
            cut = self._points[near[self._ranked[near]]].min(initial=at)
            near = near[self._points[near] >= cut]
            signal, noise = (
                _kernels(self._points[rows] - cut, self._weight[rows], at - cut)
                for rows in (near[self._is_signal[near]], near[~self._is_signal[near]])
            )
            log_odds[row], variance[row] = signal[0] - noise[0], signal[1] + noise[1]
            self._progress("Kernel densities", (row + 1) / len(statistic))
        # Past the loudest background the ratio would depend only on the kernels' tails, so use 1.
        p_astro = np.where(statistic > self._loudest, 1.0, expit(log_odds))
        return p_astro, p_astro * (1 - p_astro) * np.sqrt(variance)

    def _neighbours(self, templates: Array) -> Iterator[np.ndarray]:
        """For each template, the rows of its neighbourhood."""
        counted = [np.flatnonzero(self._ranked & (self._is_signal == c)) for c in (True, False)]
        last = min(MIN_TRIGGERS, *map(len, counted))
        if self._waveforms:
            for distances in self._waveforms.distances(templates, self._templates, self._progress):
                radius = max(np.partition(distances[rows], last - 1)[last - 1] for rows in counted)
                yield np.flatnonzero(distances <= radius)
            return
        features, points = map(self.coverage.space.features, (self._templates, templates))
        radii = np.max([KDTree(features[rows]).query(points, [last])[0] for rows in counted], 0)
        tree = KDTree(features)
        for point, (radius,) in zip(points, radii, strict=True):
            # The margin keeps in the ball every row that lies on its surface.
            yield np.array(tree.query_ball_point(point, radius + 1e-9))

    def _fitted_histograms(self) -> dict[str, Array]:
        """The mean of each class's kernel density in each bin, over all templates."""
        edges, fits = self.densities["edges"], {}
        for name, rows in ("foreground", self._is_signal), ("background", ~self._is_signal):
            points, weight = self._points[rows], self._weight[rows]
            width = _bandwidth(points, weight)
            values, place = np.unique(points, return_inverse=True)
            reach = self._scaled(edges)[:, None]
            inside = ndtr((reach - values) / width) - ndtr((-reach - values) / width)
            fits[f"{name}_fit"] = np.diff(inside @ np.bincount(place, weight)) / np.diff(edges)
        return fits


def _bandwidth(points: Array, weight: Array) -> float:
    """The kernels' width by Scott's rule. Outliers are clipped, so that one cannot inflate it."""
    low, high = np.quantile(points, [0.25, 0.75])
    points = points.clip(max=high + _FAR * (high - low)) if high > low else points
    spread = np.sqrt(np.cov(points, aweights=weight, ddof=0))
    return max(float(spread), 1e-6) * kish_size(weight) ** -0.2


def _kernels(points: Array, weight: Array, at: float) -> tuple[float, float]:
    """ln of the weighted density of `points`, reflected at 0, and its relative Poisson variance."""
    width = _bandwidth(points, weight)
    direct, mirrored = (-0.5 * ((at + side * points) / width) ** 2 for side in (-1, 1))
    terms = np.logaddexp(direct, mirrored) + np.log(weight / (width * np.sqrt(2 * np.pi)))
    total = np.logaddexp.reduce(terms)
    return total, np.exp(2 * (terms - total)).sum()
