"""A whole population: n(θ|λ) = rate · p(m1, q) · p(spins) · R(z)/R(0) · (dVc/dz)/(1 + z)."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array, Cosmology
from flowpop.data.samples import MASS_REDSHIFT, SPINS
from flowpop.errors import InputError, suggestion
from flowpop.population.component import Component, Factor, product
from flowpop.population.domain import Domain, Support
from flowpop.population.priors import Box, Hyper, JointPrior, LogUniform, Prior, parse_prior
from flowpop.population.registry import DEFAULTS, find_component
from flowpop.population.spins import MAX_SPIN, Isotropic

Values = Mapping[str, Any]
"""Hyper-parameters as users hold them: numbers, arrays or tensors."""


def as_hyper(values: Values, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """Float64 tensors of one shape (batch,), which keep their gradients."""
    tensors = [
        torch.atleast_1d(v if isinstance(v, Tensor) else torch.tensor(np.array(v, dtype=float)))
        for v in values.values()
    ]
    if any(t.ndim > 1 for t in tensors) or len({len(t) for t in tensors} - {1}) > 1:
        shapes = {name: tuple(t.shape) for name, t in zip(values, tensors, strict=True)}
        raise InputError(f"Hyper-parameters must share one shape (batch,), but have {shapes}.")
    moved = (tensor.to(device, torch.float64) for tensor in tensors)
    return dict(zip(values, torch.broadcast_tensors(*moved), strict=True))


class PopulationModel:
    """A mass, a spin and a redshift model. Each may be a name, a function or a `Component`."""

    def __init__(
        self,
        mass: Any = DEFAULTS["mass"],
        spin: Any = DEFAULTS["spin"],
        redshift: Any = DEFAULTS["redshift"],
        *,
        support: Support | None = None,
        cosmology: Cosmology | None = None,
        folder: Path = Path(),
    ) -> None:
        self.mass = find_component("mass", mass, folder)
        self.spin = find_component("spin", spin, folder)
        self.redshift = find_component("redshift", redshift, folder)
        self.support, self.cosmology = support or Support(), cosmology or Cosmology()
        self.default_priors: dict[str, Prior | None] = {}
        for component in self.components.values():
            priors = component.priors(self.support)
            for name in set(priors) & {*self.default_priors, "rate"}:
                raise InputError(f"{component.name} has a parameter '{name}', a name in use.")
            self.default_priors.update(priors)
        self.shape_parameters = list(self.default_priors)
        self.default_priors["rate"] = LogUniform(1, 200)

    @property
    def components(self) -> dict[str, Component]:
        return {"mass": self.mass, "spin": self.spin, "redshift": self.redshift}

    @property
    def has_isotropic_spins(self) -> bool:
        """Whether the model can use samples that are already marginalised over spins."""
        return isinstance(self.spin, Isotropic)

    def describe(self) -> dict[str, Any]:
        names = {role: component.name for role, component in self.components.items()}
        return {**names, **vars(self.support), **self.cosmology_parameters}

    @property
    def cosmology_parameters(self) -> dict[str, float]:
        return {
            name: getattr(self.cosmology, name) for name in ("hubble_constant", "matter_density")
        }

    def prior(self, overrides: Mapping[str, Any] | None = None) -> JointPrior:
        """The default priors, with `overrides` written as in a configuration."""
        priors = dict(self.default_priors)
        for name, spec in (overrides or {}).items():
            if name not in priors:
                raise InputError(f"The model has no parameter '{name}'. {suggestion(name, priors)}")
            priors[name] = parse_prior(name, spec)
        if missing := [name for name, prior in priors.items() if prior is None]:
            raise InputError(f"No prior is given for {', '.join(missing)}.")
        joint = JointPrior({name: p for name, p in priors.items() if p}, self.allowed)
        self._check_ranges(joint.box)
        return joint

    def _check_ranges(self, box: Box) -> None:
        support = (self.support.mass_min, self.support.mass_max)
        meanings = {"rate": (0.0, math.inf)}
        for component in self.components.values():
            meanings.update(component.limits)
        for wording, limits in (
            ("the injections' support", dict.fromkeys(self.mass.mass_edges, support)),
            ("the range where it has a meaning", meanings),
        ):
            for name, (low, high) in limits.items():
                if box[name][0] < low or box[name][1] > high:
                    raise InputError(
                        f"{name} runs from {box[name][0]:g} to {box[name][1]:g}, past {wording} "
                        f"({low:g} to {high:g})."
                    )

    def allowed(self, hyper: Hyper) -> Tensor:
        allowed = torch.ones_like(next(iter(hyper.values())), dtype=torch.bool)
        for component in self.components.values():
            allowed = allowed & component.allowed(hyper)
        return allowed

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """All of the density that depends on `hyper`, at unit rate."""
        varying = [self.mass, self.redshift, *([] if self.has_isotropic_spins else [self.spin])]
        return [factor for component in varying for factor in component.factors(hyper, domain)]

    def structure(self, hyper: Hyper) -> list[Factor]:
        """The factors at one point of `hyper`, which is enough to show their axes."""
        return self.factors({name: v[:1] for name, v in hyper.items()}, Domain(self.support))

    def measure(self, coordinates: Mapping[str, Array]) -> Array:
        """The rest: (dVc/dz)/(1 + z) inside the support, and isotropic spins."""
        redshift = coordinates["redshift"]
        measure = self.cosmology.differential_volume(redshift) / (1 + redshift)
        measure[redshift > self.support.redshift_max] = 0
        if "mass_ratio" in coordinates:
            first, ratio = coordinates["mass_1_source"], coordinates["mass_ratio"]
            measure[(first > self.support.mass_max) | (first * ratio < self.support.mass_min)] = 0
        if self.has_isotropic_spins and SPINS[0] in coordinates:
            measure *= (np.maximum(coordinates["a_1"], coordinates["a_2"]) <= MAX_SPIN) / (
                2 * MAX_SPIN
            ) ** 2
        return measure

    def require_defined(self, hyper: Hyper) -> None:
        """Refuse a density that fails, or is NaN or negative: sums would take that for zero."""
        columns = as_columns(self._places())
        for role, component in self.components.items():
            label = f"The {role} model {component.name}"
            try:
                density = product(component.factors(hyper, Domain(self.support)), columns)
            except Exception as error:
                raise InputError(f"{label} cannot be evaluated: {error!r}") from error
            if len(bad := (~(density.isfinite() & (density >= 0))).any(0).nonzero()):
                own = component.priors(self.support)
                place = ", ".join(f"{name} = {hyper[name][bad[0]].item():.4g}" for name in own)
                raise InputError(f"{label} is negative, infinite or NaN at {place}.")

    def signature(self, values: Values) -> Tensor:
        """The density at fixed places: it tells models apart by what they do, not by name."""
        return self.density(self._places(), values)

    def _places(self) -> dict[str, Array]:
        unit = torch.quasirandom.SobolEngine(7).draw(129, dtype=torch.float64)[1:].numpy().T
        low, high = self.support.mass_min, self.support.mass_max
        masses = low * (high / low) ** (np.sort(unit[:2], axis=0) ** 0.5)
        places = [masses[1], masses[0] / masses[1], self.support.redshift_max * unit[2]]
        places += [*unit[3:5], *(2 * unit[5:] - 1)]
        return dict(zip((*MASS_REDSHIFT, *SPINS), places, strict=True))

    def density(self, coordinates: Mapping[str, Array], values: Values) -> Tensor:
        """n(θ|λ) at unit rate, (points, batch). With isotropic spins, theirs may be left out."""
        factors = self.factors(as_hyper(values), Domain(self.support))
        measure = torch.from_numpy(self.measure(coordinates))[:, None]
        return product(factors, as_columns(coordinates)) * measure

    def evolution(self, redshift: Array, values: Values) -> Tensor:
        """R(z)/R(0), (points, batch)."""
        hyper = as_hyper(values)
        factors = self.redshift.factors(hyper, Domain(self.support))
        batch = len(next(iter(hyper.values())))
        return product(factors, as_columns({"redshift": redshift})).expand(-1, batch)

    def volume(self, values: Values) -> Tensor:
        """∫ R(z)/R(0) dVc/(1 + z) in Gpc³: mergers per year at unit rate, (batch,)."""
        nodes, weights = np.polynomial.legendre.leggauss(128)
        half = self.support.redshift_max / 2
        redshift = half * (nodes + 1)
        measure = half * weights * self.measure({"redshift": redshift})
        return torch.from_numpy(measure) @ self.evolution(redshift, values)


def as_columns(coordinates: Mapping[str, Array]) -> dict[str, Tensor]:
    """Coordinates as factors take them, with the secondary mass added."""
    columns = {
        name: torch.tensor(np.array(v, dtype=float))[:, None] for name, v in coordinates.items()
    }
    if "mass_ratio" in columns:
        columns["mass_2_source"] = columns["mass_1_source"] * columns["mass_ratio"]
    return columns
