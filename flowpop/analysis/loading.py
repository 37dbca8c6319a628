"""Reading a configuration file, and the data that it names, into the arguments of an `Analysis`."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flowpop.analysis.config import Configuration
from flowpop.cosmology import Cosmology
from flowpop.data.injections.coverage import check_campaign
from flowpop.data.prior_files import read_prior_file
from flowpop.data.samples import Injections
from flowpop.data.sources import Catalog
from flowpop.devices import Device, resolve_device
from flowpop.emulators.pdet import PDetEmulator
from flowpop.emulators.pdet_training import train_pdet
from flowpop.errors import InputError, suggestion
from flowpop.population.assembly.shares import MAIN
from flowpop.population.coordinates import Support
from flowpop.population.reference import MODEL_KEYS, Reference
from flowpop.population.synthesis.emulator import KIND, ChannelEmulator
from flowpop.population.synthesis.settings import SynthesisSettings
from flowpop.population.synthesis.specs import ChannelMaker
from flowpop.progress import Progress
from flowpop.sections import read_toml


def read_configuration(
    path: Path, seed: int | None = None, threshold_yr: float | None = None
) -> Configuration:
    """Read the TOML file at `path`. If given, `seed` and `threshold_yr` replace its values."""
    tables = read_toml(path)
    for table, key, value in (
        ("inference", "seed", seed),
        ("events", "ifar_threshold_yr", threshold_yr),
    ):
        if value is not None and isinstance(tables.setdefault(table, {}), dict):
            tables[table][key] = value
    return _parse(tables, path)


def _parse(tables: dict[str, Any], path: Path) -> Configuration:
    """Validate `tables`.

    A bilby prior file is read here, and the table's own priors overrule it.
    """
    priors = tables.get("priors")
    priors = {"file": priors} if isinstance(priors, str) else priors
    if isinstance(priors, dict) and isinstance(priors.get("file"), str):
        file = path.parent / Path(priors.pop("file")).expanduser()
        tables["priors"] = read_prior_file(file, skip=priors, keep_faults=True) | priors
    return Configuration.parse(tables, str(path), path.parent)


def read_inputs(config: Configuration, path: Path) -> tuple[dict[str, Any], Catalog]:
    """Load the events and injections that `config`, read from `path`, names.

    p_astro from triggers is left to `with_triggers`, since that is slow and should come after the
    quick checks.

    Returns:
        The keyword arguments of an `Analysis`, and the selected events with their table.
    """
    cosmology = Cosmology(**config.cosmology.model_dump())
    events, threshold = config.events, config.events.ifar_threshold_yr
    # A p_det emulator belongs to the whole campaign, whatever the analysis's threshold.
    inference = config.inference
    cut = None if inference.selection == "neural_pdet" or inference.checkpoint else threshold
    injections = config.injections.load(cosmology, cut, events.runs)
    if injections.mass_min < Support().mass_min and events.min_secondary_mass is None:
        # Dropping the events with a neutron star, but not their injections, would hide their rate.
        events = events.model_copy(update={"min_secondary_mass": 0.0})
    catalog = events.load(cosmology, bool(config.triggers and config.triggers.fill_posteriors))
    files = [*catalog.files, *config.injections.files()]
    arguments = {
        "events": catalog.events,
        "injections": injections,
        **dict(config.model),
        "priors": config.priors,
        "ifar_threshold_yr": threshold,
        "all_candidates_real": config.events.all_candidates_real,
        "inference": config.inference,
        "cosmology": cosmology,
        "folder": path.parent,
        "origin": {
            "file": str(path),
            "configuration": path.read_text(encoding="utf-8-sig"),
            "inputs": _hashes([*files, *(config.triggers.files() if config.triggers else [])]),
            **({"truth": config.truth} if config.truth else {}),
        },
    }
    return arguments, catalog


def stated_reference(config: Configuration, path: Path) -> Reference | None:
    """The population in the table `[reference]` of `config`, read from `path`, or None."""
    if config.reference is None:
        return None
    models = {role: getattr(config.model, role) for role in MODEL_KEYS}
    return Reference.from_spec(config.reference, f"{path}, [reference]", models, path.parent)


def stored_reference(catalog: Catalog) -> Reference | None:
    """The population that `flowpop pastro` stored in the event table of `catalog`, or None."""
    if "reference" not in catalog.table or "p_astro" not in catalog.table:
        return None
    texts = catalog.table["reference"].fillna("").astype(str).unique()
    # Catalogues use the same heading for a link to their paper.
    if not any(text.startswith("{") for text in texts):
        return None
    first, *others = (Reference.from_json(text, catalog.source) for text in texts)
    if not all(first.matches(other) for other in others):
        raise InputError(f"{catalog.source} mixes p_astro from different reference populations.")
    return first


def agreed_reference(
    stated: Reference | None, stored: Reference | None, path: Path
) -> Reference | None:
    """The reference population to use.

    Args:
        stated: The one in the configuration, if any.
        stored: The one that was stored with the p_astro values, if any.
        path: The configuration file, for error messages.

    Raises:
        InputError: If the two differ, or only a stored one names a Python file to run.
    """
    if stated and stored and not stated.matches(stored):
        raise InputError(
            f"{path}: [reference] is not the population behind these p_astro, which is "
            f"{stored.to_json()}. Remove [reference] to use that one."
        )
    if stored and not stated and stored.loads_code:
        raise InputError(
            f"{stored.source}: its reference population names a Python file, which is run only "
            f"if {path} repeats it under [reference]: {stored.to_json()}"
        )
    return stored or stated


def train_configured_pdet(
    path: Path, seed: int | None, device: Device, state_file: Path, progress: Progress
) -> PDetEmulator:
    """Train an emulator of the detection probability on a configuration's injections.

    Args:
        path: The configuration file. It needs no `[events]`.
        seed: The seed, or None for the file's.
        device: Where to train.
        state_file: Where the training saves its state, so that it can resume.
        progress: A function that is told how far the training is.
    """
    config, injections = _campaign(path)
    return train_pdet(
        injections,
        config.inference.pdet,
        device=resolve_device(device),
        seed=config.inference.seed if seed is None else seed,
        state_file=state_file,
        progress=progress,
    )


def train_configured_channel(
    path: Path,
    subpopulation: str | None,
    seed: int | None,
    device: Device,
    state_file: Path,
    progress: Progress,
) -> ChannelEmulator:
    """Train the flow of a configuration's `synthesis`, on the support of its injections.

    `subpopulation` says whose, if not the main one's. The rest is as for `train_configured_pdet`.
    """
    config, injections = _campaign(path)
    specs = {MAIN: dict(config.model), **config.model.subpopulations}
    tables = {
        n: x[KIND]
        for n, x in specs.items()
        if isinstance(x, dict) and isinstance(x.get(KIND), dict)
    }
    if (name := subpopulation or MAIN) not in tables:
        others = f" For --subpopulation: {suggestion(name, tables)}" if tables else ""
        raise InputError(f"{path}: the population '{name}' has no synthesis with a table.{others}")
    settings = SynthesisSettings.parse(
        tables[name] | ({} if seed is None else {"seed": seed}), f"{path}, {KIND}"
    )
    top = config.model.redshift_max or injections.redshift_max
    support = Support(injections.mass_min, injections.mass_max, top)
    maker = ChannelMaker(support, injections.cosmology, path.parent, device, progress)
    return maker.train(settings, state_file)


def _campaign(path: Path) -> tuple[Configuration, Injections]:
    """The configuration at `path`, which needs no [events], and all of its injections."""
    tables = read_toml(path)
    tables.setdefault("events", {"table": ".", "posteriors": "."})
    config = _parse(tables, path)
    cosmology = Cosmology(**config.cosmology.model_dump())
    injections = config.injections.load(cosmology, runs=config.events.runs)
    check_campaign(injections)
    return config, injections


def _hashes(files: Sequence[Path]) -> dict[str, str]:
    hashes = {}
    for file in files:
        try:
            with file.open("rb") as stream:
                hashes[str(file)] = hashlib.file_digest(stream, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    return hashes
