"""The base class of mass, spin and redshift models, and the factors that they are made of."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, mul
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from flowpop.cosmology import Cosmology
from flowpop.population.assembly import networks
from flowpop.population.assembly.trends import Trend
from flowpop.population.coordinates import Support
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper, Prior


class Basis(NamedTuple):
    """A factor as a weighted sum of functions that no hyper-parameter changes.

    A sum over samples evaluates those functions once, however costly they are.

    Attributes:
        key: A name for the functions, which no others in the population have.
        functions: Takes a tensor for each of the factor's axes, and adds a last axis of `size`.
        weights: What the hyper-parameters make of each function, (size, batch).
    """

    key: str
    functions: Callable[..., Tensor]
    weights: Tensor


@dataclass(frozen=True)
class Factor:
    """One factor of a population's density, for a batch of hyper-parameters.

    flowpop speeds up its sums by tabulating factors of one or two coordinates. A model is therefore
    fastest when its density is split into as many factors as possible.

    Attributes:
        axes: The names of the source coordinates that the factor depends on, such as
            `("mass_1_source",)`. A normalising constant has none.
        density: A function that takes a (points, 1) tensor for each of `axes`, and returns the
            factor's values as (points, batch).
        smooth: True if the factor has no step or narrow peak, so that a coarser table may do.
        basis: The same factor as a `Basis`, if it has one.
        terms: The same factor as a sum of products of simpler ones, none of them negative. Tables
            hold those wherever a small one cannot hold the whole.
        fixed: True if no hyper-parameter changes it, so that it is evaluated once at each sample.
        normalises: True if it has axes and yet holds an integral that the parameters change. Under
            a trend it is then interpolated, as a normalising constant is.
    """

    axes: tuple[str, ...]
    density: Callable[..., Tensor]
    smooth: bool = False
    basis: Basis | None = None
    terms: Sequence[Sequence["Factor"]] = ()
    fixed: bool = False
    normalises: bool = False

    def at(self, columns: Mapping[str, Tensor]) -> Tensor:
        """The values at `columns`, which may hold those of the basis's functions under its key."""
        if self.basis and self.basis.key in columns:
            return columns[self.basis.key].to(self.basis.weights.dtype) @ self.basis.weights
        return self.density(*(columns[axis] for axis in self.axes))


def product(factors: Iterable[Factor], columns: Mapping[str, Tensor]) -> Tensor:
    """Multiply `factors` together at some points.

    Args:
        factors: The factors.
        columns: A (points, 1) tensor for each coordinate that they depend on.

    Returns:
        A tensor that broadcasts to (points, batch).
    """
    values = [factor.at(columns) for factor in factors]
    # Multiplying the smallest tensors first saves work on the large ones.
    ordered = sorted(values, key=lambda value: value.numel())
    return reduce(mul, ordered) if values else torch.ones(())


def axes_of(factors: Iterable[Factor]) -> set[str]:
    """Every coordinate that one of `factors` depends on."""
    return {axis for factor in factors for axis in factor.axes}


def summed(terms: Sequence[Sequence[Factor]]) -> Factor:
    """The factor that is the sum of these products of factors."""
    axes = tuple(sorted(axes_of(factor for term in terms for factor in term)))

    def density(*coordinates: Tensor) -> Tensor:
        columns = dict(zip(axes, coordinates, strict=True))
        return reduce(add, (product(term, columns) for term in terms))

    return Factor(axes, density, terms=terms)


class Component(ABC):
    r"""The base class of mass, spin and redshift models.

    Most models can be written as a plain function. Subclass this for one that cannot, or for speed.
    A subclass defines `priors` and `factors`. What the factors must multiply to depends on its
    role:

    - A redshift model gives $R(z) / R(0)$, the merger rate relative to its value today.
    - A mass model gives $p(m_1, q)$, which may depend on the redshift.
    - A spin model gives $p(a_1, a_2, \cos t_1, \cos t_2)$, or a density in `chi_eff`, `chi_p` or
      both. It may depend on the redshift and the masses.

    Mass and spin densities must integrate to 1 over their own coordinates, and flowpop checks that
    they do.

    A component may hold `torch.nn.Module`s, or be one. `factors` is called on a copy whose networks
    are frozen, and have the device and the precision of its arguments.

    Attributes:
        coordinates: The source coordinates whose distribution it gives. By default they are those
            of its role. If they span several roles, it takes the place of each one's model. Its
            factors must then multiply to each role's density in turn: a factor counts towards the
            last role that it depends on, and a constant towards the role that it was given for.
        mass_edges: The parameters that set the ends of the mass range. Their priors must stay
            within the masses that the injections cover.
        limits: For a parameter that is not meaningful at every value, such as a width, the lowest
            and the highest value that it may take.
        shares: Parameters that are fractions of one whole, so that their sum is at most 1.
        pairing_parameters: Parameters of a mass model that describe only the lighter black hole.
            They may be given a trend with the heavier one's mass.
        conditions: Source coordinates, such as "redshift", that `factors` reads from `hyper` as if
            they were parameters.
        trends: Trends that are built into the model, by the name of the parameter that changes.
        broadcasts: True if the factors accept coordinates and parameters of any shapes that
            broadcast, and read `hyper` only when they are called. Trends are then faster.
        borrowed: The names of array parameters that belong to a model in another role, and that
            this one also reads.
        is_adaptive: True if its normalisation reads values back from the device in any case.
        extrapolates: False for a model of R(z) that means nothing past the support's redshift.
        rate_prior: The default prior of `rate`, if the usual one does not suit this model.

    Examples:
        A merger rate that grows exponentially with redshift:

        >>> import flowpop
        >>> from flowpop.population.priors import Uniform
        >>> class Exponential(flowpop.Component):
        ...     def priors(self, support):
        ...         return {"growth": Uniform(0, 3)}
        ...
        ...     def factors(self, hyper, domain):
        ...         return [flowpop.Factor(("redshift",), lambda z: (hyper["growth"] * z).exp())]
        >>> flowpop.PopulationModel(redshift=Exponential).prior().box["growth"]
        (0, 3)
    """

    coordinates: tuple[str, ...] = ()
    mass_edges: tuple[str, ...] = ()
    limits: Mapping[str, tuple[float, float]] = {}
    shares: tuple[str, ...] = ()
    pairing_parameters: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    trends: Mapping[str, Trend] = {}
    broadcasts: bool = False
    borrowed: tuple[str, ...] = ()
    is_adaptive: bool = False
    extrapolates: bool = True
    rate_prior: Prior | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Its constraints may be looser, and the caps would then cut the prior unseen.
        nearest = next(own for own in map(vars, cls.__mro__) if "allowed" in own or "caps" in own)
        if "caps" not in nearest:
            cls.caps = Component.caps  # type: ignore[method-assign]

    @property
    def name(self) -> str:
        """The model's name in results and messages."""
        return type(self).__name__

    def to_options(self) -> dict[str, Any]:
        """The keyword arguments that build this model again, as values that JSON can hold."""
        return {}

    def in_cosmology(self, cosmology: Cosmology, free: Sequence[str]) -> Self:
        """This model for a population in `cosmology`. Most do not depend on it.

        Those of "H0", "Om0" and "w0" that are `free` are among the hyper-parameters instead.
        """
        return self

    def placed(self, device: torch.device, dtype: torch.dtype) -> Self:
        """This model with its tensors on `device`, and its networks in the precision `dtype` too.

        The model itself is never changed.
        """
        return networks.placed(self, device, dtype)

    @abstractmethod
    def priors(self, support: Support) -> Mapping[str, Prior | None]:
        """The model's parameters and their default priors.

        Args:
            support: The masses and redshifts that the population may occupy.

        Returns:
            A prior for each parameter's name, or None where the user must give one.
        """

    @abstractmethod
    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """The model's density for a batch of hyper-parameters.

        Args:
            hyper: A tensor of shape (batch,) for each parameter, or (batch, size) for an array.
            domain: Holds the support, and quadrature rules with which to normalise over it.

        Returns:
            Factors whose product is the density.
        """

    def allowed(self, hyper: Hyper) -> Tensor | bool:
        """Which points of `hyper` meet the model's constraints, as (batch,) or one boolean.

        The prior is restricted to those points. By default there are no constraints.
        """
        return True

    def caps(self, hyper: Hyper) -> Mapping[str, Tensor]:
        """For some parameters, the value above which `allowed` is false, given the others.

        This is optional, and only for speed: a sampler then never steps across that constraint. No
        cap may depend on a parameter that has one. A class with its own `allowed` inherits none.
        """
        return {}
