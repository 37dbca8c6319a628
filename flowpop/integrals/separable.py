"""Per-sample sums in single precision, with every one-dimensional factor read from a table."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from flowpop.integrals.base import Integrand
from flowpop.integrals.exact import Exact
from flowpop.integrals.nodes import Guide, stencil, tabulate, unwarp, warp
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper

_NODES = {"mass_1_source": 512, "mass_2_source": 384}
_OTHER_NODES = 192
_RESOLUTION = 0.006


class Separable(Exact):
    """Serves any model. Factors of several coordinates are evaluated at each sample.

    `guide` is a batch of typical hyper-parameters, and `refinement` multiplies the node counts.
    """

    _BATCH = 128
    _ELEMENTS = 2**18

    def __init__(
        self, integrand: Integrand, device: torch.device, guide: Hyper, refinement: float = 1.0
    ) -> None:
        resolution = _RESOLUTION / refinement
        super().__init__(
            integrand, device, Domain(integrand.model.support, torch.float32, device, resolution)
        )
        survey = Guide(integrand, guide, resolution)
        self.tables: dict[str, tuple[Tensor, Tensor, Tensor]] = {}
        for axis in sorted({factor.axes[0] for factor in survey.factors if len(factor.axes) == 1}):
            nodes = survey.place_nodes(axis, int(refinement * _NODES.get(axis, _OTHER_NODES)), 2)
            first, weights = stencil(nodes, warp(axis, integrand.coordinates[axis]), 2)
            self.tables[axis] = (
                self.domain.tensor(unwarp(axis, nodes))[:, None],
                torch.tensor(first[:, None] + np.arange(2), dtype=torch.int32, device=device),
                self.domain.tensor(weights.clip(0, 1)).contiguous(),
            )

    def _density(self, hyper: Hyper) -> Callable[[slice], Tensor]:
        factors = self.model.factors(hyper, self.domain)
        batch = len(next(iter(hyper.values())))
        lookups = [
            (tabulate(factors, axis, nodes, batch).contiguous(), index, weights)
            for axis, (nodes, index, weights) in self.tables.items()
        ]
        joint = [factor for factor in factors if len(factor.axes) > 1]

        def density(rows: slice) -> Tensor:
            # A bag of two rows is linear interpolation, in one fused and vectorised pass.
            parts = [
                embedding_bag(index[rows], table, mode="sum", per_sample_weights=weights[rows])
                for table, index, weights in lookups
            ]
            parts += [f.density(*(self.columns[axis][rows] for axis in f.axes)) for f in joint]
            values = parts[0] if lookups else parts[0].clone()
            for part in parts[1:]:
                values = values * part if torch.is_grad_enabled() else values.mul_(part)
            return values

        return density
