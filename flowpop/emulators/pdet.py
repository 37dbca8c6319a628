"""An ensemble of networks for the probability that a source is found, p_det(θ)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from flowpop.cosmology import Array
from flowpop.data.samples import MASS_REDSHIFT, SPINS, Injections, Samples
from flowpop.emulators.library import locate
from flowpop.emulators.quadrature import Proposal
from flowpop.errors import InputError
from flowpop.integrals.direct import Direct
from flowpop.integrals.integrand import Integrand, SampleSet
from flowpop.integrals.integrator import Batch, Integrals, Integrator, integrate
from flowpop.learning.mlp import MLP
from flowpop.learning.storage import load_tensors, save_tensors
from flowpop.population.coordinates import Support, effective_spin, precessing_spin
from flowpop.population.drawing import Coordinates, SpinMap, draw_sources
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, Values, as_hyper, batch_size, select

MEMBERS = 4

_POINTS = 2**16
_PILOT = 2**14


def raw_features(sources: Mapping[str, Tensor], with_spins: bool) -> Tensor:
    """What sets a signal's loudness. The first is ln(distance) less the inspiral's mass scaling."""
    mass, ratio, redshift = (sources[name] for name in MASS_REDSHIFT)
    log_chirp = mass.log() + 0.6 * ratio.log() - 0.2 * ratio.log1p() + redshift.log1p()
    # The network absorbs the difference between this and any cosmology's luminosity distance.
    log_distance = redshift.clamp(min=1e-6).log() + 0.6 * redshift.log1p()
    features = [log_distance - 5 / 6 * log_chirp, log_chirp, ratio.log()]
    if with_spins:
        features += [effective_spin(sources), precessing_spin(sources)]
    return torch.stack(features, dim=-1)


class PDetNetwork(nn.Module):
    """Features to logits (members, points, thresholds), which fall as the threshold rises."""

    centre: Tensor
    scale: Tensor
    reach: Tensor

    def __init__(self, inputs: int, hidden: list[int], thresholds: int, seed: int = 0) -> None:
        super().__init__()
        self.mlp = MLP([inputs, *hidden, thresholds], MEMBERS, seed)
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(inputs))
        self.register_buffer("reach", torch.zeros(2))

    def forward(self, features: Tensor) -> Tensor:
        distance, (nearest, farthest) = features[..., :1], self.reach
        # Nearer than any found injection p_det is constant; farther than all, it falls steeply.
        inside = torch.cat([distance.clamp(nearest, farthest), features[..., 1:]], dim=-1)
        outputs = self.mlp((inside - self.centre) / self.scale)
        logit = outputs[..., :1] - 6 * softplus(distance - self.centre[0], beta=3)
        logit = logit - 10 * (distance - farthest).clamp(min=0)
        return torch.cat([logit, logit - softplus(outputs[..., 1:] - 2).cumsum(-1)], dim=-1)


@dataclass(frozen=True, eq=False)
class PDetEmulator:
    """`card` says what it was trained on, where it holds and how well it does."""

    network: PDetNetwork
    card: dict[str, Any]
    source: str = "the newly trained p_det emulator"

    @property
    def support(self) -> Support:
        return Support(**self.card["support"])

    @property
    def coordinates(self) -> tuple[str, ...]:
        return (*MASS_REDSHIFT, *(SPINS if self.card["with_spins"] else ()))

    def __call__(self, sources: Values, ifar_threshold_yr: float | None = None) -> Tensor:
        """p_det at each source, differentiably. The default threshold is the campaign's own."""
        return self.members(self._checked(sources), ifar_threshold_yr).mean(0)

    def members(self, sources: Mapping[str, Tensor], ifar_threshold_yr: float | None) -> Tensor:
        """Each member's p_det, (members, ...), for sources known to be in range."""
        position = self._threshold_position(ifar_threshold_yr)
        features = raw_features(sources, self.card["with_spins"])
        weights = {n: w.detach().to(features) for n, w in self.network.state_dict().items()}
        flat = features.reshape(-1, features.shape[-1])
        parts = [
            torch.func.functional_call(self.network, weights, part) for part in flat.split(8192)
        ]
        logits = torch.cat(parts, dim=1)
        logit = torch.lerp(
            logits[..., math.floor(position)], logits[..., math.ceil(position)], position % 1
        )
        return logit.sigmoid().reshape(MEMBERS, *features.shape[:-1])

    def _threshold_position(self, threshold: float | None) -> float:
        knots = self.card["thresholds_yr"]
        threshold = knots[0] if threshold is None else threshold
        if not knots[0] * (1 - 1e-6) <= threshold <= knots[-1] * (1 + 1e-6):
            raise InputError(
                f"{self.source} serves thresholds from {knots[0]:g} to {knots[-1]:g} yr, "
                f"not {threshold:g} yr."
            )
        return float(np.interp(np.log(threshold), np.log(knots), np.arange(len(knots))))

    def _checked(self, sources: Values) -> dict[str, Tensor]:
        if missing := [name for name in self.coordinates if name not in sources]:
            raise InputError(f"{self.source} needs {', '.join(missing)} as well.")
        given = [sources[name] for name in self.coordinates]
        devices = [v.device for v in given if isinstance(v, Tensor) and v.device.type != "cpu"]
        tensors = [
            v if isinstance(v, Tensor) else torch.tensor(np.array(v, dtype=float)) for v in given
        ]
        moved = (tensor.to(devices[0]) if devices else tensor for tensor in tensors)
        columns = dict(zip(self.coordinates, torch.broadcast_tensors(*moved), strict=True))
        masses = self.support.mass_min, self.support.mass_max
        ranges = [masses, (0, 1), (0, self.support.redshift_max), (0, 1), (0, 1), (-1, 1), (-1, 1)]
        checks = [(*item, ends) for item, ends in zip(columns.items(), ranges, strict=False)]
        checks.append(("mass_2_source", columns["mass_1_source"] * columns["mass_ratio"], masses))
        for name, values, (low, high) in checks:
            if not ((values >= low - 1e-6 * abs(low)) & (values <= high * (1 + 1e-6))).all():
                raise InputError(
                    f"{name} is outside [{low:g}, {high:g}], where {self.source} holds."
                )
        return columns

    def vt(
        self, model: PopulationModel, values: Values, ifar_threshold_yr: float | None = None
    ) -> Tensor:
        """VT in Gpc³ yr at each point of `values`, with no injections at hand."""
        hyper = as_hyper(values)
        sums = Direct(self.quadrature(model, hyper, ifar_threshold_yr), torch.device("cpu"))
        return integrate(EnsembleMean(sums), hyper).log_value[:, 0].exp()

    def quadrature(
        self,
        model: PopulationModel,
        guide: Hyper,
        ifar_threshold_yr: float | None = None,
        refinement: int = 1,
    ) -> Integrand:
        """A weighted set for each member, gathered where the populations of `guide` are detected.

        Each has points of its own, so that the members' spread holds the quadrature's error too.
        """
        self.require_cover(model)
        guide = select(guide, slice(None, None, -(-batch_size(guide) // 96)))
        proposal = Proposal.of(self.card, model.support, SpinMap.of(model, guide).by_effective_spin)

        def detected(count: int, member: int) -> Samples:
            points = proposal.draw(count, seed=member)
            columns = {name: torch.from_numpy(v).float() for name, v in points.coordinates.items()}
            chance = self.members(columns, ifar_threshold_yr)[member]
            return replace(points, weight=chance.double().numpy())

        for _ in range(3):
            pilot = detected(_PILOT, 0)
            summands = model.density(pilot.coordinates, guide).detach().numpy()
            summands = summands * (pilot.weight / pilot.prior)[:, None]
            shares = (summands / (summands.sum(0) + 1e-300)).sum(1)
            if shares.any():
                proposal = proposal.adapted(pilot, shares)
        count = _POINTS * refinement
        scale = self.card["analysis_time_yr"] / count
        sets = [SampleSet(detected(count, n), scale, count, self.source) for n in range(MEMBERS)]
        return Integrand.of(model, sets, guide)

    def draw_detected(
        self,
        model: PopulationModel,
        values: Values,
        count: int,
        seed: int = 0,
        ifar_threshold_yr: float | None = None,
    ) -> Coordinates:
        """`count` sources that the search would find, from the population at `values`."""
        self.require_cover(model)

        def chance(sources: Mapping[str, Array]) -> Array:
            tensors = {name: torch.from_numpy(column).float() for name, column in sources.items()}
            return self.members(tensors, ifar_threshold_yr).mean(0).double().numpy()

        return draw_sources(model, values, count, seed, keep=chance)

    def require_cover(self, model: PopulationModel) -> None:
        """Refuse a model that reaches where the campaign had no injections."""
        own, other = self.support, model.support
        if (
            other.mass_min < own.mass_min
            or other.mass_max > own.mass_max
            or other.redshift_max > own.redshift_max
        ):
            raise InputError(f"{self.source} holds for {own}, but the model has {other}.")
        if not (self.card["with_spins"] or model.has_isotropic_spins):
            raise InputError(f"{self.source} has no spins, so it serves only isotropic ones.")

    def require_match(self, injections: Injections, threshold_yr: float) -> None:
        """`injections` is the campaign before any further cut."""
        if self.card["injections"] != injections.fingerprint():
            raise InputError(
                f"{self.source} was trained on other injections than {injections.source}. "
                "Train one with `flowpop train pdet`."
            )
        self._threshold_position(threshold_yr)

    def save(self, path: str | Path) -> None:
        save_tensors(Path(path), "pdet", self.network.state_dict(), self.card)

    @classmethod
    def load(cls, name_or_path: str | Path) -> "PDetEmulator":
        """From a file, or by the name of a shipped checkpoint."""
        tensors, card = load_tensors(locate(name_or_path), "pdet")
        network = PDetNetwork(len(tensors["centre"]), card["hidden"], len(card["thresholds_yr"]))
        network.load_state_dict(tensors)
        return cls(network, card, str(name_or_path))


class EnsembleMean:
    """One VT from the members', with their spread standing in for the Monte Carlo variance."""

    def __init__(self, members: Integrator) -> None:
        self.members, self.most_points = members, members.most_points

    def __call__(self, batch: Batch) -> Integrals:
        floored = self.members(batch).log_value.clamp(min=-1e4)
        mean = floored.logsumexp(1, keepdim=True) - math.log(floored.shape[1])
        spread = (floored - mean).exp().var(1, keepdim=True)
        return Integrals(torch.where(mean > -9e3, mean, -torch.inf), spread)
