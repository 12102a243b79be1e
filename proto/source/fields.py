"""Typed reads from config.json, whose values may have been edited by hand or overridden by a flag."""

import copy
import json
import math
from collections.abc import Mapping
from typing import Any

from lockstep.proto.runtime.errors import StartupError


class Fields:
    """One JSON object. A null counts as absent, and an absent key without a default is an error."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "", source: str | None = None) -> None:
        """`source` names the file, if it is not the model's config."""
        self.values = values
        self.asked: set[str] = set()
        self._prefix, self._source = prefix, source

    def has(self, key: str) -> bool:
        self.asked.add(key)
        return self.values.get(key) is not None

    def integer(self, key: str, default: int | None = None, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
        value = self._get(key, default)
        if not _is_number(value) or value != int(value) or not minimum <= value <= maximum:
            raise self.invalid(key, f"a whole number from {minimum} to {maximum}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not _is_number(value) or value <= 0:
            raise self.invalid(key, "a positive number")
        return float(value)

    def numbers(self, key: str) -> tuple[float, ...]:
        value = self._get(key, None)
        if not isinstance(value, list) or not all(_is_number(item) and item > 0 for item in value):
            raise self.invalid(key, "a list of positive numbers")
        return tuple(map(float, value))

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def items(self, key: str, kind: type) -> list[Any]:
        value = self._get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, kind) for item in value):
            raise self.invalid(key, f"a list of {kind.__name__} values")
        return value

    def child(self, key: str) -> "Fields":
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return Fields(value, f"{self._prefix}{key}.", self._source)

    def invalid(self, key: str, expected: str) -> StartupError:
        found = json.dumps(self.values[key])[:80] if self.has(key) else "missing"
        where = self._source or "the model's config"
        remedy = "mend the file" if self._source else "mend config.json or set it with --config-override"
        return StartupError(f"{self._prefix}{key} in {where} is {found}, but must be {expected}; {remedy}")

    def unsupported(self, key: str) -> StartupError:
        found, where = json.dumps(self.values[key])[:80], self._source or "the model's config"
        return StartupError(
            f"{self._prefix}{key} in {where} is {found}, which is not supported yet; choose a model without it"
        )

    def _get(self, key: str, default: Any) -> Any:
        return self.values[key] if self.has(key) else default


def with_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with each key replaced. A dotted key reaches into objects, and makes those that are missing."""
    result = copy.deepcopy(dict(values))
    for dotted, value in overrides.items():
        *parents, last = dotted.split(".")
        target = result
        for parent in parents:
            if target.get(parent) is None:
                target[parent] = {}
            target = target[parent]
            if not isinstance(target, dict):
                raise StartupError(f"--config-override cannot set {dotted}: {parent} is not an object; set it whole")
        target[last] = copy.deepcopy(value)
    return result


def _is_number(value: Any) -> bool:
    return (type(value) is int and abs(value) < 2**63) or (type(value) is float and math.isfinite(value))
