"""Symbols and priors as a page and a figure show them, with true subscripts."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from markupsafe import Markup, escape

from flowpop.results.symbols import Notation, notation

# A subscript is written with Unicode's small letters and digits, or after an underscore.
_SUBSCRIPT = re.compile(r"_[A-Za-z]+|[₀-₉ₐ-ₜᵢ-ᵪ](?:[₀-₉ₐ-ₜᵢ-ᵪ]|,[\wₐ-ₜ]+)*")
_PRIORS = {"uniform": "U", "log_uniform": "log U", "normal": "N", "truncated_normal": "N"}


def plain(text: str) -> str:
    """Users' text, kept from being typeset as mathematics or hidden from a legend."""
    escaped = text.replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def _parts(shown: Notation) -> list[tuple[str, bool]]:
    """The symbol in pieces, each with whether it is a subscript. Users' names are left whole."""
    symbol, bracket, owner = shown.text.partition(" (")
    if re.search(r"\\mbox\{[^(]", shown.latex):
        return [(shown.text, False)]
    pieces = re.split(f"({_SUBSCRIPT.pattern})", symbol)
    pieces[1::2] = [unicodedata.normalize("NFKC", own.lstrip("_")) for own in pieces[1::2]]
    return [*((own, bool(n % 2)) for n, own in enumerate(pieces)), (bracket + owner, False)]


def in_html(shown: Notation) -> Markup:
    """The symbol for a page."""
    tag = Markup("<sub>{}</sub>")
    return Markup().join(tag.format(text) if low else escape(text) for text, low in _parts(shown))


def in_figure(shown: Notation) -> str:
    """The symbol for matplotlib."""
    parts = _parts(shown)
    # Mathematics is slow to draw, and the font has good subscripts of its own for digits.
    if all(text.isdigit() for text, low in parts if low):
        return plain(shown.text)
    return "".join(rf"$_\mathregular{{{text}}}$" if low else plain(text) for text, low in parts)


def axis_label(shown: Notation) -> str:
    """The symbol and its unit, for matplotlib."""
    return in_figure(shown) + f" [{shown.unit}]" * bool(shown.unit)


def prior_in_html(spec: Any, model: Mapping[str, Any]) -> Markup:
    """A prior that is written as in a configuration, as a page shows it. `model` is a result's."""

    def shown(value: Any) -> Markup:
        if isinstance(value, str):
            return in_html(notation(value, model))
        return escape(f"{value:g}".replace("-", "−"))

    if not isinstance(spec, Mapping):
        return escape("fixed") if isinstance(spec, list) else Markup("fixed at ") + shown(spec)
    kind, ends = next(iter(spec.items()))
    if kind not in _PRIORS:
        return escape(kind.replace("_", " "))
    values = [shown(end) for end in ends]
    pattern = "{}({}, {})" + " on [{}, {}]" * (len(values) > 2)
    return Markup(pattern).format(_PRIORS[kind], *values)
