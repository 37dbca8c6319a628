"""Reading the posterior samples of hyper-parameters that other population codes wrote."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from flowpop.cosmology import Array
from flowpop.data.columns import as_text, draw_weights
from flowpop.data.containers import DataFile, bilby_posterior, open_file
from flowpop.errors import InputError

# The OGC catalogues' names for the parameters of Power Law + Peak.
_OGC_NAMES = {
    "r0": "rate",
    "beta_q": "beta",
    "k": "lamb",
    "lambda_peak": "lam",
    "m_min": "mmin",
    "m_max": "mmax",
    "mu_m": "mpp",
    "sigma_m": "sigpp",
}


def read_hyperposterior(path: Path) -> tuple[dict[str, Array], Array]:
    """Read another code's samples of the hyper-parameters, to compare with a result.

    Args:
        path: A bilby result, a popsummary file, HDF5 with a dataset for each parameter, or a table.

    Returns:
        The draws of each numeric column, under gwpopulation's names, and the draws' weights. All
        have the shape (draws,).
    """
    with open_file(path) as file:
        columns = _columns(file)
        arrays = {name: np.asarray(columns[name]) for name in columns}
    draws = {
        name: values.astype(float)
        for name, values in arrays.items()
        if values.dtype.kind in "fiu" and values.ndim == 1
    }
    count = max(map(len, draws.values()), default=0)
    if not count:
        raise InputError(f"{path} holds no draws of hyper-parameters.")
    draws = {name: values for name, values in draws.items() if len(values) == count}
    if {"beta_q", "lambda_peak"} <= set(draws):
        draws = {_OGC_NAMES.get(name.lower(), name): values for name, values in draws.items()}
    weights = draw_weights(arrays, str(path))
    if weights is None:
        return draws, np.ones(count)
    if weights.shape != (count,) or not (weights.min() >= 0 and 0 < weights.max() < np.inf):
        raise InputError(
            f"{path}: each draw needs a finite weight of at least 0, and some above 0."
        )
    return draws, weights / weights.max()


def _columns(file: DataFile) -> Mapping[str, Any]:
    if file.format == "JSON":
        return bilby_posterior(file)
    if file.hdf5 is None:
        return next(iter(file.tables.values())).columns
    key = next((name for name in ("posterior", "samples") if name in file.root), "")
    node = file.root[key or "/"]
    if not isinstance(node, h5py.Group) or "block0_items" in node:
        return file.table_at(key).columns
    if "hyperparameter_samples" in node:
        names = map(as_text, file.attributes["hyperparameters"])
        return dict(zip(names, node["hyperparameter_samples"][()].T, strict=False))
    datasets = {name: item for name, item in node.items() if isinstance(item, h5py.Dataset)}
    return {name: item[()] for name, item in datasets.items() if item.ndim == 1}
