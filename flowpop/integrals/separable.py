"""Per-sample sums in single precision, with every one-dimensional factor read from a table."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from flowpop.integrals.base import Integrand
from flowpop.integrals.exact import Exact
from flowpop.integrals.nodes import Axis, tabulate
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper

_NODES = {"mass_1_source": 1024, "mass_2_source": 1024}
_OTHER_NODES = 256
_RESOLUTION = 0.004


class Separable(Exact):
    """Serves any model. Factors of several coordinates are evaluated at each sample.

    `hyper` is any batch, to show the model's structure. `refinement` multiplies the nodes.
    """

    _BATCH = 64
    _ELEMENTS = 2**18

    def __init__(
        self, integrand: Integrand, device: torch.device, hyper: Hyper, refinement: float = 1.0
    ) -> None:
        support = integrand.model.support
        super().__init__(
            integrand, device, Domain(support, torch.float32, device, _RESOLUTION / refinement)
        )
        factors = self.model.factors(hyper, Domain(support))
        self.tables: dict[str, tuple[Tensor, Tensor, Tensor]] = {}
        for name in sorted({factor.axes[0] for factor in factors if len(factor.axes) == 1}):
            values = integrand.coordinates[name]
            axis = Axis(name, values, int(refinement * _NODES.get(name, _OTHER_NODES)))
            position = axis.position(values)
            first = np.minimum(position.astype(int), axis.count - 2)
            self.tables[name] = (
                self.domain.tensor(axis.nodes)[:, None],
                torch.tensor(first[:, None] + np.arange(2), dtype=torch.int32, device=device),
                self.domain.tensor(np.stack([first + 1 - position, position - first], axis=1)),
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
