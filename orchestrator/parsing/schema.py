"""Giving raw tagged values their types. The schema decides, not the look of the value."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from orchestrator.parsing.notation import is_json, printed_by_python, quote
from orchestrator.schema_refs import BrokenReference, References

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPE_BY_FIRST = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean"}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}


class Schema:
    """All that a value may be: its schemas, with `$ref`, `anyOf`, `oneOf` and `allOf` followed.

    Schemas come from clients, so whatever is malformed in one is ignored.
    """

    def __init__(self, references: References, *schemas: object) -> None:
        self._references = references
        self._options: list[Mapping[str, Any]] = []
        pending = list(schemas)
        seen = set()
        while pending:
            schema = pending.pop()
            if not isinstance(schema, Mapping) or id(schema) in seen:
                continue
            seen.add(id(schema))
            self._options.append(schema)
            reference = schema.get("$ref")
            if isinstance(reference, str):
                with suppress(BrokenReference):
                    pending.append(references.resolve(reference))
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += _listed(schema.get(keyword))
        self.types = {name for option in self._options for name in _types(option)}

    def member(self, key: str) -> "Schema":
        found = (
            _member(option.get("properties"), key) or option.get("additionalProperties")
            for option in self._options
        )
        return Schema(self._references, *found)

    @cached_property
    def keys(self) -> set[str]:
        """Those that are declared."""
        declared = (option.get("properties") for option in self._options)
        return {key for keys in declared if isinstance(keys, Mapping) for key in keys}

    @property
    def required(self) -> set[str]:
        listed = (key for option in self._options for key in _listed(option.get("required")))
        return {key for key in listed if isinstance(key, str)}

    @property
    def takes_any_key(self) -> bool:
        others = ("additionalProperties", "patternProperties")
        return not self.keys or any(option.get(key) for option in self._options for key in others)

    def item(self, index: int) -> "Schema":
        found = []
        for option in self._options:
            leading = _listed(option.get("prefixItems"))
            found.append(leading[index] if index < len(leading) else option.get("items"))
        return Schema(self._references, *found)

    def to_json(self, raw: str) -> str:
        """A value that fits no other declared type stays a string, for validation to judge."""
        value = None if self.types == {"string"} else as_json(raw)
        if not value and "string" not in self.types and self.types & {"array", "object"}:
            value = printed_by_python(raw.strip())
        if value:
            kind = _type_of(value)
            if "string" not in self.types:
                return value if self.types or kind != "string" else quote(raw)
            listed = any(raw in _listed(option.get("enum")) for option in self._options)
            whole = kind == "number" and value.lstrip("-").isdigit()
            fits = kind in self.types or (whole and "integer" in self.types)
            if fits and kind != "string" and not listed:
                return value
        return quote(raw)


def parameters(root: Any) -> Schema:
    return Schema(References(root), root)


def as_json(raw: str) -> str | None:
    """`raw` if it is JSON. Templates write `True`, `False` and `None` as Python does."""
    value = raw.strip()
    return _PYTHON_WORDS.get(value) or (value if is_json(value) else None)


def _type_of(value: str) -> str:
    return "null" if value == "null" else _TYPE_BY_FIRST.get(value[0], "number")


def _types(schema: Mapping[str, Any]) -> list[str]:
    declared = schema.get("type")
    names = [name for name in _listed(declared) or [declared] if isinstance(name, str)]
    if not names:
        values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        names = [_type_of(json.dumps(value, default=str)) for value in values]
        names += [name for keyword, name in _IMPLIED_TYPES.items() if keyword in schema]
    return [*names, "null"] if names and schema.get("nullable") is True else names


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _member(value: object, key: str) -> object:
    return value.get(key) if isinstance(value, Mapping) else None
