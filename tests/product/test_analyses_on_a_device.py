"""Whole analyses on the stand-in for a GPU, which refuses any mixing of devices.

They share one test, since each such test needs a process of its own.
"""

from dataclasses import replace

import pytest
import torch
from example_models import widening

from flowpop.simulation.run import O3_LIKE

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
