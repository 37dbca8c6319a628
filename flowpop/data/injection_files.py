"""Injection files: flowpop's own, LVK's releases and CogwheelPop's summaries."""

from dataclasses import replace
from typing import Self

import h5py
import numpy as np
from pydantic import PositiveFloat, model_validator

from flowpop.cosmology import Array
from flowpop.data import native
from flowpop.data.columns import open_hdf5
from flowpop.data.draws import DRAWS, DrawName
from flowpop.data.frames import LVK
from flowpop.data.injection_layouts import Release, recognise_release
from flowpop.data.samples import Injections, Samples
from flowpop.errors import InputError
from flowpop.sections import RelativePath, Section

_SUPPORT = ("mass_min", "mass_max", "redshift_max")


class InjectionFacts(Section):
    """What a user can state about an injection file that the file leaves open."""

    draw: DrawName | None = None
    mass_min: PositiveFloat | None = None
    mass_max: PositiveFloat | None = None
    redshift_max: PositiveFloat | None = None
    wider_draw: bool | None = None
    snr_threshold: PositiveFloat | None = None
    gps_start: float | None = None
    gps_end: float | None = None

    @model_validator(mode="after")
    def _whole_span(self) -> Self:
        start, end = self.gps_start, self.gps_end
        if (start, end) != (None, None) and (start is None or end is None or start >= end):
            raise ValueError("gps_start needs a later gps_end.")
        return self


class InjectionSet(InjectionFacts):
    file: RelativePath

    def load(self, threshold_yr: float | None) -> Injections:
        """The rows found above the threshold, in the file's own cosmology."""
        with open_hdf5(self.file) as file:
            release = recognise_release(file, str(self.file), self.snr_threshold)
            if release is None:
                injections = self._from_native(file)
            else:
                injections = self._from_release(release, threshold_yr)
        if self.gps_start is not None and self.gps_end is not None:
            injections = replace(injections, gps_spans=((self.gps_start, self.gps_end),))
        if self.wider_draw is not None:
            injections = replace(injections, wider_draw=self.wider_draw)
        return injections if threshold_yr is None else injections.above(threshold_yr)

    def _from_native(self, file: h5py.File) -> Injections:
        for name in ("draw", "snr_threshold", *_SUPPORT):
            if getattr(self, name) is not None:
                raise InputError(f"{self.file} is in flowpop's layout, which takes no '{name}'.")
        return native.read_injections(file, str(self.file))

    def _from_release(self, release: Release, threshold_yr: float | None) -> Injections:
        cut = release.cut_yr
        # O1 and O2 rows have no IFAR, and an SNR of 10 stands in for 1 yr only.
        one_threshold = release.semianalytic and self.snr_threshold is None
        if one_threshold:
            if threshold_yr not in (None, 1):
                raise InputError(
                    f"{self.file} finds O1 and O2 injections by SNR > 10, which stands for IFAR > "
                    f"1 yr. For {threshold_yr:g} yr, state the 'snr_threshold' that goes with it."
                )
            cut = max(cut, 1.0)
        cut = max(cut, threshold_yr or 0)
        found = release.ifar_yr > cut
        if not found.any():
            raise InputError(f"{self.file}: no injection has IFAR > {cut:g} yr.")
        with np.errstate(all="ignore"):
            columns = release.columns(found)
            if "prior" not in columns:
                columns["prior"] = self._draw_density(columns, release.volume)
        samples = Samples.from_columns(columns, f"{self.file}, among the found injections")
        extent = release.extent()
        mass_min, mass_max, redshift_max = self._support(extent)
        _, lightest, heaviest, farthest = extent
        return Injections(
            samples,
            release.total_generated,
            release.analysis_time_yr,
            cut,
            mass_min,
            mass_max,
            redshift_max,
            None if one_threshold else release.ifar_yr[found],
            release.gps_spans,
            str(self.file),
            gps=release.times(found),
            wider_draw=bool(
                lightest < 0.999 * mass_min
                or heaviest > 1.001 * mass_max
                or farthest > 1.01 * redshift_max
            ),
        )

    def _draw_density(self, columns: dict[str, Array], volume: float) -> Array:
        if self.draw is None:
            raise InputError(
                f"{self.file} has no 'sampling_pdf', so it does not say what its injections were "
                f"drawn from. State it as 'draw': {' or '.join(DRAWS)}."
            )
        draw = DRAWS[self.draw]
        rows = columns["mass_1_source"], columns["mass_ratio"], columns["redshift"]
        if not draw.holds(*rows):
            raise InputError(f"{self.file} has injections outside the draw '{self.draw}'.")
        if volume != 1 and abs(volume / draw.volume(LVK) - 1) > 0.02:
            raise InputError(
                f"{self.file} has Z = {volume:g} Gpc³, but the draw '{self.draw}' fills "
                f"{draw.volume(LVK):.2f} Gpc³. It is another campaign."
            )
        return draw.density(*rows, LVK)

    def _support(self, extent: tuple[float, float, float, float]) -> tuple[float, ...]:
        """No release records its support, so recognise the draw by how far the rows reach."""
        lightest_primary, lightest, heaviest, farthest = extent
        draw = DRAWS[self.draw] if self.draw else None
        if draw is None and farthest > 1.5:
            if lightest < 2.5 and heaviest > 95:
                # Every LVK campaign for black holes covers this, whatever else it adds.
                draw = DRAWS["o3_bbh"]
            elif 89.9 < lightest_primary < 95 and 550 < heaviest < 600.1:
                draw = DRAWS["o3_imbh"]
        known = (draw.primary_min, draw.mass_max, draw.redshift_max) if draw else (0.0, 0.0, 0.0)
        support = [getattr(self, key) or usual for key, usual in zip(_SUPPORT, known, strict=True)]
        reach = f"masses of {lightest:.3g} to {heaviest:.3g} and z up to {farthest:.3g}"
        if not all(support):
            raise InputError(
                f"{self.file} holds {reach}, which is no draw that flowpop knows. State the "
                "draw's mass_min, mass_max and redshift_max."
            )
        # A release keeps its missed rows too, so they come close to every bound of the draw.
        too_far = support[2] > max(1.15 * farthest, known[2])
        if support[0] < lightest / 1.15 or support[1] > 1.15 * heaviest or too_far:
            stated = ", ".join(f"{n} = {v:g}" for n, v in zip(_SUPPORT, support, strict=True))
            raise InputError(f"{self.file} holds {reach}, so its rows do not fill {stated}.")
        return tuple(support)
