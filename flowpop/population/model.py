"""A whole population: a sum of sub-populations, each a product of factors.

n(θ|λ) = rate · Σ share · p(m1, q | z) · p(spins | m1, q, z) · R(z)/R(0) · (dVc/dz)/(1 + z)
"""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array, Cosmology
from flowpop.data.prior_files import FromFile
from flowpop.data.samples import MASS_REDSHIFT, SPINS
from flowpop.devices import Device, resolve_device
from flowpop.errors import InputError, suggestion
from flowpop.population.arrays.lattice import Lattice
from flowpop.population.assembly.copula import KAPPA, KAPPA_LIMITS, Coupled, parse_pair
from flowpop.population.assembly.file_priors import unused_lines
from flowpop.population.assembly.names import borrowed_names, require_distinct_names
from flowpop.population.assembly.networks import networks_of
from flowpop.population.assembly.part import Part
from flowpop.population.assembly.shares import MAIN, Shares
from flowpop.population.assembly.trends import Trend
from flowpop.population.binned import SHARED_NAME, Binned, with_binned_components
from flowpop.population.component import Component, Factor, axes_of, product
from flowpop.population.coordinates import EFFECTIVE_SPINS, MAX_SPIN, Support, as_columns, roles_of
from flowpop.population.domain import Domain
from flowpop.population.expansion.frame import LIMITS, Frame
from flowpop.population.isotropic_spins import isotropic_density
from flowpop.population.priors import (
    ArrayPrior,
    BadPrior,
    Box,
    Fixed,
    Hyper,
    JointPrior,
    LogUniform,
    Values,
    as_hyper,
    batch_size,
    parse_prior,
    select,
)
from flowpop.population.registry import DEFAULTS, built_in_spec, find_components, is_built_in
from flowpop.population.spins import Isotropic
from flowpop.population.synthesis.channel import Channel
from flowpop.population.synthesis.emulator import KIND
from flowpop.population.synthesis.specs import ChannelMaker
from flowpop.progress import Progress, silent

MOST_SUBPOPULATIONS = 32
"""The most sub-populations beside the main one. Time and memory grow with their number."""


class PopulationModel:
    r"""The merger rate's density over redshift, masses and spins.

    $$n(\theta \mid \lambda) = R \sum_k f_k \, p_k(m_1, q \mid z) \,
    p_k(\mathrm{spins} \mid m_1, q, z) \, \frac{R_k(z)}{R_k(0)} \, \frac{dV_c/dz}{1 + z}$$

    R is the parameter `rate`, in Gpc⁻³ yr⁻¹ at z = 0, and $f_k$ is sub-population k's share of it.
    An `Analysis` builds its own model. Build one yourself to evaluate or draw from a population.

    Args:
        mass: A built-in model's name, `"file.py:name"`, a function or a `Component`.
        spin: The spin model, in any of those forms.
        redshift: The model of the rate's change with redshift, in any of those forms.
        synthesis: In place of those three, a population from simulations: a checkpoint, a shipped
            channel's name, or a table such as `{"table": "field.csv"}`.
        copula: Two coordinates that Frank's copula correlates, such as
            `["mass_ratio", "chi_eff"]`.
        trends: For each parameter that changes with a coordinate, a table such as
            `{"with": "redshift", "pivot": 0.5}`.
        subpopulations: For each further sub-population, the roles in which it has a model of its
            own, such as `{"heavy": {"mass": "power_law_peak"}}`.
        support: The masses and redshifts that the population may occupy.
        cosmology: The cosmology of its source frame.
        frame: The cosmological parameters that vary, if any do.
        folder: Where to look for a `file.py`, a table or a checkpoint.
        device: Where to train the flow of a table, and to evaluate it at samples.
        progress: Is told how far such a training is.

    Attributes:
        subpopulations: The `Part` in each role, for "main" and then for each further one.
        shape_parameters: The names of all parameters but `rate`.
        reach: Where the density is evaluated: the support, to larger masses with a `frame`.
        covered: The masses and redshifts in which samples get weight, written in `cosmology`.
            Without a `frame`, it is the support.

    Examples:
        >>> model = PopulationModel(spin="gaussian_chi_eff")
        >>> [name for name in model.shape_parameters if "chi" in name]
        ['mu_chi_eff', 'sigma_chi_eff']
        >>> model.prior({"mmax": 90}).sample(100)["alpha"].shape
        torch.Size([100])
    """

    def __init__(
        self,
        mass: Any = DEFAULTS["mass"],
        spin: Any = DEFAULTS["spin"],
        redshift: Any = DEFAULTS["redshift"],
        *,
        synthesis: Any = None,
        copula: Sequence[str] | None = None,
        trends: Mapping[str, Any] | None = None,
        subpopulations: Mapping[str, Mapping[str, Any]] | None = None,
        support: Support | None = None,
        cosmology: Cosmology | None = None,
        frame: Frame | None = None,
        folder: Path = Path(),
        device: Device = "cpu",
        progress: Progress = silent,
    ) -> None:
        if len(subpopulations or {}) > MOST_SUBPOPULATIONS:
            raise InputError(f"A model may have at most {MOST_SUBPOPULATIONS} sub-populations.")
        self.support, self.cosmology = support or Support(), cosmology or Cosmology()
        self.frame, self.covered = frame, frame.covered if frame else self.support
        self.reach = frame.reach(self.support) if frame else self.support
        self.trends = {name: Trend.parse(name, spec) for name, spec in (trends or {}).items()}
        self.device = resolve_device(device)
        maker = ChannelMaker(self.support, self.cosmology, folder, device, progress)
        for name, specs in (subpopulations or {}).items():
            _require_subpopulation(name, specs)

        def parts(specs: Mapping[str, Any], prefix: str, main: dict[str, Part]) -> dict[str, Part]:
            if frame and specs.get(KIND) is not None:
                raise InputError("synthesis needs a fixed cosmology: H0, Om0 and w0 cannot vary.")
            roles = maker.resolved(
                {k: x for k, x in specs.items() if k != "copula"}, DEFAULTS, prefix
            )
            found = find_components(with_binned_components(roles, DEFAULTS, self.support), folder)
            return self._coupled(
                main | self._parts(found, prefix, main), specs.get("copula"), prefix
            )

        roles = {"mass": mass, "spin": spin, "redshift": redshift}
        self.subpopulations = {MAIN: parts(roles | {KIND: synthesis, "copula": copula}, "", {})}
        for name, specs in (subpopulations or {}).items():
            self.subpopulations[name] = parts(specs, f"{name}_", self.subpopulations[MAIN])
        self.parts = list(
            dict.fromkeys(p for s in self.subpopulations.values() for p in s.values())
        )
        if frame and any(isinstance(part.component, Binned) for part in self.parts):
            raise InputError("A binned model needs a fixed cosmology: H0, Om0 and w0 cannot vary.")
        for part in (p for p in self.parts if p.trends and isinstance(p.component, Channel)):
            raise InputError(
                f"{part} cannot have trends: each simulation has one value of a setting."
            )
        self.shares = Shares(self.subpopulations, self.trends, self.reach)
        self._owners: list[Part | Shares] = [*self.parts, self.shares]
        require_distinct_names(self.parts, list(self.subpopulations), self.trends, bool(frame))
        self.default_priors = {n: p for owner in self._owners for n, p in owner.priors.items()}
        # A step may be at a parameter that a model already has, which keeps its own prior.
        self.default_priors |= {n: p for part in self.parts for n, p in part.own_priors.items()}
        self.trends = self._applied_trends()
        self.default_priors |= dict.fromkeys(frame.names if frame else ())
        self.shape_parameters = list(self.default_priors)
        wanted = (part.component.rate_prior for part in self.parts)
        self.default_priors["rate"] = next(filter(None, wanted), LogUniform(1, 200))

    def _parts(
        self, found: Mapping[str, tuple[Component, str]], prefix: str, main: Mapping[str, Part]
    ) -> dict[str, Part]:
        """The parts for the components that a population has of its own, with their owners."""
        components = {role: component for role, (component, _) in found.items()}
        shared = [part for role, part in main.items() if role not in found]
        borrowed = borrowed_names(components, prefix, shared, self.support)
        free = self.frame.names if self.frame else ()
        common = self.support, prefix, self.trends, self.reach
        return {
            role: Part(role, one.in_cosmology(self.cosmology, free), *common, owner, borrowed[role])
            for role, (one, owner) in found.items()
        }

    def _coupled(self, parts: dict[str, Part], copula: Any, prefix: str) -> dict[str, Part]:
        """A population's `parts`, with its `copula` in the later of the two roles."""
        if copula is not None:
            pair = parse_pair(copula)
            role = roles_of(pair)[1]
            if parts[role].prefix != prefix:
                raise InputError(f"For its copula, {prefix[:-1]} needs a {role} model of its own.")
            parts = parts | {role: Coupled(parts, pair, self.cosmology, self.frame)}
        for part in parts.values():
            if isinstance(part, Coupled) and part.earlier not in parts.values():
                raise InputError(
                    f"{prefix[:-1]} has its own {part.earlier.role} model, so it cannot share the "
                    f"{part.role} model that the copula joins to main's. Give it that role too."
                )
        return parts

    def _applied_trends(self) -> dict[str, Trend]:
        """The given trends as their owners apply them, which is with their limits."""
        applied = {p.prefix + name: trend for p in self.parts for name, trend in p.trends.items()}
        applied |= self.shares.trends
        for name in self.trends.keys() - applied.keys():
            hint = suggestion(name, self.default_priors.keys() - {name})
            raise InputError(f"There is no parameter '{name}' to give a trend. {hint}")
        return {name: applied[name] for name in self.trends}

    @property
    def channels(self) -> dict[str, Channel]:
        """The channel of each sub-population that has a `synthesis` of its own, by name."""
        masses = {name: parts["mass"] for name, parts in self.subpopulations.items()}
        own = {name: part.component for name, part in masses.items() if name == MAIN or part.prefix}
        return {name: one for name, one in own.items() if isinstance(one, Channel)}

    def with_member(self, member: int) -> "PopulationModel":
        """This model with another `member` of each channel's ensemble of flows."""
        other, parts = copy.copy(self), {part: copy.copy(part) for part in self.parts}
        for part in parts.values():
            if isinstance(part.component, Channel):
                part.component = Channel(part.component.emulator, part.component.prefix, member)
        other.parts = list(parts.values())
        other.subpopulations = {
            name: {role: parts[part] for role, part in own.items()}
            for name, own in self.subpopulations.items()
        }
        return other

    def require_simulated(self, values: Hyper) -> None:
        """Refuse `values` in which a channel's setting lies outside its table."""
        for channel in self.channels.values():
            channel.require_simulated(values)

    @property
    def charted(self) -> Support:
        """The region that plots show. Even with a free cosmology, it ends with the injections."""
        return min(self.support, self.covered, key=lambda one: one.redshift_max)

    @property
    def has_arrays(self) -> bool:
        """Whether a parameter is an array, as the log rates of a binned model are."""
        return any(isinstance(prior, ArrayPrior) for prior in self.default_priors.values())

    @property
    def lattices(self) -> list[Lattice]:
        """The bins of its binned models."""
        components = (part.component for part in self.parts)
        return list(dict.fromkeys(own.lattice for own in components if isinstance(own, Binned)))

    @cached_property
    def is_built_in(self) -> bool:
        """Whether it holds no function or component of a user's."""
        return all(is_built_in(part.component) for part in self.parts)

    @property
    def has_isotropic_spins(self) -> bool:
        """Whether the model can use samples that are already marginalised over spins."""
        return all(isinstance(p.component, Isotropic) for p in self.parts if p.role == "spin")

    def describe(self) -> dict[str, Any]:
        """The models' names, the trends, the support and the cosmology, as a result stores them."""
        names: dict[str, dict[str, Any]] = {
            name: {
                role: part.component.name
                for role, part in parts.items()
                if name == MAIN or part.prefix
            }
            for name, parts in self.subpopulations.items()
        }
        for name, own in self._copulas().items():
            names[name] |= own
        description: dict[str, Any] = {**names.pop(MAIN), **vars(self.support)}
        for name in ("hubble_constant", "matter_density"):
            description[name] = getattr(self.cosmology, name)
        if self.frame:
            description["free_cosmology"] = self.frame.to_spec()
        trends = {name: trend.to_spec() for name, trend in self.trends.items()}
        return description | {k: v for k, v in (("trends", trends), ("subpopulations", names)) if v}

    def _copulas(self) -> dict[str, dict[str, list[str]]]:
        """The `copula` of each sub-population that has one of its own."""
        return {
            name: {"copula": list(part.pair)}
            for name, parts in self.subpopulations.items()
            for part in parts.values()
            if isinstance(part, Coupled) and (name == MAIN or part.prefix)
        }

    def to_spec(self) -> dict[str, Any]:
        """What `describe` gives, and under "components" the tables that build the models again.

        They are listed by sub-population and role. A model with the user's code has None.
        """
        components = {
            name: {
                role: built_in_spec(part.component)
                for role, part in parts.items()
                if (name == MAIN or part.prefix)
                and role == part.owner
                and part.component.name != SHARED_NAME
            }
            for name, parts in self.subpopulations.items()
        }
        return self.describe() | {"components": components}

    def _weights(self) -> dict[str, Tensor]:
        return {
            f"{part.prefix}{part.role}.{path}{name}": values
            for part in self.parts
            if part.role == part.owner
            for path, network in networks_of(part.component).items()
            for name, values in network.state_dict().items()
        }

    def network_weights(self) -> dict[str, Array]:
        """The weights of every network in the model, as arrays by name."""
        return {name: values.cpu().numpy().copy() for name, values in self._weights().items()}

    def load_network_weights(self, weights: Mapping[str, Array]) -> None:
        """Put what `network_weights` gave into the model's networks, before it is evaluated."""
        own = self._weights()
        if {n: x.shape for n, x in weights.items()} != {n: x.shape for n, x in own.items()}:
            raise InputError("The stored weights are not those of this model's networks.")
        for name, values in own.items():
            values.copy_(torch.tensor(weights[name]))

    def prior(self, overrides: Mapping[str, Any] | None = None) -> JointPrior:
        """The prior of all the hyper-parameters.

        Args:
            overrides: Priors that differ from the defaults, by name. They are written as in a
                configuration: `{"uniform": [0, 1]}`, or a number to fix the parameter.
        """
        overrides = overrides or {}
        unused = unused_lines(overrides, self.default_priors)
        try:
            return self._prior({n: spec for n, spec in overrides.items() if n not in unused})
        except BadPrior as error:
            if isinstance(line := overrides.get(error.name), FromFile):
                raise InputError(f"{line.place}: {error}") from None
            raise

    def _prior(self, overrides: Mapping[str, Any]) -> JointPrior:
        priors = dict(self.default_priors)
        for name, spec in overrides.items():
            if name not in priors:
                hint = suggestion(name, [*priors, *(LIMITS.keys() - {name})])
                raise InputError(f"The model has no parameter '{name}'. {hint}")
            size = getattr(priors[name], "size", None)
            priors[name] = parse_prior(name, spec)
            if getattr(priors[name], "size", None) != size:
                kind = f"an array of {size:,} elements" if size else "a number"
                raise BadPrior(f"{name} is {kind}, and its prior must be for that.", name)
        for name, trend in self.trends.items():
            if not isinstance(priors[name], Fixed):
                priors |= {level: priors[name] for level in trend.levels if level not in overrides}
        if missing := [name for name, prior in priors.items() if prior is None]:
            raise InputError(f"No prior is given for {', '.join(missing)}.")
        owners = (part for part in self.parts if part.role == part.owner)
        shares = [[part.prefix + name for name in part.component.shares] for part in owners]
        joint = JointPrior(
            {name: prior for name, prior in priors.items() if prior},
            self.allowed,
            [names for names in (*shares, self.shares.names) if len(names) > 1],
        )
        self._check_ranges(joint.box)
        return joint

    def _check_ranges(self, box: Box) -> None:
        self.require_simulated(
            {n: torch.tensor(ends, dtype=torch.float64) for n, ends in box.items()}
        )
        edges: dict[str, tuple[float, float]] = {}
        meanings = {"rate": (0.0, math.inf), **dict.fromkeys(self.shares.names, (0, 1))}
        meanings |= {name: LIMITS[name] for name in (self.frame.names if self.frame else ())}
        for part in self.parts:
            component, prefix = part.component, part.prefix
            edges |= {prefix + n: self.reach.ends("mass_1_source") for n in component.mass_edges}
            meanings |= {prefix + name: ends for name, ends in component.limits.items()}
            meanings |= {prefix + KAPPA: KAPPA_LIMITS} if isinstance(part, Coupled) else {}
        for name, trend in self.trends.items():
            for limits in (own for own in (edges, meanings) if name in own):
                limits |= dict.fromkeys(trend.levels, limits[name])
            if trend.log and trend.levels and min(box[n][0] for n in (name, *trend.levels)) < 0:
                raise BadPrior(f"The spline of {name} is in its logarithm, so it must be positive.")
        for wording, limits in (
            ("the injections' support", edges),
            ("the range where it has a meaning", meanings),
        ):
            for name, (low, high) in limits.items():
                if box[name][0] < low or box[name][1] > high:
                    raise BadPrior(
                        f"{name} runs from {box[name][0]:g} to {box[name][1]:g}, past {wording} "
                        f"({low:g} to {high:g}).",
                        name,
                    )

    def allowed(self, hyper: Hyper) -> Tensor:
        """Which points of `hyper` meet every constraint of the model."""
        allowed = torch.ones_like(next(iter(hyper.values())), dtype=torch.bool)
        for owner in self._owners:
            allowed = allowed & owner.allowed(hyper)
        return allowed

    def factors(
        self, hyper: Hyper, domain: Domain, roles: Sequence[str] = tuple(DEFAULTS)
    ) -> list[list[Factor]]:
        """For each sub-population, its share of the rate and the factors of its `roles`.

        With all roles, this is everything in the density that depends on `hyper`, at unit rate.
        """
        of_part = {part: part.factors(hyper, domain) for part in self.parts if part.role in roles}
        return [
            [*share, *(factor for role in roles for factor in of_part[parts[role]])]
            for share, parts in zip(
                self.shares.factors(hyper), self.subpopulations.values(), strict=True
            )
        ]

    def axes(self, hyper: Hyper) -> list[set[str]]:
        """The coordinates that each sub-population depends on. `hyper` is any valid batch."""
        point = as_hyper(select(hyper, slice(1)))
        return [axes_of(factors) for factors in self.factors(point, Domain(self.support))]

    def measure(
        self, sources: Mapping[str, Array], axes: Sequence[set[str]], region: Support
    ) -> Array:
        """The part of the density that no parameter changes, as (sources, sub-populations).

        It is (dVc/dz)/(1 + z) inside `region`, times the density of whatever the spin model
        leaves isotropic. `axes` is what the method of that name gives.
        """
        redshift, inside = sources["redshift"], region.holds(sources)
        volume = inside * self.cosmology.differential_volume(redshift) / (1 + redshift)
        bases = [tuple(a for a in (*SPINS, *EFFECTIVE_SPINS) if a in own) for own in axes]
        spins = {basis: spin_measure(sources, basis) for basis in set(bases)}
        return np.stack([volume * spins[basis] for basis in bases], axis=1)

    def subpopulation_densities(self, sources: Mapping[str, Array], values: Values) -> list[Tensor]:
        """Each sub-population's part of `density`."""
        hyper = as_hyper(values)
        self.require_simulated(hyper)
        factors = self.factors(hyper, Domain(self.support))
        axes = [axes_of(own) for own in factors]
        columns = as_columns(sources, set().union(*axes))
        measure = torch.from_numpy(self.measure(sources, axes, self.support))[..., None]
        if self.frame:
            redshift = as_columns(sources, ["redshift"])["redshift"]
            measure = measure * self.frame.volume_ratio(redshift, hyper)[:, None]
        return [
            (product(own, columns) * measure[:, index]).expand(-1, batch_size(hyper))
            for index, own in enumerate(factors)
        ]

    def density(self, sources: Mapping[str, Array], values: Values) -> Tensor:
        """The density n(θ|λ) for a rate of 1 Gpc⁻³ yr⁻¹.

        Args:
            sources: Arrays (sources,) named `mass_1_source` (M☉), `mass_ratio` and `redshift`.
                Unless the spins are isotropic, also `a_1`, `a_2`, `cos_tilt_1` and `cos_tilt_2`.
            values: The hyper-parameters by name, as numbers or arrays (batch,).

        Returns:
            Mergers a year for each unit of every coordinate in `sources`, (sources, batch).
        """
        first, *others = self.subpopulation_densities(sources, values)
        return sum(others, first)

    def signature(self, values: Values) -> Tensor:
        """The density at some fixed sources. It shows whether two models are really the same."""
        return self.density(self.places(), values)

    def places(self, count: int = 128) -> dict[str, Array]:
        """Sources that are spread evenly over the support, and are the same on every call."""
        engine = torch.quasirandom.SobolEngine(7)
        unit = engine.draw(count + 1, dtype=torch.float64)[1:].numpy().T
        low, high = self.reach.mass_min, self.reach.mass_max
        masses = low * (high / low) ** (np.sort(unit[:2], axis=0) ** 0.5)
        places = [masses[1], masses[0] / masses[1], self.support.redshift_max * unit[2]]
        places += [*unit[3:5], *(2 * unit[5:] - 1)]
        return dict(zip((*MASS_REDSHIFT, *SPINS), places, strict=True))


def _require_subpopulation(name: str, specs: Any) -> None:
    if name == MAIN or not (name.isidentifier() and name.isascii()):
        raise InputError(
            f"'{name}' cannot name a sub-population. Use letters, digits and underscores, and not "
            f"'{MAIN}', which is the population under [model]."
        )
    if not isinstance(specs, Mapping) or not specs:
        raise InputError(f"The sub-population {name} needs a mass, spin or redshift of its own.")
    for role in specs.keys() - {*DEFAULTS, KIND, "copula"}:
        hint = suggestion(role, [*DEFAULTS, KIND, "copula"])
        if role == "trends":
            hint = f"Put its trends under [model.trends], with names that start with {name}_."
        raise InputError(f"The sub-population {name} has no key '{role}'. {hint}")


def spin_measure(sources: Mapping[str, Array], basis: tuple[str, ...]) -> Array | float:
    """The factor that turns a density in the spin coordinates `basis` into one in all four."""
    if set(basis) & set(SPINS):
        return 1.0
    isotropic: Array | float = 1.0
    if SPINS[0] in sources:
        isotropic = (np.maximum(sources["a_1"], sources["a_2"]) <= MAX_SPIN) / (2 * MAX_SPIN) ** 2
    if not basis:
        return isotropic
    effective = isotropic_density(sources, basis)
    return np.divide(isotropic, effective, out=np.zeros_like(effective), where=effective > 0)
