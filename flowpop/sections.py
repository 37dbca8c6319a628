"""Reading TOML files, and the base class that validates each of their tables."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from flowpop.errors import InputError, suggestion

# Limits far above any real configuration, so that a wrong file is refused quickly.
_MAX_BYTES = 10_000_000
_MAX_DEPTH = 50
# The parser's time and memory grow as the square of the number of parts in a key like a.b.c.
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(f"(?:{_KEY_PART}){{{_MAX_DEPTH}}}")


def _from_folder(path: Path, info: ValidationInfo) -> Path:
    return ((info.context or Path()) / path.expanduser()).resolve()


RelativePath = Annotated[Path, AfterValidator(_from_folder)]
"""A path that is read relative to the configuration file."""


class Section(BaseModel):
    """The base class for one table of a configuration. Its fields are the table's keys.

    It is immutable. An unknown key is an error, whose message suggests the closest known one.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {suggestion(key, cls.model_fields)}")
        return values

    @classmethod
    def parse(cls, values: Any, source: str, folder: Path | None = None) -> Self:
        """Validate a table and build the section.

        Args:
            values: The table.
            source: The name of its file, for error messages.
            folder: The folder to which its paths are relative. By default, the working directory.

        Raises:
            InputError: For the first key or value that is wrong.
        """
        try:
            return cls.model_validate(values, context=folder)
        except ValidationError as error:
            raise InputError(f"{source}: {_describe(error.errors()[0])}") from None


def read_toml(path: Path) -> dict[str, Any]:
    """Read the TOML file at `path` as a dictionary.

    Raises:
        InputError: If it is unreadable, is not valid TOML, or is too large or deeply nested.
    """
    too_deep = InputError(f"{path} nests its tables or lists more than {_MAX_DEPTH} deep.")
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is over {_MAX_BYTES:,} bytes: too large for a configuration.")
        text = path.read_text(encoding="utf-8-sig")
        if _LONG_KEY.search(text):
            raise too_deep
        tables = tomllib.loads(text)
        if _depth(tables) > _MAX_DEPTH:
            raise too_deep
        return tables
    except InputError:
        raise
    except RecursionError:
        raise too_deep from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from None


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _describe(fault: Mapping[str, Any]) -> str:
    place = ".".join(map(str, fault["loc"]))
    if fault["type"] == "missing":
        return f"{place} is missing."
    if fault["type"] == "value_error":
        message = str(fault["ctx"]["error"])
    elif fault["type"] == "literal_error":
        choices = fault["ctx"]["expected"].split("'")[1::2]
        message = f"unknown value {fault['input']!r}. {suggestion(str(fault['input']), choices)}"
    else:
        message = f"{fault['msg']}, not {fault['input']!r}."
    return f"{place}: {message}" if place else message
