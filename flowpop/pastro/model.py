"""Flow p_astro: train once on a search's triggers, save, and apply to any candidates."""

import math
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtr, stdtrit
from torch import Tensor, nn

from flowpop.cosmology import Array
from flowpop.devices import Device, resolve_device
from flowpop.errors import InputError
from flowpop.learning.storage import load_tensors, save_tensors
from flowpop.pastro.campaign import Campaign, Domain
from flowpop.pastro.estimator import Estimator
from flowpop.pastro.flows import StatisticFlows, TemplateFlow
from flowpop.pastro.settings import FlowSettings
from flowpop.pastro.templates import TemplateSpace
from flowpop.population.reference import Reference
from flowpop.progress import Progress, silent

_CHUNK = 4096


class _Networks(nn.Module):
    def __init__(self, space: TemplateSpace, settings: FlowSettings, seed: int = 0) -> None:
        super().__init__()
        self.template = TemplateFlow(int((space.high > space.low).sum()), seed)
        self.statistic = StatisticFlows(len(space.low), settings.members, settings.width, seed)


@dataclass(eq=False)
class FlowModel(Estimator):
    """`counts` are the expected foreground and background; `loudest` is the background's ρ̃²."""

    networks: _Networks
    settings: FlowSettings
    domain: Domain
    counts: tuple[float, float]
    loudest: float
    reference: Reference | None
    densities: dict[str, Array]
    fingerprint: str
    tilt: tuple[float, float] = (0.0, 0.0)

    @classmethod
    def train(
        cls,
        campaign: Campaign,
        settings: FlowSettings | None = None,
        *,
        seed: int = 0,
        device: Device = None,
        state_folder: Path | None = None,
        progress: Progress = silent,
    ) -> "FlowModel":
        """A training that was killed continues from what it left in `state_folder`."""
        from flowpop.pastro.training import fit_statistic_flows, fit_template_flow

        settings = settings or FlowSettings()
        networks = _Networks(campaign.domain.space, settings, seed).to(resolve_device(device))
        first, second = (
            state_folder / f"{n}.safetensors" if state_folder else None for n in (1, 2)
        )
        fit_statistic_flows(networks.statistic, campaign, settings, seed, first, progress)
        fit_template_flow(networks.template, campaign, settings, seed, second, progress)
        model = cls(
            networks.double().requires_grad_(False),
            settings,
            campaign.domain,
            (float(campaign.foreground.weight.sum()), float(campaign.background.weight.sum())),
            float(campaign.background.statistic[-1]),
            campaign.reference,
            campaign.histograms(),
            campaign.fingerprint(),
        )
        model.tilt = model._balancing_tilt()
        model.densities |= model._marginal_fits(campaign)
        return model

    def rate_densities(self, points: pd.DataFrame) -> tuple[Array, Array]:
        """Expected foreground and background per unit of each template column and of ρ̃²."""
        templates, excess = self.domain.read(points, "points")
        box, log_jacobian = self.domain.space.unit_box(templates)
        log_template = torch.cat([self.networks.template(part) for part in self._chunks(box)])
        log_template = log_template + self.tilt[0] + self.tilt[1] * self._lean(templates)
        rates = (self._log_rates(templates, excess).exp().mean(1) * log_template.exp()).cpu()
        foreground, background = rates.numpy() * np.exp(log_jacobian)
        return foreground, background

    def _lean(self, templates: Array) -> Tensor:
        """P(foreground | template) − 1/2."""
        features = self._chunks(self.domain.space.features(templates))
        odds = torch.cat([self.networks.statistic.log_odds(part) for part in features], dim=-1)
        return odds.sigmoid().mean(0) - 0.5

    def _balancing_tilt(self) -> tuple[float, float]:
        """(a, b) such that p(template) · exp(a + b · lean) gives both classes their full counts."""
        space = self.domain.space
        sobol = torch.quasirandom.SobolEngine(int((space.high > space.low).sum()), True, seed=0)
        uniform = self._chunks(sobol.draw(4 * _CHUNK, dtype=torch.float64).numpy())
        points = torch.cat([self.networks.template.sample(part) for part in uniform])
        lean, slope = self._lean(space.from_unit_box(points.cpu().numpy())), 0.0
        for _ in range(5):
            weight = (slope * lean).softmax(0)
            # Damped Newton steps: where the classes share their templates, no tilt would help.
            slope -= float(weight @ lean / (weight @ lean**2 + 1e-3))
        return -float((slope * lean).exp().mean().log()), slope

    def _chunks(self, values: Array) -> tuple[Tensor, ...]:
        return torch.tensor(values).to(self.networks.statistic.centre).split(_CHUNK)

    def _log_rates(self, templates: Array, excess: Array) -> Tensor:
        """ln of each class's rate density over p(template), as (class, members, rows)."""
        flows, parts = self.networks.statistic, []
        features = self._chunks(self.domain.space.features(templates))
        for inputs, excesses in zip(features, self._chunks(excess), strict=True):
            odds = flows.log_odds(inputs)
            shares = nn.functional.logsigmoid(torch.stack([odds, -odds])) + math.log(2)
            counts = odds.new_tensor(self.counts).log()[:, None, None]
            parts.append(counts + shares + self._log_laws(inputs, excesses))
        return torch.cat(parts, dim=-1)

    def _log_laws(self, features: Tensor, excess: Tensor) -> Tensor:
        """Past the loudest background no trigger informs its law, so the odds are made to rise.

        They keep the logarithmic slope that they have there, but at least e-fold over each further
        stretch as long as the background's whole range.
        """
        flows, end = self.networks.statistic, self.loudest - self.domain.threshold
        laws, beyond = flows.log_prob(features, excess), excess > end
        if beyond.any():
            step = 1e-3 * end
            at_end, before = (
                torch.sub(*flows.log_prob(features[beyond], excess.new_tensor(where)))
                for where in (end, end - step)
            )
            slope = ((at_end - before) / step).clamp(min=1 / end)
            laws[1, :, beyond] = laws[0, :, beyond] - at_end - slope * (excess[beyond] - end)
        return laws

    def _p_astro(self, templates: Array, excess: Array) -> tuple[Array, Array]:
        log_odds = torch.sub(*self._log_rates(templates, excess.clip(max=1e30)))
        p_astro, error = log_odds.mean(0).sigmoid(), log_odds.sigmoid().std(0)
        # A few members measure their spread only roughly: Student's t keeps two errors at 95%.
        widening = stdtrit(self.settings.members - 1, ndtr(2)) / 2
        return p_astro.cpu().numpy(), np.minimum(widening * error.cpu().numpy(), 0.5)

    def _marginal_fits(self, campaign: Campaign) -> dict[str, Array]:
        """The rate densities in ρ̃² alone, averaged over a draw of each class's templates."""
        edges, rng = self.densities["edges"], np.random.default_rng(0)
        fits = {"statistic": edges}
        for label, name in enumerate(("foreground", "background")):
            rows = getattr(campaign, name)
            draw = rng.choice(rows.templates, 400, p=rows.weight / rows.weight.sum())
            (features,) = self._chunks(self.domain.space.features(draw))
            laws = [
                self._log_laws(features, features.new_full((len(draw),), excess))[label]
                for excess in edges - self.domain.threshold
            ]
            mean = torch.stack(laws).exp().mean((1, 2))
            fits[f"{name}_fit"] = self.counts[label] * mean.cpu().numpy()
        return fits

    def save(self, path: str | Path) -> None:
        groups = {"space": vars(self.domain.space), "densities": self.densities}
        tensors = {
            f"{group}/{name}": torch.tensor(values)
            for group, members in groups.items()
            for name, values in members.items()
        }
        description = {
            "settings": self.settings.model_dump(),
            "columns": self.domain.columns,
            "threshold": self.domain.threshold,
            "slack": self.domain.slack,
            "counts": self.counts,
            "loudest": self.loudest,
            "reference": None if self.reference is None else self.reference.to_json(),
            "fingerprint": self.fingerprint,
            "tilt": self.tilt,
        }
        save_tensors(Path(path), "pastro", self.networks.state_dict() | tensors, description)

    @classmethod
    def load(cls, path: str | Path, device: Device = None) -> "FlowModel":
        tensors, about = load_tensors(Path(path), "pastro")
        try:
            names = [field.name for field in fields(TemplateSpace)]
            space = TemplateSpace(*(tensors.pop(f"space/{name}").numpy() for name in names))
            densities = {
                name.removeprefix("densities/"): tensors.pop(name).numpy()
                for name in list(tensors)
                if name.startswith("densities/")
            }
            settings = FlowSettings.parse(about["settings"], str(path))
            networks = _Networks(space, settings).double().requires_grad_(False).eval()
            networks.load_state_dict(tensors)
        except (KeyError, RuntimeError) as error:
            raise InputError(f"{path} is not a complete p_astro model: {error}") from None
        reference = about["reference"]
        return cls(
            networks.to(resolve_device(device)),
            settings,
            Domain(tuple(about["columns"]), space, about["threshold"], about["slack"]),
            tuple(about["counts"]),
            about["loudest"],
            None if reference is None else Reference.from_json(reference, str(path)),
            densities,
            about["fingerprint"],
            tuple(about["tilt"]),
        )
