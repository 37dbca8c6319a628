"""Every public name has a docstring and is in the reference, and the docstrings' examples run."""

import ast
import doctest
import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest

import flowpop
from flowpop import pastro
from flowpop.analysis.config import Configuration
from flowpop.population.registry import BUILT_IN
from flowpop.results import plots
from flowpop.sections import Section

ROOT = Path(__file__).parents[2]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): source
    for path in sorted(ROOT.glob("flowpop/**/*.py"))
    if path.stem != "__main__" and (source := path.read_text(encoding="utf-8"))
}


def public(node):
    kinds = ast.FunctionDef | ast.ClassDef
    return [each for each in node.body if isinstance(each, kinds) and each.name[0] != "_"]


def undocumented(module, source):
    tree = ast.parse(source)
    if not ast.get_docstring(tree):
        yield module
    for node in public(tree):
        if not ast.get_docstring(node):
            yield f"{module}.{node.name}"
        for method in public(node) if isinstance(node, ast.ClassDef) else ():
            name = f"{module}.{node.name}.{method.name}"
            # A method may leave its description to the one that it overrides.
            if not (ast.get_docstring(method) or inspect.getdoc(pkgutil.resolve_name(name))):
                yield name


def test_every_public_name_has_a_docstring():
    assert [name for item in SOURCES.items() for name in undocumented(*item)] == []


def settings_under(kind):
    """The classes of settings that the type `kind` holds, at any depth."""
    inner = get_args(kind)
    if inspect.isclass(kind) and issubclass(kind, Section):
        yield kind
        inner = [field.annotation for field in kind.model_fields.values()]
    for each in inner:
        yield from settings_under(each)


def test_the_reference_has_every_public_name():
    pages = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/reference/*.md"))
    listed = [pkgutil.resolve_name(name) for name in re.findall(r"^::: (\S+)", pages, re.MULTILINE)]
    names = [
        getattr(module, name) for module in (flowpop, pastro, plots) for name in module.__all__
    ]
    names += [model for models in BUILT_IN.values() for model in models.values()]
    names += settings_under(Configuration)
    assert [name for name in names if name not in listed] == []


@pytest.mark.parametrize("module", [name for name, source in SOURCES.items() if ">>> " in source])
def test_its_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, attempted = doctest.testmod(import_module(module), verbose=False, optionflags=flags)
    assert attempted and not failed
