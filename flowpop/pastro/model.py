"""p_astro from normalising flows: train once on a search's triggers, save, and apply."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.optimize import brentq
from scipy.special import logsumexp, softmax
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.devices import Device, resolve_device
from flowpop.errors import InputError
from flowpop.learning.flows import BoxFlow
from flowpop.learning.storage import load_tensors, save_tensors
from flowpop.pastro.bank import Bank
from flowpop.pastro.campaign import Campaign
from flowpop.pastro.coverage import Coverage
from flowpop.pastro.ensemble import chunks, continued, mean_and_error
from flowpop.pastro.estimator import Estimator
from flowpop.pastro.first_format import FirstFormatModel
from flowpop.pastro.inputs import TrainingSet
from flowpop.pastro.odds import GRID, OddsFlows
from flowpop.pastro.ranking import Ranking
from flowpop.pastro.reach import BackgroundReach
from flowpop.pastro.settings import FlowSettings
from flowpop.pastro.storing import flatten, group, read_coverage, read_reference
from flowpop.population.reference import Reference
from flowpop.progress import Progress, silent

FORMAT = 2
"""The version of the file format of a saved model. A file that states none has version 1."""

# The triggers of each class that are evaluated in each bin of the fitted histograms.
_ROWS_PER_BIN = 32
# The draws from which `FlowModel.tilt` is found.
_BALANCING_DRAWS = 8192
# In a discrete bank, a template's density is normalised at this many quantiles of the statistic.
_QUANTILES = (np.arange(64) + 0.5) / 64
# Pulls the tilt's slope towards 0. It matters only if the classes are so alike that no tilt helps.
_TILT_DAMPING = 2e-4


@dataclass(eq=False)
class FlowModel(Estimator):
    """p_astro from an ensemble of flows. Make one with `train` or `load`, and call `predict`.

    It also has the attributes of `Estimator`.

    Attributes:
        odds: The ensemble, which gives the ratio of the two classes' densities.
        settings: The ensemble's size and training.
        bank: The discrete template bank, if the templates repeat.
        counts: The expected numbers of foreground and background triggers in the fitted range.
        loudest: The statistic of the loudest background trigger.
        fingerprint: A hash of the fitted triggers.
        density: The mean of the two classes' densities in template and statistic. It cancels in
            p_astro, so only `rate_densities` needs it.
        tilt: A small correction (a, b) to `density`, which is multiplied by exp(a + b ·
            (P(foreground) − 1/2)) so that each class's rate integrates to its count.
        template_shares: With a discrete `bank`, each template's share of that mean density.
            `density` then gives only the distribution of the statistic on each.

    Examples:
        A toy search, with a training that is far too short for real use:

        >>> from flowpop.data.triggers import Triggers
        >>> rng = np.random.default_rng(0)
        >>> def triggers(statistic):
        ...     columns = {"chi_eff": rng.uniform(-1, 1, 1000), "statistic": statistic}
        ...     return Triggers.from_columns(columns, weight=0.01)
        >>> signals = triggers(60 * (1 + rng.pareto(1.5, 1000)))
        >>> noise = triggers(60 + rng.exponential(2, 1000))
        >>> settings = FlowSettings(members=2, steps=30, batch=64)
        >>> model = FlowModel.train(Campaign.of(signals, noise), settings, rates=False)
        >>> candidates = pd.DataFrame({"chi_eff": [0.1, 0.1], "statistic": [61, 90]})
        >>> (model.predict(candidates)["p_astro"] > 0.5).tolist()
        [False, True]
    """

    odds: OddsFlows
    settings: FlowSettings
    coverage: Coverage
    ranking: Ranking
    reach: BackgroundReach
    bank: Bank | None
    counts: tuple[float, float]
    loudest: float
    reference: Reference | None
    densities: dict[str, Array]
    fingerprint: str
    density: BoxFlow | None = None
    tilt: tuple[float, float] = (0.0, 0.0)
    template_shares: Array | None = None

    @classmethod
    def train(
        cls,
        campaign: Campaign,
        settings: FlowSettings | None = None,
        *,
        seed: int = 0,
        device: Device = None,
        rates: bool = True,
        state_folder: Path | None = None,
        progress: Progress = silent,
    ) -> "FlowModel":
        """Fit the flows to a search's triggers.

        Args:
            campaign: The triggers.
            settings: The ensemble's size and training. By default, those of `FlowSettings()`.
            seed: The seed of the initial weights and of the batches.
            device: Where to train. By default CUDA, if present.
            rates: Whether to call `train_rates` too. It does not affect p_astro.
            state_folder: Where the training saves its state, so that it can resume if killed.
            progress: A function that is told how far the training is.

        Returns:
            The trained model.
        """
        from flowpop.pastro.training import fit_odds

        settings, key = settings or FlowSettings(), campaign.fingerprint()
        triggers, noise = TrainingSet.of(campaign, GRID), campaign.background
        odds = OddsFlows(triggers.features.shape[1], settings.members, settings.width, seed)
        odds.set_scales(triggers.features[triggers.ranked], triggers.grid, campaign.ranking.unit)
        odds.to(resolve_device(device))
        state = state_folder / "odds.safetensors" if state_folder else None
        fit_odds(odds, triggers, settings, seed=seed, key=key, state_file=state, progress=progress)
        model = cls(
            odds.double().requires_grad_(False),
            settings,
            campaign.coverage,
            campaign.ranking,
            BackgroundReach.of(*campaign.classes, campaign.coverage.space),
            triggers.bank,
            (float(campaign.foreground.weight.sum()), float(noise.weight.sum())),
            float(noise.statistic[-1]),
            campaign.reference,
            campaign.histograms(),
            key,
        )
        model.densities |= model._fitted_histograms(campaign)
        if rates:
            model.train_rates(campaign, seed=seed, state_folder=state_folder, progress=progress)
        return model

    def train_rates(
        self,
        campaign: Campaign,
        *,
        seed: int = 0,
        state_folder: Path | None = None,
        progress: Progress = silent,
    ) -> None:
        """Fit the further flow that `rate_densities` needs.

        The arguments are as for `train`, and `campaign` must be the same.
        """
        from flowpop.pastro.training import fit_density

        points = np.concatenate([self._box(r.templates, r.statistic)[0] for r in campaign.classes])
        flow = BoxFlow(points.shape[1], seed).to(self.odds.grid.device)
        state = state_folder / "density.safetensors" if state_folder else None
        fit_density(
            flow, points, campaign, self.settings, seed=seed, state_file=state, progress=progress
        )
        self.density = flow.double().requires_grad_(False)
        if self.bank is not None:
            templates = np.concatenate([rows.templates for rows in campaign.classes])
            weights = np.concatenate([r.weight / r.weight.sum() / 2 for r in campaign.classes])
            places = self.bank.nearest(self.coverage.space.features(templates))
            self.template_shares = np.bincount(places, weights, len(self.bank.templates)).astype(
                float
            )
        self.tilt = self._balancing_tilt(self.density)

    @property
    def has_rates(self) -> bool:
        """Whether `train_rates` has been called, by a release that normalises a discrete bank's."""
        return self.density is not None and (self.bank is None or self.template_shares is not None)

    def rate_densities(self, points: pd.DataFrame) -> tuple[Array, Array]:
        """The expected numbers of signal and of noise triggers, as densities.

        Args:
            points: A table with `statistic` and the template columns.

        Returns:
            The foreground's and the background's expected count per unit of the statistic and of
            each template column, each as (rows,). In a discrete bank they are instead the counts
            on the nearest template, per unit of the statistic. Either way, each adds up to the
            expected number of its triggers.
        """
        if self.density is None:
            raise InputError("This model was trained without rate densities: call train_rates.")
        templates, statistic = self.coverage.read(points, "points")
        if self.bank is not None and self.template_shares is not None:
            places = self.bank.nearest(self.coverage.space.features(templates))
            templates = self.coverage.space.from_features(self.bank.templates[places])
            _, first, inverse = np.unique(places, return_index=True, return_inverse=True)
            totals = self._along_statistic(self.density, templates[first])[1].mean(1)[inverse]
            box = self._box(templates, statistic)[0]
            jacobian = self.template_shares[places] / totals * self.ranking.density(statistic)
        else:
            box, jacobian = self._box(templates, statistic)
        log_mean = torch.cat([self.density(part) for part in chunks(box, self.odds.grid)])
        log_ratio = self._log_ratio(templates, statistic).mean(0)
        shares = torch.stack([log_ratio, -log_ratio]).sigmoid()
        mean = torch.exp(log_mean + self.tilt[0] + self.tilt[1] * (shares[0] - 0.5))
        foreground, background = (2 * shares * mean).cpu().numpy() * jacobian
        return self.counts[0] * foreground, self.counts[1] * background

    def _box(self, templates: Array, statistic: Array) -> tuple[Array, Array]:
        """Points in the unit box of template and quantile, and the Jacobian of that map."""
        box, log_jacobian = self.coverage.space.unit_box(templates)
        quantile = self.ranking.quantiles[self.ranking.place(statistic)]
        jacobian = np.exp(log_jacobian) * self.ranking.density(statistic)
        return np.column_stack([box, quantile]), jacobian

    def _along_statistic(self, density: BoxFlow, templates: Array) -> tuple[Array, Array]:
        """Points of the box at the `_QUANTILES` of each template, and the `density` at them."""
        box = np.repeat(self.coverage.space.unit_box(templates)[0], len(_QUANTILES), axis=0)
        points = np.column_stack([box, np.tile(_QUANTILES, len(templates))])
        logs = torch.cat([density(part) for part in chunks(points, self.odds.grid)])
        return points, logs.exp().view(len(templates), -1).cpu().numpy()

    def _draws(self, density: BoxFlow) -> tuple[Array, Array]:
        """Points of the box, and the logs of weights with which they follow the mean density."""
        if self.bank is None or self.template_shares is None:
            sobol = torch.quasirandom.SobolEngine(density.dimensions, True, seed=0)
            uniform = sobol.draw(_BALANCING_DRAWS, dtype=torch.float64).numpy()
            points = torch.cat([density.sample(part) for part in chunks(uniform, self.odds.grid)])
            return points.cpu().numpy(), np.full(len(points), -math.log(len(points)))
        levels = (np.arange(_BALANCING_DRAWS // 4) + 0.5) / (_BALANCING_DRAWS // 4)
        drawn = np.searchsorted(np.cumsum(self.template_shares), levels)
        places, counts = np.unique(drawn, return_counts=True)
        templates = self.coverage.space.from_features(self.bank.templates[places])
        box, values = self._along_statistic(density, templates)
        weights = (counts / counts.sum() / values.sum(1))[:, None] * values
        return box, np.log(weights.clip(min=1e-300)).ravel()

    def _balancing_tilt(self, density: BoxFlow) -> tuple[float, float]:
        """The `tilt` with which `density` integrates to 1, and holds as much of each class."""
        points, log_weights = self._draws(density)
        knots = np.searchsorted(self.ranking.quantiles[:-1], points[:, -1])
        templates = self.coverage.space.from_unit_box(points[:, :-1])
        log_ratio = self._log_ratio(templates, self.ranking.knots[knots]).mean(0)
        surplus = log_ratio.sigmoid().cpu().numpy() - 0.5

        def imbalance(slope: float) -> float:
            return softmax(log_weights + slope * surplus) @ surplus + _TILT_DAMPING * slope

        # |surplus| is at most 1/2, so the imbalance has opposite signs at these ends.
        slope = brentq(imbalance, -1 / _TILT_DAMPING, 1 / _TILT_DAMPING)
        return -float(logsumexp(log_weights + slope * surplus)), slope

    def _log_ratio(self, templates: Array, statistic: Array) -> Tensor:
        """ln of the foreground's density over the background's, as (members, rows)."""
        features, grid = self.coverage.space.features(templates), self.odds.grid
        if self.bank is not None:
            features = np.column_stack([features, self.bank.activity(features)])
        end = self.ranking.excess(np.array([self.loudest])).item()
        parts = zip(
            chunks(features, grid), chunks(self.ranking.excess(statistic), grid), strict=True
        )
        return torch.cat([continued(self.odds.log_ratio, *part, end) for part in parts], dim=-1)

    def _p_astro(self, templates: Array, statistic: Array) -> tuple[Array, Array]:
        log_counts = math.log(self.counts[0] / self.counts[1])
        return mean_and_error(self._log_ratio(templates, statistic) + log_counts)

    def _fitted_histograms(self, campaign: Campaign) -> dict[str, Array]:
        """The triggers of each bin, pooled and then divided between the classes by the model."""
        edges = self.densities["edges"]
        fits = np.zeros((2, len(edges) - 1))
        within = (np.arange(_ROWS_PER_BIN) + 0.5) / _ROWS_PER_BIN
        for rows, count in zip(campaign.classes, self.counts, strict=True):
            below = 1 - rows.share_from(edges)
            shares = np.diff(below)
            drawn = rows[rows.quantiles((below[:-1, None] + shares[:, None] * within).ravel())]
            p_astro = self._p_astro(drawn.templates, drawn.statistic)[0].reshape(len(shares), -1)
            fits += count * shares / np.diff(edges) * np.mean([p_astro, 1 - p_astro], axis=-1)
        return {"foreground_fit": fits[0], "background_fit": fits[1]}

    def save(self, path: str | Path) -> None:
        """Write the model, with its reference population, to the safetensors file `path`."""
        facts = dict(vars(self.coverage))
        tensors = flatten(
            # They were trained in single precision, so this loses nothing.
            odds={name: values.float() for name, values in self.odds.state_dict().items()},
            density={} if self.density is None else self.density.state_dict(),
            space=vars(facts.pop("space")),
            ranking=vars(self.ranking),
            reach=vars(self.reach),
            bank={} if self.bank is None else vars(self.bank),
            densities=self.densities,
            shares={} if self.template_shares is None else {"templates": self.template_shares},
        )
        description = {
            "format": FORMAT,
            **facts,
            "settings": self.settings.model_dump(),
            "counts": self.counts,
            "loudest": self.loudest,
            "reference": None if self.reference is None else self.reference.to_json(),
            "fingerprint": self.fingerprint,
            "tilt": self.tilt,
        }
        save_tensors(Path(path), "pastro", tensors, description)

    @classmethod
    def load(cls, path: str | Path, device: Device = None) -> "FlowModel | FirstFormatModel":
        """Read the model that any release saved at `path`, onto `device` (CUDA, if present)."""
        tensors, about = load_tensors(Path(path), "pastro")
        device = resolve_device(device)
        if about.get("format", 1) > FORMAT:
            raise InputError(f"{path} was written by a newer flowpop. Upgrade to read it.")
        try:
            if "format" not in about:
                return FirstFormatModel(tensors, about, str(path), device)
            return cls._restore(tensors, about, str(path), device)
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"{path} is not a complete p_astro model: {error}") from None

    @classmethod
    def _restore(
        cls, tensors: dict[str, Tensor], about: dict[str, Any], source: str, device: torch.device
    ) -> "FlowModel":
        def filled(network: Any, name: str) -> Any:
            weights = {key: torch.tensor(value) for key, value in group(tensors, name).items()}
            network.double().requires_grad_(False).eval().load_state_dict(weights)
            return network.to(device)

        settings = FlowSettings.parse(about["settings"], source)
        coverage = read_coverage(tensors, about)
        inputs, varying = len(tensors["odds/step_edges"]), coverage.space.high > coverage.space.low
        bank, has_density = group(tensors, "bank"), bool(group(tensors, "density"))
        return cls(
            filled(OddsFlows(inputs, settings.members, settings.width), "odds"),
            settings,
            coverage,
            Ranking(**group(tensors, "ranking")),
            BackgroundReach(**group(tensors, "reach")),
            Bank(**bank) if bank else None,
            tuple(about["counts"]),
            about["loudest"],
            read_reference(about, source),
            group(tensors, "densities"),
            about["fingerprint"],
            filled(BoxFlow(int(varying.sum()) + 1), "density") if has_density else None,
            tuple(about["tilt"]),
            group(tensors, "shares").get("templates"),
        )
