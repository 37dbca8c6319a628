"""Fitting the flows to weighted triggers."""

import math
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

# Gaussian priors on the weights, whose pull fades as the triggers grow in number. The members'
# differ by this factor either way, so their spread includes the doubt about how much to smooth.
_PRIOR_RANGE = 4.0
_ODDS_PRECISION = 1.5
_LAW_PRECISION = 3.0
_LEARNING_RATE = 4e-2
_VALIDATION_ROWS = 8192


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
                np.minimum(rows.statistic - domain.threshold, 1e20),
                chance.sum() / rows.weight.sum() / boost,
            )
        )
        self.dealt = torch.as_tensor(dealt, device=device)
        self.cumulative = torch.as_tensor(np.cumsum(chance * dealt, axis=1), device=device)
        everyone = torch.as_tensor(np.cumsum(chance), device=device)
        generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))
        self.checks = _stratified(everyone, _VALIDATION_ROWS, generator)

    def draw(self, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Features, excesses and weights that average to 1, from each member's own half."""
        rows = _stratified(self.cumulative, size, generator)
        return self.features[rows], self.excess[rows], self.weight[rows]

    def held_out_misfit(self, flows: StatisticFlows, label: int, offset: float) -> float:
        """The loss of each trigger under the joint prediction of the members that never saw it."""
        features, unseen = self.features[self.checks], ~self.dealt[:, self.checks]
        odds = (flows.log_odds(features) * unseen).sum(0) / unseen.sum(0) + offset
        laws = flows.log_prob(features, self.excess[self.checks])[label]
        misfit = softplus(odds if label else -odds) - laws.where(unseen, -math.inf).logsumexp(0)
        return float((self.weight[self.checks] * misfit).mean())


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
    excesses = [rows.statistic - campaign.domain.threshold for rows in classes]
    flows.set_scales(
        campaign.domain.space.features(np.concatenate([rows.templates for rows in classes])),
        [float(np.median(excess[excess > 0])) for excess in excesses],
    )
    # Each class counts for as many triggers as it has; the model restores their true counts.
    sizes = [rows.effective_size for rows in classes]
    offset = math.log(sizes[0] / sizes[1])
    counts = torch.tensor(sizes, device=device)[:, None, None]
    sign = torch.tensor([-1.0, 1.0], device=device)[:, None, None]
    strength = torch.logspace(-1, 1, flows.members, _PRIOR_RANGE, device=device)
    batch = round(settings.batch * max(1, sum(sizes) / 100_000) ** 0.5)

    def loss(generator: torch.Generator) -> Tensor:
        """−ln P(class, ρ̃² | template) − ln prior, per trigger and member."""
        draws = [half.draw(batch, generator) for half in halves]
        features, excess, weight = (torch.stack(pair) for pair in zip(*draws, strict=True))
        odds = flows.log_odds(torch.cat(features.unbind(), dim=1)).unflatten(1, (2, -1))
        misfit = softplus(sign * (odds.movedim(1, 0) + offset)) - flows.log_prob(features, excess)
        odds_size, law_size = (
            sum(w.square().sum((1, 2)).view(-1, flows.members).sum(0) for w in network.layers)
            for network in (flows.odds, flows.laws)
        )
        prior = (strength * (_ODDS_PRECISION * odds_size + _LAW_PRECISION * law_size)).mean()
        return ((counts * weight * misfit).sum(0).mean() + prior) / sum(sizes)

    def validation_loss() -> float:
        misfits = [half.held_out_misfit(flows, label, offset) for label, half in enumerate(halves)]
        return float(np.average(misfits, weights=sizes))

    fit(
        flows,
        loss,
        Schedule(
            settings.steps, _LEARNING_RATE, check_every=math.ceil(settings.steps / 5), patience=3
        ),
        seed=seed,
        validation_loss=validation_loss,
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
    checks = points[
        _stratified(validation, _VALIDATION_ROWS, torch.Generator(device).manual_seed(seed))
    ]
    steps = math.ceil(settings.steps / 3)
    fit(
        flow,
        lambda generator: -flow(points[_stratified(training, 768, generator)]).mean(),
        Schedule(steps, _LEARNING_RATE / 2, check_every=math.ceil(steps / 4), patience=2),
        seed=seed,
        validation_loss=lambda: -float(flow(checks).mean()),
        state_file=state_file,
        data_key=campaign.fingerprint(),
        stage="Training the template density",
        progress=progress,
    )
