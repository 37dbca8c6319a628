"""Builds the manual into site/, with Zensical. A broken link, docstring or equation fails it."""

import html
import re
import shutil
import subprocess
import sys
from pathlib import Path

import typer
from latex2mathml.converter import convert
from typer.cli import get_docs_for_click

from flowpop.cli import app

ROOT = Path(__file__).parents[2]
SETTINGS, PAGES, SITE = ROOT / "mkdocs.yml", ROOT / "build/manual", ROOT / "site"
# The site keeps the repository's layout, so that every relative link works in both.
CONTENTS = (
    "README.md",
    "CHANGELOG.md",
    "LICENSE",
    "docs/**/*.md",
    "docs/images/*",
    "docs/tools/*.js",
    "examples/README.md",
    "examples/*.toml",
    "flowpop/checkpoints/**/*.md",
)
# How the Markdown extension arithmatex marks an equation: \(inline\) or \[displayed\].
EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
# TeX puts a thin space between a function and a bare argument, as in ln L. MathML does not.
FUNCTION = re.compile(r"\\(ln|exp|cos|sin)\b(?!\s*(\(|\[|\^|\\left))")


def gather_pages():
    """Copy `CONTENTS` to `PAGES`, with every command's help in place of `<!-- commands -->`."""
    shutil.rmtree(PAGES, ignore_errors=True)
    command = typer.main.get_command(app)
    usage = get_docs_for_click(obj=command, ctx=typer.Context(command), name="flowpop", indent=1)
    for path in (path for pattern in CONTENTS for path in ROOT.glob(pattern)):
        copy = PAGES / path.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(path.read_bytes().replace(b"<!-- commands -->", usage.encode()))


def faults_of_the_menu():
    """Each page that the menu names and that does not exist, and each that it leaves out."""
    named = set(re.findall(r": (\S+\.md)$", SETTINGS.read_text(encoding="utf-8"), re.MULTILINE))
    pages = {page.relative_to(PAGES).as_posix() for page in PAGES.rglob("*.md")}
    # The checkpoints' cards are reached by links.
    pages = {page for page in pages if not page.startswith("flowpop/")}
    return [f"{page} is not both a page and in the menu" for page in sorted(named ^ pages)]


def run_zensical():
    """Build the site, and return what went wrong."""
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    # A fault in a docstring is printed, but does not set the exit status.
    complaints = ran.stderr.replace("No issues found", "").strip()
    return [ran.stdout + complaints] if ran.returncode or complaints else []


def typeset(page):
    """Turn a page's equations into MathML, which needs no script. Return any unknown commands."""
    faults = []

    def mathml(match):
        latex = html.unescape(match[2])
        spaced = FUNCTION.sub(r"\g<0>\\,", latex)
        text = convert(spaced, display="block" if match[1] == "div" else "inline")
        for unknown in re.findall(r"\\[a-zA-Z]+", text):
            faults.append(f"{page.relative_to(SITE)}: unknown command {unknown} in {latex}")
        return text

    page.write_text(EQUATION.sub(mathml, page.read_text(encoding="utf-8")), encoding="utf-8")
    return faults


def main():
    gather_pages()
    faults = faults_of_the_menu() + run_zensical()
    faults += [fault for page in SITE.rglob("*.html") for fault in typeset(page)]
    print(*faults or [f"The manual is {SITE / 'index.html'}"], sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
