"""Which of a population's factors share a table, and which tables multiply to each of its terms.

The density at a sample is a sum of *terms*. A sub-population is one term, or several if one of its
factors is itself a sum. Each term is a product of *groups*, and a group is what one table holds.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from flowpop.population.arrays.lattice import Lattice
from flowpop.population.binned import BinnedFactor
from flowpop.population.component import Factor, product
from flowpop.population.domain import Domain
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, as_hyper, select

Splits = Literal["all", "large", "none"]

Addend = tuple[int, int]
"""The position of a factor among its sub-population's, and that of one of its `terms`."""


class Group(NamedTuple):
    """The factors of one sub-population that depend on exactly these axes.

    Attributes:
        subpopulation: Its index.
        axes: The coordinates, in alphabetical order.
        smooth: Smooth factors of a mass are kept apart, since far fewer nodes serve them.
        addend: The part of a sum that the factors belong to, or None if all terms have them.
        fixed: Whether no hyper-parameter changes them. Such a group needs no table.
        bins: If they are constant within cells, those cells. Their values are then the table.
    """

    subpopulation: int
    axes: tuple[str, ...]
    smooth: bool = False
    addend: Addend | None = None
    fixed: bool = False
    bins: Lattice | None = None


class Term(NamedTuple):
    """A sub-population, with one addend chosen from each of its sums."""

    subpopulation: int
    addends: tuple[Addend, ...] = ()

    def has(self, group: Group) -> bool:
        """Whether `group` is one of its factors."""
        is_chosen = group.addend is None or group.addend in self.addends
        return group.subpopulation == self.subpopulation and is_chosen


Groups = dict[Group, list[Factor]]
"""The factors of each group."""


class Layout:
    """The groups and terms of a model.

    Args:
        model: The population.
        hyper: Any valid batch of its parameters.
        splits: Which of the factors that have `terms` are replaced by them. "large" leaves a sum
            whole if one small table could hold it, which is quicker than a table for each term.

    Attributes:
        terms: All terms, in the order of the sub-populations.
        has_fixed: Whether any group is fixed.
    """

    def __init__(self, model: PopulationModel, hyper: Hyper, splits: Splits = "large") -> None:
        self.model, self._splits, self._point = model, splits, as_hyper(select(hyper, slice(1)))
        sums: dict[tuple[int, int], dict[Addend, None]] = {}
        groups = self.groups(self._point, Domain(model.support))
        self.has_fixed = any(group.fixed for group in groups)
        for group in groups:
            if group.addend:
                sums.setdefault((group.subpopulation, group.addend[0]), {})[group.addend] = None
        self.terms = [
            Term(index, addends)
            for index in range(len(model.subpopulations))
            for addends in itertools.product(*(x for (n, _), x in sums.items() if n == index))
        ]

    def is_whole_by_choice(self, factor: Factor) -> bool:
        """Whether it is a sum that could be split, but is left whole since it is small."""
        has_mass = any(axis.endswith("_source") for axis in factor.axes)
        is_small_sum = len(factor.terms) > 1 and len(factor.axes) <= 2 and not has_mass
        return is_small_sum and self._splits == "large"

    def groups(self, hyper: Hyper, domain: Domain) -> Groups:
        """The model's factors at `hyper`, by group."""
        return self.grouped(self.model.factors(hyper, domain))

    def grouped(self, factors: Sequence[Sequence[Factor]]) -> Groups:
        """Each sub-population's `factors`, by group."""
        groups: Groups = {}
        for index, own in enumerate(factors):
            common: list[Factor] = []
            for position, factor in enumerate(own):
                is_whole = self._splits == "none" or self.is_whole_by_choice(factor)
                terms = factor.terms if factor.terms and not is_whole else [[factor]]
                if len(terms) == 1:
                    common += terms[0]
                for number, term in enumerate(terms if len(terms) > 1 else ()):
                    self._add(groups, term, Group(index, (), addend=(position, number)))
            groups[Group(index, ("redshift",))] = []
            self._add(groups, common, Group(index, ()))
        return groups

    def _add(self, groups: Groups, factors: Sequence[Factor], blank: Group) -> None:
        def group_of(factor: Factor) -> Group:
            smooth = factor.smooth and any(axis.endswith("_source") for axis in factor.axes)
            # With a free cosmology, even a fixed function changes, as the samples move under it.
            fixed = factor.fixed and not self.model.frame
            bins = factor.lattice if isinstance(factor, BinnedFactor) else None
            axes = tuple(sorted(set(factor.axes)))
            return blank._replace(axes=axes, smooth=smooth, fixed=fixed, bins=bins)

        keys = [group_of(factor) for factor in factors]
        # Constants join a table that is there anyway.
        hosts = (key for key in keys if blank.addend and len(key.axes) == 1 and not key.fixed)
        host = next(hosts, blank._replace(axes=("redshift",)))
        for key, factor in zip(keys, factors, strict=True):
            groups.setdefault(key if key.axes or key.fixed else host, []).append(factor)

    @torch.no_grad()
    def fixed_products(self, sources: Mapping[str, Tensor], device: torch.device) -> Tensor:
        """The product of each term's fixed groups at `sources` (rows,), as (rows, terms)."""
        domain = Domain(self.model.support, device=device)
        groups = self.groups(as_hyper(self._point, device), domain)
        shape = len(sources["redshift"]), len(self.terms)
        values = torch.ones(shape, dtype=torch.float64, device=device)
        for group, factors in groups.items():
            if group.fixed:
                own = product(factors, {a: sources[a].to(device)[:, None] for a in group.axes})
                values[:, [term.has(group) for term in self.terms]] *= own.to(device).view(-1, 1)
        return values
