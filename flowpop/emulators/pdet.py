"""An emulator of p_det(θ), the probability that a search finds a source."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.data.samples import MASS_REDSHIFT, SPINS, Injections, Samples
from flowpop.devices import full_precision
from flowpop.emulators.library import locate
from flowpop.emulators.pdet_network import CorrectedEnsemble, Ensemble, raw_features
from flowpop.emulators.pdet_sums import SAMPLER_SETS, Quadrature, row_shares
from flowpop.emulators.quadrature import Proposal, sobol_points
from flowpop.errors import InputError
from flowpop.integrals.direct import Direct
from flowpop.integrals.integrand import Indices, Integrand, SampleSet
from flowpop.integrals.integrator import integrate
from flowpop.learning.storage import load_tensors, save_tensors
from flowpop.population.coordinates import Support
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, Values, as_hyper, batch_size, select
from flowpop.population.summaries.drawing import AdaptiveBins, Coordinates, SpinMap, draw_sources

# A quadrature's points adapt to the population in this many rounds. Each round uses this many
# points and this many sets of hyper-parameters.
_ROUNDS, _ROUND_POINTS, _ROUND_POPULATIONS = 4, 2**13, 64
# These shares of them do not adapt, along the masses, the redshift and the four spins. Events have
# samples at every spin. A narrow peak on some of those, between the points, would cost no VT.
_EVEN_SHARES = 3 * [0.0] + 4 * [0.5]
# The networks take this many sources at a time.
_CHUNK = 4096


@dataclass(frozen=True, eq=False)
class PDetEmulator:
    """The probability that a source is found, averaged over sky position, orientation and time.

    It is a few small neural networks, fitted to the found injections of one campaign. Get one from
    `load` or from `Analysis.train_pdet`. Wherever a method takes `ifar_threshold_yr`, the default
    is the threshold that the campaign was cut at.

    Attributes:
        network: The trained networks.
        card: A description of what it was trained on, where it holds and how it depends on χ_p.
        source: The name that messages give it.

    Examples:
        O3 found most heavy binaries nearby, and few distant ones.

        >>> pdet = PDetEmulator.load("o3_pdet")
        >>> source = {"mass_1_source": 35.0, "mass_ratio": 0.8, "redshift": [0.05, 1.0]}
        >>> source |= {"a_1": 0.3, "a_2": 0.3, "cos_tilt_1": 0.0, "cos_tilt_2": 0.0}
        >>> near, far = pdet(source).tolist()
        >>> near > 0.5, far < 0.05
        (True, True)
    """

    network: Ensemble
    card: dict[str, Any]
    source: str = "the newly trained p_det emulator"

    @property
    def support(self) -> Support:
        """The masses and redshifts for which it holds."""
        return Support(**self.card["support"])

    @property
    def coordinates(self) -> tuple[str, ...]:
        """The names of the coordinates that a source must have."""
        return (*MASS_REDSHIFT, *(SPINS if self.card["with_spins"] else ()))

    @property
    def quadrature_points(self) -> int:
        """How many points in each set make a quadrature's error far smaller than the emulator's."""
        return self.card.get("quadrature_points", 2**16)

    def __call__(self, sources: Values, ifar_threshold_yr: float | None = None) -> Tensor:
        """p_det at each source, differentiably.

        Args:
            sources: Each of `coordinates`, with masses in M☉, as numbers, arrays or tensors that
                broadcast together. The result has their shape, and is on the tensors' device.
            ifar_threshold_yr: The inverse false-alarm rate above which a source counts as found.
        """
        return self._evaluate("chance", self._checked(sources), ifar_threshold_yr)

    def _evaluate(
        self, method: str, sources: Mapping[str, Tensor], ifar_threshold_yr: float | None
    ) -> Tensor:
        """Call the network's `method`, on the device and in the precision of `sources`."""
        position = self._threshold_position(ifar_threshold_yr)
        features = raw_features(sources, self.card["with_spins"])
        network = copy.deepcopy(self.network).requires_grad_(False)
        evaluate = getattr(network.to(features.dtype).to(features.device), method)
        with full_precision():
            parts = features.reshape(-1, features.shape[-1]).split(_CHUNK)
            values = torch.cat([evaluate(part, position) for part in parts])
        return values.reshape((*features.shape[:-1], *values.shape[1:]))

    def _chance(self, sources: Mapping[str, Array], ifar_threshold_yr: float | None) -> Array:
        return self._evaluate("chance", _single(sources), ifar_threshold_yr).double().numpy()

    def _threshold_position(self, threshold: float | None) -> float:
        """Where `threshold` lies among those that were trained for, as a fractional index."""
        knots = self.card["thresholds_yr"]
        threshold = knots[0] if threshold is None else threshold
        if not knots[0] * (1 - 1e-6) <= threshold <= knots[-1] * (1 + 1e-6):
            raise InputError(
                f"{self.source} serves thresholds from {knots[0]:g} to {knots[-1]:g} yr, "
                f"not {threshold:g} yr."
            )
        return float(np.interp(np.log(threshold), np.log(knots), np.arange(len(knots))))

    def _checked(self, sources: Values) -> dict[str, Tensor]:
        if missing := [name for name in self.coordinates if name not in sources]:
            raise InputError(f"{self.source} needs {', '.join(missing)} as well.")
        given = [sources[name] for name in self.coordinates]
        devices = [v.device for v in given if isinstance(v, Tensor) and v.device.type != "cpu"]
        tensors = [
            v if isinstance(v, Tensor) else torch.tensor(np.array(v, dtype=float)) for v in given
        ]
        moved = (tensor.to(devices[0]) if devices else tensor for tensor in tensors)
        columns = dict(zip(self.coordinates, torch.broadcast_tensors(*moved), strict=True))
        masses = self.support.mass_min, self.support.mass_max
        ranges = [masses, (0, 1), (0, self.support.redshift_max), (0, 1), (0, 1), (-1, 1), (-1, 1)]
        checks = [(*item, ends) for item, ends in zip(columns.items(), ranges, strict=False)]
        checks.append(("mass_2_source", columns["mass_1_source"] * columns["mass_ratio"], masses))
        for name, values, (low, high) in checks:
            if not ((values >= low - 1e-6 * abs(low)) & (values <= high * (1 + 1e-6))).all():
                raise InputError(
                    f"{name} is outside [{low:g}, {high:g}], where {self.source} holds."
                )
        return columns

    def vt(
        self, model: PopulationModel, values: Values, ifar_threshold_yr: float | None = None
    ) -> Tensor:
        """The sensitive volume-time of a population, computed with no injections.

        Args:
            model: The population.
            values: Its hyper-parameters, each a number or (batch,).
            ifar_threshold_yr: The inverse false-alarm rate above which a source counts as found.

        Returns:
            VT in Gpc³ yr, (batch,). Times `rate`, it is the expected number of found signals.
        """
        hyper = as_hyper(values)
        integrand = self.quadrature(model, hyper, ifar_threshold_yr).integrand
        return integrate(Direct(integrand, torch.device("cpu")), hyper).log_value.exp().mean(1)

    def quadrature(
        self,
        model: PopulationModel,
        guide: Hyper,
        ifar_threshold_yr: float | None = None,
        count: int | None = None,
        sets: int = SAMPLER_SETS,
    ) -> Quadrature:
        """The quasi-random points, weighted by p_det, over which VT is summed.

        Args:
            model: The population.
            guide: Hyper-parameters. The points gather where these populations are detected.
            ifar_threshold_yr: The inverse false-alarm rate above which a source counts as found.
            count: The number of points in a set, a power of 2. By default, `quadrature_points`.
            sets: The number of independent sets, whose scatter shows the quadrature's error.
        """
        self.require_cover(model)
        count = count or self.quadrature_points
        guide = {name: values.detach().cpu() for name, values in guide.items()}
        proposal = Proposal.of(self.card, model.covered, SpinMap.of(model, guide))

        def detected(bins: AdaptiveBins, count: int, seed: int) -> tuple[Samples, Array]:
            unit, volume = bins.place(sobol_points(count, seed))
            points = proposal.place(unit)
            chance = self._chance(points.coordinates, ifar_threshold_yr)
            return replace(points, prior=points.prior / volume, weight=chance), unit

        few = select(guide, slice(None, None, -(-batch_size(guide) // _ROUND_POPULATIONS)))
        bins = AdaptiveBins.even(7)
        for seed in range(_ROUNDS):
            points, unit = detected(bins, _ROUND_POINTS, seed)
            rows = Integrand.of(model, [SampleSet(points, 1, _ROUND_POINTS, self.source)], few)
            shares = np.bincount(rows.rows, row_shares(rows, few).sum(1), _ROUND_POINTS)
            if shares.any():
                bins = bins.adapted(unit, shares.astype(float))
        bins = bins.evened(_EVEN_SHARES)
        drawn = [detected(bins, count, _ROUNDS + seed)[0] for seed in range(sets)]
        scale, first = self.card["analysis_time_yr"] / count, drawn[0].coordinates

        def errors(rows: Indices) -> Tensor:
            sources = _single({name: values[rows] for name, values in first.items()})
            return self._evaluate("errors", sources, ifar_threshold_yr)

        sums = [SampleSet(points, scale, count, self.source) for points in drawn]
        return Quadrature(Integrand.of(model, sums, guide), guide, errors)

    def draw_detected(
        self,
        model: PopulationModel,
        values: Values,
        count: int,
        seed: int = 0,
        ifar_threshold_yr: float | None = None,
    ) -> Coordinates:
        """Draw sources of a population that the search would find.

        Args:
            model: The population.
            values: One value of each of its hyper-parameters.
            count: The number of sources.
            seed: The seed of the random numbers.
            ifar_threshold_yr: The inverse false-alarm rate above which a source counts as found.

        Returns:
            An array (count,) for each coordinate. Masses are in M☉, in the source frame.
        """
        self.require_cover(model)
        return draw_sources(
            model, values, count, seed, keep=lambda found: self._chance(found, ifar_threshold_yr)
        )

    def require_cover(self, model: PopulationModel) -> None:
        """Raise an `InputError` if `model` reaches where the campaign had no injections."""
        own, other = self.support, model.covered
        if (
            other.mass_min < own.mass_min
            or other.mass_max > own.mass_max
            or other.redshift_max > own.redshift_max
        ):
            raise InputError(f"{self.source} holds for {own}, but the model has {other}.")
        if not (self.card["with_spins"] or model.has_isotropic_spins):
            raise InputError(f"{self.source} has no spins, so it serves only isotropic ones.")

    def require_match(self, injections: Injections, threshold_yr: float) -> None:
        """Raise an `InputError` unless it was trained on this campaign and for this threshold.

        Args:
            injections: The campaign as it was read, before any stricter threshold was applied.
            threshold_yr: The analysis's IFAR threshold, in years.
        """
        if self.card["injections"] != injections.fingerprint():
            raise InputError(
                f"{self.source} was trained on other injections than {injections.source}. "
                "Train one with `flowpop train pdet`."
            )
        self._threshold_position(threshold_yr)

    def save(self, path: str | Path) -> None:
        """Write the emulator to the safetensors file `path`."""
        save_tensors(Path(path), "pdet", self.network.state_dict(), self.card)

    @classmethod
    def load(cls, name_or_path: str | Path) -> "PDetEmulator":
        """Read an emulator.

        Args:
            name_or_path: A safetensors file, or the name of a shipped one, such as "o3_pdet".
        """
        tensors, card = load_tensors(locate(name_or_path), "pdet")
        sizes = card["hidden"], len(card["thresholds_yr"])
        network = (
            CorrectedEnsemble(card["with_spins"], *sizes)
            if "coefficients" in tensors
            else Ensemble(len(tensors["centre"]), *sizes)
        )
        network.load_state_dict(tensors)
        return cls(network, card, str(name_or_path))


def _single(sources: Mapping[str, Array]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values).float() for name, values in sources.items()}
