"""Checks the JSON in a flag against a TypedDict, with pydantic, and words each fault for the user."""

from functools import cache
from string import Template
from typing import Any, NotRequired, get_args, get_origin, get_type_hints, is_typeddict

from pydantic import TypeAdapter, ValidationError

_adapter = cache(TypeAdapter)


def find_faults(schema: type, given: Any, flag: str) -> list[str]:
    """A field is a TypedDict, a Literal, or Annotated with its message last, which may name $key and $value."""
    try:
        _adapter(schema).validate_python(given, strict=True, extra="forbid")
    except ValidationError as error:
        return [_explain(schema, given, fault["loc"], where=flag, flag=flag) for fault in error.errors()]
    return []


def _explain(schema: type, given: Any, path: tuple, *, where: str, flag: str) -> str:
    hints = get_type_hints(schema, include_extras=True).items()
    fields = {key: get_args(hint)[0] if get_origin(hint) is NotRequired else hint for key, hint in hints}
    if not path:
        return f"{where} must be a JSON object, with any of the keys {', '.join(fields)}."
    key = path[0]
    if key not in fields:
        return f"Unknown key {key!r} in {where}; the keys are {', '.join(fields)}."
    if is_typeddict(fields[key]):
        return _explain(fields[key], given[key], path[1:], where=f"{key!r} in {flag}", flag=flag)
    if metadata := getattr(fields[key], "__metadata__", None):
        return Template(metadata[-1]).substitute(key=key, value=repr(given.get(key)))
    choices = ", ".join(map(str, get_args(fields[key])))
    return f"Unknown value {given[key]!r} for {key!r} in {flag}; choose from {choices}."
