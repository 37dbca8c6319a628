"""A component as one part of a population, with its parameters' prefix and their trends."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from operator import and_

import torch
from torch import Tensor

from flowpop.errors import InputError
from flowpop.population.assembly.trends import Step, Trend, within_one
from flowpop.population.component import Component, Factor, axes_of, summed
from flowpop.population.coordinates import EARLIER_AXES, OWN_AXES, Support, roles_of
from flowpop.population.domain import Domain
from flowpop.population.normalisation.normalisers import Grids, interpolated
from flowpop.population.priors import ArrayPrior, Hyper, Mapped, Prior, batch_size, select
from flowpop.population.shapes import at_most

# Each step doubles the terms that are summed at every sample.
_MOST_STEPS = 3


class Part:
    """The mass, spin or redshift model of one or more sub-populations.

    A parameter with a trend takes another value at each source. The component is simply evaluated
    with those values, so it stays normalised, and each factor that reads the parameter gains the
    trend's coordinate as an axis. All of a part's factors broadcast. With a step, the part is
    instead the sum of the component's values on either side.

    Args:
        role: "mass", "spin" or "redshift".
        component: The model.
        support: The masses and redshifts that the population may occupy.
        prefix: What the population puts before the names of the component's parameters.
        trends: Trends of the whole population, by full name. Those of other parts are ignored.
        reach: Where the density must be defined, if that is further than the support.
        owner: The role that the component was given for, if it fills several.
        borrowed: For each of the component's parameters that another part owns, its full name.

    Attributes:
        names: The parameters that the component itself gives the population, without the prefix.
        own_priors: Their default priors, by full name.
        priors: The same, and those of its trends.
        sources: The full name of every parameter that the component reads.
    """

    def __init__(
        self,
        role: str,
        component: Component,
        support: Support,
        prefix: str = "",
        trends: Mapping[str, Trend] | None = None,
        reach: Support | None = None,
        owner: str | None = None,
        borrowed: Mapping[str, str] | None = None,
    ) -> None:
        self.owner, self._roles = owner or role, roles_of(component.coordinates)
        self.role, self.component, self.support, self.prefix = role, component, support, prefix
        self.reach, defaults = reach or support, component.priors(support)
        self.names = [name for name in defaults if name not in (borrowed or {})]
        self.sources = {name: prefix + name for name in (*self.names, *component.borrowed)}
        self.sources |= borrowed or {}
        self.own_priors: dict[str, Prior | None] = {
            prefix + name: prior and prior.renamed(prefix, self.names)
            for name, prior in defaults.items()
            if name in self.names
        }
        self.priors = dict(self.own_priors)
        self.trends = {n: replace(t, slope=prefix + t.slope) for n, t in component.trends.items()}
        for name, source in self.sources.items():
            if trend := (trends or {}).get(source):
                self._require_earlier(name, trend)
                self.trends[name] = trend
                self.priors |= trend.priors(self.own_priors[source], self.reach)
        self._limits = dict.fromkeys(component.shares, (0.0, 1.0)) | dict(component.limits)
        self._limits |= dict.fromkeys(component.mass_edges, self.reach.ends("mass_1_source"))
        self.trends = {n: t.within(self._limits.get(n), self.reach) for n, t in self.trends.items()}
        self._steps = {n: trend for n, trend in self.trends.items() if isinstance(trend, Step)}
        self._gradual = {n: trend for n, trend in self.trends.items() if n not in self._steps}
        if len({(step.axis, step.edge) for step in self._steps.values()}) > _MOST_STEPS:
            raise InputError(
                f"{self} may step at {_MOST_STEPS} places at most. Let some share `at`."
            )
        # The coordinates with which each parameter or condition changes gradually.
        self._varying = {name: [trend.axis] for name, trend in self._gradual.items()}
        self._varying |= {name: [name] for name in component.conditions}
        moving = [self._gradual[name] for name in component.shares if name in self._gradual]
        self._holds_shares = bool(moving) and all(trend.limits for trend in moving)
        if self._holds_shares:
            self._varying |= {name: [trend.axis for trend in moving] for name in component.shares}
        has_arrays = any(isinstance(prior, ArrayPrior) for prior in defaults.values())
        if has_arrays and (self.trends or component.conditions):
            raise InputError(f"{self} has an array parameter, so it cannot have trends.")
        # For each factor, the trends and conditions that it reads. The first batch shows them.
        self._reads: list[list[str]] | None = None
        # The interpolation grids of normalisers that have no parameter, which are computed once.
        self._grids: dict[tuple[object, ...], Grids] = {}
        # Where the constraints are checked. They are copied to a device only once.
        self._corners: dict[torch.device, Tensor] = {}

    def __str__(self) -> str:
        owner = f" of {self.prefix[:-1]}" if self.prefix else ""
        return f"The {self.role} model {self.component.name}{owner}"

    def _require_earlier(self, name: str, trend: Trend) -> None:
        earlier = EARLIER_AXES[self.role]
        if name in self.component.pairing_parameters:
            earlier = (*earlier, "mass_1_source")
        if name not in self.names:
            raise InputError(f"{self} reads {self.sources[name]}, which then cannot have a trend.")
        if name in self.trends:
            raise InputError(f"{self} already gives {name} a trend.")
        if trend.axis not in earlier:
            choices = f"only with {' or '.join(earlier)}" if earlier else "nor with anything else"
            raise InputError(
                f"{self.prefix}{name} cannot change with {trend.axis}, {choices}: a density is "
                "conditional only on what comes before it, in the order redshift, masses, spins."
            )

    def _own(self, hyper: Hyper) -> dict[str, Tensor]:
        numbers = {name: values for name, values in hyper.items() if values.ndim < 2}
        return numbers | {name: hyper[source] for name, source in self.sources.items()}

    def _sides(self, own: Hyper) -> Iterator[tuple[list[Factor], dict[str, Tensor]]]:
        """For each choice of sides of the steps: what is 1 only there, and the parameters there."""
        edges = list(dict.fromkeys((step.axis, step.edge) for step in self._steps.values()))
        for sides in itertools.product((False, True), repeat=len(edges)):
            is_above = dict(zip(edges, sides, strict=True))
            masks = [
                Factor((axis,), partial(_on_side, own[edge], side))
                for (axis, edge), side in is_above.items()
            ]
            steps = self._steps.items()
            yield (
                masks,
                {**own, **{n: own[s.levels[0]] for n, s in steps if is_above[s.axis, s.edge]}},
            )

    def _at(self, own: Hyper, places: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`own` with the conditions and the trends at the coordinates `places`."""
        moved = {
            name: trend.at(own[name], own, places[trend.axis])
            for name, trend in self._gradual.items()
            if trend.axis in places
        }
        if self._holds_shares and moved.keys() & (shares := self.component.shares):
            held = within_one([moved[name] if name in moved else own[name] for name in shares])
            moved |= zip(shares, held, strict=True)
        return {**own, **moved, **{n: places[n] for n in self.component.conditions if n in places}}

    def allowed(self, hyper: Hyper) -> Tensor | bool:
        """Where the component's constraints and limits hold, for every source in the support."""
        return reduce(and_, (self._allowed(own) for _, own in self._sides(self._own(hyper))))

    def caps(self, hyper: Hyper) -> dict[str, Tensor]:
        """The component's `caps` by full name. With a trend it has none, nor has a share."""
        caps = {} if self.trends else self.component.caps(self._own(hyper))
        return {self.sources[n]: cap for n, cap in caps.items() if n not in self.component.shares}

    def _allowed(self, own: Hyper) -> Tensor | bool:
        along: dict[str, set[float]] = {}
        for trend in self._gradual.values():
            along.setdefault(trend.axis, set()).update(trend.extremes(self.reach))
        if not along:
            return self._meets_constraints(own, own)
        corners = list(itertools.product(*map(sorted, along.values())))
        like = next(iter(own.values()))
        if like.device not in self._corners:
            self._corners[like.device] = like.new_tensor(corners, dtype=torch.float64)
        places = self._corners[like.device].to(like.dtype).T[..., None]
        shape = torch.Size([len(corners), batch_size(own)])
        values, pivots = (
            Mapped(one, lambda _, value: value.expand(shape).flatten())
            for one in (self._at(own, dict(zip(along, places, strict=True))), own)
        )
        met = self._meets_constraints(values, pivots)
        return met if isinstance(met, bool) else met.view(shape).all(0)

    def _meets_constraints(self, values: Hyper, pivots: Hyper) -> Tensor | bool:
        allowed = self.component.allowed(values)
        for name in self._gradual.keys() & self._limits.keys():
            low, high = self._limits[name]
            allowed = allowed & (values[name] >= low) & (values[name] <= high)
        if names := self.component.shares:
            shares = pivots if self._holds_shares else values
            allowed = allowed & (sum(shares[name] for name in names) <= 1)
        return allowed

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """The component's factors, with the axes that its trends and conditions add."""
        own = self._own(hyper)
        template = next(iter(own.values()))
        # Conditions need a value even for the factors that do not read them.
        own |= {a: torch.full_like(template, self._middle(a)) for a in self.component.conditions}
        if not self._steps:
            return self._with_trends(own, domain)
        sides = [(masks, self._with_trends(one, domain)) for masks, one in self._sides(own)]
        stepping = [not self._steps.keys().isdisjoint(reads) for reads in self._reads or ()]
        terms = [[*masks, *itertools.compress(factors, stepping)] for masks, factors in sides]
        common = itertools.compress(sides[0][1], (not steps for steps in stepping))
        return [*common, summed(terms)]

    def _with_trends(self, own: Hyper, domain: Domain) -> list[Factor]:
        plain = self._plain(own, domain)
        if self._reads is None:
            self._reads = self._find_reads(own, domain, plain)
        factors = []
        for index, (factor, reads) in enumerate(zip(plain, self._reads, strict=True)):
            added = [axis for name in reads for axis in self._varying.get(name, ())]
            axes = tuple(dict.fromkeys([*factor.axes, *added]))
            evaluate = partial(self._evaluate, index, factor, axes, domain)
            if not added and self.component.broadcasts:
                factors.append(factor)
            elif not added:
                factors.append(replace(factor, density=partial(_on_columns, factor, evaluate, own)))
            elif factor.axes and not factor.normalises:
                factors.append(Factor(axes, partial(evaluate, own), factor.smooth))
            else:
                key = index, domain.dtype, domain.device, domain.fineness
                normaliser = interpolated(
                    evaluate,
                    select(own, slice(1)) if factor.fixed else own,
                    axes,
                    domain,
                    self.reach,
                    self.component.is_adaptive,
                    self._grids.setdefault(key, {}) if factor.fixed else None,
                )
                # A trend is smooth, but a component may do anything with a condition.
                smooth = factor.smooth or not (factor.axes or {*reads} & {*added})
                factors.append(Factor(axes, normaliser, smooth, fixed=factor.fixed))
        return factors

    def _plain(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """Those of the component's own factors that count towards this role."""
        if self not in domain.components:
            domain.components[self] = self.component.placed(domain.device, domain.dtype)
        factors = domain.components[self].factors(hyper, domain)
        if len(self._roles) < 2:
            return factors
        return [factor for factor in factors if self._role_of(factor) == self.role]

    def _role_of(self, factor: Factor) -> str:
        axes = set(factor.axes)
        able = (role for role in self._roles if axes <= {*OWN_AXES[role], *EARLIER_AXES[role]})
        return next(able, self.owner) if axes else self.owner

    def _middle(self, axis: str) -> float:
        return sum(self.support.ends(axis)) / 2

    def _find_reads(self, own: Hyper, domain: Domain, plain: list[Factor]) -> list[list[str]]:
        declared = set(self.component.coordinates) if self.role == "spin" else set()
        allowed = {*(declared or OWN_AXES[self.role]), *EARLIER_AXES[self.role]}
        conditions = self.component.conditions if self.role == self.owner else ()
        for axis in sorted(axes_of(plain).union(conditions) - allowed):
            raise InputError(
                f"{self} depends on '{axis}', but may depend only on {', '.join(sorted(allowed))}. "
                "The order is redshift, masses, spins: put a correlation into the later model."
            )
        if not (self._varying or self._steps):
            return [[] for _ in plain]
        read: set[str] = set()

        def noted(name: str, values: Tensor) -> Tensor:
            read.add(name)
            return values[:1]

        factors = self._plain(Mapped(own, noted), domain)
        by_all, reads = set(read), []
        for factor in factors:
            read.clear()
            factor.density(*(domain.tensor(torch.tensor([[self._middle(a)]])) for a in factor.axes))
            reads.append([name for name in (*self._varying, *self._steps) if name in read | by_all])
        return reads

    def _evaluate(
        self,
        index: int,
        plain: Factor,
        axes: tuple[str, ...],
        domain: Domain,
        own: Hyper,
        *coordinates: Tensor,
    ) -> Tensor:
        """One factor, with its parameters at their values for these `coordinates`."""
        places = dict(zip(axes, coordinates, strict=True))
        values, own_axes = self._at(own, places), plain.axes
        if own_axes and self.component.broadcasts and not plain.normalises:
            factor = self._plain(values, domain)[index]
            return factor.density(*(places[axis] for axis in own_axes))
        # Each pair of a source and a point becomes one point of a long batch.
        shape = torch.broadcast_shapes(*(x.shape for x in coordinates), (batch_size(own),))
        flat = Mapped(values, lambda name, value: _flattened(value, shape, own[name].shape[1:]))
        factor = self._plain(flat, domain)[index]
        density = factor.density(*(places[a].expand(shape).reshape(1, -1) for a in own_axes))
        return density.expand(1, math.prod(shape)).reshape(shape)


def _on_side(edge: Tensor, is_above: bool, coordinate: Tensor) -> Tensor:
    above = at_most(edge, coordinate)
    return above if is_above else 1 - above


def _flattened(value: Tensor, shape: torch.Size, elements: torch.Size) -> Tensor:
    return value.expand(*shape, *elements).reshape(-1, *elements)


def _on_columns(
    factor: Factor, evaluate: Callable[..., Tensor], own: Hyper, *coordinates: Tensor
) -> Tensor:
    """A factor that takes only (points, 1) tensors, on coordinates of any shape."""
    if not coordinates:
        return factor.density()
    spread = torch.broadcast_tensors(*coordinates)
    if spread[0].shape[-1] > 1:
        return evaluate(own, *coordinates)
    density = factor.density(*(x.reshape(-1, 1) for x in spread))
    return density.expand(spread[0].numel(), batch_size(own)).reshape(*spread[0].shape[:-1], -1)
