"""Fitting the flows to weighted triggers."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from flowpop.cosmology import Array
from flowpop.learning.fit import Schedule, fit
from flowpop.learning.flows import BoxFlow
from flowpop.pastro.campaign import Campaign
from flowpop.pastro.inputs import TrainingSet
from flowpop.pastro.odds import OddsFlows
from flowpop.pastro.settings import FlowSettings
from flowpop.progress import Progress

# The strengths of the priors that regularise the fit, which matter less the more triggers there
# are. The network's weights have a normal prior. The steps and the curves have Laplace priors,
# which allow a few large values.
_NETWORK_PRIOR = 1.0
_STEP_PRIOR = 6.0
_CURVE_PRIORS = (4.0, 20.0)
# A discrete bank has few templates, which invites overfitting, so its prior is this much stronger.
_BANK_FACTOR = 3.0
# With fewer triggers than this the network's prior grows stronger, and with more the batch grows.
_USUAL_ROWS = 100_000
# The members' priors range from this much weaker to this much stronger, so that the ensemble's
# spread includes the uncertainty of that choice.
_PRIOR_RANGE = 4.0
_LEARNING_RATE = 4e-2
# The likelihood allows for this many rows in the wrong class, and for this fraction of pairs
# wrongly taken as exchangeable, so that no single row or pair can distort the fit.
_MISLABELLED_ROWS = 0.3
_MISJUDGED_PAIRS = 1e-3
# The weight of the pairs' term. At 1 it would match the full likelihood of the statistic, if that
# depended only weakly on the template. It depends strongly, and then each pair tells less.
_PAIR_WEIGHT = 1.4
# Makes sure that rows whose class is obvious are still drawn, since the pairs need them.
_LEAST_BOOST = 0.12
# How many times the state is saved during training.
_SAVES = 5
# The batch size for the flow behind `FlowModel.rate_densities`.
_RATE_BATCH = 768


def stratified(cumulative: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Row numbers, one from each of `size` equal slices of the cumulative chance."""
    device, dtype = cumulative.device, cumulative.dtype
    shape = (*cumulative.shape[:-1], size)
    uniform = torch.rand(shape, generator=generator, device=device, dtype=dtype)
    uniform = (uniform + torch.arange(size, device=device)) / size
    return torch.searchsorted(cumulative, uniform * cumulative[..., -1:])


def halves(rows: int, members: int, seed: int) -> np.ndarray:
    """Split the rows at random between the two members of each pair: (members, rows) booleans.

    A fit to half of the data differs from the fit to all of it by as much as that differs from the
    truth. So the members' spread is the statistical error, while their mean uses every trigger.
    """
    first = np.random.default_rng(seed).integers(2, size=(members // 2, rows), dtype=bool)
    return np.stack([first, ~first], axis=1).reshape(members, rows)


def _negative_log_likelihood(flows: OddsFlows, rows: Tensor, offset: float) -> Tensor:
    """The mean loss of a batch, in a form that no cut on the statistic can change.

    Its first term is the probability of each row's class, given its template and statistic. Its
    second is the probability that a pair of rows has its two statistics this way round rather than
    exchanged, which lets loud signals show where in the bank the quiet ones lie. A pair counts only
    if both statistics would have passed the cuts of both templates.
    """
    position, cut, sign, log_floor, weight = rows[..., :5].unbind(-1)
    # A row's partner is the one at the mirrored place in the batch.
    positions = torch.stack([position, position.flip(-1)])
    signal, noise = flows(rows[..., 5:], positions)
    signal = signal + offset
    classes = torch.logaddexp(logsigmoid(sign * (signal[0] - noise[0])), log_floor)
    own, exchanged = torch.logaddexp(signal, noise)
    gain = own - exchanged
    pairs = torch.log(torch.sigmoid(gain + gain.flip(-1)) + _MISJUDGED_PAIRS)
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
    """Train the ensemble in place, on its own device.

    Args:
        flows: The ensemble.
        triggers: The training data.
        settings: The number of steps and the batch size.
        seed: The seed of the batches, and of the split of the rows between members.
        key: A hash of the triggers. A saved state is used only if it has the same one.
        state_file: Where the state is saved, so that a killed training can resume.
        progress: A function that is told how far the training is.
    """
    device, is_signal, total = flows.grid.device, triggers.is_signal, float(triggers.count.sum())
    signals = triggers.count[is_signal].sum()
    # A row at a statistic where the other class dominates is the most informative. Such rows are
    # drawn more often, and weighted down to compensate.
    boost = (np.where(is_signal, 1 - triggers.loudness, triggers.loudness) + _LEAST_BOOST) ** 0.5
    chance = triggers.count * boost
    is_used = halves(len(chance), flows.members, seed)
    cumulative = torch.as_tensor(np.cumsum(chance * is_used, axis=1), device=device)
    columns = [
        triggers.position,
        triggers.cut,
        np.where(is_signal, 1, -1),
        np.log(_MISLABELLED_ROWS / np.where(is_signal, total - signals, signals)),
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
        drawn = rows[stratified(cumulative, batch, generator)[:, order]]
        prior = strength * _penalty(flows, network_prior)
        return _negative_log_likelihood(flows, drawn, triggers.offset) + prior.mean() / total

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
    """Train a flow in place on the density of the triggers, both classes counting equally.

    A tenth of the points is held out, to choose the best weights.

    Args:
        flow: The flow.
        points: The triggers in the unit box, foreground first, as (rows, dimensions).
        campaign: The campaign that they come from, which has their weights.
        settings: Sets the number of steps.
        seed: The seed of the batches.
        state_file: Where the state is saved, so that a killed training can resume.
        progress: A function that is told how far the training is.
    """
    device = next(flow.parameters()).device
    box = torch.as_tensor(points, dtype=torch.float32, device=device)
    chance = np.concatenate([rows.weight / rows.weight.sum() for rows in campaign.classes])
    held_out = np.arange(len(chance)) % 10 == 0
    training, validation = (
        torch.as_tensor(np.cumsum(chance * mask), device=device) for mask in (~held_out, held_out)
    )
    checks = box[stratified(validation, 4096, torch.Generator(device).manual_seed(seed))]
    steps = math.ceil(settings.steps / 2)
    fit(
        flow,
        lambda generator: -flow(box[stratified(training, _RATE_BATCH, generator)]).mean(),
        Schedule(steps, _LEARNING_RATE / 2, check_every=math.ceil(steps / 4), patience=2),
        seed=seed,
        validation_loss=lambda: -float(flow(checks).mean()),
        state_file=state_file,
        data_key=campaign.fingerprint(),
        stage="Training the rate densities",
        progress=progress,
    )
