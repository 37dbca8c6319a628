"""A self-contained HTML page of tables and figures."""

import base64
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from flowpop.results.tables import Verdict

_DOTS_PER_INCH = 110


@dataclass(frozen=True, eq=False)
class Part:
    """A section of a page. `verbatim` is shown as typed; a `folded` part opens on a click."""

    heading: str
    text: str = ""
    figure: Figure | None = None
    table: pd.DataFrame | None = None
    verbatim: str = ""
    folded: bool = False


def _pixels(figure: Figure) -> tuple[bytes, tuple[int, int]]:
    figure.set_dpi(_DOTS_PER_INCH)
    return FigureCanvasAgg(figure).print_to_buffer()


def _png(drawn: tuple[bytes, tuple[int, int]]) -> str:
    pixels, size = drawn
    file = io.BytesIO()
    Image.frombytes("RGBA", size, pixels).convert("RGB").save(file, "png", compress_level=3)
    return base64.b64encode(file.getvalue()).decode()


def render_page(title: str, verdicts: Sequence[Verdict], parts: Sequence[Part]) -> str:
    """An HTML page with the verdicts at the top. All text is escaped, and figures are embedded."""
    environment = Environment(loader=PackageLoader("flowpop.results"), autoescape=True)
    # One figure is compressed on another core while the next is drawn.
    with ThreadPoolExecutor(1) as pool:
        jobs = {part: pool.submit(_png, _pixels(part.figure)) for part in parts if part.figure}
    images = {part: job.result() for part, job in jobs.items()}
    page = environment.get_template("page.html")
    return page.render(title=title, verdicts=verdicts, parts=parts, images=images)
