"""How much of a population lies where no injection was drawn, when the cosmology is free.

The injections cover a fixed region of redshifted masses and distances. A larger H0 puts a source
of a given distance at a larger redshift, so the heaviest ones leave that region; with a smaller
H0 the lightest ones do. The likelihood counts neither events nor expected detections there.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from flowpop.data.samples import Injections, Samples
from flowpop.integrals.direct import Direct
from flowpop.integrals.integrand import Integrand, SampleSet
from flowpop.integrals.integrator import Batch
from flowpop.population.component import product
from flowpop.population.coordinates import MASSES, as_columns
from flowpop.population.domain import Domain
from flowpop.population.frame import in_source_frame
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, as_hyper, select
from flowpop.validation.certificate import Finding

_DRAWS = 48
_PLACES, _MOST_INJECTIONS = 2**14, 40_000


def uncovered_population(
    model: PopulationModel, injections: Injections, hyper: Hyper, weights: Tensor, signals: float
) -> list[Finding]:
    """The finding on the draws `hyper`, which every run with a free cosmology has.

    It denies the certificate where the detections that are left out, in a catalogue of this many
    `signals`, would exceed the Poisson scatter of that number.
    """
    if not model.frame:
        return []
    levels = (torch.arange(_DRAWS, dtype=torch.float64) + 0.5) / _DRAWS
    rows = torch.searchsorted(weights.cpu().cumsum(0), levels)
    draws = select(as_hyper(hyper), rows)
    shares = {
        "mergers": share_of_mergers(model, injections, draws).mean().item(),
        "detections": share_of_detections(model, injections, draws).mean().item(),
    }
    message = (
        f"In the inferred cosmologies, {shares['mergers']:.3%} of the mergers within the "
        "injections' distance have redshifted masses that the injections do not cover. They would "
        f"make about {shares['detections']:.2%} of the detections, and the likelihood leaves them "
        "out."
    )
    denies = shares["detections"] * signals > math.sqrt(signals)
    if denies:
        message += " Use injections that reach further in mass, or narrow the cosmology's priors."
    return [Finding("uncovered_population", shares, message, denies)]


@torch.no_grad()
def share_of_mergers(model: PopulationModel, injections: Injections, hyper: Hyper) -> Tensor:
    """Of the mergers within the injections' distance, the share with uncovered masses, (batch,)."""
    assert model.frame
    covered, shifts = model.covered, model.frame.shifts(hyper)
    unit = torch.quasirandom.SobolEngine(3, scramble=True, seed=0).draw(_PLACES).double().numpy().T
    redshift = covered.redshift_max * unit[2]
    shift, _ = shifts.at(torch.from_numpy(redshift)[:, None])
    # The places are even in the logarithms of both masses, as far out as any draw moves them.
    low = math.log(covered.mass_min) + shift.min().clamp(max=0).item()
    high = math.log(covered.mass_max) + shift.max().clamp(min=0).item()
    second, first = np.exp(low + (high - low) * np.sort(unit[:2], axis=0))
    places = {"mass_1_source": first, "mass_ratio": second / first, "redshift": redshift}
    samples = Samples(places, np.ones(_PLACES), np.ones(_PLACES), model.cosmology)
    outside = torch.from_numpy(~covered.holds(places) | injections.uncovered(samples))

    columns = as_columns(places, (*MASSES, "redshift"))
    columns, weight = in_source_frame(columns, shifts, model.support)
    measure = second * model.cosmology.differential_volume(redshift) / (1 + redshift)
    weight = weight * torch.from_numpy(measure)[:, None]
    factors = model.factors(hyper, Domain(model.support), ("mass", "redshift"))
    mergers = torch.stack([product(own, columns) * weight for own in factors]).sum(0).nan_to_num()
    return (mergers[outside].sum(0) / mergers.sum(0)).nan_to_num()


@torch.no_grad()
def share_of_detections(model: PopulationModel, injections: Injections, hyper: Hyper) -> Tensor:
    """An estimate of the share of detections that lie past the injections' masses, (batch,).

    The sensitivity there is unknown. It is taken to mirror that inside the edge, in ln mass.
    """
    some = injections.select(slice(None, None, 1 + len(injections.samples) // _MOST_INJECTIONS))
    found, batch = Integrand.of(model, [SampleSet.of_injections(some)], hyper), Batch(hyper)

    def total(growth: np.ndarray | float) -> Tensor:
        """The sum over found rows whose masses are multiplied by `growth`."""
        masses = {n: x * growth for n, x in found.sources.items() if n.endswith("_source")}
        grown = replace(found, sources=found.sources | masses, weights=found.weights * growth)
        sums = Direct(grown, torch.device("cpu"))
        parts = [sums.summands(batch, rows).nan_to_num().sum(0) for rows in sums.chunks(batch)]
        return torch.stack(parts).sum(0)

    first, ratio = found.sources["mass_1_source"], found.sources["mass_ratio"]
    heavier, lighter = model.covered.mass_max / first, model.covered.mass_min / (first * ratio)
    outside = total(heavier**2) + total(lighter**2)
    return (outside / (outside + total(1.0))).nan_to_num()
