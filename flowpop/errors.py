"""The one way to tell users that their input is at fault."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the file and the cause; commands print it and exit with 2."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a misspelt name to the right one, or lists the choices."""
    choices = {choice.lower(): choice for choice in known}
    if close := get_close_matches(name.lower(), choices, n=1):
        return f"Did you mean '{choices[close[0]]}'?"
    return f"Choose from: {', '.join(sorted(choices.values()))}."
