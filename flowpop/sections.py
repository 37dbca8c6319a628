"""The base of every table in a configuration file."""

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

_MAX_BYTES = 10_000_000


def _from_folder(path: Path, info: ValidationInfo) -> Path:
    return ((info.context or Path()) / path.expanduser()).resolve()


RelativePath = Annotated[Path, AfterValidator(_from_folder)]
"""A path that is read relative to the configuration file."""


class Section(BaseModel):
    """Immutable settings that refuse unknown keys and suggest the right one."""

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
        """Validate `values`, reporting the first fault as an `InputError` about `source`."""
        try:
            return cls.model_validate(values, context=folder)
        except ValidationError as error:
            raise InputError(f"{source}: {_describe(error.errors()[0])}") from None

    @classmethod
    def from_toml(cls, path: str | Path) -> Self:
        return cls.parse(read_toml(Path(path)), str(path), Path(path).parent)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is over {_MAX_BYTES:,} bytes: too large for a configuration.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from None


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
