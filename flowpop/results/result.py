"""A finished analysis: all that its report shows, with no need of the data or the model's code."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from flowpop.cosmology import Array
from flowpop.errors import InputError
from flowpop.files import atomic_write, require_writable, write_text
from flowpop.results.statistics import equally_weighted, quantiles
from flowpop.validation.certificate import Certificate

FORMAT_VERSION = 1
FILES = ("result.h5", "summary.json", "report.html")

_GROUPS = ("draws", "diagnostics", "curves", "predictive", "trigger_densities")
_NUMBERS = ("log_evidence", "log_evidence_error", "effective_size")


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Weighted draws of the hyper-parameters, and rate curves for some of them."""

    draws: dict[str, Array]
    weights: Array
    curves: dict[str, Array]

    @property
    def quantiles(self) -> dict[str, list[float]]:
        """The 5, 50 and 95% levels."""
        return {name: quantiles(v, self.weights).tolist() for name, v in self.draws.items()}


@dataclass(frozen=True, eq=False, repr=False)
class Result(Posterior):
    """`draws` come from the fast likelihood, and `weights` make them the exact one's.

    `events` has a row for each event, whose `p_astro` is under the inferred population (Eq. 6).
    """

    log_evidence: float
    log_evidence_error: float
    effective_size: float
    certificate: Certificate
    events: pd.DataFrame
    diagnostics: dict[str, Array]
    predictive: dict[str, Array]
    trigger_densities: dict[str, Array]
    provenance: dict[str, Any]

    def __repr__(self) -> str:
        status, count = self.certificate.status, len(self.events)
        return f"<Result of {count} events: {status}, ln Z = {self.log_evidence:.2f}>"

    @property
    def sampled(self) -> list[str]:
        return [name for name in self.draws if name != "rate_z0p2"]

    @property
    def posterior(self) -> pd.DataFrame:
        """Equally weighted draws, with the exact `log_likelihood`, indexed as in `draws`."""
        columns = {**self.draws, "log_likelihood": self.diagnostics["log_likelihood"]}
        return pd.DataFrame(columns).iloc[equally_weighted(self.weights)]

    def summary(self) -> dict[str, Any]:
        """What `summary.json` holds. A number that is not finite becomes None."""
        summary = {
            "quantiles": self.quantiles,
            "log_evidence": self.log_evidence,
            "log_evidence_error": self.log_evidence_error,
            "effective_sample_size": self.effective_size,
            "certificate": {"passed": self.certificate.passed, **asdict(self.certificate)},
            "selection": self.provenance["selection"],
            "sampler": self.provenance["inference"]["sampler"],
            "ifar_threshold_yr": self.provenance["ifar_threshold_yr"],
            "p_astro": dict(zip(self.events["name"], self.events["p_astro"], strict=True)),
        }
        return json.loads(json.dumps(summary), parse_constant=lambda _: None)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write `result.h5`, `summary.json` and `report.html`, each atomically."""
        from flowpop.results.report import render_report

        paths = [Path(folder) / name for name in FILES]
        require_writable(*paths, overwrite=overwrite)
        with atomic_write(paths[0]) as scratch:
            self._write(scratch)
        write_text(paths[1], json.dumps(self.summary(), indent=2) + "\n")
        write_text(paths[2], render_report(self))

    def export(self, path: str | Path, kind: str = "csv", *, overwrite: bool = False) -> None:
        """Write 'csv', 'events' (a CSV of the events), 'popsummary', 'bilby' or 'arviz'."""
        from flowpop.results.exports import export

        export(self, path, kind, overwrite=overwrite)

    def _write(self, path: Path) -> None:
        with h5py.File(path, "w") as file:
            file.attrs.update({name: getattr(self, name) for name in _NUMBERS})
            file.attrs.update(format="flowpop result", format_version=FORMAT_VERSION)
            file["certificate"] = json.dumps(asdict(self.certificate))
            file["provenance"] = json.dumps(self.provenance)
            file["weights"] = self.weights
            events = {name: column.to_numpy() for name, column in self.events.items()}
            events["name"] = np.array(events["name"], dtype=h5py.string_dtype())
            for name, arrays in {
                **{name: getattr(self, name) for name in _GROUPS},
                "events": events,
            }.items():
                file.create_group(name, track_order=True).update(arrays)

    @classmethod
    def load(cls, path: str | Path) -> "Result":
        """From `result.h5`, or from the folder that holds it."""
        path = Path(path) / FILES[0] if Path(path).is_dir() else Path(path)
        try:
            with h5py.File(path) as file:
                if file.attrs.get("format") != "flowpop result":
                    raise InputError(f"{path} is not a flowpop result.")
                if file.attrs["format_version"] > FORMAT_VERSION:
                    raise InputError(f"{path} was written by a newer flowpop. Upgrade to read it.")
                groups: dict[str, Any] = {
                    name: {key: v[()] for key, v in file[name].items()}
                    for name in (*_GROUPS, "events")
                }
                groups["events"]["name"] = file["events/name"].asstr()[()]
                certificate = json.loads(file["certificate"][()])
                numbers: dict[str, Any] = {name: float(file.attrs[name]) for name in _NUMBERS}
                return cls(
                    weights=file["weights"][()],
                    certificate=Certificate(**certificate | {"notes": tuple(certificate["notes"])}),
                    events=pd.DataFrame(groups.pop("events")),
                    provenance=json.loads(file["provenance"][()]),
                    **groups,
                    **numbers,
                )
        except (OSError, KeyError) as error:
            reason = "there is no such file" if not path.exists() else f"it is damaged ({error})"
            raise InputError(f"{path} cannot be read as a result: {reason}.") from None
