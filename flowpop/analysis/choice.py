"""The one place that chooses how an analysis's sums are computed."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowpop.analysis import networks
from flowpop.analysis.exact import as_sum
from flowpop.analysis.guarded import GuardedLikelihood
from flowpop.analysis.inputs import Inputs
from flowpop.analysis.pilot import guide, pilot_points
from flowpop.cosmology import Array
from flowpop.devices import full_precision
from flowpop.emulators.pdet import PDetEmulator
from flowpop.emulators.pdet_sums import PDetSums
from flowpop.emulators.vt import VTEmulator, VTIntegrator
from flowpop.errors import InputError
from flowpop.files import fingerprint
from flowpop.integrals.collapsed import collapsed
from flowpop.integrals.fitting import TableFitter
from flowpop.integrals.integrand import Integrand
from flowpop.integrals.integrator import Integrator, SampleSum
from flowpop.integrals.reduction import reduce_to_tolerance, thinned
from flowpop.integrals.tabulated import Tabulated
from flowpop.likelihood import Likelihood
from flowpop.outputs import discard_state
from flowpop.population.priors import Hyper
from flowpop.posterior import Posterior

# For the pilot run, the reduced sums and the sums over all samples: the error in ln L that each
# table may make, in nats, and the least nodes along a mass.
_PILOT_TABLES, _REDUCED_TABLES, _FULL_TABLES = (0.3, 257), (0.03, 1025), (0.004, 4097)
# Reduced sums are doubled if their error passes this, in the events or in the selection. The
# certificate corrects a smaller error for less than slower sums would cost.
_REDUCED_SUMS = 0.3
_GUIDE_POINTS = 1024
# The rows that the pilot run keeps, for each event: of its samples, and of the injections.
_PILOT_SAMPLES, _PILOT_INJECTIONS = 128, 96
# Small catalogues are treated as if they had this many events.
_LEAST_EVENTS = 40
# The reduced injections have a band of mass for every two events, and at least this many.
_LEAST_BANDS = 36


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
    """

    selection: str
    fast: Likelihood
    full: Likelihood
    guide: Hyper
    key: str
    emulator: VTEmulator | PDetEmulator | None = None
    pdet_sums: PDetSums | None = None
    smooth: bool = False

    def __str__(self) -> str:
        return f"{self.selection} ({self.emulator.source})" if self.emulator else self.selection

    @property
    def quadrature(self) -> SampleSum | None:
        """The sums over those points, if the selection is a p_det emulator."""
        return self.pdet_sums.sums if self.pdet_sums else None

    @cached_property
    def posterior(self) -> Posterior:
        """`fast` on the unit cube. Its variance limit is looser by about its variance's error."""
        return Posterior(self.fast, 1.03 if self.selection == "neural_vt" else 1.005, self.smooth)

    @cached_property
    def everywhere(self) -> Likelihood:
        """`fast` for any use: far from the posterior, it turns to the sums over every sample."""
        if self.selection in ("exact", "binned"):
            return self.fast
        far = self.full
        if self.emulator:
            far = replace(far, selection=self.pdet_sums or self.fast.selection)
        return GuardedLikelihood.of(self.fast, far, self.guide)


@torch.no_grad()
@full_precision()
def choose_integrators(
    inputs: Inputs,
    state_dir: Path | None = None,
    *,
    selection: str | None = None,
    points: Tensor | None = None,
    refinement: int = 1,
) -> Choice:
    """Choose and build the integrators of the events and of the selection.

    Reduced sums cost about as much as a network and need no training, so "auto" takes a VT
    emulator only if one is already at hand.

    Args:
        inputs: The analysis.
        state_dir: Where the pilot run keeps its state.
        selection: Overrules the configured one.
        points: Posterior draws on the unit cube, in place of a pilot run's.
        refinement: Divides every tolerance.
    """
    exact, selection = inputs.exact, selection or networks.asked_selection(inputs)
    smooth = inputs.settings.sampler == "nuts"
    if selection == "exact" or inputs.model.has_arrays:
        # Tables would blur the edges of bins, and no pilot run could map so many parameters.
        binned = None if selection == "exact" else _collapsed(inputs, refinement)
        selection = "binned" if binned else "exact"
        key = fingerprint(inputs.key, selection, refinement)
        return Choice(selection, binned or exact, exact, {}, key, smooth=smooth)
    events, injections = as_sum(exact.events).integrand, as_sum(exact.selection).integrand
    vt = networks.stored_vt(inputs) if selection in ("auto", "neural_vt") else None
    if selection == "auto":
        selection = "neural_vt" if vt else "grid"
    pdet = networks.pdet_emulator(inputs) if selection == "neural_pdet" else None
    detected = networks.pilot_quadrature(inputs, pdet) if pdet else injections

    # A pilot run on thinned sums finds the region in which the sums must be accurate.
    probes, rough = _thinned_posterior(inputs, detected)
    if points is None:
        points = pilot_points(
            inputs, rough, "p_det" if pdet else "sums", state_dir and state_dir / "pilot"
        )
    near = guide(rough, points, _GUIDE_POINTS)

    inputs.progress("Fitting the fast sums", 0.0)
    fitter = TableFitter(probes, near, exact.device)
    fine = fitter.tables(*_finer(_FULL_TABLES, refinement), len(events) + len(injections))
    full = replace(exact, events=Tabulated(events, fine), selection=Tabulated(injections, fine))
    pdet_sums = networks.pdet_sums(inputs, pdet, near, fine, refinement) if pdet else None
    fast = replace(full, selection=pdet_sums) if pdet_sums else full
    # The last refinement of a run with p_det gives up the reduced sums, as "separable" does.
    if selection != "separable" and not (pdet and refinement > 2):
        coarse = fitter.tables(
            *_finer(_REDUCED_TABLES, refinement), 2 * sum(len(p) for p, _ in probes), local=True
        )

        def reduced(sums: Integrator, pull: Array, bands: int) -> Tabulated:
            assert isinstance(sums, Tabulated)
            tolerance = _REDUCED_SUMS / refinement
            return reduce_to_tolerance(sums, coarse, near, pull, tolerance, bands, refinement)

        fast = replace(full, events=reduced(full.events, probes[0][1], 1))
        inputs.progress("Fitting the fast sums", 0.6)
        if selection != "neural_vt":
            whole = pdet_sums.sums if pdet_sums else as_sum(full.selection)
            sets = whole.integrand.set_count
            bands = max(events.set_count // 2, _LEAST_BANDS) // sets
            sums = reduced(whole, np.full(sets, probes[1][1][0] / sets), bands)
            fast = replace(fast, selection=pdet_sums.on(sums) if pdet_sums else sums)
    inputs.progress("Fitting the fast sums", 1.0)
    if selection == "neural_vt":
        vt = vt or networks.cached_vt(
            inputs, lambda state: networks.new_vt(inputs, points, near, state)
        )
        fast = replace(fast, selection=VTIntegrator(vt, exact.device), trained_box=vt.box)

    emulator = vt or pdet
    weights = emulator.network.state_dict().values() if emulator else ()
    arrays = (tensor.cpu().numpy() for tensor in (points, *weights))
    key = fingerprint(inputs.key, selection, refinement, *arrays)
    return Choice(selection, fast, full, near, key, emulator, pdet_sums, smooth)


def _collapsed(inputs: Inputs, refinement: int) -> Likelihood | None:
    """The likelihood with both sums as matrix products, if the model allows that."""
    exact, example = inputs.exact, inputs.prior.sample(1)
    events, selection = (
        collapsed(as_sum(sums).integrand, example, exact.device, refinement)
        for sums in (exact.events, exact.selection)
    )
    return replace(exact, events=events, selection=selection) if events and selection else None


def _finer(tables: tuple[float, int], refinement: int) -> tuple[float, int]:
    tolerance, mass_nodes = tables
    return tolerance / refinement, (mass_nodes - 1) * refinement + 1


def _thinned_posterior(
    inputs: Inputs, detected: Integrand
) -> tuple[list[tuple[Integrand, Array]], Posterior]:
    """The thinned integrands, each with its sets' pull on ln L, and their posterior."""
    exact = inputs.exact
    p_astro = exact.p_astro.cpu().numpy()
    events = thinned(as_sum(exact.events).integrand, _PILOT_SAMPLES)
    found = thinned(detected, _PILOT_INJECTIONS * max(len(p_astro), _LEAST_EVENTS))
    probes = [(events, p_astro), (found, np.array([-max(p_astro.sum(), 1)]))]
    fitter = TableFitter(probes, inputs.prior.sample(24), exact.device)
    tables = fitter.tables(*_PILOT_TABLES, len(events) + len(found))
    rough = replace(exact, events=Tabulated(events, tables), selection=Tabulated(found, tables))
    # A thinned set's variance is rough, so the limit is loose.
    return probes, Posterior(rough, slack=1.3)


@torch.no_grad()
@full_precision()
def train_around_pilot(inputs: Inputs, state_file: Path | None) -> VTEmulator:
    """A new VT emulator, which is most accurate where a pilot run finds the posterior."""
    if inputs.model.has_arrays:
        raise InputError("A VT emulator cannot be trained for a binned model, or other arrays.")
    _, rough = _thinned_posterior(inputs, as_sum(inputs.exact.selection).integrand)
    state_dir = state_file and state_file.with_name(f"{state_file.name}.pilot")
    points = pilot_points(inputs, rough, "sums", state_dir)
    near = guide(rough, points, _GUIDE_POINTS)
    emulator = networks.new_vt(inputs, points, near, state_file)
    if state_dir:
        discard_state(state_dir)
    return emulator
