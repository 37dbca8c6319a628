"""A finished analysis, and the files that it is saved in."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from flowpop.data.reading.hdf5 import create_hdf5, open_hdf5
from flowpop.errors import InputError, suggestion
from flowpop.files import fingerprint, write_text
from flowpop.outputs import claim
from flowpop.results.contents import ResultContents
from flowpop.results.curves import local_curves, rate_curves
from flowpop.results.regions import values_of
from flowpop.results.symbols import COORDINATES
from flowpop.validation.certificate import Certificate
from flowpop.validation.errors import MonteCarloError

FORMAT_VERSION = 3
"""The version of the layout of `result.h5` that is written. Every earlier one can be read."""

FILES = ("result.h5", "summary.json", "report.html")
"""The files that a result is saved in."""

_GROUPS = ("draws", "diagnostics", "curves", "predictive", "trigger_densities")
# Earlier releases lack some of these.
_LATER_GROUPS = (
    *("reweighted_samples", "maps", "trends", "arrays", "binned", "probes", "networks"),
    *("simulation_errors", "other_flows", "predicted_rates", "prior_bands"),
)
_NUMBERS = ("log_evidence", "log_evidence_error", "effective_size")


class Result(ResultContents):
    """A finished analysis: the posterior, its certificate, and what it says about each event.

    `Analysis.run` makes one, and `Result.load` reads a saved one. It needs none of the input files.

    Attributes:
        draws: Each parameter's posterior draws, (N,), by its name. They need their `weights`;
            `posterior` has equally weighted ones. `rate_z0p2` is the merger rate at z = 0.2.
        weights: The weight of each draw, (N,). They add up to one.
        effective_size: How many independent draws the weighted ones are worth.
        certificate: Whether the result can be trusted, and why.
        log_evidence: ln Z. It is NaN if the sampler gave none.
        log_evidence_error: Its standard error: the sampler's and the Monte Carlo error together.
        monte_carlo_error: How far other samples and injections would move ln Z and the medians.
        events: A table with a row for each event, with its `p_astro` under the inferred population.
        provenance: The model, priors, settings, hashes of the inputs and versions.

    `ResultContents` describes the further arrays, from which the plots are drawn.

    Examples:
        Infer only the rate of a small simulated run, and ask what share of the mergers are heavy.

        >>> import flowpop
        >>> from flowpop.simulation import run
        >>> settings = run.RunSettings(years=0.2, injections=1000, samples=50, least_ifar_yr=1)
        >>> analysis = flowpop.Analysis(
        ...     run.simulate_catalog(run.O3_LIKE, settings, seed=1).events,
        ...     run.simulate_search(settings, seed=1).injections,
        ...     priors=run.O3_LIKE | {"rate": {"uniform": [1, 100]}},
        ...     inference={"selection": "exact", "smc": {"particles": 200}},
        ...     device="cpu",
        ... )
        >>> result = analysis.run()
        >>> list(result.quantiles)
        ['rate', 'rate_z0p2']
        >>> share = result.rate(m1=(30, None)).draws / result.rate().draws
        >>> print(f"{share.mean():.0%}")
        9%
    """

    def _repr_html_(self) -> str:
        from flowpop.results.notebook import result_in_html  # It imports matplotlib, which is slow.

        return result_in_html(self)

    def event_samples(self, name: str) -> pd.DataFrame:
        """Equally weighted samples of an event under the inferred population, if it is a signal.

        Args:
            name: The event. It may leave out the time of day, as in GW190521, if only one fits.

        Returns:
            A row for each sample and a column for each coordinate, with source-frame masses in M☉.
            They are resampled from the event's own samples, so some of them repeat.
        """
        if not self.reweighted_samples:
            raise InputError(
                "This result holds no samples of its events, since an earlier flowpop wrote it. "
                "Run the analysis again."
            )
        names = list(self.single_events["name"])
        if name in set(self.events["name"]) - set(names):
            raise InputError(
                f"{name} is so faint that it was pooled, so no samples of it are kept."
            )
        fitting = [name] if name in names else [n for n in names if n.startswith(f"{name}_")]
        if len(fitting) != 1:
            hint = f"It could be {' or '.join(fitting)}." if fitting else suggestion(name, names)
            raise InputError(f"There is no event '{name}'. {hint}")
        self._warn_unless_certified()
        row = names.index(fitting[0])
        stored = {
            axis: values[row].astype(float) for axis, values in self.reweighted_samples.items()
        }
        sources = {axis: values for axis, values in stored.items() if np.isfinite(values).all()}
        if not sources:
            raise InputError(f"No sample of {name} lies inside the inferred population.")
        derived = {"chi_eff", "chi_p"} if "a_1" in sources else set()
        axes = [a for a in COORDINATES if a in {*sources, *derived} or a.endswith("_source")]
        return pd.DataFrame({axis: values_of(sources, axis) for axis in axes})

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write `result.h5`, `summary.json` and `report.html` into `folder`, all three together.

        Args:
            folder: Where to write. It is made if it does not exist.
            overwrite: Whether to replace existing files. Otherwise they raise an `InputError`.
        """
        job = fingerprint(self.summary())
        with claim(Path(folder), FILES, job=job, overwrite=overwrite, wait=True) as outputs:
            self.write_files(outputs.staged())
            outputs.commit()

    def write_files(self, folder: Path) -> None:
        """Write the three files into `folder`. Unlike `save`, it replaces what is there."""
        from flowpop.results.report import render_report  # It imports matplotlib, which is slow.

        draws, summary, report = (folder / name for name in FILES)
        self._write(draws)
        write_text(summary, json.dumps(self.summary(), indent=2) + "\n")
        write_text(report, render_report(self))

    def export(self, path: str | Path, kind: str = "csv", *, overwrite: bool = False) -> None:
        """Write the result in another tool's format.

        Args:
            path: The file to write.
            kind: "csv" for the posterior as a table, "events" for the table of events, or
                "popsummary", "bilby" or "arviz" for those packages' own files.
            overwrite: Whether to replace an existing file. Otherwise it raises an `InputError`.
        """
        from flowpop.results.exports import export

        whole = self._with_every_curve() if kind.lower() == "popsummary" else self
        export(whole, path, kind, overwrite=overwrite)

    def _with_every_curve(self) -> "Result":
        """A copy with rate curves at every posterior draw, if the model is available."""
        try:
            model = self.model
        except InputError:
            return self
        rows = self.posterior.index.to_numpy()
        hyper = self.hyper(rows)
        curves = {"draw": rows, **rate_curves(model, hyper), **local_curves(model, hyper)}
        return replace(self, curves=curves)

    def _write(self, path: Path) -> None:
        with create_hdf5(path) as file:
            file.attrs.update({name: getattr(self, name) for name in _NUMBERS})
            file.attrs.update(format="flowpop result", format_version=FORMAT_VERSION)
            file["certificate"] = json.dumps(asdict(self.certificate))
            file["provenance"] = json.dumps(self.provenance)
            if self.monte_carlo_error:
                file["monte_carlo_error"] = json.dumps(self.monte_carlo_error.to_dict())
            file["weights"], file["signature"] = self.weights, self.signature
            events = {name: column.to_numpy() for name, column in self.events.items()}
            events["name"] = np.array(events["name"], dtype=h5py.string_dtype())
            for name, arrays in {
                **{name: getattr(self, name) for name in (*_GROUPS, *_LATER_GROUPS)},
                "events": events,
            }.items():
                file.create_group(name, track_order=True).update(arrays)

    @classmethod
    def load(cls, path: str | Path) -> "Result":
        """Read a saved result, of this or any earlier release. No code in the file is run.

        Args:
            path: `result.h5`, or the folder that holds it.
        """
        path = Path(path) / FILES[0] if Path(path).is_dir() else Path(path)
        try:
            with open_hdf5(path) as file:
                if file.attrs.get("format") != "flowpop result":
                    raise InputError(f"{path} is not a flowpop result.")
                if file.attrs["format_version"] > FORMAT_VERSION:
                    raise InputError(f"{path} was written by a newer flowpop. Upgrade to read it.")
                groups: dict[str, Any] = {
                    name: {key: v[()] for key, v in file[name].items()}
                    for name in (*_GROUPS, *(file.keys() & _LATER_GROUPS), "events")
                }
                groups["events"]["name"] = file["events/name"].asstr()[()]
                provenance = json.loads(file["provenance"][()])
                # Before format 3 the limit was always a setting, and stood only there.
                certificate = {"max_variance": provenance["inference"]["max_variance"]}
                certificate |= json.loads(file["certificate"][()])
                numbers: dict[str, Any] = {name: float(file.attrs[name]) for name in _NUMBERS}
                if "monte_carlo_error" in file:
                    stored = json.loads(file["monte_carlo_error"][()])
                    numbers["monte_carlo_error"] = MonteCarloError.from_dict(stored)
                return cls(
                    weights=file["weights"][()],
                    signature=np.asarray(file.get("signature", [])),
                    certificate=Certificate.from_dict(certificate),
                    events=pd.DataFrame(groups.pop("events")),
                    provenance=provenance,
                    **groups,
                    **numbers,
                )
        except InputError:
            raise
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{path} cannot be read as a result: it is damaged ({error})."
            ) from None
