"""Turning `synthesis` into a channel: a checkpoint is read, and a table is trained on or cached."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from flowpop.cosmology import Cosmology
from flowpop.devices import Device, same_on_all_ranks
from flowpop.errors import InputError
from flowpop.files import cache_folder, fingerprint
from flowpop.learning.storage import train_into_cache
from flowpop.population.coordinates import Support
from flowpop.population.synthesis.channel import Channel
from flowpop.population.synthesis.emulator import KIND, Card, ChannelEmulator
from flowpop.population.synthesis.settings import SynthesisSettings
from flowpop.progress import Progress, silent

logger = logging.getLogger(__name__)

# Part of the cache's key. Raise it when the same table would be trained differently.
_RECIPE = 2


@dataclass(frozen=True)
class ChannelMaker:
    """Finds or trains the channels of a population.

    Attributes:
        support: The masses and redshifts that the population may occupy.
        cosmology: The cosmology of its source frame.
        folder: The folder to which paths are relative.
        device: Where to train.
        progress: Is told how far a training is.
    """

    support: Support
    cosmology: Cosmology
    folder: Path = Path()
    device: Device = None
    progress: Progress = silent

    def resolved(
        self, specs: Mapping[str, Any], defaults: Mapping[str, str], prefix: str
    ) -> dict[str, Any]:
        """One population's `specs`, with any `synthesis` made into the models of its roles."""
        spec, stored = specs.get(KIND), specs.get("mass")
        specs = {role: own for role, own in specs.items() if role != KIND}
        if isinstance(stored, Mapping) and stored.get("name") == KIND:
            empty = ChannelEmulator(Card.parse(stored.get("card"), "the stored channel"))
            return specs | {"mass": Channel(empty, prefix)}
        if spec is None:
            return specs
        # The main population always has its defaults. Any other names only what the user gave.
        named = {role for role, own in specs.items() if prefix or own != defaults[role]}
        for role in sorted(named - {"spin"}):
            raise InputError(f"synthesis already describes the {role}, so leave that model out.")
        emulator = self._emulator(spec)
        if named and emulator.card.has_spins:
            raise InputError(f"{emulator.card.source} has spins, so leave the spin model out.")
        self._require_support(emulator.card)
        spin = {} if emulator.card.has_spins else {"spin": defaults["spin"]}
        return spin | specs | {"mass": Channel(emulator, prefix)}

    def train(self, settings: SynthesisSettings, state_file: Path | None) -> ChannelEmulator:
        """A new channel. An interrupted training continues from `state_file`."""
        from flowpop.population.synthesis.training import train_channel

        place = self.support, self.cosmology, self.folder
        return train_channel(
            settings, *place, device=self.device, state_file=state_file, progress=self.progress
        )

    def _emulator(self, spec: Any) -> ChannelEmulator:
        if isinstance(spec, ChannelEmulator):
            return spec
        if isinstance(spec, str | Path):
            if Path(spec).suffix not in ("", ".safetensors"):
                raise InputError(
                    f"synthesis: {spec} is not a checkpoint. For a table of mergers, write "
                    f'synthesis = {{ table = "{spec}" }}.'
                )
            return ChannelEmulator.load(spec, self.folder)
        settings = SynthesisSettings.parse(spec, KIND)
        how = settings.model_dump(exclude={"table"}), asdict(self.support), asdict(self.cosmology)
        key = fingerprint(_RECIPE, settings.content_key(self.folder), *how)
        path, cached = cache_folder() / "emulators" / f"{key[:32]}_{KIND}.safetensors", None
        try:
            cached = ChannelEmulator.load(path) if path.is_file() else None
        except (InputError, OSError):
            logger.info("The cached channel %s is damaged, so it is trained again.", path)
        if same_on_all_ranks(cached is None) and cached:
            return cached
        return train_into_cache(path, lambda state: self.train(settings, state and state / "state"))

    def _require_support(self, card: Card) -> None:
        own, wanted = card.support, self.support
        if own.mass_min < wanted.mass_min or own.mass_max > wanted.mass_max:
            raise InputError(
                f"The channel from {card.source} has masses of {own.mass_min:g} to "
                f"{own.mass_max:g} M☉, but the injections cover only {wanted.mass_min:g} to "
                f"{wanted.mass_max:g}. Train it again with these injections."
            )
        if own.redshift_max < wanted.redshift_max:
            raise InputError(
                f"The channel from {card.source} ends at z = {own.redshift_max:g}, and the "
                f"population at {wanted.redshift_max:g}. Train it again with these injections, or "
                f"set redshift_max = {own.redshift_max:g} under [model]."
            )
