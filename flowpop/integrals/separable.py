"""Per-sample sums in single precision, with every one-dimensional factor read from a table."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from flowpop.integrals.base import Integrand
from flowpop.integrals.exact import Exact
from flowpop.integrals.nodes import Axis, tabulate
from flowpop.population.component import Factor
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper

# Along a table's only axis, and along each of two.
_MASS_NODES = (1024, 192)
_OTHER_NODES = (256, 24)
_RESOLUTION = 0.001


def _is_tabulated(factor: Factor) -> bool:
    return len(factor.axes) == 1 or (len(factor.axes) == 2 and factor.smooth)


class Separable(Exact):
    """Serves any model. Factors of several coordinates are evaluated per sample, unless smooth.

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
        tabulated = {f.axes for f in self.model.structure(hyper) if _is_tabulated(f)}
        self.tables = {
            axes: self._lookup(integrand, axes, refinement) for axes in sorted(tabulated)
        }

    def _lookup(
        self, integrand: Integrand, names: tuple[str, ...], refinement: float
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """A table's nodes, and for each sample the rows and weights that interpolate it."""
        count = len(integrand.weights)
        index, weights, nodes = np.zeros((count, 1), int), np.ones((count, 1)), []
        for name in names:
            values = integrand.coordinates[name]
            size = (_MASS_NODES if name.endswith("_source") else _OTHER_NODES)[len(names) > 1]
            axis = Axis(name, values, int(refinement * size))
            position = axis.position(values)[:, None]
            first = np.minimum(position.astype(int), axis.count - 2)
            index = np.hstack([axis.count * index + first + side for side in (0, 1)])
            weights = np.hstack([weights * (first + 1 - position), weights * (position - first)])
            nodes.append(axis.nodes)
        mesh = (self.domain.tensor(one).view(-1, 1) for one in np.meshgrid(*nodes, indexing="ij"))
        return (
            dict(zip(names, mesh, strict=True)),
            torch.tensor(index, dtype=torch.int32, device=self.domain.device),
            self.domain.tensor(weights),
        )

    def _density(self, hyper: Hyper) -> Callable[[slice], Tensor]:
        factors = self.model.factors(hyper, self.domain)
        batch = len(next(iter(hyper.values())))
        tabulated = list(filter(_is_tabulated, factors))
        lookups = [
            (tabulate(tabulated, nodes, batch).contiguous(), index, weights)
            for nodes, index, weights in self.tables.values()
        ]
        joint = [factor for factor in factors if not _is_tabulated(factor)]

        def density(rows: slice) -> Tensor:
            # A bag of rows is linear interpolation, in one fused and vectorised pass.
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
