"""Choosing how many nodes each table needs, by measuring the error that it makes in ln L."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial, reduce
from operator import add

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from flowpop.cosmology import Array
from flowpop.integrals.groups import Group, Layout, Splits
from flowpop.integrals.integrand import Integrand
from flowpop.integrals.knots import BLOCKS, FINEST_CELLS, place_knots
from flowpop.integrals.moving import MovingTables
from flowpop.integrals.reduction import pick_rows, thinned
from flowpop.integrals.tables import Tables, even, log_product
from flowpop.population.component import Factor
from flowpop.population.coordinates import as_columns
from flowpop.population.domain import FINEST, Domain
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, as_hyper, batch_size, select

# The points of the guide at which nodes are placed.
_POINTS = 128
# A probe with more rows than this is thinned further, which bounds a fit's time and memory.
_MOST_ROWS = 2**15
# Even tables are judged at fewer points, since many sizes are tried.
_POINTS_FOR_EVEN = 32
# A table with sharp edges gets only this share of the tolerance. The reduced sums' fitted weights
# make up for most of a smooth table's error, but not for an error at an edge.
_SHARE_FOR_EDGES = 0.4
# A careful fit also counts the rms error of all points, each up to 2 nats, at this share.
_SHARE_FOR_RARE, _MOST_RARE_ERROR = 0.4, 2.0
# An error that the events and VT share cancels near the posterior, but not in VT itself or at
# another rate. So an error in ln VT also counts on its own, at this many nats for each unit.
_NATS_FOR_LOG_VT = 10
# The most nodes in a table of two coordinates, and in one of a sum, whose terms can have their own.
_MOST_IN_TWO_AXES, _MOST_FOR_A_SUM = 70_000, 5000
# A table of two axes is far quicker than its factors, so it may pass its tolerance by this much.
_LENIENCY = 4
# The relative error allowed in the integral that normalises a user's function.
_NORMALISATION_ERROR = 1e-3


class TableFitter:
    """Chooses tables, by comparing them with the model itself at some samples and some points.

    Args:
        probes: Thinned integrands, each with how much ln L changes with the logarithm of each of
            its sets' sums: about 1 for an event, and minus the number of events for VT. The
            last is the selection's.
        guide: Points of the region where the tables must hold.
        device: Where the tables are fitted and used.
        careful: Also limit the errors that only a few points in a hundred have, and give tables
            to the terms of every sum. Both the fit and the tables then take longer.
    """

    @torch.no_grad()
    def __init__(
        self,
        probes: Sequence[tuple[Integrand, Array]],
        guide: Hyper,
        device: torch.device,
        careful: bool = False,
    ) -> None:
        self._arguments = probes, guide, device
        probes = [_affordable(*probe) for probe in probes]
        self.model, self.device = probes[0][0].model, device
        guide = as_hyper(select(guide, slice(_POINTS)), device)
        self.points = batch_size(guide)
        fineness = _fineness(self.model, select(guide, slice(24)), device)
        self.domain = Domain(self.model.support, torch.float32, device, fineness)
        single = {name: values.float() for name, values in guide.items()}
        self._few = self.points if careful else min(self.points, _POINTS_FOR_EVEN)
        self._rare_share = _SHARE_FOR_RARE if careful else 0.0
        self.sources = {
            name: self._tensor(np.concatenate([probe.sources[name] for probe, _ in probes]))
            for name in probes[0][0].sources
        }
        columns = {name: values.float()[:, None] for name, values in self.sources.items()}
        for key in probes[0][0].bases:
            columns[key] = torch.cat([probe.bases[key] for probe, _ in probes]).to(device)
        factors = self.model.factors(single, self.domain)
        splits: Splits = "all" if careful else "large"
        can_split = _has_positive_terms(factors, columns)
        self.layout = Layout(self.model, guide, splits if can_split else "none")
        self.groups = self.layout.grouped(factors)
        self._few_groups = self.layout.groups(select(single, slice(self._few)), self.domain)
        shape = len(columns["redshift"]), self.points
        self.logs = {g: log_product(own, columns).expand(shape) for g, own in self.groups.items()}
        by_term, terms = self._leverage(probes), self.layout.terms
        self.leverage = {
            group: reduce(add, (by_term[:, n] for n, term in enumerate(terms) if term.has(group)))
            for group in self.groups
        }
        self._first_detected = sum(len(probe) for probe, _ in probes[:-1])
        self._vt_pull = probes[-1][1].sum()
        self._errors: dict[str, float] = {}

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def _leverage(self, probes: Sequence[tuple[Integrand, Array]]) -> Tensor:
        """d ln L / d ln(summand), as (rows, terms, points)."""
        terms = self.layout.terms
        logs = torch.stack(
            [reduce(add, (x for g, x in self.logs.items() if term.has(g))) for term in terms], 1
        )
        parts = []
        for (probe, pull), own in zip(probes, logs.split([len(p) for p, _ in probes]), strict=True):
            blend = probe.blend[:, [term.subpopulation for term in terms]]
            weights = self._tensor(probe.weights[:, None] * blend)[..., None]
            summands, owners = own.double().exp2() * weights, self._tensor(probe.owners)
            totals = summands.new_zeros(probe.set_count, self.points)
            totals.index_add_(0, owners, summands.sum(1))
            scale = self._tensor(pull)[:, None] / totals.clamp(min=1e-300)
            parts.append((summands * scale[owners, None]).nan_to_num(0, 0, 0).float())
        return torch.cat(parts)

    def _error(self, group: Group, knots: tuple[Tensor, ...]) -> float:
        """The rms error in ln L that this table alone would make, with its worst tenth capped."""
        table = Tables(self.layout, {group: knots}, self.domain)
        if table.key not in self._errors:
            logs = table.of_groups(self._few_groups, self._few).logs
            index, weights = table.taps(
                self.sources, next(t for t in self.layout.terms if t.has(group))
            )
            read = embedding_bag(index, logs, mode="sum", per_sample_weights=weights)
            changes = (read - self.logs[group][:, : self._few]).clamp(-30, 4).exp2() - 1
            changes *= self.leverage[group][:, : self._few]
            in_vt = changes[self._first_detected :].sum(0) / self._vt_pull
            errors = torch.hypot(changes.sum(0), _NATS_FOR_LOG_VT * in_vt)
            usual = errors.minimum(errors.quantile(0.9))
            rare = self._rare_share * errors.clamp(max=_MOST_RARE_ERROR)
            self._errors[table.key] = max(x.square().mean().sqrt().item() for x in (usual, rare))
        return self._errors[table.key]

    @torch.no_grad()
    def tables(
        self, tolerance: float, mass_nodes: int, samples: int, *, local: bool = False
    ) -> Tables:
        """The smallest tables that each keep within `tolerance` nats.

        Args:
            tolerance: The rms error in ln L.
            mass_nodes: The least nodes of an even table of one mass, 2ⁿ + 1. A sharp edge spoils
                few points, but badly, so a measured error does not show it reliably. No axis gets
                more than twice this.
            samples: How many will read the tables. One that would need about as many nodes is left
                out, so that its factors are evaluated at the samples.
            local: Whether they need hold only near the guide. Tables of one mass then have their
                nodes where the guide needs them.
        """
        # Rows that move with the cosmology need even nodes.
        local = local and not self.model.frame
        chosen: dict[Group, tuple[Tensor, ...]] = {g: () for g in self.groups if g.bins}
        for group in (g for g in self.groups if len(g.axes) <= 2 and not (g.fixed or g.bins)):
            knots = list(even(*_first_counts(group, mass_nodes)))
            masses = [n for n, axis in enumerate(group.axes) if axis.endswith("_source")]
            is_placed = local and len(masses) == 1 and not group.smooth
            if is_placed:
                knots[masses[0]] = self._placed(group, masses[0], tolerance * _SHARE_FOR_EDGES)
            free = [n for n in range(len(knots)) if not (is_placed and n in masses)]
            is_sum = any(map(self.layout.is_whole_by_choice, self.groups[group]))
            limit = _MOST_FOR_A_SUM if is_sum else _MOST_IN_TWO_AXES
            # A table of two axes gets as many nodes as there are samples only if half will not do.
            in_two = [min(count, limit) for count in (samples / 2, samples)]
            for most in [max(samples, 257)] if len(knots) == 1 else in_two:
                best = self._refined(group, tuple(knots), free, tolerance, mass_nodes, most)
                is_fair = len(knots) == 1 or self._error(group, best) <= _LENIENCY * tolerance
                if (is_fair and math.prod(map(len, best)) <= most) or group.axes == ("redshift",):
                    chosen[group] = best
                    break
            if is_sum and group not in chosen:
                return self._careful.tables(tolerance, mass_nodes, samples, local=local)
        return (MovingTables if self.model.frame else Tables)(self.layout, chosen, self.domain)

    @cached_property
    def _careful(self) -> "TableFitter":
        return TableFitter(*self._arguments, careful=True)

    def _placed(self, group: Group, along: int, tolerance: float) -> Tensor:
        """Knots along a mass, placed for the table's slice through the samples' medians."""
        axis, support = group.axes[along], self.model.support
        nodes = self.domain.tensor(support.nodes(axis, *even(BLOCKS * FINEST_CELLS + 1)))[:, None]
        middle = {name: self.sources[name].nanmedian().float().view(1, 1) for name in group.axes}
        logs = log_product(self.groups[group], middle | {axis: nodes}).expand(
            len(nodes), self.points
        )
        positions = support.to_unit(axis, self.sources[axis])
        return place_knots(logs, positions, self.leverage[group], tolerance)

    def _refined(
        self,
        group: Group,
        knots: tuple[Tensor, ...],
        free: Sequence[int],
        tolerance: float,
        most_to_halve: int,
        most: float,
    ) -> tuple[Tensor, ...]:
        """Keep halving the cells along whichever of the `free` axes lowers the error more."""
        while free and 2 * math.prod(map(len, knots)) <= most:
            error = self._error(group, knots)
            finer = [
                (*knots[:axis], *even(2 * len(knots[axis]) - 1), *knots[axis + 1 :])
                for axis in free
                if len(knots[axis]) <= most_to_halve
            ]
            if error <= tolerance or not finer:
                break
            best = min(finer, key=partial(self._error, group))
            # What is left may be an edge's error, which more nodes along another axis cannot lower.
            if 0.85 * error < self._error(group, best) and error <= _LENIENCY * tolerance:
                break
            knots = best
        return knots


def _affordable(probe: Integrand, pull: Array) -> tuple[Integrand, Array]:
    """A probe of about `_MOST_ROWS` at most. Of many sets, those that stay pull for the others."""
    if len(probe) <= _MOST_ROWS:
        return probe, pull
    if probe.set_count == 1:
        return thinned(probe, _MOST_ROWS), pull
    count = _MOST_ROWS * probe.set_count // len(probe)
    sets, chance, _ = pick_rows(abs(pull), np.array([0, probe.set_count]), count, pad_to=1)
    return probe.of_sets(sets), pull[sets] / chance


def _has_positive_terms(factors: list[list[Factor]], columns: Mapping[str, Tensor]) -> bool:
    """Whether the factors' `terms` have logarithms. A user's sum may have a negative addend."""
    parts = (part for own in factors for one in own for term in one.terms for part in term)
    return all(bool((part.at(columns) >= 0).all()) for part in parts)


def _first_counts(group: Group, mass_nodes: int) -> tuple[int, ...]:
    """The least nodes along each axis, which keep a table usable far from the guide too."""
    is_mass = [axis.endswith("_source") for axis in group.axes]
    if not any(is_mass):
        others = max((mass_nodes - 1) // 32, 32)
        return (others + 1,) if len(group.axes) == 1 else (max(others // 4, 16) + 1,) * 2
    fewer = (8 if len(group.axes) == 1 else 64) if group.smooth else len(group.axes)
    masses = max((mass_nodes - 1) // fewer, 32 // len(group.axes)) + 1
    return tuple(masses if along_mass else 5 for along_mass in is_mass)


def _fineness(model: PopulationModel, guide: Hyper, device: torch.device) -> int:
    """The coarsest search for narrow features that normalises the user's functions correctly."""
    if model.is_built_in:
        return 1
    columns = as_columns(model.places(8), set().union(*model.axes(guide)))

    def logs(dtype: torch.dtype, fineness: int) -> Tensor:
        hyper = {name: values.to(dtype) for name, values in guide.items()}
        places = {name: values.to(device, dtype) for name, values in columns.items()}
        factors = model.factors(hyper, Domain(model.support, dtype, device, fineness))
        return torch.stack(
            [log_product(own, places).expand(8, batch_size(guide)) for own in factors]
        )

    exact = logs(torch.float64, FINEST)
    for fineness in (1, 3, 10):
        errors = (logs(torch.float32, fineness) - exact).abs().masked_fill(exact < -60, 0)
        if errors.amax((0, 1)).quantile(0.9) * math.log(2) < _NORMALISATION_ERROR:
            return fineness
    return FINEST
