"""Arguments as they would be if `null` meant "not given", for checking against their schema."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from orchestrator.core.tools import Schema


def without_optional_nulls(schema: Schema, arguments: dict[str, Any]) -> Iterator[Any]:
    """Readings to try. The caller checks each, so a required argument is never excused."""
    declared, required = _property_names(schema)
    tried = arguments
    # One name may be required in one part of a schema, and optional in another.
    for names in (declared - required, declared):
        with suppress(RecursionError):
            reading = _without(arguments, names)
            if reading != tried:
                tried = reading
                yield reading


def _property_names(schema: Schema) -> tuple[set[str], set[str]]:
    """Those that any part of it declares, and those that any part requires."""
    declared: set[str] = set()
    required: set[str] = set()
    pending: list[Any] = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            pending += part.values()
            if isinstance(part.get("properties"), dict):
                declared.update(name for name, rule in part["properties"].items() if rule)
            if isinstance(part.get("required"), list):
                required.update(name for name in part["required"] if isinstance(name, str))
    return declared, required


def _without(value: Any, names: set[str]) -> Any:
    if isinstance(value, list):
        return [_without(each, names) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without(each, names)
        for key, each in value.items()
        if each is not None or key not in names
    }
