"""Training the VT emulator over the prior, and most closely where the posterior lies."""

import copy
from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import huber_loss

from flowpop.data.samples import Injections
from flowpop.emulators.vt import VTEmulator, VTNetwork
from flowpop.errors import InputError
from flowpop.files import fingerprint
from flowpop.integrals.base import Evaluator, Integrand, SampleSet
from flowpop.integrals.exact import Exact
from flowpop.integrals.fastest import fastest
from flowpop.integrals.placement import Guide
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, JointPrior, LogUniform
from flowpop.progress import Progress, silent
from flowpop.sections import Section

_BATCH = 512
_HELD_OUT = 256
_FOCUS_WEIGHT = 8.0
_VARIANCE_WEIGHT = 0.02


class VTSettings(Section):
    """`points` prior draws are labelled, and a quarter as many around the posterior."""

    points: int = Field(default=100_000, ge=256, le=10_000_000)
    steps: int = Field(default=4000, ge=1)
    width: int = Field(default=96, ge=4, le=1024)
    depth: int = Field(default=4, ge=1, le=16)


@torch.no_grad()
def train_vt(
    model: PopulationModel,
    prior: JointPrior,
    injections: Injections,
    settings: VTSettings,
    *,
    device: torch.device,
    seed: int = 0,
    posterior: Tensor | None = None,
    start: VTEmulator | None = None,
    state_file: Path | None = None,
    progress: Progress = silent,
) -> VTEmulator:
    """`posterior` holds draws in the unit cube of `prior`. With `start`, training continues it."""
    from flowpop.learning.fit import Schedule, fit

    if prior.sampled in ([], ["rate"]):
        raise InputError("Only the rate is free, so VT is one number and needs no emulator.")
    emulator = (
        copy.deepcopy(start) if start else _untrained(model, prior, injections, settings, seed)
    )
    network, names = emulator.network.to(device), emulator.card["inputs"]
    integrand = Integrand(model, [SampleSet.of_injections(injections)])
    labeller = fastest(integrand, device, Guide.of((prior.sample(512), 1.0)), refinement=2)
    tests, pools = {}, []
    for region, (held_out, points) in _regions(prior, posterior, settings.points, seed).items():
        tests[region] = prior.transform(held_out.to(device))
        hyper = prior.transform(points.to(device))
        features = network.features(torch.stack([hyper[name] for name in names], dim=1))
        pools.append(
            (features, _labels(labeller, hyper, f"Summing VT over the {region}", progress))
        )
    if not start:
        network.centre.copy_(pools[0][1].mean(0))

    def loss(generator: torch.Generator) -> Tensor:
        sizes = [_BATCH, _BATCH // 4][: len(pools)]
        rows = [
            torch.randint(len(pool[0]), (size,), generator=generator, device=device)
            for pool, size in zip(pools, sizes, strict=True)
        ]
        features, labels = (
            torch.cat([pool[part][r] for pool, r in zip(pools, rows, strict=True)])
            for part in (0, 1)
        )
        misses = huber_loss(network(features), labels, reduction="none", delta=0.05)
        misses = misses[:, 0] + _VARIANCE_WEIGHT * misses[:, 1]
        return (misses[:_BATCH].sum() + _FOCUS_WEIGHT * misses[_BATCH:].sum()) / _BATCH

    schedule = Schedule(settings.steps // 2, 5e-3) if start else Schedule(settings.steps, 1.5e-2)
    key = fingerprint(*(tensor.cpu().numpy() for pool in pools for tensor in pool))
    stage = "Refining the VT emulator" if start else "Training the VT emulator"
    fit(
        network,
        loss,
        schedule,
        seed=seed,
        state_file=state_file,
        data_key=key,
        stage=stage,
        progress=progress,
    )
    network.cpu()
    exact, fast = Exact(integrand, device), emulator.evaluator(device)
    emulator.card["box"] = {name: prior.box[name] for name in model.shape_parameters}
    emulator.card["rms_error"] = {
        region: rms_error(fast, exact, hyper) for region, hyper in tests.items()
    }
    return emulator


def rms_error(fast: Evaluator, exact: Evaluator, hyper: Hyper) -> float:
    """Of ln VT, over the points that some injection reaches."""
    errors = fast(hyper).log_value[:, -1] - exact(hyper).log_value[:, -1]
    return errors[errors.isfinite()].square().mean().sqrt().item()


def _untrained(
    model: PopulationModel,
    prior: JointPrior,
    injections: Injections,
    settings: VTSettings,
    seed: int,
) -> VTEmulator:
    names = [name for name in prior.sampled if name != "rate"]
    hidden = [settings.width] * settings.depth
    network = VTNetwork(len(names), hidden, seed)
    network.logarithmic = torch.tensor(
        [isinstance(prior.priors[name], LogUniform) for name in names]
    )
    ends = torch.tensor([prior.box[name] for name in names], dtype=torch.float32).T
    network.low, network.high = torch.where(network.logarithmic, ends.log(), ends)
    probes = {name: values.tolist() for name, values in prior.sample(4).items()}
    card = {
        "model": model.describe(),
        "inputs": names,
        "hidden": hidden,
        "conditional_priors": {
            name: one.to_spec()
            for name, one in prior.priors.items()
            if isinstance(one.low, str) or isinstance(one.high, str)
        },
        "probes": probes,
        "ifar_threshold_yr": injections.ifar_threshold_yr,
        "injections": injections.fingerprint(),
    }
    return VTEmulator(network, card, model.signature(probes))


def _regions(
    prior: JointPrior, posterior: Tensor | None, count: int, seed: int
) -> dict[str, tuple[Tensor, Tensor]]:
    """For the prior and the posterior: points of the cube to test on, and points to train on."""
    wide = prior.sample_cube(_HELD_OUT + count, seed)
    regions = {"prior": (wide[:_HELD_OUT], wide[_HELD_OUT:])}
    if posterior is not None:
        generator = torch.Generator().manual_seed(seed)
        posterior = posterior.cpu()[torch.randperm(len(posterior), generator=generator)]
        held_out = min(_HELD_OUT, len(posterior) // 4)
        # Draws are jittered along the posterior's own covariance, so as to cover its tails too.
        normal = torch.special.ndtri(posterior[held_out:].clamp(1e-6, 1 - 1e-6))
        picks = normal[torch.randint(len(normal), (3, count // 4), generator=generator)]
        reach = torch.rand(count // 4, 1, generator=generator, dtype=normal.dtype)
        near = torch.special.ndtr(picks[0] + reach * (picks[1] - picks[2]))
        regions["posterior"] = posterior[:held_out], near[prior.allowed(prior.transform(near))]
    return regions


def _labels(labeller: Evaluator, hyper: Hyper, stage: str, progress: Progress) -> Tensor:
    count, parts = len(next(iter(hyper.values()))), []
    for start in range(0, count, 4096):
        parts.append(torch.cat(labeller({n: v[start : start + 4096] for n, v in hyper.items()}), 1))
        progress(stage, min(1.0, (start + 4096) / count))
    log_vt, variance = torch.cat(parts).unbind(1)
    reached = log_vt.isfinite()
    if not reached.any():
        raise InputError("No found injection lies inside the population, anywhere in the prior.")
    # Where no injection reaches, the variance is 1, and the likelihood is cut whatever VT says.
    log_vt = torch.where(reached, log_vt, log_vt[reached].min())
    return torch.stack([log_vt, variance.clamp(min=1e-12).log()], dim=1).float()
