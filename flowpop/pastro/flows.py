"""The networks behind flow p_astro. This is the only module that imports nflows.

    dN_c / (dT dρ̃²) = N_c · p(T) · 2 P(c | T) · p(ρ̃² | T, c)

for a class c, foreground or background, and a template T. p(T) is the mean of the two classes'
template densities. It cancels in p_astro, so its hard edges and gaps cost no accuracy.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from nflows.transforms import (
    CompositeTransform,
    MaskedPiecewiseRationalQuadraticAutoregressiveTransform,
    ReversePermutation,
)
from nflows.transforms.splines import rational_quadratic_spline
from torch import Tensor, nn

from flowpop.cosmology import Array
from flowpop.learning.mlp import MLP

_COMPONENTS = 3
# The spline acts on the cube root of the survival probability, between these survivals.
_ROOT = 3
_SURVIVAL_KNOTS = (0.0, 0.02, 0.15, 0.45, 0.75, 0.92, 1.0)
_BINS = len(_SURVIVAL_KNOTS) - 1
# Small, so that the spline bends the tails' law only where the triggers insist.
_SPLINE_SCALE = 0.1
_UNIT_SLOPE = math.log(math.expm1(1 - 1e-3))
# Smooth steps along each column let the odds follow narrow peaks and cut-offs.
_STEPS = 12
_STEP_HEIGHT = 0.3

# Where the prior centres the components, foreground then background. The foreground's tail index
# 2/3 is (ρ̃²)^−5/2; the background is a nearly exponential core and two slower glitch parts.
_LOG_WEIGHTS = ((0.0, -3.0, -3.0), (0.0, -2.0, -4.0))
_LOG_SCALES = ((0.0, -1.0, 1.0), (0.0, 1.0, 2.0))
_LOG_INDICES = ((math.log(2 / 3),) * 3, (-4.0, -3.0, -2.3))


class TemplateFlow(nn.Module):
    """ln p(T) on the unit box: autoregressive splines, which keep a hard edge at its walls."""

    def __init__(self, dimensions: int, seed: int = 0) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            first, second = (
                MaskedPiecewiseRationalQuadraticAutoregressiveTransform(
                    dimensions, hidden_features=32, num_bins=8, num_blocks=1
                )
                for _ in range(2)
            )
        self.transform = CompositeTransform([first, ReversePermutation(dimensions), _Box(), second])

    def forward(self, points: Tensor) -> Tensor:
        return self.transform(points)[1]

    def sample(self, uniform: Tensor) -> Tensor:
        return self.transform.inverse(uniform)[0].clamp(0, 1)


class _Box(nn.Module):
    """Rounding can carry a spline's output just past a wall, which the next one refuses."""

    def forward(self, points: Tensor, context: None = None) -> tuple[Tensor, float]:
        return points.clamp(0, 1), 0.0

    inverse = forward


class StatisticFlows(nn.Module):
    """An ensemble of ln p_f(T)/p_b(T) and of ln p(ρ̃² | T, c) for both classes.

    The conditional flow maps the excess over the threshold to its survival probability under a
    mixture of generalised Pareto laws, which has a hard edge and explicit tails, and then through
    a spline. The template sets the parameters of both.
    """

    excess_scale: Tensor
    step_edges: Tensor
    centre: Tensor
    log_bins: Tensor

    def __init__(self, dimensions: int, members: int, width: int, seed: int = 0) -> None:
        super().__init__()
        outputs = 3 * _COMPONENTS + 2 * _BINS + 1
        self.odds = MLP([dimensions * (1 + _STEPS), width, width, 1], members, seed)
        self.laws = MLP([dimensions, width // 2, width // 2, outputs], 2 * members, seed + 1)
        with torch.no_grad():
            self.odds.layers[-1].mul_(0.1)
            self.laws.layers[-1].mul_(0.1)
        self.members = members
        self.register_buffer("excess_scale", torch.ones(2))
        self.register_buffer("step_edges", torch.zeros(dimensions, _STEPS + 1))
        centre = torch.tensor([_LOG_WEIGHTS, _LOG_SCALES, _LOG_INDICES])
        self.register_buffer("centre", centre.mT[..., None, None].contiguous())
        self.register_buffer(
            "log_bins", (torch.tensor(_SURVIVAL_KNOTS) ** (1 / _ROOT)).diff().log()
        )

    def set_scales(self, features: Array, median_excess: Sequence[float]) -> None:
        """Space the steps between evenly and by equal counts, and give each class its unit."""
        quantiles = np.quantile(features, np.linspace(0, 1, _STEPS + 1), axis=0)
        even = np.linspace(quantiles[0], quantiles[-1], _STEPS + 1)
        self.step_edges.copy_(torch.tensor((quantiles + even).T / 2))
        self.excess_scale.copy_(torch.tensor(median_excess))

    def log_odds(self, features: Tensor) -> Tensor:
        """ln p_f(T)/p_b(T), (members, rows), of features ([members,] rows, dimensions)."""
        widths = self.step_edges.diff() + 1e-6
        offsets = (features[..., None] - self.step_edges[:, :-1]) / widths - 0.5
        steps = _STEP_HEIGHT * torch.tanh(1.5 * offsets).flatten(-2)
        return self.odds(torch.cat([features, steps], dim=-1))[..., 0]

    def log_prob(self, features: Tensor, excess: Tensor) -> Tensor:
        """ln p(ρ̃² | T, c) as (class, members, rows). The inputs broadcast to that shape."""
        features = features.expand(2, self.members, -1, -1).flatten(0, 1)
        outputs = self.laws(features).unflatten(0, (2, self.members))
        mixture, spline = outputs.split([3 * _COMPONENTS, 2 * _BINS + 1], dim=-1)
        # Components lead, because reductions over a short last axis are slow.
        mixture = mixture.movedim(-1, 0).contiguous().unflatten(0, (3, _COMPONENTS)) + self.centre
        log_weight = mixture[0] - mixture[0].logsumexp(0)
        # A much narrower component would collapse onto statistics rounded to the threshold.
        log_scale = mixture[1].clamp(-3.5, 15) + self.excess_scale.log()[:, None, None]
        index = mixture[2].clamp(-10, 2).exp()
        stretch = torch.log1p(index * excess * torch.exp(-log_scale))
        log_survival = log_weight - stretch / index
        log_density = (log_survival - stretch - log_scale).logsumexp(0)
        return log_density + self._log_bend(log_survival.logsumexp(0), spline * _SPLINE_SCALE)

    def _log_bend(self, log_survival: Tensor, parameters: Tensor) -> Tensor:
        """The spline's factor on the density. It is constant far out, so the tails survive."""
        root = (log_survival / _ROOT).clamp(-12, 0).exp()
        heights, slopes = parameters.split([_BINS, _BINS + 1], dim=-1)
        bent, log_slope = rational_quadratic_spline(
            root, self.log_bins.expand_as(heights), self.log_bins + heights, slopes + _UNIT_SLOPE
        )
        return log_slope + (_ROOT - 1) * torch.log(bent / root)
