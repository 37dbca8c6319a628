"""The networks behind the p_det emulator: from a source's features to p_det and its error."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from flowpop.data.samples import MASS_REDSHIFT
from flowpop.learning.mlp import MLP
from flowpop.population.coordinates import effective_spin, precessing_spin

MEMBERS = 4
"""The number of networks in an ensemble."""

CHI_P_TERMS = {"none": 0, "linear": 1, "varying": 6}
"""The ways in which p_det may depend on χ_p, with the number of coefficients that each takes.

"varying" is a slope that changes with distance, mass, mass ratio, χ_eff and χ_p itself.
"""

# About the mean and the standard deviation of χ_p for isotropic spins.
_CHI_P_CENTRE, _CHI_P_SCALE = 0.5, 0.25


def raw_features(sources: Mapping[str, Tensor], with_spins: bool) -> Tensor:
    """The quantities that set a signal's loudness, which are the networks' inputs.

    Args:
        sources: The sources' coordinates, all of one shape.
        with_spins: Whether they have spins.

    Returns:
        (..., 3), or (..., 5) with spins. The first is the logarithm of the distance over the chirp
        mass to the power 5/6, to which an inspiral's amplitude is proportional. Then come the
        logarithms of the detector-frame chirp mass and of the mass ratio, and χ_eff and χ_p.
    """
    mass, ratio, redshift = (sources[name] for name in MASS_REDSHIFT)
    log_chirp = mass.log() + 0.6 * ratio.log() - 0.2 * ratio.log1p() + redshift.log1p()
    # The network absorbs the difference between this and any cosmology's luminosity distance.
    log_distance = redshift.clamp(min=1e-6).log() + 0.6 * redshift.log1p()
    features = [log_distance - 5 / 6 * log_chirp, log_chirp, ratio.log()]
    if with_spins:
        features += [effective_spin(sources), precessing_spin(sources)]
    return torch.stack(features, dim=-1)


class Ensemble(nn.Module):
    """`MEMBERS` networks for the logit of p_det, each fitted to half of the injections.

    Checkpoints of version 0.1 hold only this. Newer ones hold a `CorrectedEnsemble`.

    Args:
        inputs: How many of the features the networks read, counting from the first.
        hidden: The widths of their hidden layers.
        thresholds: The number of IFAR thresholds, each of which has an output.
        seed: Seed of the first weights.

    Attributes:
        centre: The mean of each input over the found injections.
        scale: Its standard deviation.
        reach: The range of the first feature, a scaled distance, over the found injections.
    """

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
        """The logits (members, points, thresholds), which fall as the threshold rises."""
        return self._logits(features, self.mlp.hidden(self._inputs(features)))

    def chance(self, features: Tensor, position: float) -> Tensor:
        """p_det, (points,). `position` is the threshold's index, which may be fractional."""
        return _at(self(features), position).sigmoid().mean(0)

    def errors(self, features: Tensor, position: float) -> Tensor:
        """Independent errors of ln p_det, (points, errors). The squares sum to its variance."""
        chances = _at(self(features), position).sigmoid().clamp(min=1e-30)
        return (chances / chances.mean(0) - 1).T / math.sqrt(MEMBERS - 1)

    def _inputs(self, features: Tensor) -> Tensor:
        # Nearer than any found injection, p_det is constant.
        distance = features[:, :1].clamp(*self.reach)
        inputs = torch.cat([distance, features[:, 1 : len(self.centre)]], dim=1)
        return (inputs - self.centre) / self.scale

    def _logits(self, features: Tensor, hidden: Tensor) -> Tensor:
        distance, outputs = features[:, :1], self.mlp.last_layer(hidden)
        # The fall with distance is built in, so the networks learn only a correction to it. Past
        # the typical found injection p_det falls as distance⁻⁶, and past the last as distance⁻¹⁶.
        logit = outputs[..., :1] - 6 * softplus(distance - self.centre[0], beta=3)
        logit = logit - 10 * (distance - self.reach[1]).clamp(min=0)
        # Each higher threshold takes a positive amount off the logit of the one before.
        return torch.cat([logit, logit - softplus(outputs[..., 1:] - 2).cumsum(-1)], dim=-1)


class CorrectedEnsemble(Ensemble):
    """The members' mean logit, plus a linear correction that is fitted to all the injections.

    The correction's terms are the members' last hidden layers, a constant and, with spins, the
    terms in χ_p. The members themselves do not read χ_p.

    Attributes:
        coefficients: The coefficient of each term, (thresholds, terms).
        error_root: A square root of their covariance, (thresholds, terms, terms).
    """

    coefficients: Tensor
    error_root: Tensor

    def __init__(self, with_spins: bool, hidden: list[int], thresholds: int, seed: int = 0) -> None:
        super().__init__(3 + with_spins, hidden, thresholds, seed)
        self.with_spins = with_spins
        terms = MEMBERS * hidden[-1] + 1 + with_spins * CHI_P_TERMS["varying"]
        self.register_buffer("coefficients", torch.zeros(thresholds, terms))
        self.register_buffer("error_root", torch.zeros(thresholds, terms, terms))

    def expansion(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The mean logits (points, thresholds), and the correction's terms (points, terms)."""
        inputs = self._inputs(features)
        hidden = self.mlp.hidden(inputs)
        terms = [*hidden, torch.ones_like(inputs[:, :1])]
        if self.with_spins:
            chi_p = (features[:, 4:] - _CHI_P_CENTRE) / _CHI_P_SCALE
            terms += [chi_p, chi_p * inputs, chi_p.square()]
        return self._logits(features, hidden).mean(0), torch.cat(terms, dim=1)

    def chance(self, features: Tensor, position: float) -> Tensor:
        """p_det with the correction, (points,)."""
        return self._corrected(*self.expansion(features), position)

    def errors(self, features: Tensor, position: float) -> Tensor:
        """The errors of ln p_det that the coefficients' covariance gives, (points, errors)."""
        logits, terms = self.expansion(features)
        missed = 1 - self._corrected(logits, terms, position)
        return missed[:, None] * (terms @ self.error_root[round(position)])

    def _corrected(self, logits: Tensor, terms: Tensor, position: float) -> Tensor:
        logits = logits + terms @ self.coefficients.T
        # Each threshold has its own correction, but p_det must not rise with the threshold.
        below, above = (
            logits[:, : knot + 1].amin(1) for knot in (math.floor(position), math.ceil(position))
        )
        return torch.lerp(below, above, position % 1).sigmoid()


def _at(logits: Tensor, position: float) -> Tensor:
    below, above = logits[..., math.floor(position)], logits[..., math.ceil(position)]
    return torch.lerp(below, above, position % 1)
