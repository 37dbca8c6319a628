"""The error that flowpop raises for bad input, and helpers for writing its messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A file, setting or argument that the user gave cannot be used.

    The message names the input and the cause. Commands print it and exit with status 2.
    """


class DamagedFile(InputError):
    """A file is truncated or corrupt. If it is one of flowpop's caches, it can be rebuilt."""


def listing(names: Iterable[object], most: int = 5) -> str:
    """The first `most` of `names`, separated by commas, and how many more there are."""
    texts = list(map(str, names))
    more = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def closest(name: str, known: Iterable[str]) -> str | None:
    """The one of `known` that `name` most resembles, ignoring case, or None if none is close."""
    choices = {choice.lower(): choice for choice in known}
    close = get_close_matches(name.lower(), choices, n=1)
    return choices[close[0]] if close else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the one of `known` closest to `name`, or "" if none is close."""
    return f"Did you mean '{match}'?" if (match := closest(name, known)) else ""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the one of `known` closest to `name`, or else lists them all.

    Examples:
        >>> suggestion("alhpa", ["alpha", "beta"])
        "Did you mean 'alpha'?"
    """
    choices = sorted(set(known))
    return did_you_mean(name, choices) or f"Choose from: {', '.join(choices)}."
