"""A tool's schema for a template that prints it in a notation of its own, and knows only part.

References are replaced by what they point to. What the template would still leave out is added to
the parameter's description, as JSON. Neither changes which arguments are valid.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec import json

from orchestrator.prompting.dialect import Dialect
from orchestrator.schema_refs import BrokenReference, References

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_NAME_SCHEMAS = ("properties", "patternProperties")
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"description", "title", "default", "examples", "deprecated", "$schema", "$id"}
_SIMPLE_TYPES = ("string", "integer", "number", "boolean")
# References can multiply a schema without end. Past these limits they are left as they are.
_MOST_GROWTH = 8  # times its size
_LEAST_ROOM = 8192  # bytes
_DEEPEST = 32


def needs_fitting(tools: list[dict[str, Any]], dialect: Dialect) -> bool:
    if dialect.hidden_keywords or dialect.bare_schemas:
        return True
    return dialect.inline_refs and b'"$ref"' in json.encode(tools)


def fit_tool(function: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    schema = _inlined(function["parameters"])
    if not (dialect.hidden_keywords or dialect.bare_schemas):
        return {**function, "parameters": schema}
    properties = schema.get("properties")
    properties = properties if isinstance(properties, dict) else {}
    # What is not under a parameter has only the tool's description to go in.
    rest = {key: schema[key] for key in (*_DEFINITIONS, "$ref", *_HOLD_SCHEMAS) if schema.get(key)}
    if unlisted := {name: properties[name] for name in dialect.hidden_names if name in properties}:
        rest["properties"] = unlisted
    if dialect.bare_schemas:
        bare = {name: _bare(each) for name, each in properties.items()}
        required = schema.get("required")
        required = required if isinstance(required, list) else []
        schema = {"type": "object", "properties": bare, "required": required}
    else:
        told = {name: _told(each, dialect) for name, each in properties.items()}
        schema = {**schema, "properties": told}
    description = _with_schema(function["description"], rest)
    return {**function, "description": description, "parameters": schema}


def _inlined(schema: dict[str, Any]) -> dict[str, Any]:
    data = json.encode(schema)
    if b'"$ref"' not in data:
        return schema
    inliner = _Inliner(schema, max(_LEAST_ROOM, len(data) * _MOST_GROWTH))
    inlined: dict[str, Any] = inliner.expand(schema, (id(schema),))
    if inliner.left_some:
        return inlined
    return {key: value for key, value in inlined.items() if key not in _DEFINITIONS}


class _Inliner:
    def __init__(self, root: dict[str, Any], room: int) -> None:
        self._references = References(root)
        self._room = room
        self.left_some = False

    def expand(self, schema: Any, within: tuple[int, ...]) -> Any:
        """`within` holds the identities of the schemas that lead here."""
        if not isinstance(schema, dict):
            return schema
        if len(within) > _DEEPEST:
            self.left_some = True
            return schema
        within = (*within, id(schema))
        own = _mapped(schema, lambda part: self.expand(part, within))
        reference = own.get("$ref")
        if not isinstance(reference, str):
            return own
        target = self._target(reference, within)
        if target is None:
            self.left_some = True
            return own
        del own["$ref"]
        target = self.expand(target, within)
        target = {key: each for key, each in target.items() if key not in ("$id", "$anchor")}
        if any(target[key] != own[key] for key in (own.keys() & target.keys()) - _ANNOTATIONS):
            return {"allOf": [target, own]}
        return target | own

    def _target(self, reference: str, within: tuple[int, ...]) -> dict[str, Any] | None:
        try:
            target = self._references.resolve(reference)
        except BrokenReference:
            return None
        if not isinstance(target, dict) or id(target) in within or self._room < 0:
            return None
        self._room -= len(json.encode(target))
        return target


def _mapped(schema: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy with each schema in it changed. Data, such as a default, is left as it is."""
    copy = dict(schema)
    for key, value in schema.items():
        if key in _NAME_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: change(each) for name, each in value.items()}
        elif key in _HOLD_SCHEMAS:
            copy[key] = list(map(change, value)) if isinstance(value, list) else change(value)
    return copy


def _told(schema: Any, dialect: Dialect) -> Any:
    if not isinstance(schema, dict):
        return {} if schema is True else schema
    rest = {key: value for key, value in schema.items() if key != "description"}
    if "type" in rest and not _has_hidden(rest, dialect):
        return schema
    return {**schema, "description": _with_schema(schema.get("description"), rest)}


def _has_hidden(schema: dict[str, Any], dialect: Dialect) -> bool:
    pending = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, dict):
            for key, value in part.items():
                # Every template shows a list of strings as one.
                plain = key in _HOLD_SCHEMAS and (isinstance(value, bool) or _is_simple(value))
                if key in dialect.hidden_keywords and not plain:
                    return True
                names = value if key == "properties" and isinstance(value, dict) else ()
                if any(name in names for name in dialect.hidden_names):
                    return True
            _mapped(part, pending.append)
    return False


def _is_simple(schema: Any) -> bool:
    return isinstance(schema, dict) and len(schema) == 1 and schema.get("type") in _SIMPLE_TYPES


def _bare(schema: Any) -> dict[str, Any]:
    rest = dict(schema) if isinstance(schema, dict) else {}
    description = rest.pop("description", None)
    kind = rest.get("type")
    if kind in _SIMPLE_TYPES:
        del rest["type"]
    else:
        kinds = kind if isinstance(kind, list) else []
        kind = next((each for each in kinds if each in _SIMPLE_TYPES), "object")
    return {"type": kind, "description": _with_schema(description, rest)}


def _with_schema(description: Any, schema: dict[str, Any]) -> str:
    text = description if isinstance(description, str) else ""
    return f"{text} JSON Schema: {json.encode(schema).decode()}".lstrip() if schema else text
