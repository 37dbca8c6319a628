"""The exact sums, which check all others: the model at every sample, in double precision."""

import torch
from torch import Tensor

from flowpop.integrals.integrand import Integrand
from flowpop.integrals.integrator import Batch, SampleSum
from flowpop.population.component import Factor, product
from flowpop.population.domain import Domain
from flowpop.population.expansion.frame import in_source_frame
from flowpop.population.priors import batch_size


class Direct(SampleSum):
    """The Monte Carlo sums of `integrand`. They are exact unless a lower precision is asked for."""

    def __init__(
        self, integrand: Integrand, device: torch.device, dtype: torch.dtype = torch.float64
    ) -> None:
        super().__init__(integrand, device, elements_on_cpu=2**20 // dtype.itemsize)
        self.most_points = 128 if device.type == "cpu" else 1024
        self.domain = Domain(integrand.model.support, dtype, device)
        self._columns = {n: self.domain.tensor(x)[:, None] for n, x in integrand.sources.items()}
        self._columns |= {key: values.to(device) for key, values in integrand.bases.items()}
        self._weights = self.domain.tensor(integrand.weights[:, None] * integrand.blend)

    def on(self, integrand: Integrand) -> "Direct":
        return Direct(integrand, self.device, self.domain.dtype)

    def summands(self, batch: Batch, rows: slice) -> Tensor:
        columns = {name: column[rows] for name, column in self._columns.items()}
        model, weights = self.integrand.model, self._weights[rows, :, None]
        if frame := model.frame:
            shifts = batch.once("shifts", lambda: frame.shifts(batch.cast(self.domain.dtype)))
            columns, change = in_source_frame(columns, shifts, model.reach)
            weights = weights * change[:, None]
        first, *others = (
            product(factors, columns) * weights[:, index]
            for index, factors in enumerate(batch.once("factors", lambda: self._factors(batch)))
        )
        total = sum(others, first).expand(-1, batch_size(batch))
        return total if model.is_built_in else torch.where(total < 0, torch.nan, total)

    def _factors(self, batch: Batch) -> list[list[Factor]]:
        def with_constant_computed(factors: list[Factor]) -> list[Factor]:
            """A normalising constant is computed now, instead of once for each chunk."""
            constant = product([factor for factor in factors if not factor.axes], {})
            return [Factor((), lambda: constant), *(factor for factor in factors if factor.axes)]

        factors = self.integrand.model.factors(batch.cast(self.domain.dtype), self.domain)
        return [with_constant_computed(own) for own in factors]
