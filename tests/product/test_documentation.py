"""Every `python` block of the manual is run, a page at a time, on small simulated data."""

import re
import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w

import flowpop

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "examples/README.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def workspace(simulated_folder, result, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    tables = tomllib.loads((simulated_folder / "quick.toml").read_text())
    del tables["priors"]
    for name in ("sim", "gwtc3"):
        shutil.copytree(simulated_folder, folder / name)
        (folder / name / "analysis.toml").write_text(tomli_w.dumps(tables))
    result.save(folder / "out")
    return folder


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_its_examples_run(page, workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "work"))
    names = {}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), names)
    results = [value for value in names.values() if isinstance(value, flowpop.Result)]
    assert all(result.certificate.passed for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_its_links_and_settings_are_valid(page):
    for block in blocks(page, "toml"):
        assert tomllib.loads(block)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
