"""Turning a judged posterior into a result that stands on its own."""

import math

import numpy as np
import pandas as pd
import scipy
import torch
from torch import Tensor

from flowpop import __version__
from flowpop.analysis.channels import ChannelRecord
from flowpop.analysis.inputs import Inputs
from flowpop.cosmology import Array
from flowpop.errors import InputError
from flowpop.integrals.integrator import Batch
from flowpop.population.priors import Hyper, as_hyper, select
from flowpop.results.binned import binned_summaries
from flowpop.results.curves import local_curves, rate_curves
from flowpop.results.identity import probes, signature
from flowpop.results.marginals import marginals, trend_bands
from flowpop.results.possible import quoted_rates
from flowpop.results.predictive import compare_with_population
from flowpop.results.prior_bands import prior_bands
from flowpop.results.result import Result
from flowpop.results.statistics import equally_weighted
from flowpop.sums.base import Sums
from flowpop.validation.findings import effective_samples, share_outside
from flowpop.validation.judging import Judged
from flowpop.validation.propagation import monte_carlo_error

# The posterior draws behind the rate curves, the predictive checks and the events' sub-populations.
_CURVE_DRAWS = 300
_PREDICTIVE_DRAWS = 80
_MEMBERSHIP_DRAWS = 512


def _array(tensor: Tensor) -> Array:
    return tensor.cpu().numpy()


@torch.no_grad()
def record(inputs: Inputs, sums: Sums, judged: Judged, seconds: float) -> Result:
    """Compute everything that a `Result` stores, for a run that took `seconds`."""
    model, terms, weights = inputs.model, judged.terms, _array(judged.weights)
    hyper = {name: _array(values) for name, values in judged.fast.hyper.items()}
    draws = {name: hyper[name] for name in inputs.prior.sampled}
    draws |= quoted_rates(model, judged.fast.hyper)
    channels = ChannelRecord(sums, judged) if model.channels else None
    draws |= channels.fractions if channels else {}
    shown, checked = (equally_weighted(weights, n) for n in (_CURVE_DRAWS, _PREDICTIVE_DRAWS))
    reweighted, samples, predictive = compare_with_population(
        as_hyper({name: values[checked] for name, values in hyper.items()}, inputs.exact.device),
        _array(terms.p_astro)[checked],
        inputs.data.events,
        sums.full.events,
        sums.detected,
    )
    events = pd.concat([_event_table(inputs, sums, judged), reweighted], axis=1)
    if inputs.trigger_fit:
        table = inputs.trigger_fit["table"].drop(columns="p_astro")
        events = events.merge(table, on="name", how="left")
    diagnostics = {
        "log_likelihood": terms.log_likelihood,
        "fast_log_likelihood": judged.fast.terms.log_likelihood,
        "log_vt": terms.log_vt,
        "fast_log_vt": judged.fast.terms.log_vt,
        "variance": terms.variance,
        "limited_variance": terms.limited_variance,
        "selection_variance": terms.selection_variance,
        "event_log_likelihood": terms.event_log_likelihood.float(),
    }
    reference = inputs.reference_population
    provenance = {
        **inputs.origin,
        "model": model.to_spec(),
        "priors": inputs.prior.to_spec(),
        "reference": reference and reference.to_spec(),
        "ifar_threshold_yr": inputs.data.injections.ifar_threshold_yr,
        "injections_redshift_max": inputs.data.injections.redshift_max,
        "secondary_floors": np.array(inputs.data.injections.secondary_floors).tolist(),
        "inference": inputs.settings.model_dump(),
        "selection": sums.selection,
        "emulator": sums.emulator and sums.emulator.source,
        "device": str(inputs.exact.device),
        "data_key": inputs.data_key,
        "analysis_key": inputs.key,
        "seconds": seconds,
        "versions": {"flowpop": __version__}
        | {library.__name__: str(library.__version__) for library in (torch, np, scipy)},
    }
    error = monte_carlo_error(sums, judged, draws)
    drawn = as_hyper({name: values[shown] for name, values in hyper.items()}, inputs.exact.device)
    spin_curves, maps = marginals(model, drawn)
    # An export needs these, and a loaded result could not compute them without the user's code.
    local = {} if model.is_built_in else local_curves(model, drawn)
    result = Result(
        draws=draws,
        weights=weights,
        log_evidence=judged.log_evidence,
        log_evidence_error=math.hypot(judged.log_evidence_error, error.log_evidence),
        monte_carlo_error=error,
        effective_size=judged.effective_size,
        certificate=judged.certificate,
        events=events,
        diagnostics={name: _array(values) for name, values in diagnostics.items()},
        curves={"draw": shown, **rate_curves(model, drawn), **spin_curves, **local},
        predictive=predictive,
        trigger_densities=dict(inputs.trigger_fit.get("densities", {})),
        provenance=provenance,
        reweighted_samples=samples,
        maps=maps,
        arrays={name: hyper[name].astype(np.float32) for name in inputs.prior.arrays},
        binned=binned_summaries(model, hyper, weights, drawn, sums.study.found),
        trends=trend_bands(model, drawn),
        prior_bands=prior_bands(model, inputs.prior),
        signature=signature(model, as_hyper(hyper)),
        probes=probes(model, as_hyper(hyper), inputs.data.events, inputs.data.injections),
        networks=model.network_weights(),
        given_model=None if model.is_built_in else model,
    )
    return channels.added_to(result) if channels else result


def _event_table(inputs: Inputs, sums: Sums, judged: Judged) -> pd.DataFrame:
    (events, injections, _), support = inputs.data, inputs.model.covered

    def given(name: str) -> Array:
        return np.array([getattr(event, name) for event in events], dtype=float)

    p_astro = _array(judged.weights @ judged.terms.p_astro)
    columns = {
        "name": inputs.names,
        "gps": given("gps"),
        "ifar_yr": given("ifar_yr"),
        "p_astro_reference": given("p_astro"),
        "p_astro_pipeline": given("p_astro_pipeline"),
        "p_astro": p_astro,
        "variance": _array(judged.weights @ judged.terms.event_variance),
        "effective_samples": effective_samples(events, judged.terms, judged.weights),
        "outside_support": [share_outside(event, injections, support) for event in events],
    }
    if len(inputs.model.subpopulations) > 1:
        rows = torch.as_tensor(equally_weighted(_array(judged.weights), _MEMBERSHIP_DRAWS))
        rows = rows.to(judged.weights.device)
        shares = _membership(sums, select(judged.fast.hyper, rows), judged.terms.p_astro[rows])
        for name, share in zip(inputs.model.subpopulations, shares, strict=True):
            columns[f"{name}_probability"] = p_astro * share
    return pd.DataFrame(columns)


def _membership(sums: Sums, hyper: Hyper, p_astro: Tensor) -> Array:
    """Each event's chance of belonging to each sub-population, if it is a signal."""
    whole = sums.full.events
    parts = [whole.on(whole.integrand.only(n)) for n in range(whole.integrand.blend.shape[1])]
    batch = Batch(hyper)  # It keeps the model's tables, which all the parts read.
    shares = torch.stack([part(batch).log_value for part in parts]).softmax(0)
    expected = (shares.nan_to_num(0) * p_astro).sum(1)
    return _array(expected / expected.sum(0).clamp(min=1e-300))


@torch.no_grad()
def require_own_result(inputs: Inputs, result: Result) -> None:
    """Refuse a result whose events, priors or likelihood are not those of this analysis."""
    provenance, rows = result.provenance, np.flatnonzero(result.weights)[:8]
    same = list(result.events["name"]) == inputs.names
    same &= provenance["priors"] == inputs.prior.to_spec()
    same &= provenance["inference"]["max_variance"] == inputs.settings.max_variance
    if same:
        terms = inputs.exact.terms(result.hyper(rows))

        def agrees(name: str, nats: float) -> bool:
            errors = abs(_array(getattr(terms, name)) - result.diagnostics[name][rows])
            # At a rare draw, the tables behind the stored values miss a sharp edge.
            return bool(np.median(errors.reshape(len(rows), -1).max(1)) <= nats)

        # With p_det, VT is the emulator's and not the sum's, so the injections go by their key.
        is_pdet = provenance["selection"] == "neural_pdet"
        same = (
            provenance["data_key"] == inputs.data_key if is_pdet else agrees("log_likelihood", 0.1)
        )
        same &= agrees("event_log_likelihood", 0.05)
    if not same:
        raise InputError("The result is not from this analysis: its data, model or priors differ.")
