import base64
import json
import re
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from mocks import command
from scipy.integrate import trapezoid

from flowpop import InputError, Result
from flowpop.results import comparison, plots
from flowpop.results.report import render_report

NAMES = ["<script>alert(1)</script>", "=1+1", r"$\frac{", "007", "_hidden"]


@pytest.fixture(scope="module")
def oddly_named(result):
    events = result.events.sort_values("p_astro", ignore_index=True)
    return replace(result, events=events.assign(name=[*NAMES, *events["name"][len(NAMES) :]]))


def test_a_saved_result_opens_whole_and_is_not_overwritten(oddly_named, tmp_path):
    oddly_named.save(tmp_path)
    loaded = Result.load(tmp_path)
    assert loaded.summary() == json.loads((tmp_path / "summary.json").read_text())
    assert loaded.certificate == oddly_named.certificate
    pd.testing.assert_frame_equal(loaded.events, oddly_named.events)
    for group in ("draws", "diagnostics", "curves", "predictive", "reweighted_samples", "maps"):
        np.testing.assert_equal(getattr(loaded, group), getattr(oddly_named, group))

    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    images = re.findall(r'base64,([^"]+)', page)
    assert len(images) == 8
    assert all(base64.b64decode(image).startswith(b"\x89PNG") for image in images)

    saved = (tmp_path / "result.h5").read_bytes()
    with pytest.raises(InputError, match="exists"):
        replace(oddly_named, log_evidence=0.0).save(tmp_path)
    assert (tmp_path / "result.h5").read_bytes() == saved

    (tmp_path / "cut.h5").write_bytes(saved[: len(saved) // 2])
    with pytest.raises(InputError, match="damaged"):
        Result.load(tmp_path / "cut.h5")
    with h5py.File(tmp_path / "result.h5", "a") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(InputError, match="newer flowpop"):
        Result.load(tmp_path)


def test_summaries_use_the_weights(result):
    alpha = result.draws["alpha"]
    upper = replace(result, weights=(alpha > np.median(alpha)) / (len(alpha) / 2))
    assert upper.quantiles["alpha"][1] == pytest.approx(np.quantile(alpha, 0.75), abs=0.01)
    assert upper.posterior["alpha"].min() > np.median(alpha)


@pytest.mark.parametrize("axis", ["mass_1", "mass_2", "mass_ratio"])
def test_rate_curves_integrate_to_the_rate(result, axis):
    total = trapezoid(result.curves[f"{axis}_rate"], result.curves[axis])
    if axis == "mass_ratio":
        total = result.curves["mass_ratio_rate"].mean(1)
    np.testing.assert_allclose(total, result.draws["rate_z0p2"][result.curves["draw"]], rtol=0.03)


def test_a_true_model_predicts_what_is_observed(result):
    for name in ("mass_1_source", "mass_ratio", "redshift"):
        observed, predicted = (result.predictive[f"{name}_{k}"] for k in ("observed", "predicted"))
        assert (observed[2] >= predicted[0]).all()
        assert (observed[0] <= predicted[2]).all()
        assert observed[1, -1] == pytest.approx(result.events["p_astro"].sum(), abs=2)


def test_a_plot_is_a_figure_of_the_result(result):
    figure = plots.rates(result)
    assert isinstance(figure, Figure)
    np.testing.assert_allclose(
        figure.axes[3].lines[0].get_ydata(), np.median(result.curves["redshift_rate"], axis=0)
    )


NEED_A_RICHER_RESULT = {
    "channels",
    "statistic_densities",
    "spins",
    "trends",
    "cosmology",
    "binned_rates",
}


@pytest.mark.parametrize("name", sorted(set(plots.__all__) - NEED_A_RICHER_RESULT))
def test_no_label_falls_off_its_figure(oddly_named, name):
    shown = [oddly_named] if name.startswith("threshold") else oddly_named
    figure = getattr(plots, name)(shown)
    drawn, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
    assert 0 <= drawn.x0 < drawn.x1 <= width
    assert 0 <= drawn.y0 < drawn.y1 <= height


@pytest.mark.slow
def test_a_result_with_no_draw_inside_the_limit_is_still_reported(analysis):
    hopeless = analysis.replace(inference={"max_variance": 1e-3, "refinements": 0}).run()
    assert hopeless.summary()["log_evidence"] is None
    assert "Not certified" in render_report(hopeless)


@pytest.mark.slow
def test_bayes_factors_only_where_evidences_are_comparable(analysis, result):
    narrower = analysis.replace(priors=analysis.priors | {"alpha": {"uniform": [0, 8]}}).run()
    factor, error = comparison.log_bayes_factor(narrower, result)
    assert factor == pytest.approx(np.log(2), abs=4 * error)
    for other, reason in (
        (analysis.replace(ifar_threshold_yr=1.0).run(), "differ"),
        (
            replace(result, certificate=replace(result.certificate, status="failed")),
            "not certified",
        ),
    ):
        with pytest.raises(InputError, match=reason):
            comparison.log_bayes_factor(other, result)


def with_priors(result, **priors):
    priors = result.provenance["priors"] | priors
    return replace(result, provenance=result.provenance | {"priors": priors})


def test_a_bayes_factor_names_the_shared_priors_that_differ(result, tmp_path, caplog):
    first = with_priors(result, rate={"log_uniform": [1, 200]}, mmax=87, alpha={"uniform": (0, 8)})
    alike = with_priors(first, mmax=87.0, alpha={"uniform": [0.0, 8.0]}, its_own=1.0)
    other = with_priors(first, rate={"uniform": [1, 200]}, mmax={"uniform": [60, 100]})
    assert "priors" not in " ".join(comparison.ranking_table({"first": first, "alike": alike})[1])
    assert set(comparison.differing_priors(other, first)) == {"rate", "mmax"}

    comparison.log_bayes_factor(other, first)
    other.save(tmp_path / "other")
    first.save(tmp_path / "first")
    page = tmp_path / "both.html"
    printed = command("compare", tmp_path / "first", tmp_path / "other", "--out", page).stdout
    for text in (caplog.text, " ".join(printed.split()), page.read_text()):
        assert "rate, uniform [1, 200] against log_uniform [1, 200]" in text
        assert "mmax, uniform [60, 100] against fixed at 87" in text


def test_lvks_posterior_can_be_overlaid(shared, result):
    lvk = comparison.load_posterior(shared / "data/gwtc3_lvk_hyperposterior.h5")
    # The published values: α = 3.4, and 17.9 to 44 Gpc⁻³ yr⁻¹ at z = 0.2.
    assert lvk.quantiles["alpha"][1] == pytest.approx(3.4, abs=0.05)
    assert 17.9 < lvk.quantiles["rate_z0p2"][1] < 44
    assert "no comparable evidence" in comparison.render_comparison({"ours": result, "LVK": lvk})


def test_csv_exports(oddly_named, tmp_path):
    oddly_named.export(tmp_path / "draws.csv")
    table, posterior = pd.read_csv(tmp_path / "draws.csv").astype(float), oddly_named.posterior
    np.testing.assert_allclose(table.iloc[:, : posterior.shape[1]], posterior)
    oddly_named.export(tmp_path / "events.csv", "events")
    assert pd.read_csv(tmp_path / "events.csv")["name"][1] == "'=1+1"
    with pytest.raises(InputError, match="exists"):
        oddly_named.export(tmp_path / "draws.csv")


def test_popsummary_reads_its_export(result, tmp_path):
    popresult = pytest.importorskip("popsummary.popresult")
    result.export(tmp_path / "result.h5", "popsummary")
    file = popresult.PopulationResult(fname=str(tmp_path / "result.h5"))
    names, draws = list(file.get_metadata("hyperparameters")), file.get_hyperparameter_samples()
    np.testing.assert_allclose(draws[:, 0], result.posterior[names[0]])
    positions, rates = file.get_rates_on_grids("redshift")
    with h5py.File(tmp_path / "result.h5") as raw:
        rows = raw["posterior/rates_on_grids/redshift"].attrs["hyperparameter_sample_idx_map"]
    assert positions[0, 0] == 0
    np.testing.assert_allclose(rates[:, 0], draws[rows, names.index("rate")])


@pytest.mark.parametrize("name", ["result.json", "result.hdf5"])
def test_bilby_reads_its_export(result, tmp_path, name):
    bilby = pytest.importorskip("bilby")
    result.export(tmp_path / name, "bilby")
    read = bilby.core.result.read_in_result(str(tmp_path / name))
    assert read.log_evidence == result.log_evidence
    np.testing.assert_allclose(read.posterior[list(result.posterior)], result.posterior)
    sampled = {key: read.posterior[key] for key in read.search_parameter_keys}
    np.testing.assert_allclose(read.priors.ln_prob(sampled, axis=0), read.posterior["log_prior"])
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_arviz_reads_its_export(result, tmp_path):
    arviz = pytest.importorskip("arviz")
    result.export(tmp_path / "result.nc", "arviz")
    read = arviz.from_netcdf(tmp_path / "result.nc")
    mean = arviz.summary(read, kind="stats", round_to="none")["mean"]["alpha"]
    assert float(mean) == pytest.approx(result.posterior["alpha"].mean())
    assert read.log_likelihood["events"].shape == (1, len(result.posterior), len(result.events))
