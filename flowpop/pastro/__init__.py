r"""Computing p_astro, the probability that a candidate is a real signal, from a search's triggers.

A search compares the data with a bank of template waveforms. Each match is a trigger, with a
template and a ranking statistic that says how much it looks like a signal. At a candidate's
template and statistic,

$$
p_\mathrm{astro} = \frac{\text{signal rate}}{\text{signal rate} + \text{noise rate}}.
$$

The signal rate is measured from the foreground, which is the triggers of injections. The noise rate
is measured from the background, which is the triggers of time slides. The code calls these the two
classes. Equation numbers are those of arXiv:2508.15350.

Build a `Campaign` from the triggers, fit a `FlowModel` or a `KdeModel` to it, and call `predict`.
Those two are imported when first used, because nflows is slow to import.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flowpop.pastro.campaign import Campaign
from flowpop.pastro.section import Assessment, TriggersSection
from flowpop.pastro.settings import QUICK, FlowSettings

if TYPE_CHECKING:
    from flowpop.pastro.kde import KdeModel
    from flowpop.pastro.model import FlowModel

__all__ = [
    "QUICK",
    "Assessment",
    "Campaign",
    "FlowModel",
    "FlowSettings",
    "KdeModel",
    "TriggersSection",
]

_LAZY = {"FlowModel": "model", "KdeModel": "kde"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
