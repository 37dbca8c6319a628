"""Fitting the flows to weighted triggers."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from flowpop.learning.fit import Schedule, fit
from flowpop.pastro.campaign import Campaign, Domain, Rows
from flowpop.pastro.flows import StatisticFlows, TemplateFlow
from flowpop.pastro.settings import FlowSettings
from flowpop.progress import Progress

# A Gaussian prior on the weights: its pull fades as the triggers grow in number.
_ODDS_PRECISION = 0.1
_LAW_PRECISION = 1.0
_RATIO_WEIGHT = 0.0
_LR = 4e-2
_VALIDATION_BATCHES = 16


@dataclass(frozen=True)
class _Batch:
    """Tensors that lead with (class, members, rows). `weight` averages to 1."""

    features: Tensor
    excess: Tensor
    weight: Tensor


class _Halves:
    """Deals each trigger to half of the members, and holds it out from the others.

    A fit to half of the data strays from the fit to all of it as far as that strays from the truth,
    so the members' spread is the statistical error, and their mean wastes no trigger.
    """

    def __init__(
        self, rows: Rows, domain: Domain, members: int, seed: list[int], device: torch.device
    ) -> None:
        rng = np.random.default_rng(seed)
        dealt = rng.permuted(np.tile(np.arange(members)[:, None] % 2 == 0, len(rows)), axis=0)
        # The rare loud rows are drawn more often and count for less, which steadies the tails.
        survival = np.cumsum(rows.weight[::-1])[::-1] / rows.weight.sum()
        boost = (survival + 1e-3) ** -0.3
        chance = rows.weight * boost
        self.features, self.excess, self.weight = (
            torch.as_tensor(values, dtype=torch.float32, device=device)
            for values in (
                domain.space.features(rows.templates),
                rows.statistic - domain.threshold,
                chance.sum() / rows.weight.sum() / boost,
            )
        )
        self.cumulative = [
            torch.as_tensor(np.cumsum(chance * mask, axis=1), device=device)
            for mask in (dealt, ~dealt)
        ]

    def draw(self, size: int, generator: torch.Generator, held_out: bool) -> tuple[Tensor, ...]:
        rows = _stratified(self.cumulative[held_out], size, generator)
        return self.features[rows], self.excess[rows], self.weight[rows]


def _stratified(cumulative: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Row numbers, one from each of `size` equal slices of the cumulative chance."""
    device, dtype = cumulative.device, cumulative.dtype
    shape = (*cumulative.shape[:-1], size)
    lots = torch.rand(shape, generator=generator, device=device, dtype=dtype)
    lots = (lots + torch.arange(size, device=device)) / size
    return torch.searchsorted(cumulative, lots * cumulative[..., -1:])


def fit_statistic_flows(
    flows: StatisticFlows,
    campaign: Campaign,
    settings: FlowSettings,
    seed: int,
    state_file: Path | None,
    progress: Progress,
) -> None:
    device, classes = flows.centre.device, (campaign.foreground, campaign.background)
    halves = [
        _Halves(rows, campaign.domain, flows.members, [seed, label], device)
        for label, rows in enumerate(classes)
    ]
    for label, rows in enumerate(classes):
        excess = rows.statistic - campaign.domain.threshold
        flows.excess_scale[label] = float(np.median(excess[excess > 0]))
    sizes = [rows.effective_size for rows in classes]
    share = torch.tensor(sizes, device=device)[:, None, None] / sum(sizes)
    sign = torch.tensor([-1.0, 1.0], device=device)[:, None, None]
    size = round(settings.batch * max(1, sum(sizes) / 100_000) ** 0.5)

    def draw(generator: torch.Generator, held_out: bool) -> _Batch:
        parts = [half.draw(size, generator, held_out) for half in halves]
        return _Batch(*(torch.stack(pair) for pair in zip(*parts, strict=True)))

    def misfit(batch: _Batch) -> Tensor:
        """−ln P(class, ρ̃² | template) per trigger, averaged over the members."""
        features = batch.features.movedim(0, 1).flatten(1, 2)
        odds = flows.log_odds(features).unflatten(1, (2, -1)).movedim(1, 0)
        odds = odds + math.log(sizes[0] / sizes[1])
        if _RATIO_WEIGHT:
            both = flows.log_prob(features, batch.excess.movedim(0, 1).flatten(1, 2))
            both = both.unflatten(2, (2, -1)).movedim(2, 1)
            loss = softplus(sign * odds) - torch.stack([both[0, 0], both[1, 1]])
            loss = loss + _RATIO_WEIGHT * softplus(sign * (odds + both[0] - both[1]))
        else:
            loss = softplus(sign * odds) - flows.log_prob(batch.features, batch.excess)
        return (share * batch.weight * loss).sum(0).mean()

    def loss(generator: torch.Generator) -> Tensor:
        prior = sum(
            precision * layer.square().sum()
            for precision, network in ((_ODDS_PRECISION, flows.odds), (_LAW_PRECISION, flows.laws))
            for layer in network.layers
        )
        return misfit(draw(generator, False)) + prior / (flows.members * sum(sizes))

    generator = torch.Generator(device).manual_seed(seed)
    held_out = [draw(generator, True) for _ in range(_VALIDATION_BATCHES)]
    fit(
        flows,
        loss,
        Schedule(settings.steps, _LR, check_every=math.ceil(settings.steps / 8), patience=3),
        seed=seed,
        validation_loss=lambda: float(sum(misfit(batch) for batch in held_out)),
        state_file=state_file,
        data_key=campaign.fingerprint() + settings.model_dump_json(),
        stage="Training p_astro",
        progress=progress,
    )


def fit_template_flow(
    flow: TemplateFlow,
    campaign: Campaign,
    settings: FlowSettings,
    seed: int,
    state_file: Path | None,
    progress: Progress,
) -> None:
    device, classes = next(flow.parameters()).device, (campaign.foreground, campaign.background)
    box, _ = campaign.domain.space.unit_box(np.concatenate([rows.templates for rows in classes]))
    points = torch.as_tensor(box, dtype=torch.float32, device=device)
    chance = np.concatenate([rows.weight / rows.weight.sum() for rows in classes])
    held_out = np.random.default_rng(seed).random(len(chance)) < 0.1
    training, validation = (
        torch.as_tensor(np.cumsum(chance * mask), device=device) for mask in (~held_out, held_out)
    )
    checks = points[_stratified(validation, 8192, torch.Generator(device).manual_seed(seed))]
    steps = math.ceil(settings.steps / 3)
    fit(
        flow,
        lambda generator: -flow(points[_stratified(training, 768, generator)]).mean(),
        Schedule(steps, check_every=math.ceil(steps / 4), patience=2),
        seed=seed,
        validation_loss=lambda: -float(flow(checks).mean()),
        state_file=state_file,
        data_key=campaign.fingerprint(),
        stage="Training the template density",
        progress=progress,
    )
