"""Whole analyses on the stand-in for a GPU, which refuses any mixing of devices.

They share few tests, since each such test needs a process of its own.
"""

from dataclasses import replace

import pytest
import stand_in_device
import torch
from device_work import is_read
from example_models import widening

from flowpop.simulation.run import O3_LIKE
from flowpop.sums.choice import first_sums

pytestmark = pytest.mark.slow

QUICK = {"smc": {"particles": 100}, "max_variance": 50, "refinements": 0}
RICH = {
    "spin": widening,
    "trends": {"mpp": {"with": "redshift"}},
    "subpopulations": {"other": {"spin": "gwtc4_default"}},
}
RICH_VALUES = {"width": 0.2, "growth": 1, "mpp_slope": 2, "other_fraction": 0.2}
RICH_VALUES |= {"other_mu_chi": 0.3, "other_sigma_chi": 0.4, "other_xi_spin": 0.5}
RICH_VALUES |= {"other_sigma_spin": 1, "other_mu_spin": 0.5}


def test_runs_gradients_and_emulators(analysis, stand_in):
    events = [replace(e, samples=e.samples.select(slice(96))) for e in analysis.events[:4]]
    small = analysis.replace(
        events=events,
        injections=analysis.injections.select(
            slice(1000),
            total_generated=analysis.injections.total_generated
            * 1000
            / len(analysis.injections.samples),
        ),
        priors=O3_LIKE | {"mmax": {"uniform": [70, 100]}, "rate": {"log_uniform": [0.1, 200]}},
        inference=QUICK | {"vt": {"points": 256, "steps": 60, "width": 8}, "pdet": {"steps": 16}},
    )
    result = small.run()
    assert result.provenance["device"] == str(stand_in)
    assert result.certificate.ess_fraction > 0.95

    rich = small.replace(**RICH, priors=O3_LIKE | RICH_VALUES | {"rate": 2})
    on_cpu = rich.replace(device="cpu").likelihood(exact=True).terms({}).log_likelihood.item()
    for exact in (True, False):
        alpha = torch.tensor([3.5], dtype=torch.float64, device=stand_in, requires_grad=True)
        value = rich.likelihood(exact).terms({"alpha": alpha}).log_likelihood
        assert value.item() == pytest.approx(on_cpu, abs=1e-9 if exact else 0.02)
        assert torch.autograd.grad(value, alpha)[0].device == stand_in

    edge = torch.tensor([85.0], device=stand_in, requires_grad=True)
    value = small.likelihood().log_prob({"mmax": edge, "rate": 5})
    assert torch.autograd.grad(value, edge)[0].isfinite().item()
    for selection in ("neural_vt", "neural_pdet"):
        neural = small.replace(inference={"selection": selection}).run()
        assert neural.provenance["selection"] == selection


def test_a_samplers_call_reads_nothing_back(analysis, stand_in, monkeypatch):
    slope = {"uniform": [-1, 1]}
    models = {
        "constraints": {"mass": "broken_power_law_two_peaks", "spin": "gwtc3_default"},
        "trends": {
            "spin": "gaussian_chi_eff",
            "trends": {"mu_chi_eff": {"with": "mass_ratio"}, "mpp": {"with": "redshift"}},
            "priors": {"mu_chi_eff_slope": slope, "mpp_slope": slope},
        },
        "a mixture": {"subpopulations": {"other": {"spin": "gaussian_chi_eff_chi_p"}}},
        "a free cosmology": {"priors": {"H0": {"uniform": [40, 100]}}},
        "a gradient at an edge": {"inference": {"sampler": "nuts", "selection": "separable"}},
        "bins": {"mass": {"name": "binned", "axes": ["mass_1_source", "mass_ratio"], "bins": 4}},
    }
    events = [replace(e, samples=e.samples.select(slice(64))) for e in analysis.events[:3]]
    on_device, reads = stand_in_device._run, []

    def watched(operation, *arguments, **options):
        reads.extend([operation] * is_read(operation, arguments, options))
        return on_device(operation, *arguments, **options)

    monkeypatch.setattr(stand_in_device, "_run", watched)
    for name, model in models.items():
        study = analysis.replace(**{"events": events, "priors": {}} | model).study
        points, sums = study.prior.sample_cube(16).to(stand_in), first_sums(study)
        if study.smooth and not study.model.has_arrays:
            sums = sums.fitted(points)
        for _ in ("the first call may prepare", "the second is watched"):
            reads.clear()
            values = sums.posterior(points.requires_grad_(study.smooth))
            if study.smooth:
                torch.autograd.grad(values.sum(), points)
        assert not reads, name
    values.cpu()
    assert len(reads) == 1
