"""Posterior samples of hyper-parameters, as other population codes store them."""

import json
from pathlib import Path

import h5py
import numpy as np

from flowpop.cosmology import Array
from flowpop.data.tables import read_table
from flowpop.errors import InputError


def read_hyperposterior(path: Path) -> dict[str, Array]:
    """The numeric columns of a bilby result, a popsummary file, flat HDF5 or a text table."""
    try:
        if h5py.is_hdf5(path):
            columns = _from_hdf5(path)
        elif path.suffix.lower() == ".json":
            columns = json.loads(path.read_bytes())["posterior"]["content"]
        else:
            columns = dict(read_table(path).items())
    except (OSError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} cannot be read as a hyper-posterior: {error!r}") from None
    arrays = {name: np.asarray(values) for name, values in columns.items()}
    if "weight" in arrays:
        raise InputError(f"{path} has weighted draws. Resample them to equal weights first.")
    return {
        name: v.astype(float) for name, v in arrays.items() if v.dtype.kind in "fiu" and v.ndim == 1
    }


def _from_hdf5(path: Path) -> dict[str, np.ndarray]:
    with h5py.File(path) as file:
        group = file.get("posterior", file)
        if "hyperparameter_samples" in group:
            names = file.attrs["hyperparameters"]
            return dict(zip(names, group["hyperparameter_samples"][()].T, strict=True))
        return {name: item[()] for name, item in group.items() if isinstance(item, h5py.Dataset)}
