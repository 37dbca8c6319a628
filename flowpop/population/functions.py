"""Models from one torch function. Its arguments are coordinates, by name, and parameters."""

import inspect
import math
from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from flowpop.data.samples import SPINS
from flowpop.errors import InputError
from flowpop.population.component import AXES, Component, Factor
from flowpop.population.domain import Domain, Support
from flowpop.population.masses import pairing_priors
from flowpop.population.pairing import PairedMass
from flowpop.population.priors import Hyper, Prior, parse_prior
from flowpop.population.shapes import Density, at_most

Function = Callable[..., Tensor]


class _FromFunction(Component):
    def __init__(self, function: Function) -> None:
        self.function = function
        arguments = inspect.signature(function).parameters
        self.axes = tuple(name for name in arguments if name in AXES)
        self.defaults = {
            name: None
            if argument.default is argument.empty
            else parse_prior(name, argument.default)
            for name, argument in arguments.items()
            if name not in AXES
        }

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def priors(self, support: Support) -> Mapping[str, Prior | None]:
        return self.defaults

    def shape(self, hyper: Hyper, *coordinates: Tensor) -> Tensor:
        arguments = dict(zip(self.axes, coordinates, strict=True))
        return self.function(**arguments, **{name: hyper[name] for name in self.defaults})

    def breaks(self, hyper: Hyper, support_max: float) -> list[Tensor]:
        """Steps and narrow peaks nearly always sit at some parameter's value, so break at each."""
        values = [hyper[name] for name in self.defaults]
        template = next(iter(hyper.values()))
        even = np.geomspace(3, support_max, 14)[:-1].tolist()
        return [*values, *(torch.full_like(template, mass) for mass in even)]


class _PrimaryMass(_FromFunction, PairedMass):
    def priors(self, support: Support) -> Mapping[str, Prior | None]:
        pairing = pairing_priors()
        return pairing | {name: prior or pairing.get(name) for name, prior in self.defaults.items()}

    def primary(self, hyper: Hyper, support_max: float) -> Density:
        return lambda mass: self.shape(hyper, mass)


class _JointMass(_FromFunction):
    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        low, high = domain.support.mass_min, domain.support.mass_max

        def shape(mass_1: Tensor, mass_2: Tensor) -> Tensor:
            known = {
                "mass_1_source": mass_1,
                "mass_2_source": mass_2,
                "mass_ratio": mass_2 / mass_1,
            }
            density = self.shape(hyper, *(known[axis] for axis in self.axes))
            return density if "mass_ratio" in self.axes else density * mass_1

        floor = torch.full_like(next(iter(hyper.values())), low)
        breaks = self.breaks(hyper, high)
        firsts, weights = domain.rule(floor, high, breaks)
        total = torch.zeros_like(floor)
        # m2 is integrated over the same pieces as m1, one at a time, and stops at m1.
        edges = torch.stack([floor, *breaks]).clamp(low, high).sort(0).values
        edges = torch.cat([edges, torch.full_like(edges[:1], high)])
        for start, end in pairwise(edges):
            span = (torch.minimum(firsts, end) - start).clamp(min=0)
            seconds = torch.minimum(start + span * domain.unit_nodes[:, None], firsts)
            inner = (shape(firsts, seconds) * domain.unit_weights[:, None]).sum(0)
            total = total + (inner * span / firsts * weights).sum(0)
        scale = total.clamp(min=1e-30).reciprocal()

        def density(mass_1: Tensor, mass_2: Tensor) -> Tensor:
            return shape(mass_1, mass_2) * scale * at_most(-mass_2, -low)

        return [Factor(("mass_1_source", "mass_2_source"), density)]


class _Spin(_FromFunction):
    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        pieces = {1: 8, 2: 4}.get(len(self.axes), 1)
        nodes, weights = domain.spin_rule(pieces)
        is_tilt = [axis.startswith("cos") for axis in self.axes]
        mesh = torch.meshgrid([2 * nodes - 1 if tilt else nodes for tilt in is_tilt], indexing="ij")
        volume = math.prod(torch.meshgrid([weights] * len(self.axes), indexing="ij"))
        values = self.shape(hyper, *(axis.reshape(-1, 1) for axis in mesh))
        # Coordinates that the function leaves out are uniform; the two tilts span an area of 4.
        total = 4 * (values * torch.as_tensor(volume).reshape(-1, 1)).sum(0)
        return [Factor(self.axes, lambda *spins: self.shape(hyper, *spins) / total)]


class _Redshift(_FromFunction):
    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        local = self.shape(hyper, domain.unit_nodes.new_zeros(1, 1))
        return [Factor(self.axes, lambda redshift: self.shape(hyper, redshift) / local)]


def from_function(role: str, function: Function) -> Component:
    """Wrap `function` as a 'mass', 'spin' or 'redshift' model, which is normalised for it."""
    axes = set(inspect.signature(function).parameters) & set(AXES)
    if role == "mass" and axes == {"mass_1_source"}:
        return _PrimaryMass(function)
    if role == "mass" and axes - {"mass_1_source"} in ({"mass_ratio"}, {"mass_2_source"}):
        return _JointMass(function)
    if role == "spin" and axes and axes <= set(SPINS):
        return _Spin(function)
    if role == "redshift" and axes == {"redshift"}:
        return _Redshift(function)
    needed = {
        "mass": "mass_1_source, alone or with one of mass_ratio and mass_2_source",
        "spin": f"any of {', '.join(SPINS)}",
        "redshift": "redshift",
    }
    raise InputError(
        f"The {role} function {getattr(function, '__name__', function)} takes the coordinates "
        f"({', '.join(sorted(axes))}), but must take {needed[role]}. For any other structure, "
        "subclass flowpop.Component."
    )
