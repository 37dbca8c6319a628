"""The last step in training p_det: a linear correction, its χ_p terms and its covariance.

With the networks held fixed, the correction is a generalised linear model. Newton's method finds
its optimum exactly, which removes the jitter of stochastic training. Its covariance is the sandwich
estimate (White 1982, Econometrica 50, 1), which gives the error of any integral over p_det.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from flowpop.devices import full_precision, is_first_rank
from flowpop.emulators.pdet_network import CHI_P_TERMS, MEMBERS, CorrectedEnsemble
from flowpop.files import fingerprint
from flowpop.learning.storage import load_state, save_tensors
from flowpop.progress import Progress

_STAGE = "Correcting p_det"
# The number of Newton steps.
_PASSES = 4
_CHUNK = 2**12
# The curvature and the scatter of the gradient need only this many points each.
_MATRIX_POINTS = 2**16
# The coefficients have a normal prior, which sets the error where no injection was found. These are
# its standard deviations in the logit: from all hidden units together, and from each other term.
# The first is wide, since a tighter one understates the error for narrow populations.
_PRIOR_HIDDEN, _PRIOR_OTHER = 3.0, 0.5
# A richer dependence on χ_p must predict held-out injections better by this many nats. For a single
# term, that asks for a coefficient two standard deviations from zero.
_LEAST_GAIN = 1.0


class Points(NamedTuple):
    """Sources, with their `features` (points, features) and `weights` (points, thresholds)."""

    features: Tensor
    weights: Tensor


@torch.no_grad()
@full_precision()
def fit_correction(
    network: CorrectedEnsemble,
    found: Points,
    quadrature: Points,
    state_file: Path | None,
    progress: Progress,
) -> tuple[str, dict[str, float]]:
    """Fit the correction of `network` in place.

    It minimises Σ weight · p over `quadrature` less Σ weight · ln p over `found`.

    Args:
        network: The trained ensemble.
        found: The found injections, weighted so that each counts about once.
        quadrature: Quasi-random points in their own order, whose weights are on the same scale.
        state_file: A job that was killed continues from this file.
        progress: Is told how far the fit is.

    Returns:
        The name of the dependence on χ_p that was chosen, and what each such dependence gains over
        none in the log likelihood of held-out injections.
    """
    progress(_STAGE, 0.0)
    fit = _Fit(network, found, quadrature)
    key = fingerprint(*(x.cpu().numpy() for x in (*network.state_dict().values(), *found)))
    state, description = load_state(state_file, _STAGE, key)
    state = state or fit.start()
    for done in range(description.get("done", 0), _PASSES):
        if state_file and is_first_rank():
            save_tensors(state_file, _STAGE, state, {"key": key, "done": done})
        progress(_STAGE, (done + 1) / (_PASSES + 1))
        state = fit.improved(state)
    form, gains = fit.choose_chi_p(state)
    size = fit.size(form)
    inverse = torch.linalg.inv(state["curvature"][:, :size, :size])
    # The prior counts as scatter too, so the error is the prior's where there are no injections.
    scatter = (state["scatter"] + fit.precision.diag())[:, :size, :size]
    network.error_root[:, :size, :size] = (inverse @ _root(scatter)).to(network.error_root)
    network.coefficients.copy_(state["coefficients"].float())
    progress(_STAGE, 1.0)
    return form, gains


class _Fit:
    """Newton's method with a fixed curvature, for every threshold at once.

    Its state is in double precision on the CPU, where the small matrices are also solved.
    """

    def __init__(self, network: CorrectedEnsemble, found: Points, quadrature: Points) -> None:
        self.network, self.found, self.quadrature = network, found, quadrature
        self.hidden = MEMBERS * (network.mlp.layers[-1].shape[1] - 1)
        _, terms = network.expansion(quadrature.features[:_CHUNK])
        self.precision = torch.full((terms.shape[1],), _PRIOR_OTHER**-2, dtype=torch.float64)
        length = terms[:, : self.hidden].square().sum(1).median().item()
        self.precision[: self.hidden] = length / _PRIOR_HIDDEN**2

    def size(self, form: str) -> int:
        """The number of terms that are fitted under this dependence on χ_p."""
        return self.hidden + 1 + CHI_P_TERMS[form]

    def start(self) -> dict[str, Tensor]:
        """The state with no correction."""
        coefficients = torch.zeros(self.network.coefficients.shape, dtype=torch.float64)
        loss, gradient = self._loss_and_gradient(coefficients)
        # The first Sobol points are an even quadrature; the injections may be in any order.
        first, spread = slice(_MATRIX_POINTS), slice(None, None, 1 + len(self.found[0]) // 2**17)
        curvature = self._moments(self.quadrature, first, are_found=False)
        return {
            "coefficients": coefficients,
            "loss": loss,
            "gradient": gradient,
            "first_gradient": gradient,
            "step": torch.ones_like(loss),
            "curvature": curvature + self.precision.diag(),
            "scatter": self._moments(self.found, spread, are_found=True),
        }

    def choose_chi_p(self, state: dict[str, Tensor]) -> tuple[str, dict[str, float]]:
        """The dependence on χ_p that the injections demand, at the campaign's own threshold.

        Each injection is held out in turn. To second order, that takes tr(curvature⁻¹ · scatter)
        off the gain in log likelihood (Stone 1977, J. R. Stat. Soc. B 39, 44).
        """
        gains = {}
        for form in CHI_P_TERMS if self.network.with_spins else ["none"]:
            own = slice(self.size(form))
            inverse = torch.linalg.inv(state["curvature"][0, own, own])
            gradient, scatter = state["first_gradient"][0, own], state["scatter"][0, own, own]
            gains[form] = (gradient @ inverse @ gradient / 2 - (inverse * scatter).sum()).item()
        chosen = "none"
        for form, gain in gains.items():
            if gain > gains[chosen] + _LEAST_GAIN:
                chosen = form
        return chosen, {form: gain - gains["none"] for form, gain in gains.items()}

    def improved(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """The state after one step. One that raises the loss is undone, and later ones halved."""
        own = slice(self.size(self.choose_chi_p(state)[0]))
        change = torch.linalg.solve(state["curvature"][:, own, own], state["gradient"][:, own])
        trial = state["coefficients"].clone()
        trial[:, own] -= state["step"][:, None] * change
        loss, gradient = self._loss_and_gradient(trial)
        better = loss < state["loss"]
        return state | {
            "coefficients": torch.where(better[:, None], trial, state["coefficients"]),
            "gradient": torch.where(better[:, None], gradient, state["gradient"]),
            "loss": torch.where(better, loss, state["loss"]),
            "step": torch.where(better, state["step"], state["step"] / 2),
        }

    def _chunks(self, points: Points, rows: slice) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The uncorrected logits, the terms and the weights."""
        for features, weights in zip(*(x[rows].split(_CHUNK) for x in points), strict=True):
            yield *self.network.expansion(features), weights

    def _loss_and_gradient(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        single = coefficients.T.to(self.network.coefficients)
        gradient = (self.precision * coefficients).to(single.device)
        loss = (self.precision * coefficients.square()).sum(1).to(single.device) / 2
        for logits, terms, weights in self._chunks(self.quadrature, slice(None)):
            chance = torch.addmm(logits, terms, single).sigmoid()
            loss += (weights * chance).double().sum(0)
            gradient += (weights * chance * (1 - chance)).T @ terms
        for logits, terms, weights in self._chunks(self.found, slice(None)):
            corrected = torch.addmm(logits, terms, single)
            loss -= (weights * logsigmoid(corrected)).double().sum(0)
            gradient -= (weights * (-corrected).sigmoid()).T @ terms
        return loss.cpu(), gradient.cpu()

    def _moments(self, points: Points, rows: slice, are_found: bool) -> Tensor:
        """One of the sandwich estimate's two matrices, (thresholds, terms, terms).

        The quadrature's points give the loss's expected curvature, and the found injections give
        the covariance of its gradient. Either is estimated from only some `rows`.
        """
        total = torch.zeros_like(self.network.error_root, dtype=torch.float64)
        for logits, terms, weights in self._chunks(points, rows):
            chance = logits.sigmoid()
            factors = (1 - chance) * (weights if are_found else (weights * chance).sqrt())
            # Tiny values are set to zero, since their products would be slow subnormal numbers.
            for index, factor in enumerate(torch.threshold(factors, 1e-8, 0.0).T):
                scaled = factor[:, None] * terms
                total[index] += scaled.T @ scaled
        return total.cpu() * len(points.features) / len(points.features[rows])


def _root(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp(min=0).sqrt()[..., None, :]
