"""A tool's schema as a very small model reads it best: `type` first, and no titles."""

from typing import Any

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def tidy(schema: Any) -> Any:
    """A property named "title", and data such as a default, are left as they are."""
    if isinstance(schema, list):
        return [tidy(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    tidied = {"type": schema["type"]} if "type" in schema else {}
    for key, value in schema.items():
        if key in _NAME_SCHEMAS and isinstance(value, dict):
            tidied[key] = {name: tidy(each) for name, each in value.items()}
        elif key != "title":
            tidied[key] = tidy(value) if key in _HOLD_SCHEMAS else value
    return tidied
