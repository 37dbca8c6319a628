"""Reading numbers from named columns, with helpful errors for missing or misspelt ones."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from flowpop.errors import InputError, closest

# Other names that people give to an optional column. The patterns are matched against a name's
# letters and digits, in lower case.
_SYNONYMS = {
    "ifar_yr": r"(.*i|min|combined)?far(y.*|hz|per.*|days?|s|sec.*)?|.*falsealarm.*",
    "p_astro": r"(?!.*(err|lower|upper|pipeline|true|truth)).*(pastro|probastro).*|psignal",
    "hubble_constant": r"h0|hubble.*|cosmology",
    "matter_density": r"om0?|omegam(atter)?0?",
    "found": r"(is|was|not)?((found|detected|missed).*|recovered)|detection(flag|mask)?",
    "weight": r"(ln|log|sample|mixture|importance|posterior)?(weights?|wts?)|(ln|log)?w",
}
# Names that look similar but mean another quantity or unit. For these, an error message must not
# suggest simply renaming the column.
_OTHER_QUANTITY = {
    "ifar_yr": r"(min|combined)?far.*|falsealarm.*|.*(hz|days?|fars|sec.*)",
    "found": r".*(not|missed).*",
    "weight": r"(ln|log).*",
    "prior": r"(ln|log).*",
    "analysis_time_yr": r".*(times|days?|sec.*)",
}
# What a column must hold, in the words of error messages.
_MEANINGS = {
    "ifar_yr": "the inverse of the false-alarm rate, in years",
    "p_astro": "the value under [reference]; call a search's own value 'p_astro_pipeline'",
    "found": "true for the injections that count",
    "weight": "a plain weight, not its logarithm",
    "prior": "a density, not its logarithm",
    "analysis_time_yr": "a time in years",
    "mass_1_source": "a source-frame mass in M☉",
    "cos_tilt_1": "the cosine of the tilt",
    "cos_tilt_2": "the cosine of the tilt",
}


class NamedColumns(Mapping[str, np.ndarray]):
    """The base class of tables whose column `names` are known before any column is read."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _advice(found: str, wanted: str, if_same_quantity: str) -> str:
    """A sentence on what to do about a column called `found`, where `wanted` was expected."""
    meaning = _MEANINGS.get(wanted)
    if wanted in _OTHER_QUANTITY and re.fullmatch(_OTHER_QUANTITY[wanted], _letters(found)):
        return f"Do not just rename '{found}', but compute '{wanted}' from it: {meaning}."
    return if_same_quantity + (f" It must hold {meaning}." if meaning else "")


def refuse_lookalikes(present: Collection[str], optional: Collection[str], source: str) -> None:
    """Raise an `InputError` if a column seems to be a misspelling of an optional one.

    Such a column would otherwise be ignored silently.

    Args:
        present: The names of the table's columns.
        optional: The names of the optional columns.
        source: What the message calls the table.
    """
    others = {_letters(name): name for name in sorted(set(present) - set(optional))}
    for wanted in [name for name in optional if others and name not in present]:
        target = _letters(wanted)
        close = get_close_matches(target, others, cutoff=0.8)
        for short, name in others.items():
            is_close = short in close and abs(len(short) - len(target)) < 3
            if is_close or re.fullmatch(_SYNONYMS.get(wanted, target), short):
                advice = _advice(name, wanted, f"Did you mean '{wanted}'?")
                raise InputError(f"{source}: '{name}' would be ignored. {advice}")


def missing(kind: str, name: str, present: Collection[str], source: str) -> InputError:
    """Build the error for a missing item, with a hint if a similar name is present.

    Args:
        kind: What sort of item it is, such as "column" or "attribute".
        name: Its name.
        present: The names that there are.
        source: What the message calls the file.
    """
    found = closest(name, present)
    advice = _advice(found, name, f"Is it misspelt as '{found}'?") if found else ""
    return InputError(f"{source}: {kind} '{name}' is missing. {advice}".strip())


@contextmanager
def within_memory(source: str | Path) -> Iterator[None]:
    """Report running out of memory as bad input that names `source`."""
    try:
        yield
    except MemoryError:
        raise InputError(f"{source}: too large for the memory that is available.") from None


def numbers(columns: Mapping[str, Any], name: str, source: str) -> np.ndarray:
    """The column `name` of `columns`, as floats. Errors call the table `source`."""
    if name not in columns:
        raise missing("column", name, columns, source)
    values = columns[name]
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{source}: column '{name}' does not hold numbers: {error}.") from None


def row_weights(columns: Mapping[str, Any], source: str) -> np.ndarray | None:
    """The column `weight` or `weights`, as (rows,), or None if `columns` has neither."""
    names = [name for name in ("weight", "weights") if name in columns]
    if not names:
        refuse_lookalikes([n for n in map(str, columns) if "w" in n.lower()], ["weight"], source)
        return None
    first, *others = (numbers(columns, name, source) for name in names)
    if others and not np.array_equal(first, others[0]):
        raise InputError(f"{source}: columns 'weight' and 'weights' differ. Keep one.")
    return first


def draw_weights(columns: Mapping[str, Any], source: str) -> np.ndarray | None:
    """Like `row_weights`, but it also accepts log weights, which it scales to a maximum of 1.

    Use it for a sampler's draws, whose weights matter only relative to each other.
    """
    logs = [name for name in columns if re.fullmatch(r"(ln|log)_?(weights?|wt?)", str(name))]
    if not logs or "weight" in columns or "weights" in columns:
        return row_weights(columns, source)
    values = numbers(columns, logs[0], source)
    return np.exp(values - values.max(initial=-np.inf))


def as_text(value: object) -> str:
    """`value` as a string. HDF5 often stores strings as bytes, which are decoded."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def attribute(attributes: Mapping[str, Any], name: str, source: str) -> float:
    """The one number in `attributes[name]`. Errors call the file `source`."""
    if name not in attributes:
        raise missing("attribute", name, list(attributes), source)
    try:
        return float(np.asarray(attributes[name]).item())
    except (TypeError, ValueError):
        raise InputError(f"{source}: attribute '{name}' is not one number.") from None
