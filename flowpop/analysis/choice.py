"""The one place that chooses how an analysis's sums are computed."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowpop.analysis import networks
from flowpop.analysis.exact import as_sum
from flowpop.analysis.guarded import GuardedLikelihood, with_mean_slopes
from flowpop.analysis.inputs import Inputs
from flowpop.analysis.pilot import Located, Pilot
from flowpop.cosmology import Array
from flowpop.devices import full_precision
from flowpop.emulators.pdet import PDetEmulator
from flowpop.emulators.pdet_sums import PDetSums
from flowpop.emulators.vt import VTEmulator, VTIntegrator
from flowpop.errors import InputError
from flowpop.files import fingerprint
from flowpop.integrals.binned_tables import BinnedSums, BinnedTables
from flowpop.integrals.collapsed import Collapsed, can_collapse
from flowpop.integrals.fitting import TableFitter
from flowpop.integrals.integrator import Integrator, SampleSum
from flowpop.integrals.reduction import reduce_to_tolerance
from flowpop.integrals.tables import Tables
from flowpop.integrals.tabulated import Tabulated
from flowpop.likelihood import Likelihood
from flowpop.outputs import discard_state
from flowpop.population.priors import Hyper
from flowpop.posterior import Posterior

# For the tables of the reduced sums, and those of the sums over all samples: the error in ln L that
# each table may make, in nats, and the least nodes along a mass.
_REDUCED_TABLES, _FULL_TABLES = (0.03, 1025), (0.004, 4097)
# Reduced sums get more rows if their error at the guide passes this many nats, in the events or in
# the selection. The certificate corrects a smaller error for less than slower sums would cost.
_REDUCED_SUMS = 0.3
# The same for a careful fit. It is lower since a slow posterior's rare errors are far larger.
_CAREFUL_SUMS = 0.16
# The reduced injections have a band of mass for every two events, and at least this many.
_LEAST_BANDS = 36
_FITTING = "Fitting the fast sums"
# The sampler's variance limit is this much looser than the exact one, which is about the error of
# the variance: with a VT emulator, and with sums.
_NETWORK_SLACK, _SUMS_SLACK = 1.02, 1.005


@dataclass(frozen=True, eq=False)
class Choice:
    """The likelihoods of one analysis, from the quickest to the most exact.

    Attributes:
        selection: The name of the selection's integrator in `fast`.
        fast: What the sampler uses. It is accurate near the posterior, and fair elsewhere.
        full: Sums over every sample and injection in single precision, accurate everywhere.
        guide: The points near the posterior that `fast` was fitted to.
        key: A fingerprint of `fast`.
        emulator: The network behind the selection, if there is one.
        pdet_sums: VT from a p_det emulator, summed over all of its quadrature's points.
        smooth: Whether the sampler follows gradients, and so needs a smooth posterior.
        pilot_mixed: Whether the pilot run's chains mixed well. If not, `guide` may miss part of the
            posterior, and any further run will be slow.
    """

    selection: str
    fast: Likelihood
    full: Likelihood
    guide: Hyper
    key: str
    emulator: VTEmulator | PDetEmulator | None = None
    pdet_sums: PDetSums | None = None
    smooth: bool = False
    pilot_mixed: bool = True

    def __str__(self) -> str:
        return f"{self.selection} ({self.emulator.source})" if self.emulator else self.selection

    @property
    def quadrature(self) -> SampleSum | None:
        """The sums over a p_det emulator's quadrature points, if the selection is one."""
        return self.pdet_sums.sums if self.pdet_sums else None

    @cached_property
    def posterior(self) -> Posterior:
        """`fast` times the prior, on the unit cube."""
        slack = _NETWORK_SLACK if self.selection == "neural_vt" else _SUMS_SLACK
        likelihood = with_mean_slopes(self.fast) if self.smooth else self.fast
        return Posterior(likelihood, slack, self.smooth)

    @cached_property
    def everywhere(self) -> Likelihood:
        """`fast` for any use: far from the posterior, it turns to the sums over every sample."""
        if self.selection in ("exact", "binned"):
            return self.fast
        return GuardedLikelihood.of(self.fast, self.unreduced, self.guide)

    @property
    def unreduced(self) -> Likelihood:
        """`fast` with every sample in place of the reduced sums. Any network stays."""
        if not self.emulator:
            return self.full
        return replace(self.full, selection=self.pdet_sums or self.fast.selection)


@torch.no_grad()
@full_precision()
def choose_integrators(
    inputs: Inputs,
    state_dir: Path | None = None,
    *,
    selection: str | None = None,
    earlier: tuple[Tensor, Tensor] | None = None,
    refinement: int = 1,
) -> Choice:
    """Choose and build the integrators of the events and of the selection.

    Training a VT emulator takes longer than all that a run spends on the reduced injections,
    however many were found. So "auto" takes an emulator only if a good one is already at hand.

    Args:
        inputs: The analysis.
        state_dir: Where the pilot run keeps its state.
        selection: Overrules the configured one.
        earlier: Draws on the unit cube that earlier sums gave, and those sums' errors in ln L
            there. They take the place of a pilot run.
        refinement: Divides every tolerance.
    """
    exact, selection = inputs.exact, selection or networks.asked_selection(inputs)
    smooth = inputs.settings.sampler == "nuts"
    if selection == "exact" or inputs.model.has_arrays:
        # No pilot run could map so many parameters.
        fast, full = (exact, exact) if selection == "exact" else _binned(inputs, refinement)
        selection = "exact" if fast is exact else "binned"
        key = fingerprint(inputs.key, selection, refinement)
        return Choice(selection, fast, full, {}, key, smooth=smooth)
    vt = None
    if selection in ("auto", "neural_vt"):
        vt = networks.stored_vt(inputs, only_if_faster=selection == "auto")
    if selection == "auto":
        selection = "neural_vt" if vt else "grid"
    pdet = networks.pdet_emulator(inputs) if selection == "neural_pdet" else None

    pilot = Pilot(inputs, networks.pilot_quadrature(inputs, pdet) if pdet else None)
    if earlier:
        located, guide = Located(earlier[0], True), pilot.corrective_guide(*earlier)
    else:
        located = networks.stored_pilot(inputs, vt) or pilot.run(state_dir and state_dir / "pilot")
        guide = pilot.guide(located.points)
    sums = _FastSums(inputs, pilot, guide, refinement, careful=bool(earlier))

    full, pdet_sums = sums.full, None
    if selection == "neural_vt":
        train = partial(networks.new_vt, inputs, located, sums.guide)
        vt = vt or networks.cached_vt(inputs, train)
        network = VTIntegrator(vt, exact.device)
        fast = replace(full, events=sums.events(), selection=network, trained_box=vt.box)
    elif pdet:
        pdet_sums = networks.pdet_sums(inputs, pdet, sums.guide, sums.fine_tables, refinement)
        fast = replace(full, selection=pdet_sums)
        # The last refinement gives up the reduced sums, as "separable" does.
        if refinement <= 2:
            reduced = pdet_sums.on(sums.selection(pdet_sums.sums))
            fast = replace(full, events=sums.events(), selection=reduced)
    elif selection == "grid":
        fast = replace(full, events=sums.events(), selection=sums.selection(full.selection))
    else:
        fast = full
    inputs.progress(_FITTING, 1.0)

    emulator = vt or pdet
    weights = emulator.network.state_dict().values() if emulator else ()
    arrays = (tensor.cpu().numpy() for tensor in (located.points, *weights))
    key = fingerprint(inputs.key, selection, refinement, *arrays)
    return Choice(
        selection, fast, full, sums.guide, key, emulator, pdet_sums, smooth, located.mixed
    )


class _FastSums:
    """Builds the tabulated and the reduced sums of an analysis, to be accurate at `guide`.

    A `careful` fit also limits the rare errors, which takes longer and makes the sums slower.
    """

    def __init__(
        self, inputs: Inputs, pilot: Pilot, guide: Hyper, refinement: int, careful: bool
    ) -> None:
        inputs.progress(_FITTING, 0.0)
        self.guide, self._pilot, self._refinement = guide, pilot, refinement
        self._tolerance = (_CAREFUL_SUMS if careful else _REDUCED_SUMS) / refinement
        exact = inputs.exact
        self._fitter = TableFitter(pilot.probes, guide, exact.device, careful)
        events, injections = (as_sum(sums).integrand for sums in (exact.events, exact.selection))
        self.fine_tables = self._tables(*_FULL_TABLES, len(events) + len(injections))
        self.full = replace(
            exact,
            events=Tabulated(events, self.fine_tables),
            selection=Tabulated(injections, self.fine_tables),
        )

    def events(self) -> Tabulated:
        """The events' reduced sums."""
        (_, p_astro), _ = self._pilot.probes
        return self._reduced(self.full.events, p_astro, bands=1)

    def selection(self, whole: Integrator) -> Tabulated:
        """The reduced form of `whole`, whose sets add up to VT."""
        (_, p_astro), (_, sensitivity) = self._pilot.probes
        sets = as_sum(whole).integrand.set_count
        bands = max(len(p_astro) // 2, _LEAST_BANDS) // sets
        return self._reduced(whole, np.full(sets, sensitivity[0] / sets), bands)

    def _reduced(self, whole: Integrator, sensitivity: Array, bands: int) -> Tabulated:
        tolerance, tables = self._tolerance, self._coarse_tables
        return reduce_to_tolerance(
            as_sum(whole), tables, self.guide, sensitivity, tolerance, bands, self._refinement
        )

    @cached_property
    def _coarse_tables(self) -> Tables:
        rows = 2 * sum(len(probe) for probe, _ in self._pilot.probes)
        return self._tables(*_REDUCED_TABLES, rows, local=True)

    def _tables(self, error: float, mass_nodes: int, rows: int, local: bool = False) -> Tables:
        nodes = (mass_nodes - 1) * self._refinement + 1
        return self._fitter.tables(error / self._refinement, nodes, rows, local=local)


def _binned(inputs: Inputs, refinement: int) -> tuple[Likelihood, Likelihood]:
    """The `fast` and the `full` likelihood of a model with bins or other arrays."""
    exact, example = inputs.exact, inputs.prior.sample(1)
    events, found = as_sum(exact.events).integrand, as_sum(exact.selection).integrand
    tables = BinnedTables(inputs.model, example, exact.device, refinement)
    full = replace(exact, events=BinnedSums(events, tables), selection=BinnedSums(found, tables))
    if not can_collapse(events, example):
        return full, full
    quick = [Collapsed(own, example, exact.device, refinement) for own in (events, found)]
    return replace(exact, events=quick[0], selection=quick[1]), full


@torch.no_grad()
@full_precision()
def train_around_pilot(inputs: Inputs, state_file: Path | None) -> VTEmulator:
    """A new VT emulator, which is most accurate where a pilot run finds the posterior."""
    if inputs.model.has_arrays:
        raise InputError("A VT emulator cannot be trained for a binned model, or other arrays.")
    pilot, state_dir = (
        Pilot(inputs),
        state_file and state_file.with_name(f"{state_file.name}.pilot"),
    )
    located = pilot.run(state_dir)
    emulator = networks.new_vt(inputs, located, pilot.guide(located.points), state_file)
    if state_dir:
        discard_state(state_dir)
    return emulator
