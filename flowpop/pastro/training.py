"""Fitting the flows to weighted triggers."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from flowpop.cosmology import Array
from flowpop.learning.fit import Schedule, fit
from flowpop.pastro.campaign import Campaign
from flowpop.pastro.flows import BoxFlow
from flowpop.pastro.inputs import TrainingSet
from flowpop.pastro.odds import OddsFlows
from flowpop.pastro.settings import FlowSettings
from flowpop.progress import Progress

# The strengths of the priors, whose pull fades as the triggers grow in number: Gaussian for the
# network's weights, and Laplace, which allows a few large values, for the steps and the curves.
_NETWORK_PRIOR = 1.0
_STEP_PRIOR = 6.0
_CURVE_PRIORS = (4.0, 20.0)
# The templates of a discrete bank are few, so a network would learn them by heart.
_BANK_FACTOR = 3.0
# With fewer triggers than this the network's prior grows stronger, and with more the batch grows.
_USUAL_ROWS = 100_000
# The members' priors differ by this factor either way, so their spread includes that doubt.
_PRIOR_RANGE = 4.0
_LEARNING_RATE = 4e-2
# Each class is allowed this many stray rows, and this share of the pairs may be misjudged as
# exchangeable, so that no one row or pair can bend the fit.
_STRAY_ROWS = 0.3
_STRAY_PAIRS = 1e-3
# At 1, the pairs would count as much as the full likelihood of the statistic if it depended only
# weakly on the template. It depends strongly, and then a pair tells less.
_PAIR_WEIGHT = 1.4
# Keeps the rows whose class is obvious in the batches, since the pairs need them.
_LEAST_DOUBT = 0.12
_SAVES = 5
_RATE_BATCH = 768


def _stratified(cumulative: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Row numbers, one from each of `size` equal slices of the cumulative chance."""
    device, dtype = cumulative.device, cumulative.dtype
    shape = (*cumulative.shape[:-1], size)
    lots = torch.rand(shape, generator=generator, device=device, dtype=dtype)
    lots = (lots + torch.arange(size, device=device)) / size
    return torch.searchsorted(cumulative, lots * cumulative[..., -1:])


def _halves(rows: int, members: int, seed: int) -> np.ndarray:
    """Deal the rows at random between the two members of each pair: (members, rows) of booleans.

    A fit to half of the data strays from the fit to all of it as far as that strays from the truth,
    so the members' spread is the statistical error, and their mean wastes no trigger.
    """
    first = np.random.default_rng(seed).integers(2, size=(members // 2, rows), dtype=bool)
    return np.stack([first, ~first], axis=1).reshape(members, rows)


def _misfit(flows: OddsFlows, rows: Tensor, offset: float) -> Tensor:
    """The mean −ln likelihood of a batch, in a form that no cut on the statistic can change.

    Its first part is the chance of each row's class, given its template and statistic. Its second
    is the chance that a pair of rows has its two statistics this way round rather than exchanged,
    which lets loud signals show where in the bank the quiet ones lie. A pair counts only if both
    statistics would have passed the cuts of both templates.
    """
    position, cut, sign, log_stray, weight = rows[..., :5].unbind(-1)
    # A row's partner is the one at the mirrored place in the batch.
    positions = torch.stack([position, position.flip(-1)])
    signal, noise = flows(rows[..., 5:], positions)
    signal = signal + offset
    classes = torch.logaddexp(logsigmoid(sign * (signal[0] - noise[0])), log_stray)
    own, exchanged = torch.logaddexp(signal, noise)
    gain = own - exchanged
    pairs = torch.log(torch.sigmoid(gain + gain.flip(-1)) + _STRAY_PAIRS)
    exchangeable = positions.amin(0) > torch.maximum(cut, cut.flip(-1))
    return -(weight * (classes + _PAIR_WEIGHT * exchangeable * weight.flip(-1) * pairs)).mean()


def _penalty(flows: OddsFlows, network_prior: float) -> Tensor:
    """−ln prior of each member."""

    def size(values: Tensor) -> Tensor:
        """The sum of absolute values along the last axis, rounded off near zero."""
        return (values.square() + 0.01).sqrt().sum(-1)

    squares = sum(layer.square().sum((1, 2)) for layer in flows.network.layers)
    slope, added = size(flows.curves).unbind(1)
    return (
        network_prior * squares
        + _STEP_PRIOR * size(flows.columns.heights).sum(1)
        + _CURVE_PRIORS[0] * slope
        + _CURVE_PRIORS[1] * added
    )


def fit_odds(
    flows: OddsFlows,
    triggers: TrainingSet,
    settings: FlowSettings,
    *,
    seed: int,
    key: str,
    state_file: Path | None,
    progress: Progress,
) -> None:
    """Train `flows` in place, on their own device.

    A killed training continues from `state_file` if the triggers' fingerprint, `key`, is the same.
    """
    device, is_signal, total = flows.grid.device, triggers.is_signal, float(triggers.count.sum())
    signals = triggers.count[is_signal].sum()
    # Rows among the other class teach the most, so they are drawn more often and count for less.
    boost = (np.where(is_signal, 1 - triggers.loudness, triggers.loudness) + _LEAST_DOUBT) ** 0.5
    chance = triggers.count * boost
    dealt = _halves(len(chance), flows.members, seed)
    cumulative = torch.as_tensor(np.cumsum(chance * dealt, axis=1), device=device)
    columns = [
        triggers.position,
        triggers.cut,
        np.where(is_signal, 1, -1),
        np.log(_STRAY_ROWS / np.where(is_signal, total - signals, signals)),
        chance.sum() / total / boost,
        triggers.features,
    ]
    rows = torch.as_tensor(np.column_stack(columns), dtype=torch.float32, device=device)
    strength = torch.logspace(-1, 1, flows.members, _PRIOR_RANGE, device=device)
    batch = round(2 * settings.batch * max(1, total / _USUAL_ROWS) ** 0.5)
    network_prior = _NETWORK_PRIOR * max(1, _USUAL_ROWS / total) ** 0.25
    network_prior *= 1 if triggers.bank is None else _BANK_FACTOR

    def loss(generator: torch.Generator) -> Tensor:
        # The shuffle makes the pairs random.
        order = torch.randperm(batch, generator=generator, device=device)
        drawn = rows[_stratified(cumulative, batch, generator)[:, order]]
        prior = strength * _penalty(flows, network_prior)
        return _misfit(flows, drawn, triggers.offset) + prior.mean() / total

    fit(
        flows,
        loss,
        Schedule(settings.steps, _LEARNING_RATE, check_every=math.ceil(settings.steps / _SAVES)),
        seed=seed,
        state_file=state_file,
        data_key=key + settings.model_dump_json(),
        stage="Training p_astro",
        progress=progress,
    )


def fit_density(
    flow: BoxFlow,
    points: Array,
    campaign: Campaign,
    settings: FlowSettings,
    *,
    seed: int,
    state_file: Path | None,
    progress: Progress,
) -> None:
    """Train `flow` in place on the campaign's `points` in the unit box, foreground first.

    The two classes count equally. A tenth of the points is held out, to choose the best weights.
    """
    device = next(flow.parameters()).device
    box = torch.as_tensor(points, dtype=torch.float32, device=device)
    chance = np.concatenate([rows.weight / rows.weight.sum() for rows in campaign.classes])
    held_out = np.arange(len(chance)) % 10 == 0
    training, validation = (
        torch.as_tensor(np.cumsum(chance * mask), device=device) for mask in (~held_out, held_out)
    )
    checks = box[_stratified(validation, 4096, torch.Generator(device).manual_seed(seed))]
    steps = math.ceil(settings.steps / 2)
    fit(
        flow,
        lambda generator: -flow(box[_stratified(training, _RATE_BATCH, generator)]).mean(),
        Schedule(steps, _LEARNING_RATE / 2, check_every=math.ceil(steps / 4), patience=2),
        seed=seed,
        validation_loss=lambda: -float(flow(checks).mean()),
        state_file=state_file,
        data_key=campaign.fingerprint(),
        stage="Training the rate densities",
        progress=progress,
    )
