import base64
import io
import itertools
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from example_models import widening
from made_up import CHI_EFF, DEFAULT_SPINS, HEAVY, POWER_LAW, made_up
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text
from PIL import Image
from scipy import stats

from flowpop import Component, Factor, InputError
from flowpop.cli.display import show_summary, show_table
from flowpop.population.priors import Uniform
from flowpop.results import misfit, plots, sweep, tables
from flowpop.results.page import Part, render_page
from flowpop.results.plots.corner_plot import corner_groups
from flowpop.results.predictive import compare_with_population
from flowpop.results.report import SECTIONS, render_report
from flowpop.results.symbols import notation
from flowpop.results.typesetting import in_figure, in_html, prior_in_html
from flowpop.validation.certificate import Finding


@pytest.fixture(scope="module")
def rich(result):
    """Default spins, and a heavy population whose χ_eff changes with q."""
    values = POWER_LAW | DEFAULT_SPINS | HEAVY | {f"heavy_{n}": v for n, v in CHI_EFF.items()}
    return made_up(
        result,
        values | {"heavy_mu_chi_eff_slope": (-0.6, -0.2), "heavy_sigma_chi_eff_slope": (0, 1)},
        32,
        pictures=True,
        spin="gwtc3_default",
        subpopulations={"heavy": {"mass": "log_uniform_pair", "spin": "gaussian_chi_eff"}},
        trends={
            "heavy_mu_chi_eff": {"with": "mass_ratio", "pivot": 0.5},
            "heavy_sigma_chi_eff": {"with": "redshift", "log": True},
        },
    )


def text_faults(figure):
    """Texts that overlap another, or leave the figure."""
    drawn, draw = [], Text.draw

    def noting(text, renderer):
        if text.get_visible() and text.get_text().strip():
            drawn.append((text.get_text(), text.get_window_extent(renderer).padded(-1)))
        draw(text, renderer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", noting)
        FigureCanvasAgg(figure).draw()
    faults = [text for text, box in drawn if figure.bbox.count_contains(box.corners()) < 4]
    return faults + [(a, b) for (a, x), (b, y) in itertools.combinations(drawn, 2) if x.overlaps(y)]


@pytest.mark.slow
def test_no_text_of_a_rich_report_overlaps_even_with_a_thousand_events(rich):
    events = rich.events.sample(1000, replace=True, random_state=0, ignore_index=True)
    events["name"] = [f"GW2{n:05d}_123456" for n in range(1000)]
    kept = {axis: np.resize(x, (1000, 10)) for axis, x in rich.reweighted_samples.items()}
    many = replace(rich, events=events, reweighted_samples=kept)
    figures = {p.heading: p.figure for section in SECTIONS for p in section(many) if p.figure}
    assert figures.keys() >= {"Spins", "Trends", "Rate maps"}
    assert {name: text_faults(figure) for name, figure in figures.items()} == {
        n: [] for n in figures
    }
    assert not [name for name, f in figures.items() if any(a.get_legend() for a in f.axes)]
    assert figures["Events under the inferred population"].get_figheight() < 16


@pytest.mark.parametrize("plot", [plots.rates, plots.reweighted_events, plots.emulator_accuracy])
def test_a_page_shows_the_picture_that_matplotlib_would_draw(result, plot):
    """A page draws its ticks in a quicker way of its own."""
    page = render_page("", [], [Part("", figure=plot(result))])
    shown = np.array(Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*)"', page)[1]))))
    figure = plot(result)
    figure.set_dpi(shown.shape[1] / figure.get_figwidth())
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    differs = abs(np.array(canvas.buffer_rgba(), dtype=int)[..., :3] - shown).max(2) > 100
    assert differs.sum() < 20


def test_a_report_gives_findings_rates_and_membership(rich):
    finding = Finding("few_samples", {"<b>": 2.5}, "Too few.", True)
    page = render_report(replace(rich, certificate=replace(rich.certificate, findings=(finding,))))
    for text in (
        "&lt;b&gt;</td><td>2.5 effective samples",
        "P(heavy)",
        "dμ<sub>eff</sub>/dq (heavy)",
    ):
        assert text in page
    assert len(page) < 5e6


def test_spin_curves_are_the_models_densities(rich):
    d, curves = {name: x[:, None] for name, x in rich.draws.items()}, rich.curves
    size = d["mu_chi"] * (1 - d["mu_chi"]) / d["sigma_chi"] - 1
    magnitude = stats.beta(d["mu_chi"] * size, (1 - d["mu_chi"]) * size).pdf(curves["a_1"])
    aligned = stats.truncnorm(-2 / d["sigma_spin"], 0, 1, d["sigma_spin"]).pdf(curves["cos_tilt_2"])
    tilt = (1 - d["xi_spin"]) / 2 + d["xi_spin"] * aligned
    for axis, known in (("a_1", magnitude), ("cos_tilt_2", tilt)):
        found = curves[f"{axis}_rate_main"] / d["main_rate_z0p2"]
        np.testing.assert_allclose(found, known, rtol=0.01, atol=1e-4)
    for axis in ("mass_1", "redshift", "chi_p"):
        parts = curves[f"{axis}_rate_main"] + curves[f"{axis}_rate_heavy"]
        np.testing.assert_allclose(parts, curves[f"{axis}_rate"])


@pytest.mark.slow
@pytest.mark.parametrize(("axis", "cut"), [("chi_eff", -0.1), ("chi_p", 0.15)])
def test_derived_curves_hold_the_rates_of_their_regions(rich, axis, cut):
    positions, rates = rich.curves[axis], rich.curves[f"{axis}_rate"]
    below = rates[:, positions < cut].sum(1) * (positions[1] - positions[0])
    errors = (below - rich.rate(**{axis: (None, cut)}).draws) / rich.draws["rate_z0p2"]
    assert abs(errors).max() < 0.015


def test_maps_hold_the_whole_rate_and_trends_their_formula(rich):
    for pair in ("mass_1_source,mass_2_source", "mass_ratio,chi_eff"):
        assert rich.maps[pair].sum() == pytest.approx(rich.draws["rate_z0p2"].mean(), rel=0.01)
    z, _, median, _ = rich.trends["redshift,heavy_sigma_chi_eff"]
    widths = rich.draws["heavy_sigma_chi_eff"] * np.exp(
        rich.draws["heavy_sigma_chi_eff_slope"] * z[-1]
    )
    assert median[-1] == pytest.approx(np.median(widths))


class Slope(Component):
    def priors(self, support):
        return {"lean": Uniform(0, 1)}

    def factors(self, hyper, domain):
        return [Factor(("chi_p",), lambda chi: 1 + hyper["lean"] * (2 * chi - 1))]


def test_users_models_need_no_plotting_code(result):
    values = POWER_LAW | {"width": 0.1, "growth": 1.0}
    function = made_up(result, values, pictures=True, spin=widening)
    rates, chi, z = (function.maps[key] for key in ("redshift,chi_eff", "chi_eff", "redshift"))
    chi, z = (chi[1:] + chi[:-1]) / 2, (z[1:] + z[:-1]) / 2
    np.testing.assert_allclose(np.sqrt(rates @ chi**2 / rates.sum(1)), 0.1 * (1 + z), rtol=0.08)
    component = made_up(result, POWER_LAW, pictures=True, spin=Slope)
    panel = plots.spins(component).axes[0]
    chi, found = panel.lines[0].get_data()
    np.testing.assert_allclose(found, 1 + np.median(component.draws["lean"]) * (2 * chi - 1), 1e-3)
    with pytest.raises(InputError, match="no spin curves"):
        plots.spins(result)


def test_every_corner_has_the_rate_and_its_evolution_and_quotes_its_values(result):
    random = np.random.default_rng(0)
    extra = {f"f_{n}": random.normal(size=len(result.weights)) for n in range(26)}
    groups = corner_groups(replace(result, draws=extra | result.draws))
    assert all({"rate", "lamb"} <= set(group) for group in groups)
    assert set().union(*groups) == {*extra, *result.sampled}
    known = replace(result, draws={"lamb": np.linspace(2, 4, 2001)}, weights=np.ones(2001))
    assert "κ = 3.00\n+0.90 −0.90" in [
        text.get_text() for text in plots.corner(known).axes[0].texts
    ]


def test_p_values_tell_a_wrong_population_from_the_true_one(analysis, result):
    assert min(result.p_values.values()) > 0.05
    exact, hyper = analysis.exact, result.hyper(result.curves["draw"][::30])
    hyper = {name: values.to(exact.device) for name, values in hyper.items()}
    hyper["alpha"], hyper["lam"] = torch.full_like(hyper["alpha"], 8.0), hyper["lam"] * 0
    p_astro = np.tile(result.events["p_astro"], (10, 1))
    wrong = compare_with_population(
        hyper, p_astro, analysis.data.events, exact.events, exact.selection
    )
    assert wrong.predictive["mass_1_source_p_value"] < misfit.among(3, 1e-3)


@pytest.mark.parametrize(
    ("name", "text", "unit"),
    [
        ("heavy_mmax", "mₘₐₓ (heavy)", "M☉"),
        ("heavy_fraction", "f (heavy)", ""),
        ("main_rate_z0p2", "R(z = 0.2) (main)", "Gpc⁻³ yr⁻¹"),
        ("mpp_slope", "dμₘ/dz", "M☉"),
        ("heavy_sigma_chi_eff_slope", "d ln σ_eff/dm₁ (heavy)", "M☉⁻¹"),
        ("sigma_chi", "σᵪ²", ""),
        ("my_slope", "my_slope", ""),
    ],
)
def test_new_parameters_have_symbols_and_units(name, text, unit):
    trends = {"mpp": {"with": "redshift", "log": False}}
    trends["heavy_sigma_chi_eff"] = {"with": "mass_1_source", "log": True}
    model = {"spin": "gwtc3_default", "trends": trends, "subpopulations": {"heavy": {}}}
    assert notation(name, model)[::2] == (text, unit)


def test_nothing_is_wider_than_80_columns_or_broken_inside_a_cell(rich, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    truth = {name: levels[1] for name, levels in rich.quantiles.items()}
    show_summary(replace(rich, provenance=rich.provenance | {"truth": truth}))
    wide = tables.interval_table({f"IFAR > {n} yr": rich for n in range(6)})
    show_table(wide)
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 80
    assert all(cell in printed for cell in wide.to_numpy().ravel())
    assert all(cell in printed for cell in tables.parameter_table(rich)["Median"])


def test_a_sweep_shows_what_the_marginal_events_add(result):
    def at(cut, width, count, status="certified"):
        return replace(
            result,
            draws={"alpha": np.linspace(3 - width, 3 + width, len(result.weights))},
            weights=np.ones_like(result.weights),
            events=pd.DataFrame({"p_astro": np.full(count, 0.5)}),
            certificate=replace(result.certificate, status=status),
            provenance=result.provenance | {"ifar_threshold_yr": cut, "truth": {"alpha": 3.7}},
        )

    results = [at(1, 1, 10), at(0.05, 0.5, 40, "noise_limited"), at(0.2, 0.8, 16)]
    assert sweep.gain_table(results).to_numpy().tolist() == [
        ["0.05", 40, "20.0", "0.50", "0 of 1", "noise_limited"],
        ["0.2", 16, "8.0", "0.80", "1 of 1", "certified"],
        ["1", 10, "5.0", "1.00", "1 of 1", "certified"],
    ]
    assert "0.05 yr*" in sweep.width_table(results)
    assert "to 0.2 yr, 6 more candidates raise the sum of p_astro by 3.0" in sweep.conclusion(
        results
    )
    assert "no reliable gain" in sweep.conclusion(results[:2])
    assert not text_faults(plots.threshold_gains(results))
    assert not text_faults(plots.threshold_trends(results))


def test_the_priors_band_and_the_end_of_the_events_lie_behind_a_curve(result):
    # At z = 0 the prior of R(z) is that of `rate`: log-uniform from 1 to 200.
    known = 200 ** np.array([0.05, 0.5, 0.95])
    np.testing.assert_allclose(result.prior_bands["redshift"][:, 0], known, rtol=0.1)
    redshifts = np.linspace(0.2, 1.2, 1000).reshape(10, 100)
    ten = replace(
        result,
        events=pd.DataFrame({"p_astro": np.ones(10)}),
        reweighted_samples={
            "redshift": redshifts,
            "mass_1_source": 30 * redshifts,
            "mass_ratio": redshifts,
        },
    )
    figure = plots.rates(ten)
    marks = [line.get_xdata()[0] for line in figure.axes[3].lines[1:]]
    assert marks == pytest.approx([0.25, 1.15], abs=0.002)
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels == ["prior, 90%", "end of the events"]


def test_a_result_and_an_analysis_show_themselves_with_their_priors(analysis, result):
    for html in (result._repr_html_(), analysis._repr_html_()):
        assert "<td>R<sub>0</sub></td><td>log U(1, 200)</td>" in html
        assert "<html" not in html
    assert f"{len(result.events)} events" in repr(analysis)


def test_symbols_are_typeset_and_users_names_are_not():
    model = {"subpopulations": {"a_b": {}}}
    assert in_html(notation("a_b_mlow_1", model)) == "m<sub>1,low</sub> (a_b)"
    assert in_figure(notation("mu_chi_eff")) == r"μ$_\mathregular{eff}$"
    assert in_html(notation("x_<b>")) == "x_&lt;b&gt;"
    assert in_figure(notation("x_y$")) == r"x_y\$"
    assert prior_in_html({"uniform": ["mmin", 9]}, {}) == "U(m<sub>min</sub>, 9)"
