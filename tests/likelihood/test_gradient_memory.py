import numpy as np
import pytest
import torch

from flowpop.integrals.integrator import integrate


@pytest.mark.parametrize("exact", [True, False])
def test_a_large_gradient_keeps_only_its_first_chunk(analysis, exact):
    likelihood = analysis.exact if exact else analysis.choice().full
    hyper = {n: x.to(likelihood.device) for n, x in analysis.prior.sample(128).items()}
    hyper["alpha"].requires_grad_()

    def kept_bytes(copies):
        """What autograd keeps for sums over this many copies of the injections."""
        one = likelihood.selection.integrand
        rows = np.tile(np.arange(len(one)), copies)
        sums = likelihood.selection.on(one.take(rows, np.ones(len(rows)), np.array([0, len(rows)])))
        sizes = []

        def keep(tensor):
            sizes.append(tensor.numel() * tensor.element_size())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            value = integrate(sums, hyper).log_value
        assert value.requires_grad
        return sum(sizes), len(rows) * 128

    copies = 1 + 2**22 // (128 * len(likelihood.selection.integrand))
    (small, few), (large, many) = kept_bytes(copies), kept_bytes(2 * copies)
    # Keeping every chunk would add tens of bytes for each pair of a sample and a point.
    assert (large - small) / (many - few) < 1
