"""Turning a judged posterior into a result that stands on its own."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from flowpop import __version__
from flowpop.analysis.config import Inference
from flowpop.analysis.paths import FastPath
from flowpop.analysis.study import Study
from flowpop.cosmology import Array
from flowpop.results.curves import REFERENCE_REDSHIFT, rate_curves
from flowpop.results.predictive import compare_with_population
from flowpop.results.result import Result
from flowpop.results.statistics import equally_weighted
from flowpop.validation.reweighting import Judged

_CURVE_DRAWS = 300
_PREDICTIVE_DRAWS = 80


def _array(tensor: Tensor) -> Array:
    return tensor.cpu().numpy()


@torch.no_grad()
def record(
    judged: Judged,
    path: FastPath,
    inference: Inference,
    origin: Mapping[str, Any],
    trigger_fit: Mapping[str, Any],
    seconds: float,
) -> Result:
    study, terms, weights = path.study, judged.terms, _array(judged.weights)
    hyper = {name: _array(values) for name, values in judged.fast.hyper.items()}
    draws = {name: hyper[name] for name in study.prior.sampled}
    draws["rate_z0p2"] = (
        hyper["rate"] * study.model.evolution(np.array([REFERENCE_REDSHIFT]), hyper)[0].numpy()
    )
    shown, checked = (
        equally_weighted(weights, count) for count in (_CURVE_DRAWS, _PREDICTIVE_DRAWS)
    )
    reweighted, predictive = compare_with_population(
        study.model,
        {name: values[checked] for name, values in hyper.items()},
        _array(terms.p_astro)[checked],
        [one.samples for one in study.event_sets],
        path.detected,
    )
    events = pd.concat([_event_table(study, judged), reweighted], axis=1)
    if trigger_fit:
        events = events.merge(trigger_fit["table"].drop(columns="p_astro"), on="name", how="left")
    diagnostics = {
        "log_likelihood": terms.log_likelihood,
        "fast_log_likelihood": judged.fast.terms.log_likelihood,
        "log_vt": judged.integrals.log_value[:, -1],
        "fast_log_vt": judged.fast.integrals.log_value[:, -1],
        "variance": terms.variance,
        "selection_variance": terms.selection_variance,
        "event_log_likelihood": terms.event_log_likelihood.float(),
    }
    provenance = {
        **origin,
        "model": study.model.describe(),
        "priors": study.prior.to_spec(),
        "reference": study.reference and study.reference.to_spec(),
        "ifar_threshold_yr": study.injections.ifar_threshold_yr,
        "inference": inference.model_dump(),
        "selection": path.selection,
        "emulator": path.emulator and path.emulator.source,
        "device": str(study.device),
        "data_key": study.data_key,
        "analysis_key": study.key,
        "seconds": seconds,
        "versions": {"flowpop": __version__}
        | {name: version(name) for name in ("torch", "numpy", "scipy")},
    }
    return Result(
        draws=draws,
        weights=weights,
        log_evidence=judged.log_evidence,
        log_evidence_error=judged.log_evidence_error,
        effective_size=judged.effective_size,
        certificate=judged.certificate,
        events=events,
        diagnostics={name: _array(values) for name, values in diagnostics.items()},
        curves={
            "draw": shown,
            **rate_curves(study.model, {name: v[shown] for name, v in hyper.items()}),
        },
        predictive=predictive,
        trigger_densities=dict(trigger_fit.get("densities", {})),
        provenance=provenance,
    )


def _event_table(study: Study, judged: Judged) -> pd.DataFrame:
    events = study.events

    def given(name: str) -> Array:
        return np.array([getattr(event, name) for event in events], dtype=float)

    counts = np.array([len(event.samples) for event in events])
    relative = _array(judged.weights @ judged.integrals.variance[:, :-1])
    return pd.DataFrame(
        {
            "name": study.names,
            "gps": given("gps"),
            "ifar_yr": given("ifar_yr"),
            "p_astro_reference": given("p_astro"),
            "p_astro_pipeline": given("p_astro_pipeline"),
            "p_astro": _array(judged.weights @ judged.terms.p_astro),
            "variance": _array(judged.weights @ judged.terms.event_variance),
            "effective_samples": 1 / (relative + 1 / counts),
        }
    )
