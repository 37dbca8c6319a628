"""The one way to tell users that their input is at fault."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the file and the cause; commands print it and exit with 2."""


class DamagedFile(InputError):
    """A file that is cut short or corrupt. If flowpop made it for itself, it can make it again."""


def closest(name: str, known: Iterable[str]) -> str | None:
    """The known name of which `name` may be a misspelling, whatever its case, or None."""
    choices = {choice.lower(): choice for choice in known}
    close = get_close_matches(name.lower(), choices, n=1)
    return choices[close[0]] if close else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a misspelt name to the right one; empty if none is close."""
    return f"Did you mean '{match}'?" if (match := closest(name, known)) else ""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a misspelt name to the right one, or else lists the choices."""
    choices = sorted(set(known))
    return did_you_mean(name, choices) or f"Choose from: {', '.join(choices)}."
