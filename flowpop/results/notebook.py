"""How a result and an analysis show themselves in a notebook."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from flowpop.results import tables
from flowpop.results.contents import ResultContents
from flowpop.results.page import Part, render_fragment
from flowpop.results.report import models_in_words, parameters, rates
from flowpop.results.symbols import notation
from flowpop.results.typesetting import in_html, prior_in_html


def result_in_html(result: ResultContents) -> str:
    """The verdict, the parameters and the merger rate: the top of the report."""
    return render_fragment([tables.verdict(result)], [*parameters(result), *rates(result)])


def analysis_in_html(data: str, model: Mapping[str, Any], priors: Mapping[str, Any]) -> str:
    """A sentence on the `data`, and then the described `model` with its `priors`."""
    rows = [
        {
            "Parameter": name,
            "Symbol": in_html(shown := notation(name, model)),
            "Prior": prior_in_html(spec, model),
            "Unit": shown.unit,
        }
        for name, spec in priors.items()
    ]
    text = f"{data} {models_in_words(model)}"
    return render_fragment([], [Part("Analysis", text, table=pd.DataFrame(rows, dtype=object))])
