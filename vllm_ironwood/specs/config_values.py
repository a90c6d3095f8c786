"""Reads one value of config.json, or raises a ValueError that names its key."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Section:
    """One JSON object of the config. A null counts as a missing key, and a key with no default is required."""

    values: dict[str, Any]
    name: str = "config.json"

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        return self.get(key, default, f"an integer of at least {least}", lambda n: type(n) is int and n >= least)

    def number(self, key: str, default: float | None = None) -> float:
        return self.get(key, default, "a positive number", lambda x: type(x) in (int, float) and 0 < x < math.inf)

    def flag(self, key: str, default: bool) -> bool:
        return self.get(key, default, "true or false", lambda value: type(value) is bool)

    def string(self, key: str, default: str | None = None) -> str:
        return self.get(key, default, "a string", lambda value: type(value) is str)

    def strings(self, key: str) -> list[str]:
        return self.get(key, [], "a list of strings", lambda value: is_list_of(str, value))

    def section(self, key: str) -> "Section":
        """It is empty if the key is missing."""
        return Section(self.get(key, {}, "a JSON object", lambda value: isinstance(value, dict)), key)

    def get(self, key: str, default: Any, expected: str, is_valid: Callable[[Any], bool]) -> Any:
        value = self.values.get(key)
        if value is None and default is None:
            raise ValueError(f"{self.name} lacks {key!r}; copy it from the config of the model that was published.")
        if value is None:
            return default
        if not is_valid(value):
            raise ValueError(f"{key!r} in {self.name} is {value!r}; make it {expected}.")
        return value

    def refuse_other_values(self, built_for: dict[str, tuple[Any, ...]]) -> None:
        for key, allowed in built_for.items():
            value = self.values.get(key)
            if value is not None and value not in allowed:
                raise ValueError(
                    f"Cannot serve a model whose {key} is {value!r} in {self.name}; use one with {allowed[0]!r}."
                )


def is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(item) is kind for item in value)
