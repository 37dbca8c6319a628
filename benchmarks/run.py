"""The benchmark suite. Run it on an idle machine. It exits with 1 if a figure misses its target.

    python benchmarks/run.py [PART ...] [--device DEVICE]

The O3 and GWTC-3 data are downloaded, unless $FLOWPOP_DATA holds them. Each part's table is also
written to benchmarks/results/.
"""

import argparse
import compileall
import os
import sys
import tempfile
from pathlib import Path

import binned
import calls
import channels
import commands
import device_work
import emulators
import errors
import faint
import filling
import further_models
import independent_run
import noise
import pdet
import predictions
import reading
import real_search
import recovery
import reports
import scaling
import single
import sirens
import speed
import spin_runs
import whole_runs
from common import RESULTS, Bench

import flowpop
from flowpop.devices import resolve_device
from flowpop.files import write_text

PARTS = {
    part.__name__: part
    for part in (
        *(speed.speed, single.single, speed.models),
        *(whole_runs.default_run, whole_runs.selections, whole_runs.multinest),
        *(whole_runs.demo, whole_runs.sweep, scaling.scaling, scaling.large, scaling.gwtc5_size),
        *(scaling.gwtc5_others, device_work.device_work, device_work.device_work_at_scale),
        *(
            spin_runs.default_spins,
            spin_runs.new_campaign,
            spin_runs.richer_models,
            spin_runs.other_examples,
        ),
        *(
            spin_runs.effective_spins,
            spin_runs.gwtc4_model,
            spin_runs.against_limit_1,
            independent_run.gwtc4_against_emcee,
        ),
        *(further_models.further_models, further_models.own_functions, further_models.other_bins),
        *(further_models.fullpop, further_models.fullpop_coverage),
        *(errors.errors, errors.errors_simulated, errors.errors_at_scale),
        *(noise.narrow_spins, noise.fewer_data, noise.spin_calibration),
        *(errors.advice_simulated,),
        *(binned.binned_gradient, binned.binned_likelihood),
        *(binned.binned_gwtc3, binned.binned_correlation, binned.binned_calibration),
        *(reading.audit_cost, reading.conversion),
        *(sirens.sirens, commands.commands, calls.calls),
        *(reports.reports, reports.questions),
        *(predictions.background, predictions.detections),
        *(predictions.leave_one_out, predictions.predictive_check),
        *(channels.closed_channels, channels.channel_cost),
        *(channels.public_channels, channels.five_channels),
        *(recovery.spins, recovery.spline),
        *(faint.faint, faint.faint_at_the_limit),
        *(filling.filled_run, filling.filled_calibration, real_search.real_search),
        *(emulators.neural_vt, emulators.vt_cost),
        *(pdet.pdet, pdet.pdet_variance),
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--device")
    options = parser.parse_args()
    for name in set(options.parts) - set(PARTS):
        parser.error(f"there is no part {name}")
    RESULTS.mkdir(exist_ok=True)
    # As pip does. Where Python may not write bytecode, every command would compile the package.
    compileall.compile_dir(Path(flowpop.__file__).parent, quiet=1)
    met = True
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FLOWPOP_CACHE"] = scratch
        bench = Bench(resolve_device(options.device), Path(scratch))
        for name in options.parts or PARTS:
            lines = [f"| {name} on {bench.device} | Measured | Target |", "|---|---|---|"]
            print("", *lines, sep="\n", flush=True)
            for figure in PARTS[name](bench):
                print(figure, flush=True)
                lines.append(str(figure))
                met &= figure.met
            write_text(RESULTS / f"{name}.md", "\n".join(lines) + "\n")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
