"""Telling posterior files apart by their content, and opening an event's columns in each."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from flowpop.data.columns import Columns, as_text, open_hdf5
from flowpop.data.pe_samples import PePrior
from flowpop.data.times import EVENT_NAME, gps_of_name
from flowpop.errors import InputError

DEFAULT_LABELS = (
    "C00:NRSur7dq4",
    "C00:Mixed",
    "C01:Mixed",
    "C00:IMRPhenomXPHM-SpinTaylor",
    "C01:IMRPhenomXPHM",
    "Overall_posterior",
    "IMRPhenomPv2_posterior",
)
_MAX_FILES = 100_000
_MAX_JSON_BYTES = 2_000_000_000
_ENDINGS = (".h5", ".hdf5", ".hdf", "result.json", ".feather")
_SUMMARY_PRIORS: dict[str, PePrior] = {
    "LVCPrior(cosmo)": "cosmo",
    "LVCPrior(nocosmo)": "nocosmo",
    "LVCPrior": "nocosmo",
    "IASPrior": "ias",
}


@dataclass(frozen=True)
class Posterior:
    """Where one event's samples are, and the time and prior that the file itself settles."""

    name: str
    path: Path
    layout: str
    gps: float | None = None
    prior: PePrior | None = None


def find_posteriors(places: Sequence[Path]) -> list[Posterior]:
    """The posteriors in these files, and in these folders and those below them."""
    found = []
    for place in places:
        if not place.exists():
            raise InputError(f"{place} does not exist.")
        paths = sorted(islice(place.rglob("*"), _MAX_FILES + 1)) if place.is_dir() else []
        if len(paths) > _MAX_FILES:
            raise InputError(f"{place} holds over {_MAX_FILES:,} files, the limit.")
        paths = [p for p in paths if p.name.lower().endswith(_ENDINGS) and p.name[0] != "."]
        here = [p for path in (paths if place.is_dir() else [place]) for p in _recognise(path)]
        if not here:
            raise InputError(f"{place} holds no posterior samples in a layout that flowpop reads.")
        found += here
    return list(dict.fromkeys(found))


def prior_of_release_file(name: str) -> PePrior | None:
    # The priors recorded inside a cosmo file are those from before it was resampled.
    if "nocosmo" in name:
        return "nocosmo"
    return "cosmo" if "_cosmo" in name or "-combined_PEDataRelease" in name else None


def _recognise(path: Path) -> list[Posterior]:
    def single(layout: str, prior: PePrior | None = None) -> list[Posterior]:
        in_path = (EVENT_NAME.search(part) for part in path.parts[:-5:-1])
        plain = path.parent.name if path.stem == "samples" else path.stem.removesuffix("_result")
        name = next((match[0] for match in in_path if match), plain)
        return [Posterior(name, path, layout, gps_of_name(name), prior)]

    with path.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"ARROW1"):
        return single("cogwheel")
    if start.lstrip().startswith(b"{"):
        return single("bilby JSON")
    with open_hdf5(path) as file:
        if "obs_run" in file.attrs and "prior" in file.attrs:
            prior = _SUMMARY_PRIORS.get(as_text(file.attrs["prior"]))
            return [Posterior(name, path, "CogwheelPop", gps_of_name(name), prior) for name in file]
        if analyses := _analyses(file):
            if isinstance(file[analyses[0]], h5py.Dataset):
                return single("GWTC-1", "nocosmo")
            return single("PESummary", prior_of_release_file(path.name))
        if isinstance(file.get("posterior"), h5py.Group) and "prior" not in file["posterior"]:
            return single("bilby")
        return list(_native_events(file, path))


def _native_events(parent: h5py.Group, path: Path) -> Iterator[Posterior]:
    for group in parent.values():
        if not isinstance(group, h5py.Group):
            continue
        name = group.name[1:]
        if any(column in group for column in ("mass_1_source", "mass_ratio", "prior")):
            gps = group.attrs.get("gps")
            gps = float(gps) if isinstance(gps, np.number) else gps_of_name(name)
            yield Posterior(name, path, "flowpop", gps)
        elif name.count("/") < 10:
            # A slash in an event's name nests its group.
            yield from _native_events(group, path)


def _analyses(file: h5py.File) -> list[str]:
    def holds_samples(name: str, node: object) -> bool:
        if isinstance(node, h5py.Dataset):
            return name != "prior" and "m1_detector_frame_Msun" in (node.dtype.names or ())
        return isinstance(node, h5py.Group) and "posterior_samples" in node

    return [name for name, node in file.items() if holds_samples(name, node)]


@contextmanager
def open_posterior(
    posterior: Posterior, labels: Sequence[str]
) -> Iterator[tuple[Mapping[str, Any], str]]:
    """The event's columns, and which of the file's analyses they belong to."""
    if posterior.layout == "cogwheel":
        yield _read_feather(posterior.path), ""
    elif posterior.layout == "bilby JSON":
        yield _read_json(posterior.path), ""
    else:
        with open_hdf5(posterior.path) as file:
            source = f"{posterior.path}, event {posterior.name}"
            if posterior.layout not in ("PESummary", "GWTC-1"):
                group = file["posterior" if posterior.layout == "bilby" else posterior.name]
                yield Columns(group, source), ""
                return
            label = _choose(_analyses(file), labels, posterior.path)
            node = file[label if posterior.layout == "GWTC-1" else f"{label}/posterior_samples"]
            if isinstance(node, h5py.Group) and "parameter_names" in node:
                names = map(as_text, node["parameter_names"][()])
                yield dict(zip(names, node["samples"][()].T, strict=False)), label
            else:
                yield Columns(node, source), label


def _choose(present: list[str], labels: Sequence[str], path: Path) -> str:
    for label in labels or (present if len(present) == 1 else DEFAULT_LABELS):
        if label in present:
            return label
    raise InputError(f"{path} holds the analyses {', '.join(present)}. Name one under 'labels'.")


def _read_feather(path: Path) -> Mapping[str, Any]:
    import pyarrow
    from pyarrow import feather

    try:
        table = feather.read_table(path, memory_map=True)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from None
    return {name: table[name] for name in table.column_names}


def _read_json(path: Path) -> Mapping[str, Any]:
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise InputError(f"{path} is over {_MAX_JSON_BYTES:,} bytes, the limit for JSON.")
    try:
        return dict(json.loads(path.read_bytes())["posterior"]["content"])
    except (KeyError, TypeError):
        raise InputError(f"{path} is JSON, but not a bilby result with a posterior.") from None
    except ValueError as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from None
