"""Readers for the ways in which different codes store an event's posterior samples.

Each way is called a layout, and is recognised from the file's contents. To add one, write the two
functions of a `Layout` and list it in `LAYOUTS`.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import h5py
import numpy as np

from flowpop.cosmology import Cosmology
from flowpop.data.conversions.frames import PLANCK15
from flowpop.data.events.bilby_records import recorded_prior
from flowpop.data.events.pe_priors import PRESETS, PePrior, cogwheel_prior
from flowpop.data.events.pe_samples import has_pe_columns
from flowpop.data.injections.found_rows import is_gwpopulation_table, is_injection_table
from flowpop.data.native import stated_cosmology
from flowpop.data.reading.columns import as_text
from flowpop.data.reading.containers import DataFile, Table, bilby_posterior
from flowpop.data.reading.quantities import Quantities
from flowpop.errors import InputError

DEFAULT_LABELS = (
    "C00:NRSur7dq4",
    "C00:Mixed",
    "C01:Mixed",
    "C00:IMRPhenomXPHM-SpinTaylor",
    "C01:IMRPhenomXPHM-SpinTaylor",
    "C01:IMRPhenomXPHM",
    "Overall_posterior",
    "IMRPhenomPv2_posterior",
)
"""Which analysis is read from a file that holds several, in order of preference."""


class UnclearLabel(InputError):
    """A `file` holds the analyses `labels`, and none is among those `wanted` or preferred."""

    def __init__(self, file: DataFile, labels: list[str], wanted: Sequence[str]) -> None:
        lacking = f"It has no {' or '.join(wanted)}. " if wanted else ""
        super().__init__(
            f"{file.path} holds the analyses {', '.join(labels)}. {lacking}Name one under "
            "'labels', or in a column 'label' of the event table."
        )
        self.labels = labels


@dataclass(frozen=True, eq=False)
class Reading:
    """One event's columns as they are in its file, and what the file says about their prior.

    Attributes:
        columns: The columns.
        cosmology: The cosmology of the columns. It is set only if they include `prior`.
        label: The name of the analysis that was read, if the file can hold several.
        labels: The names of all the file's analyses.
        recorded: A function that returns the parts of the prior that the file records. It raises an
            `InputError` if they are not supported. The user may not contradict them.
        implied: The prior that a data release's conventions imply, such as by the file's name. The
            event's own `pe_prior` overrules it.
        suggested: The prior that the file's folder is named after. The user must still state it.
        named_distances: The distance priors that fit the file's name, if that speaks of one. The
            event's own `pe_prior` overrules it.
        attributes: The HDF5 attributes of a table that has a column `prior`.
        usual_frame: The frame of masses whose names give none, if the layout has a convention.
    """

    columns: Mapping[str, Any]
    cosmology: Cosmology | None = None
    label: str = ""
    labels: Sequence[str] = ()
    recorded: Callable[[], PePrior] = PePrior
    implied: PePrior | None = None
    suggested: PePrior | None = None
    named_distances: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    usual_frame: str | None = "_detector"


@dataclass(frozen=True)
class Layout:
    """How to find and read the posteriors of one layout.

    Attributes:
        find: A function that lists the keys of the events in a file. The list is empty for a file
            in another layout. It is `[""]` for a file of one event, named by its path.
        read: A function that reads one event, given the file, a key and the user's `labels`.
    """

    find: Callable[[DataFile], list[str]]
    read: Callable[[DataFile, str, Sequence[str]], Reading]


def _one_if(holds: Callable[[DataFile], Any]) -> Callable[[DataFile], list[str]]:
    return lambda file: [""] if holds(file) else []


def _tables_with(holds: Callable[[Table], bool]) -> Callable[[DataFile], list[str]]:
    return lambda file: [
        key for key, table in file.tables.items() if holds(table) and not is_injection_table(table)
    ]


def _choose(present: list[str], labels: Sequence[str], file: DataFile) -> str:
    for label in labels or (present if len(present) == 1 else DEFAULT_LABELS):
        if label in present:
            return label
        # A waveform stands for the one analysis that is named after it, such as C01:IMRPhenomXPHM.
        named = [
            name
            for name in present
            if label in (name.partition(":")[2], name.removesuffix("_posterior"))
        ]
        if len(named) == 1:
            return named[0]
    raise UnclearLabel(file, present, labels)


def _analyses(file: DataFile) -> Mapping[str, Any]:
    """The top-level nodes, if they are few enough to be analyses of one event, and not events."""
    return file.root if len(file.root) <= 100 else {}


def _pesummary_labels(file: DataFile) -> list[str]:
    groups = {name: node for name, node in _analyses(file).items() if isinstance(node, h5py.Group)}
    return [name for name, group in groups.items() if "posterior_samples" in group]


def _read_pesummary(file: DataFile, key: str, labels: Sequence[str]) -> Reading:
    present = _pesummary_labels(file)
    label = _choose(present, labels, file)
    columns = file.table_at(f"{label}/posterior_samples").columns
    if "parameter_names" in columns:
        names, samples = columns["parameter_names"], file.root[label]["posterior_samples/samples"]
        columns = dict(zip(map(as_text, names), samples[()].T, strict=False))
    reading = Reading(columns, label=label, labels=present)
    # LVK's "cosmo" files were resampled to another distance prior, but still record the original
    # d_L² one. So a release's prior is taken from its file name, and a recorded d_L² is ignored.
    if "nocosmo" in file.path.name:
        return replace(reading, implied=PRESETS["nocosmo"])
    if "_cosmo" in file.path.name or "-combined_PEDataRelease" in file.path.name:
        return replace(reading, implied=PRESETS["cosmo"])
    analytic = file.root[label].get("priors/analytic", {})
    entries = {
        name: " ".join(map(as_text, np.ravel(node[()])))
        for name, node in analytic.items()
        if isinstance(node, h5py.Dataset)
    }

    def recorded() -> PePrior:
        prior = recorded_prior(entries, f"{file.path}, {label}")
        return replace(prior, distance=None) if prior.distance == "euclidean" else prior

    return replace(reading, recorded=recorded)


def _gwtc1_labels(file: DataFile) -> list[str]:
    # The datasets `prior` and `*_prior` have the same fields, and hold draws of the prior.
    return [
        name
        for name, node in _analyses(file).items()
        if "prior" not in name.lower() or name.lower().endswith("posterior")
        if isinstance(node, h5py.Dataset) and "m1_detector_frame_Msun" in (node.dtype.names or ())
    ]


def _read_gwtc1(file: DataFile, key: str, labels: Sequence[str]) -> Reading:
    present = _gwtc1_labels(file)
    label = _choose(present, labels, file)
    columns = file.table_at(label).columns
    return Reading(columns, label=label, labels=present, implied=PRESETS["nocosmo"])


_PYCBC_NAMES = {
    "distance": "luminosity_distance",
    "tc": "geocent_time",
    **{name: name for name in ("redshift", "chi_eff", "weight", "weights", "logwt")},
    **{f"srcmass{i}": f"mass_{i}_source" for i in "12"},
    **{f"spin{i}{end}": f"spin{i}{end}" for i in "12" for end in ("_a", "_polar", *"xyz")},
}


def _is_pycbc(file: DataFile) -> bool:
    return as_text(file.attributes.get("filetype")) == "posterior_file" and "samples" in file.root


def _read_pycbc(file: DataFile, key: str, labels: Sequence[str]) -> Reading:
    stored, attributes = file.table_at("samples").columns, file.attributes
    pairs = np.reshape(attributes.get("remapped_params", ()), (-1, 2))
    origins = {as_text(name): as_text(formula) for formula, name in pairs}
    # `mass1` is in the source frame where it was copied from a source-frame parameter.
    origin = origins.get("mass1", "")
    suffix = "_source" if "src" in origin and "redshift" not in origin else ""
    names = _PYCBC_NAMES | {f"mass{i}": f"mass_{i}{suffix}" for i in "12"}
    columns = {new: stored[old] for old, new in names.items() if old in stored}
    # These name the coordinates that the prior was set in. It is taken to be flat in them.
    sampled = set(map(as_text, np.ravel(attributes.get("variable_params", ()))))
    sampled = sampled or {*origins.values(), *stored}
    recorded = PePrior(
        mass="source_components" if sampled & {"srcmass1", "srcmchirp"} else None,
        distance="comoving_volume" if "comoving_volume" in sampled else None,
        cosmology=PLANCK15,
    )
    return Reading(columns, recorded=lambda: recorded)


def _find_in_summary(file: DataFile) -> list[str]:
    return list(file.root) if "obs_run" in file.attributes and "prior" in file.attributes else []


def _read_summary(file: DataFile, key: str, labels: Sequence[str]) -> Reading:
    implied = cogwheel_prior(as_text(file.attributes["prior"]))
    return Reading(file.table_at(key).columns, implied=implied)


def _is_bilby(file: DataFile) -> bool:
    group = file.root.get("posterior")
    is_table = isinstance(group, h5py.Group) and not {"prior", "block0_items"} & set(group)
    return is_table or file.mentions("posterior")


def _read_bilby(file: DataFile, key: str, labels: Sequence[str]) -> Reading:
    columns = bilby_posterior(file)
    entries = (file.root if file.hdf5 else file.json).get("priors")
    if isinstance(entries, h5py.Dataset):
        try:
            entries = json.loads(entries[()])
        except (ValueError, TypeError):
            raise InputError(f"{file.path}: its record 'priors' is damaged.") from None
    if isinstance(entries, h5py.Group):
        entries = {n: as_text(v[()]) for n, v in entries.items() if isinstance(v, h5py.Dataset)}
    entries = entries if isinstance(entries, Mapping) else {}
    return Reading(columns, recorded=lambda: recorded_prior(entries, str(file.path)))


def _find_native(file: DataFile) -> list[str]:
    def is_native(table: Table) -> bool:
        if "prior" in table:
            return table.has_any("mass_1_source", "mass_ratio") and not is_gwpopulation_table(table)
        has_distance = "luminosity_distance" in Quantities(table.columns, "")
        return file.format == "HDF5" and "mass_1_source" in table and not has_distance

    if not _tables_with(is_native)(file):
        return []
    # An event that lacks a column is listed too, so that the error names the column.
    keys = _tables_with(lambda table: table.has_any("mass_1_source", "mass_ratio", "prior"))(file)
    return [key for key in keys if key] or keys


def _read_native(file: DataFile, key: str, labels: Sequence[str]) -> Reading:
    table = file.tables[key]
    cosmology = stated_cosmology(table.attributes, source_of(file, key))
    return Reading(table.columns, cosmology, attributes=table.attributes, usual_frame=None)


def _read_plain(file: DataFile, key: str, labels: Sequence[str]) -> Reading:
    # cogwheel keeps its runs in PRIOR/EVENT/run_N/.
    named = (cogwheel_prior(folder) for folder in file.path.parts[-2:-5:-1])
    suggested = next(filter(None, named), None)
    return Reading(file.tables[key].columns, suggested=suggested, usual_frame=None)


def _is_cogwheel(table: Table) -> bool:
    return "d_luminosity" in table and table.has_any("m1", "m1_source")


def _is_plain(table: Table) -> bool:
    # A list of events, such as GWOSC's, or of triggers has masses and distances too.
    is_list = table.has_any("name", "commonname", "event", "event_name", "statistic")
    return has_pe_columns(table.columns) and not is_list


def source_of(file: DataFile, key: str) -> str:
    """What error messages call the event that is stored under `key` in `file`."""
    return f"{file.path}, event {key}" if key else str(file.path)


PLAIN_TABLE = "table of samples"
"""The name of the layout of any table with a mass and a distance under bilby's names."""

LABELLED = ("PESummary", "GWTC-1")
"""The layouts in which a file holds several analyses of one event."""


LAYOUTS = {
    "CogwheelPop": Layout(_find_in_summary, _read_summary),
    "PyCBC Inference": Layout(_one_if(_is_pycbc), _read_pycbc),
    "PESummary": Layout(_one_if(_pesummary_labels), _read_pesummary),
    "GWTC-1": Layout(_one_if(_gwtc1_labels), _read_gwtc1),
    "bilby": Layout(_one_if(_is_bilby), _read_bilby),
    "flowpop": Layout(_find_native, _read_native),
    "gwpopulation": Layout(_tables_with(is_gwpopulation_table), _read_native),
    "cogwheel": Layout(_tables_with(_is_cogwheel), _read_plain),
    PLAIN_TABLE: Layout(_tables_with(_is_plain), _read_plain),
}
"""The layouts by name. They are tried in this order, until one finds an event in the file."""
