"""Results in other tools' formats. Each holds equally weighted draws, and says what they are of.

Files are built in memory and written once, since these libraries cannot cope with a full disk.
"""

import io
import json
import logging
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import h5py
import numpy as np
import pandas as pd

from flowpop.data.hyperposteriors import DESCRIPTION, column_name, description_columns
from flowpop.data.reading.hdf5 import create_hdf5
from flowpop.data.tables import write_table
from flowpop.errors import InputError, suggestion
from flowpop.files import require_writable, write_bytes, write_text
from flowpop.results.contents import ResultContents
from flowpop.results.questions import ModelPosterior
from flowpop.results.statistics import equally_weighted
from flowpop.results.stored_model import own_built_in

logger = logging.getLogger(__name__)

# bilby's classes for the priors that are not uniform.
_BILBY_PRIORS = {
    "log_uniform": "LogUniform",
    "normal": "Gaussian",
    "truncated_normal": "TruncatedGaussian",
}


def export(result: ResultContents, path: str | Path, kind: str, *, overwrite: bool = False) -> None:
    """Write `result` to `path` as 'csv', 'events', 'popsummary', 'bilby' or 'arviz'."""
    if kind.lower() not in _WRITERS:
        raise InputError(f"There is no export format '{kind}'. {suggestion(kind, _WRITERS)}")
    require_writable(Path(path), overwrite=overwrite)
    if not result.certificate.passed:
        logger.warning("This result is not certified. %s", result.certificate.verdict)
    _WRITERS[kind.lower()](result, Path(path))


def described_table(result: ModelPosterior) -> pd.DataFrame:
    """What the CSV export holds: the posterior, and then its description in constant columns."""
    description = _description(result)
    # They have their own columns.
    del description["fixed"]
    table = _table(result)
    return pd.concat([table, pd.DataFrame(description_columns(description), table.index)], axis=1)


def _library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError:
        raise InputError(f"This export needs {name}: pip install {name}") from None


def _fixed(result: ModelPosterior) -> dict[str, float]:
    return {n: x for n, x in result.provenance["priors"].items() if isinstance(x, int | float)}


def _table(result: ModelPosterior, rows: np.ndarray | None = None) -> pd.DataFrame:
    """Some `rows` of the draws, by default equally weighted ones, with every fixed parameter."""
    columns = {column_name(name): x for name, x in result.draws.items()}
    columns["log_likelihood"] = result.diagnostics["log_likelihood"]
    fixed = {column_name(name): x for name, x in _fixed(result).items()}
    rows = equally_weighted(result.weights) if rows is None else rows
    return pd.DataFrame(columns | fixed).iloc[rows].reset_index(drop=True)


def _description(result: ModelPosterior) -> dict[str, Any]:
    return {
        "model": result.model_description,
        # Names alone could pass a user's function off as a built-in model. No export has arrays.
        "whole": not result.arrays and own_built_in(result) is not None,
        "certificate": result.certificate.status,
        "fixed": _fixed(result),
    }


def _facts(result: ResultContents) -> dict[str, Any]:
    return {
        "certificate": result.certificate.status,
        "log_evidence": result.log_evidence,
        "log_evidence_error": result.log_evidence_error,
        DESCRIPTION: json.dumps(_description(result)),
    }


def _popsummary(result: ResultContents, path: Path) -> None:
    """LVK's layout: every grid has a row for each hypersample, and its rates are at z = 0."""
    curves, model = result.curves, result.model_description
    draws = _table(result, curves["draw"])
    grids = dict.fromkeys(("redshift", "rate_vs_redshift"), ("redshift", curves["redshift_rate"]))
    for axis in ("mass_1", "mass_2", "mass_ratio"):
        grids[f"rate_vs_{axis}_at_z0-2"] = axis, curves[f"{axis}_rate"]
        if f"local_{axis}_rate" in curves:
            grids[axis] = axis, curves[f"local_{axis}_rate"]
    if "mass_1" not in grids:
        raise InputError(
            "This export needs the rates at z = 0, which an earlier flowpop did not store. Give it "
            "the model: --analysis analysis.toml, or in Python result.with_model(analysis)."
        )
    with create_hdf5(path) as file:
        file.attrs.update(
            hyperparameters=list(draws),
            events=list(result.events["name"]),
            model_names=[str(model[role]) for role in ("mass", "spin", "redshift")],
            **_facts(result),
        )
        file.create_group("prior")
        file["posterior/hyperparameter_samples"] = draws.to_numpy()
        # Without its model, a stored result has curves for only some draws.
        file["posterior/all_hyperparameter_samples"] = _table(result).to_numpy()
        for key, (axis, rates) in grids.items():
            # An attribute of over 64 kB, such as this map of many draws, needs `track_order`.
            grid = file.create_group(f"posterior/rates_on_grids/{key}", track_order=True)
            grid.update(positions=curves[axis][None], rates=rates)
            grid.attrs.update(
                parameters=[axis], hyperparameter_sample_idx_map=np.arange(len(draws))
            )


def _bilby(result: ResultContents, path: Path) -> None:
    if path.suffix not in (".json", ".hdf5"):
        raise InputError("A bilby result's file name must end in .json or .hdf5.")
    core = _library("bilby").core
    priors, posterior = core.prior.PriorDict(), _table(result)
    log_prior = np.zeros(len(posterior))
    for name, value in _fixed(result).items():
        priors[column_name(name)] = core.prior.DeltaFunction(value, column_name(name))
    for parameter in result.sampled:
        name, ((kind, ends),) = (
            column_name(parameter),
            result.provenance["priors"][parameter].items(),
        )
        if kind == "uniform":
            # bilby stores no prior whose bound is another parameter, so it gets the range drawn.
            low, high = (posterior[column_name(x)] if isinstance(x, str) else x for x in ends)
            priors[name] = core.prior.Uniform(float(np.min(low)), float(np.max(high)), name)
            log_prior -= np.log(np.asarray(high - low))
        else:
            priors[name] = getattr(core.prior, _BILBY_PRIORS[kind])(*ends, name)
            log_prior += priors[name].ln_prob(posterior[name].to_numpy())
    # These are the steps of bilby's `save_to_file`, which hides a failure and writes a pickle.
    content = core.result.Result(
        label="flowpop",
        outdir=str(path.parent),
        sampler=result.provenance["inference"]["sampler"],
        search_parameter_keys=list(map(column_name, result.sampled)),
        priors=priors,
        posterior=posterior.assign(log_prior=log_prior),
        log_evidence=result.log_evidence,
        log_evidence_err=result.log_evidence_error,
        meta_data=_facts(result),
    )._get_save_data_dictionary()
    if path.suffix == ".json":
        content["priors"] = priors._get_json_dict()
        write_text(path, json.dumps(content, indent=2, cls=core.utils.BilbyJsonEncoder))
    else:
        with create_hdf5(path) as file:
            core.utils.recursively_save_dict_contents_to_group(file, "/", content)


def _arviz(result: ResultContents, path: Path) -> None:
    """ArviZ's layout: NetCDF, with a group of (chain, draw) variables for each kind of quantity."""
    rows, content = equally_weighted(result.weights), io.BytesIO()
    one_chain = {"chain": np.zeros(1, dtype=int), "draw": np.arange(len(rows))}
    events = {"event": np.array(list(result.single_events["name"]), dtype=h5py.string_dtype())}
    groups = {
        "posterior": (one_chain, {column_name(name): x for name, x in result.draws.items()}),
        "log_likelihood": (
            one_chain | events,
            {"events": result.diagnostics["event_log_likelihood"]},
        ),
    }
    with _library("h5netcdf").File(content, "w") as file:
        for key, (coordinates, variables) in groups.items():
            group = file.create_group(key)
            for name, labels in coordinates.items():
                group.dimensions[name] = len(labels)
                group.create_variable(name, (name,), labels.dtype, labels)
            for name, values in variables.items():
                group.create_variable(name, tuple(coordinates), data=values[None, rows])
        file["posterior"].attrs.update(_facts(result))
    write_bytes(path, content.getbuffer())


_WRITERS: dict[str, Callable[[ResultContents, Path], None]] = {
    "csv": lambda result, path: write_table(described_table(result), path),
    "events": lambda result, path: write_table(result.events, path),
    "popsummary": _popsummary,
    "bilby": _bilby,
    "arviz": _arviz,
}
