"""A self-contained HTML page of tables and figures."""

import base64
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib.axis import Axis
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from flowpop.results.plots.style import PANEL
from flowpop.results.tables import Verdict

_DOTS_PER_INCH = 110


@dataclass(frozen=True, eq=False)
class Part:
    """A section of a page.

    Attributes:
        heading: Its title.
        text: A paragraph below the title.
        figure: A figure, which is embedded as an image.
        table: A table of text. Only a cell that is `Markup` may hold tags.
        notes: Sentences below the table.
        verbatim: Text that is shown as typed.
        folded: Whether only the title shows until it is clicked.
    """

    heading: str
    text: str = ""
    figure: Figure | None = None
    table: pd.DataFrame | None = None
    verbatim: str = ""
    folded: bool = False
    notes: Sequence[str] = ()


def _pixels(figure: Figure) -> tuple[bytes, tuple[int, int]]:
    """The RGBA pixels of `figure`, and its width and height. The figure is of no use afterwards."""
    figure.set_dpi(_DOTS_PER_INCH)
    canvas = FigureCanvasAgg(figure)
    axes = [a for p in figure.axes if p.get_gid() == PANEL for a in (p.xaxis, p.yaxis)]
    axes = [axis for axis in axes if axis.get_visible() and not len(axis.get_minorticklocs())]
    for axis in axes:
        axis.set_visible(False)
    canvas.draw()
    for axis in axes:
        _draw_axis(axis, canvas.get_renderer())
    return bytes(canvas.buffer_rgba()), canvas.get_width_height()


def _draw_axis(axis: Axis, renderer: RendererBase) -> None:
    """Draw `axis` by moving one tick from place to place.

    matplotlib would build an object for every tick, which is a third of a report's time.
    """
    formatter, places = axis.get_major_formatter(), axis.get_majorticklocs()
    labels, (low, high) = formatter.format_ticks(list(places)), sorted(axis.get_view_interval())
    if formatter.get_offset():
        # Only matplotlib knows where a common factor such as 1e-3 goes.
        axis.set_visible(True)
        axis.draw(renderer)
        return
    tick, slack = axis.majorTicks[0], 1e-9 * (high - low)
    for place, label in zip(places, labels, strict=True):
        if low - slack <= place <= high + slack:
            tick.update_position(place)
            tick.label1.set_text(label)
            tick.label2.set_text(label)
            tick.draw(renderer)
    axis.label.draw(renderer)


def _png(drawn: tuple[bytes, tuple[int, int]]) -> str:
    pixels, size = drawn
    file = io.BytesIO()
    Image.frombytes("RGBA", size, pixels).convert("RGB").save(file, "png", compress_level=3)
    return base64.b64encode(file.getvalue()).decode()


def render_page(title: str, verdicts: Sequence[Verdict], parts: Sequence[Part]) -> str:
    """An HTML page with the verdicts at the top. All text is escaped, and figures are embedded."""
    return _render("page.html", title, verdicts, parts)


def render_fragment(verdicts: Sequence[Verdict], parts: Sequence[Part]) -> str:
    """The body of such a page, whose styles touch nothing around it."""
    return _render("parts.html", "", verdicts, parts)


def _render(template: str, title: str, verdicts: Sequence[Verdict], parts: Sequence[Part]) -> str:
    environment = Environment(loader=PackageLoader("flowpop.results"), autoescape=True)
    # One figure is compressed on another core while the next is drawn.
    with ThreadPoolExecutor(1) as pool:
        jobs = {part: pool.submit(_png, _pixels(part.figure)) for part in parts if part.figure}
    images = {part: job.result() for part, job in jobs.items()}
    page = environment.get_template(template)
    return page.render(title=title, verdicts=verdicts, parts=parts, images=images)
