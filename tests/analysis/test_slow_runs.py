"""A slow run says so before it starts, and shows its progress."""

import logging

import pytest
import torch

from flowpop.analysis import forecast
from flowpop.progress import Stage, WhenSlow
from flowpop.sums.choice import first_sums


def lines_of(calls, capsys):
    """What `WhenSlow` prints for `calls`, each a time and a fraction."""
    progress = WhenSlow(iter(time for time, _ in calls).__next__)
    for _, fraction in calls:
        progress(Stage("Sampling", "900 calls"), fraction)
    return capsys.readouterr().err.splitlines()


def test_short_jobs_are_silent_however_far_apart(capsys):
    assert not lines_of([(0, 0), (9, 1), (600, 0), (610, 0.9), (611, 1)], capsys)


def test_a_long_job_prints_ever_more_rarely(capsys):
    lines = lines_of([(time, time / 3600) for time in range(3600)], capsys)
    assert lines[0] == "flowpop, after 15 s. Sampling: 0%, 900 calls"
    assert 20 < len(lines) < 40


def test_an_analysis_shows_its_progress_by_default(analysis):
    assert isinstance(analysis.progress, WhenSlow)


def tangled(chi_eff, mass_1_source, redshift, width={"uniform": [0.1, 0.5]}):  # noqa: B006
    return 1 / (1 + (chi_eff / width) ** 2 * torch.log(mass_1_source + redshift))


@pytest.mark.parametrize(
    ("changes", "cure"),
    [
        ({}, "square of the 4 parameters"),
        ({"inference": {"selection": "exact"}}, 'selection = "auto"'),
        ({"spin": tangled}, "sum of products"),
    ],
)
def test_the_warning_gives_the_time_and_the_cure(analysis, changes, cure, caplog, monkeypatch):
    own = analysis.replace(**changes)
    sums = first_sums(own.study)
    with caplog.at_level(logging.WARNING):
        for seconds in 0.01, 5.0:
            assert "will take" not in caplog.text
            monkeypatch.setattr(forecast, "_seconds", lambda *_, own=seconds: own)
            forecast.warn_if_slow(sums, own.settings)
    assert " min. " in caplog.text and cure in caplog.text
