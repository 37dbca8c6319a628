"""Turning a judged posterior into a result that stands on its own."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import scipy
import torch
from torch import Tensor

from flowpop import __version__
from flowpop.analysis.candidates import some_draws, table_of_events, with_pooled_candidates
from flowpop.analysis.channels import ChannelRecord, with_findings
from flowpop.analysis.inputs import Inputs
from flowpop.cosmology import Array
from flowpop.errors import InputError
from flowpop.population.priors import as_hyper
from flowpop.results.binned import binned_summaries
from flowpop.results.classes import with_class_probabilities
from flowpop.results.curves import local_curves, rate_curves
from flowpop.results.identity import probes, signature
from flowpop.results.marginals import marginals, trend_bands
from flowpop.results.possible import quoted_rates
from flowpop.results.predictive import compare_with_population
from flowpop.results.prior_bands import prior_bands
from flowpop.results.result import Result
from flowpop.results.statistics import equally_weighted
from flowpop.sums.base import Sums
from flowpop.validation.fill_errors import fill_error
from flowpop.validation.judging import Judged
from flowpop.validation.propagation import monte_carlo_error

# The posterior draws behind the rate curves and the predictive checks.
_CURVE_DRAWS = 300
_PREDICTIVE_DRAWS = 80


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
        sums.study.events,
        sums.full.events,
        sums.detected,
    )
    events = pd.concat([table_of_events(sums, judged), reweighted], axis=1)
    events, pools = with_class_probabilities(events), sums.study.pools
    single = slice(pools.single if pools else None)
    diagnostics = {
        "log_likelihood": terms.log_likelihood,
        "fast_log_likelihood": judged.fast.terms.log_likelihood,
        "log_vt": terms.log_vt,
        "fast_log_vt": judged.fast.terms.log_vt,
        "variance": terms.variance,
        "limited_variance": terms.limited_variance,
        "selection_variance": terms.selection_variance,
        "event_log_likelihood": terms.event_log_likelihood[:, single].float(),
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
        reweighted_samples={axis: own[single] for axis, own in samples.items()},
        maps=maps,
        arrays={name: hyper[name].astype(np.float32) for name in inputs.prior.arrays},
        binned=binned_summaries(model, hyper, weights, drawn, sums.study.found),
        trends=trend_bands(model, drawn),
        prior_bands=prior_bands(model, inputs.prior),
        signature=signature(model, as_hyper(hyper)),
        probes=probes(model, as_hyper(hyper), sums.study.events, inputs.data.injections),
        networks=model.network_weights(),
        given_model=None if model.is_built_in else model,
    )
    if channels:
        result = channels.added_to(result)
    if pools:
        events = with_pooled_candidates(result.events, inputs.data.events, sums, judged)
        result = replace(result, events=events)
    return _with_triggers(result, inputs, sums, judged) if inputs.trigger_fit else result


def _with_triggers(result: Result, inputs: Inputs, sums: Sums, judged: Judged) -> Result:
    """`result` with what the triggers say of each event, and the errors of any filled samples."""
    table = inputs.trigger_fit["table"].drop(columns="p_astro")
    events = result.events.merge(table, on="name", how="left")
    if "filled" not in events or not len(filled := np.flatnonzero(events["filled"].eq(True))):
        return replace(result, events=events.drop(columns="filled", errors="ignore"))
    assert result.monte_carlo_error
    (rows, hyper), filling = some_draws(judged), inputs.trigger_fit["filling"]
    candidates, p_astro = inputs.data.events, events["p_astro"].to_numpy()[filled]
    values = {name: own[rows] for name, own in result.draws.items()}
    added = fill_error(filling, [candidates[n] for n in filled], p_astro, sums, hyper, values)
    error = added.added_to(result.monte_carlo_error)
    others = result.log_evidence_error**2 - result.monte_carlo_error.log_evidence**2
    record = {"log_evidence": math.sqrt(np.mean(added.log_evidence**2)), "medians": added.medians}
    return replace(
        result,
        events=events.assign(filled=events["filled"].eq(True)),
        monte_carlo_error=error,
        log_evidence_error=math.sqrt(others + error.log_evidence**2),
        certificate=with_findings(result.certificate, added.findings),
        provenance=result.provenance | {"fill_error": record | {"misfit": filling.flow.misfit}},
    )


@torch.no_grad()
def require_own_result(inputs: Inputs, result: Result) -> None:
    """Refuse a result whose events, priors or likelihood are not those of this analysis."""
    provenance, rows = result.provenance, np.flatnonzero(result.weights)[:8]
    same = list(result.events["name"]) == inputs.names
    same &= provenance["priors"] == inputs.prior.to_spec()
    same &= provenance["inference"]["max_variance"] == inputs.settings.max_variance
    if same:
        terms = inputs.exact.terms(result.hyper(rows))
        single = torch.as_tensor(result.single_events.index.to_numpy(copy=True))
        found = {
            "log_likelihood": terms.log_likelihood,
            "event_log_likelihood": terms.event_log_likelihood[:, single],
        }

        def agrees(name: str, nats: float) -> bool:
            errors = abs(_array(found[name]) - result.diagnostics[name][rows])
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
