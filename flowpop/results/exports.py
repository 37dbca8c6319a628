"""Results in other tools' formats. Each holds equally weighted draws, and the certificate."""

import logging
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import h5py
import numpy as np
import pandas as pd

from flowpop.data.tables import write_table
from flowpop.errors import InputError, suggestion
from flowpop.files import atomic_write, require_writable
from flowpop.results.contents import ResultContents

logger = logging.getLogger(__name__)


def export(result: ResultContents, path: str | Path, kind: str, *, overwrite: bool = False) -> None:
    """Write `result` to `path` as 'csv', 'events', 'popsummary', 'bilby' or 'arviz'."""
    if kind.lower() not in _WRITERS:
        raise InputError(f"There is no export format '{kind}'. {suggestion(kind, _WRITERS)}")
    require_writable(Path(path), overwrite=overwrite)
    if not result.certificate.passed:
        logger.warning("This result is not certified. %s", result.certificate.verdict)
    with atomic_write(Path(path)) as scratch:
        _WRITERS[kind.lower()](result, scratch)


def _library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError:
        raise InputError(f"This export needs {name}: pip install {name}") from None


def _facts(result: ResultContents) -> dict[str, Any]:
    return {
        "certificate": result.certificate.status,
        "log_evidence": result.log_evidence,
        "log_evidence_error": result.log_evidence_error,
    }


def _popsummary(result: ResultContents, path: Path) -> None:
    """LVK's layout: every grid has a row for each hypersample, and its rates are at z = 0."""
    _library("popsummary")
    curves, model, priors = result.curves, result.provenance["model"], result.provenance["priors"]
    columns = {**result.draws, "log_likelihood": result.diagnostics["log_likelihood"]}
    # LVK's scripts look up `lamb` and the like whether or not they were sampled.
    fixed = {name: value for name, value in priors.items() if isinstance(value, int | float)}
    draws = pd.DataFrame(columns).iloc[curves["draw"]].assign(**fixed)
    # popsummary prints the file's name, which here is only a temporary one.
    with redirect_stdout(None):
        file = import_module("popsummary.popresult").PopulationResult(
            fname=str(path),
            hyperparameters=list(draws),
            events=list(result.events["name"]),
            model_names=[str(model[role]) for role in ("mass", "spin", "redshift")],
        )
    file.set_hyperparameter_samples(draws.to_numpy())
    for name, value in _facts(result).items():
        file.set_metadata(name, value)
    # Without its model, a stored result has curves for only some draws. All are kept beside them.
    with h5py.File(path, "a") as raw:
        raw["posterior/all_hyperparameter_samples"] = result.posterior.assign(**fixed).to_numpy()
    to_local = (draws["rate"] / draws["rate_z0p2"]).to_numpy()[:, None]
    grids = dict.fromkeys(("redshift", "rate_vs_redshift"), ("redshift", curves["redshift_rate"]))
    for axis in ("mass_1", "mass_2", "mass_ratio"):
        grids[axis] = axis, curves[f"{axis}_rate"] * to_local
        grids[f"rate_vs_{axis}_at_z0-2"] = axis, curves[f"{axis}_rate"]
    for key, (axis, rates) in grids.items():
        rows = np.arange(len(draws))
        file.set_rates_on_grids(
            key, axis, curves[axis][None], rates, hyperparameter_sample_idx_map=rows
        )


def _bilby(result: ResultContents, path: Path) -> None:
    if path.suffix not in (".json", ".hdf5"):
        raise InputError("A bilby result's file name must end in .json or .hdf5.")
    core = _library("bilby").core
    priors, posterior = core.prior.PriorDict(), result.posterior.reset_index(drop=True)
    log_prior = np.zeros(len(posterior))
    for name, spec in result.provenance["priors"].items():
        if not isinstance(spec, dict):
            priors[name], posterior[name] = core.prior.DeltaFunction(spec, name), spec
    for name in result.sampled:
        ((kind, ends),) = result.provenance["priors"][name].items()
        if kind == "uniform":
            # bilby stores no prior whose bound is another parameter, so it gets the range drawn.
            low, high = (posterior.get(end, pd.Series([end])) for end in ends)
            priors[name] = core.prior.Uniform(low.min(), high.max(), name)
            log_prior -= np.log(high.to_numpy() - low.to_numpy())
        else:
            priors[name] = {"log_uniform": core.prior.LogUniform, "normal": core.prior.Gaussian}[
                kind
            ](*ends, name)
            log_prior += priors[name].ln_prob(posterior[name].to_numpy())
    core.result.Result(
        label="flowpop",
        outdir=str(path.parent),
        sampler=result.provenance["inference"]["sampler"],
        search_parameter_keys=result.sampled,
        priors=priors,
        posterior=posterior.assign(log_prior=log_prior),
        log_evidence=result.log_evidence,
        log_evidence_err=result.log_evidence_error,
        meta_data=_facts(result),
    ).save_to_file(filename=str(path), extension=path.suffix[1:])


def _arviz(result: ResultContents, path: Path) -> None:
    # An ArviZ file is NetCDF with a group of (chain, draw) variables for each kind of quantity.
    xarray, posterior = _library("xarray"), result.posterior
    coordinates = {"chain": [0], "draw": np.arange(len(posterior))}
    draws = {name: (tuple(coordinates), posterior[name].to_numpy()[None]) for name in result.draws}
    events = {
        "events": (
            (*coordinates, "event"),
            result.diagnostics["event_log_likelihood"][None, posterior.index],
        )
    }
    groups = {
        "posterior": xarray.Dataset(draws, coordinates, _facts(result)),
        "log_likelihood": xarray.Dataset(
            events, coordinates | {"event": list(result.events["name"])}
        ),
    }
    xarray.DataTree.from_dict(groups).to_netcdf(path)


_WRITERS: dict[str, Callable[[ResultContents, Path], None]] = {
    "csv": lambda result, path: write_table(result.posterior, path),
    "events": lambda result, path: write_table(result.events, path),
    "popsummary": _popsummary,
    "bilby": _bilby,
    "arviz": _arviz,
}
