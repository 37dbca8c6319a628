"""The manual's Python is run, its TOML is built and its commands are parsed, on simulated data.

`make docs` checks the links.
"""

import math
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w
import torch
import typer
from matplotlib.image import imread

import flowpop
from flowpop.analysis.config import Configuration
from flowpop.analysis.loading import read_configuration
from flowpop.cli import app
from flowpop.data.native import write_injections, write_posteriors
from flowpop.population.reference import Reference
from flowpop.population.registry import BUILT_IN
from flowpop.simulation.folder import read_population
from flowpop.simulation.run import O3_LIKE, RunSettings

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "examples/README.md"]
PAGES += sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md"))
DATA = {
    "events": {"table": "events.csv", "posteriors": "posteriors.h5", "ifar_threshold_yr": 1.0},
    "injections": {"file": "injections.h5"},
}
# The files that the manual's configurations name, apart from the data.
NAMED_FILES = {
    "population.prior": "alpha = Uniform(minimum=-2, maximum=8)\n",
    "field.csv": "m1,q,z,alpha_ce\n"
    + "".join(f"{10 + n / 3},{1 - n % 7 / 20},{n % 19 / 10 + 0.05},{n % 2}\n" for n in range(99)),
    "my_models.py": """
def widening(chi_eff, redshift, width={"uniform": [0.1, 0.5]}):
    return (-0.5 * (chi_eff / (width * (1 + redshift))) ** 2).exp()

def similar_masses(mass_ratio, steepness={"uniform": [0, 5]}):
    return (steepness * mass_ratio).exp()
""",
}


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text(page), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def confident(analysis):
    """The simulated events and injections above an IFAR of 1 yr. They stand in for GWTC-3."""
    data = analysis.replace(ifar_threshold_yr=1.0).data
    return [flowpop.Event(event.name, event.samples) for event in data.events], data.injections


@pytest.fixture(scope="module")
def workspace(simulated_folder, confident, result, tmp_path_factory):
    """The folders that the manual's examples read: sim/, gwtc3/ and out/."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(simulated_folder, folder / "sim")
    tables = tomllib.loads((simulated_folder / "quick.toml").read_text())
    del tables["priors"]
    (folder / "sim/analysis.toml").write_text(tomli_w.dumps(tables))

    (events, injections), gwtc3 = confident, folder / "gwtc3"
    gwtc3.mkdir()
    (gwtc3 / "events.csv").write_text("\n".join(["name", *(event.name for event in events)]))
    write_posteriors(gwtc3 / "posteriors.h5", events)
    write_injections(gwtc3 / "injections.h5", injections)
    (gwtc3 / "analysis.toml").write_text(tomli_w.dumps(DATA | {"inference": tables["inference"]}))
    result.save(folder / "out")
    return folder


@pytest.fixture
def short_runs(page, monkeypatch):
    """Runs draw few points, and fix the standard parameters that the page's code does not name."""
    run, code = flowpop.Analysis.run, "".join(blocks(page, "python"))
    # So few samples and injections would not meet a limit on the variance.
    quick = {"smc": {"particles": 300}, "max_variance": math.inf}

    def short(analysis, *arguments):
        usual = {name: O3_LIKE.get(name.removeprefix("heavy_")) for name in analysis.prior.sampled}
        fixed = {
            n: x for n, x in usual.items() if x and n not in ("rate", "alpha") and n not in code
        }
        priors = {**analysis.priors, **fixed}
        return run(analysis.replace(priors=priors, inference=quick), *arguments)

    # `influence` accepts only a result of the very same analysis.
    if ".influence(" not in code:
        monkeypatch.setattr(flowpop.Analysis, "run", short)


def check_configuration(names):
    fast, exact, hyper = names["fast"], names["exact"], names["hyper"]
    assert torch.allclose(fast.vt(hyper), exact.vt(hyper), rtol=0.02)
    assert len(names["stricter"].names) < len(names["analysis"].names)


def check_models(names):
    assert {"width", "growth"} <= set(names["conditional"].prior.sampled)
    assert (names["exact"].vt(names["exact"].prior.sample(3)) > 0).all()


def check_extending(names):
    exact, hyper = names["exact"], names["hyper"]
    added = names["cautious"].variance(hyper) - exact.variance(hyper)
    assert torch.allclose(added, (0.05 * hyper["rate"] * exact.vt(hyper)) ** 2)
    assert (exact.vt({**hyper, "decline": 1.0}) < exact.vt({**hyper, "decline": 0.0})).all()
    assert names["draws"].points.std(0).tolist() == pytest.approx([0.1, 0.1], rel=0.05)
    assert names["layout"].holds(set(names["listed"]))
    assert names["layout"].convert(names["listed"], "list")["ifar_yr"].tolist() == [2, 0.25]


def check_pastro(names):
    found = names["FlowModel"].load("pastro.safetensors").predict(names["candidates"])
    # The example's two densities give 0.42 and 1.00.
    assert found["p_astro"].tolist() == pytest.approx([0.42, 1.0], abs=0.07)


def check_emulators(names):
    near, middle, far = names["pdet"](names["source"]).tolist()
    assert 1 > near > middle > far > 0


def check_marginal(names):
    signals = [result.events["p_astro"].sum() for result in names["results"]]
    assert signals == sorted(signals, reverse=True)
    assert all(result.certificate.passed for result in names["results"])


def check_populations(names):
    events = names["result"].events
    assert (events["main_probability"] + events["heavy_probability"]).tolist() == pytest.approx(
        events["p_astro"].tolist()
    )


# For a page whose examples have no `assert` and leave no result, or of which more is known.
CHECKS = {
    "docs/configuration.md": check_configuration,
    "docs/emulators.md": check_emulators,
    "docs/extending.md": check_extending,
    "docs/guides/marginal.md": check_marginal,
    "docs/guides/populations.md": check_populations,
    "docs/models.md": check_models,
    "docs/pastro.md": check_pastro,
}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_its_python_runs(page, workspace, short_runs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "work"))
    names, code = {}, blocks(page, "python")
    for block in code:
        exec(compile(block, page, "exec"), names)

    results = [value for value in names.values() if isinstance(value, flowpop.Result)]
    assert results or page in CHECKS or re.search("^assert ", "".join(code), re.MULTILINE)
    for result in results:
        assert result.certificate.passed, result.certificate.verdict
    for name in re.findall(r'savefig\("(.*\.png)"', "".join(code)):
        assert imread(name).std() > 0.01, f"{name} is blank"
    if page in CHECKS:
        CHECKS[page](names)


def build(block, folder, confident):
    """What a TOML block describes: an analysis, or else the population of a simulation."""
    for name, content in NAMED_FILES.items():
        (folder / name).write_text(content)
    tables, path = tomllib.loads(block), folder / "block.toml"
    if not tables.keys() & Configuration.model_fields.keys():
        path.write_text(block)
        return RunSettings().populations(Reference.from_spec(read_population(path)))
    tables["events"] = DATA["events"] | tables.get("events", {})
    path.write_text(tomli_w.dumps(DATA | tables))
    config = read_configuration(path)
    settings = {key: getattr(config, key) for key in ("priors", "reference", "inference")}
    return flowpop.Analysis(*confident, **dict(config.model), **settings, folder=folder)


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(block, id=f"{page}:{number}")
        for page in PAGES
        for number, block in enumerate(blocks(page, "toml"), 1)
    ],
)
def test_its_toml_is_a_valid_configuration(block, confident, tmp_path):
    assert build(block, tmp_path, confident)


@pytest.mark.parametrize(
    ("block", "fault"),
    [
        ("[inference.smc]\nparticle = 500", "particle"),
        ('[model]\nspin = "gaussian"', "gaussian"),
        ("[priors]\nmu_chi = 0.3", "mu_chi"),
        ("[reference]\nrate = 20", "alpha"),
        ("[prior]\nalpha = 3", "prior"),
        ("alfa = 3", "alfa"),
    ],
)
def test_a_mistake_in_its_toml_would_be_found(block, fault, confident, tmp_path):
    with pytest.raises(flowpop.InputError, match=fault):
        build(block, tmp_path, confident)


def commands(page):
    """The lines that run flowpop with arguments, from after the word `flowpop`."""
    pattern = r"^(?: {4})?(?:torchrun .*|mpiexec .*)?flowpop (\w+ .*--.*|inspect .*|ask .*)$"
    return re.findall(pattern, text(page).replace("\\\n", " "), re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_its_commands_have_valid_options(page):
    for line in commands(page):
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        assert command.make_context("flowpop", words).params, line


def test_the_page_of_models_names_every_model_and_parameter():
    page = text("docs/models.md")
    for role, models in BUILT_IN.items():
        for name in models:
            parameters = flowpop.PopulationModel(**{role: name}).prior().priors
            unnamed = [word for word in (name, *parameters) if f"`{word}`" not in page]
            assert all("_f_" in f"_{word}" for word in unnamed), unnamed
