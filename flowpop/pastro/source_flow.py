"""A flow for the source behind a trigger, trained on the found injections.

Each found injection pairs a true source with the template and statistic that the search gave it. So
p(source | template, statistic) is a posterior, whose prior is the foreground's population.
"""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.learning.fit import Schedule, fit
from flowpop.learning.flows import ConditionalFlow
from flowpop.learning.storage import load_tensors, save_tensors
from flowpop.pastro.settings import FillSettings
from flowpop.pastro.source_map import SPIN_RANGES, SourceMap
from flowpop.pastro.sources import Sources
from flowpop.pastro.training import halves, stratified
from flowpop.population.coordinates import Support
from flowpop.progress import Progress

_KIND = "trigger posteriors"
_WIDTH, _PIECES, _LEARNING_RATE = 32, 6, 2e-2
# The strength of the normal prior on the weights, which matters only with few injections.
_WEIGHT_PRIOR = 20.0
# The rows on which each member is tested, and the rows that it samples at a time.
_TESTED_ROWS, _ROWS_AT_ONCE = 8192, 4096
# The test is made in this many groups of rows along each condition.
_GROUPS = 4


@dataclass(frozen=True, eq=False)
class SourceFlow:
    """An ensemble of flows. Each member is trained on half of the injections.

    Attributes:
        network: The ensemble.
        coordinates: The map from sources to what it describes.
        misfit: How it does on the injections that each member did not see. In a right posterior,
            the true source's quantile is uniform. This is the largest Kolmogorov–Smirnov distance
            from that, for any coordinate and in any quarter of a condition, less what chance gives.
    """

    network: ConditionalFlow
    coordinates: SourceMap
    misfit: float

    @classmethod
    def train(
        cls,
        sources: Sources,
        conditions: Array,
        weight: Array,
        support: Support,
        settings: FillSettings,
        *,
        seed: int,
        device: torch.device,
        key: str,
        state_file: Path | None,
        progress: Progress,
    ) -> "SourceFlow":
        """Fit the flows.

        Args:
            sources: The found injections.
            conditions: Their standardised templates and statistics, (rows, conditions).
            weight: The expected count that each stands for, (rows,).
            support: The masses and redshifts that they fill.
            settings: The ensemble's size and training.
            seed: The seed of the initial weights and of the batches.
            device: Where to train.
            key: A hash of the data. A saved state is used only if it has the same one.
            state_file: Where the state is saved, so that a killed training can resume.
            progress: A function that is told how far the training is.
        """
        coordinates = SourceMap(support, tuple(name for name in SPIN_RANGES if name in sources))
        points = torch.tensor(coordinates.points(sources))
        given, size = torch.tensor(conditions), weight.sum() ** 2 / (weight**2).sum()
        network = ConditionalFlow(
            points.shape[1], given.shape[1], settings.members, _WIDTH, _PIECES, seed
        )
        network.set_scales(points, given)
        network.to(device)
        points, given = (x.to(device, torch.float32) for x in (points, given))
        is_used = halves(len(weight), settings.members, seed)
        used, unseen = (
            torch.as_tensor(np.cumsum(weight * mask, axis=1), device=device)
            for mask in (is_used, ~is_used)
        )

        def loss(generator: torch.Generator) -> Tensor:
            rows = stratified(used, settings.batch, generator)
            squares = sum(layer.square().sum() for layer in network.links.layers)
            penalty = _WEIGHT_PRIOR * squares / (settings.members * size)
            return penalty - network(points[rows], given[rows])[0].mean()

        tested = stratified(unseen, _TESTED_ROWS, torch.Generator(device).manual_seed(seed))
        fit(
            network,
            loss,
            Schedule(settings.steps, _LEARNING_RATE, check_every=math.ceil(settings.steps / 6)),
            seed=seed,
            validation_loss=lambda: -float(network(points[tested], given[tested])[0].mean()),
            state_file=state_file,
            data_key=key,
            stage="Training the posteriors of triggers",
            progress=progress,
        )
        network.requires_grad_(False)
        levels = network(points[tested], given[tested])[1].flatten(0, 1).cpu()
        return cls(network, coordinates, _misfit(levels, given[tested].flatten(0, 1).cpu(), size))

    def sample(self, uniform: np.ndarray, conditions: Array) -> Sources:
        """Turn `uniform` points (members, rows, coordinates) into sources, each (members × rows,).

        `conditions` is (rows, conditions), and is the same for every member.
        """
        like, parts = self.network.trend, []
        for start in range(0, len(conditions), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            levels, given = (torch.tensor(x).to(like) for x in (uniform[:, rows], conditions[rows]))
            parts.append(self.network.sample(levels, given.expand(len(levels), -1, -1)).cpu())
        return self.coordinates.sources(torch.cat(parts, 1).flatten(0, 1).double().numpy())

    def save(self, path: Path) -> None:
        """Write the flows to the safetensors file `path`."""
        about = asdict(self.coordinates) | {"misfit": self.misfit, "members": self.network.members}
        save_tensors(path, _KIND, self.network.state_dict(), about)

    @classmethod
    def load(cls, path: Path, device: torch.device) -> "SourceFlow":
        """Read what `save` wrote, onto `device`."""
        tensors, about = load_tensors(path, _KIND)
        inputs, dimensions = tensors["trend"].shape
        network = ConditionalFlow(dimensions, inputs - 1, about["members"], _WIDTH, _PIECES)
        network.load_state_dict(tensors)
        coordinates = SourceMap(Support(**about["support"]), tuple(about["spins"]))
        return cls(network.requires_grad_(False).to(device), coordinates, about["misfit"])


def _misfit(levels: Tensor, conditions: Tensor, size: float) -> float:
    """`SourceFlow.misfit`, from quantiles (rows, coordinates) of `size` effective rows."""
    distances = [
        (own.sort(0).values - torch.linspace(0, 1, len(own))[:, None]).abs().max().item()
        for column in conditions.T
        for own in levels[column.argsort(stable=True)].chunk(_GROUPS)
    ]
    # By the Dvoretzky–Kiefer–Wolfowitz inequality, chance passes this once in a thousand times.
    tests, variance = len(distances) * levels.shape[1], _GROUPS * (1 / size + 1 / len(levels))
    return max(max(distances) - math.sqrt(variance * math.log(2000 * tests) / 2), 0.0)
