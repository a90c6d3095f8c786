"""Reads what people type into checked records, and says where a mistake is."""

import difflib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError, model_validator

SPELLINGS = {"utilization": "utilisation"}
PRIVATE_KEYS = {"url", "metrics_url", "api_key_env"}  # a wrong value here may well be a secret, so it is not repeated
MOST_FAULTS = 10


def _percent(value: Any) -> Any:
    return float(value.strip()[:-1]) / 100 if isinstance(value, str) and value.strip().endswith("%") else value


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Fraction = Annotated[float, BeforeValidator(_percent), Field(ge=0, le=1)]


class Record(BaseModel):
    """Takes its keys in any letter case, and refuses one that it does not know."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = unique_keys(given.items())
        for key, value in given.items():
            if key not in cls.model_fields:
                close = difflib.get_close_matches(key, cls.model_fields, n=1)
                remedy = f"did you mean {close[0]!r}?" if close else f"the keys here are {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key {key!r}; {remedy}")
            if isinstance(value, bool):  # pydantic would take it for 0 or 1
                raise ValueError(f"{key} cannot be {str(value).lower()}; give a number or text")
        return given


def plain_key(key: Any) -> str:
    plain = "_".join(str(key).lower().replace("-", " ").split())
    return SPELLINGS.get(plain, plain)


def unique_keys(pairs: Iterable[tuple[Any, Any]], spell: Callable[[Any], str] = plain_key) -> dict[str, Any]:
    unique = {}
    for key, value in pairs:
        if spell(key) in unique:
            raise ValueError(f"{key!r} is given twice; keep one")
        unique[spell(key)] = value
    return unique


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise OSError(f"Cannot read {path}: {error.strerror}; check the path.") from error
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise ValueError(f"{path}, line {line}, is not UTF-8; save the file as that.") from error
    if not text.strip():
        raise ValueError(f"{path} is empty; docs/pilot.md says what it should hold.")
    return text


def checked[R: Record](record: type[R], given: Any, *, source: str) -> R:
    try:
        return record.model_validate(given)
    except ValidationError as error:
        faults = [_describe(fault) for fault in error.errors()[:MOST_FAULTS]]
        raise ValueError(f"{source}: " + "\n  ".join(faults)) from None


def _describe(fault: Any) -> str:
    """As in `endpoints #2 price.optimistic: ...`; lists count from 1."""
    place = "".join(f" #{part + 1} " if isinstance(part, int) else f".{part}" for part in fault["loc"])
    place = place.replace(" .", " ").strip(". ")
    value = fault["input"]
    message = {
        "missing": "is missing; add it",
        "model_type": "should hold keys with their values",
        "less_than_equal": "should be from 0 to 1, or a percentage such as 90%",
        "string_type": "has no value; give one" if value is None else "should be text; put it in quotes",
    }.get(fault["type"], fault["msg"].removeprefix("Value error, ").removeprefix("Input "))
    if isinstance(value, str | int | float) and not PRIVATE_KEYS.intersection(fault["loc"]):
        message += f" (it is {value!r:.60})"
    return f"{place}: {message}" if place else message
