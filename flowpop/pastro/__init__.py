"""Reference p_astro from a search's foreground and background triggers.

`FlowModel` and `KdeModel` load on first use, because nflows is slow to import.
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
