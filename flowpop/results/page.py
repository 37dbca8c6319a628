"""A self-contained HTML page of tables and figures."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from flowpop.results.tables import Verdict


@dataclass(frozen=True, eq=False)
class Part:
    """A section of a page. `verbatim` is shown as typed; a `folded` part opens on a click."""

    heading: str
    text: str = ""
    figure: Figure | None = None
    table: pd.DataFrame | None = None
    verbatim: str = ""
    folded: bool = False


def _png(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    return base64.b64encode(image.getvalue()).decode()


def render_page(title: str, verdicts: Sequence[Verdict], parts: Sequence[Part]) -> str:
    """An HTML page with the verdicts at the top. All text is escaped, and figures are embedded."""
    environment = Environment(loader=PackageLoader("flowpop.results"), autoescape=True)
    environment.filters["png"] = _png
    return environment.get_template("page.html").render(title=title, verdicts=verdicts, parts=parts)
