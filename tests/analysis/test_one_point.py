"""Recorded programs against torch itself, for small functions and for whole likelihoods."""

import pickle

import numpy as np
import pytest
import torch

import flowpop
from flowpop.sums.choice import first_sums
from flowpop.sums.one_point import AtOnePoint
from flowpop.tracing.recorder import NotRecordable, Recorder

GRID = torch.linspace(0.1, 3, 7, dtype=torch.float64)[:, None]


def recorded(function):
    point = torch.tensor([[0.3, 1.5]], dtype=torch.float64)
    recorder = Recorder(point)
    with recorder:
        result = function(*point.unbind(1))
    return pickle.loads(pickle.dumps(recorder.program([result])))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.addcmul(a, GRID, b, value=-0.5).clamp(min=-1).exp2().sum(0),
        lambda a, b: torch.where(a > b, a.log(), (b - 2 * a).lgamma()),
        lambda a, b: (GRID - b).log2().float().nan_to_num(-7, -7, -7),
        lambda a, b: (a / (GRID - GRID[2]) * (GRID - GRID[2] + 0 * b).log()).nan_to_num(1, 2, 3),
        lambda a, b: (GRID - a).le_(0) * torch.stack([a, b, a * b]).sort(0).values[1:].T,
        lambda a, b: torch.cat([GRID * a, GRID.flip(0) ** b]).cumsum(0).logsumexp(0),
        lambda a, b: GRID[:, 0].take((2 * a).long()) + torch.special.i0(b),
    ],
)
def test_a_recording_gives_what_torch_gives_at_other_points(function):
    program = recorded(function)
    for point in np.random.default_rng(1).uniform(0.1, 3, (20, 2)):
        expected = function(*torch.tensor(point[None]).unbind(1)).numpy()
        np.testing.assert_allclose(np.reshape(program(point)[0], expected.shape), expected, 1e-6)


def test_a_recording_knows_where_it_would_take_another_branch():
    program = recorded(lambda a, b: a + b if a < 1 else a - b)
    assert program(np.array([0.5, 2.0])) == (2.5,)
    assert program(np.array([1.5, 2.0])) is None


def test_shapes_that_depend_on_values_cannot_be_recorded():
    with pytest.raises(NotRecordable):
        recorded(lambda a, b: GRID[a < GRID].sum() + b)


def test_work_outside_torch_is_noticed_and_not_frozen(analysis):
    def function(likelihood, points):
        return (torch.tensor(np.sin(points.cpu().numpy()[:, 0])).to(points) + points[:, 1],)

    trials = torch.rand(4, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    quick = AtOnePoint(function, analysis.exact, trials)
    assert quick(np.array([2.0, 1.0]))[0] == pytest.approx(np.sin(2) + 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        {"spin": "gwtc3_default", "redshift": "madau_dickinson"},
        {"mass": "broken_power_law_two_peaks", "spin": "gwtc4_default"},
        {"spin": "gaussian_chi_eff", "subpopulations": {"heavy": {"mass": "power_law_peak"}}},
        {"mass": "power_law_peak_evolving_beta"},
    ],
    ids=["spins", "gwtc4", "two populations", "trend"],
)
def test_built_in_models_are_recorded(catalog, search, model):
    events = [flowpop.Event(event.name, event.samples) for event in catalog.events[:3]]
    analysis = flowpop.Analysis(
        events, search.injections, **model, all_candidates_real=True, device="cpu"
    )
    rough = first_sums(analysis.study).posterior

    def function(likelihood, cube):
        terms = likelihood.terms(likelihood.prior.transform(cube))
        return terms.log_vt, terms.variance.log()

    cube = analysis.prior.sample_cube(12)
    program = AtOnePoint(function, rough.likelihood, cube[:2]).program
    found = [program(point) for point in cube.numpy()]
    np.testing.assert_allclose(np.transpose(found), function(rough.likelihood, cube), atol=1e-3)
