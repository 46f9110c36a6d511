"""Holding a value to a type, with an error that names the field."""

from __future__ import annotations

import re
from typing import Any, TypeVar

import msgspec

from orchestrator.core.problems import Problem

T = TypeVar("T")
_PLACE = re.compile(r" - at `(?:key` in `)?\$([^`]*)`$")
_MISSING = re.compile(r"missing required field `(\w+)`")


def convert(
    value: Any, kind: type[T], at: str = "", *, strict: bool = True, from_attributes: bool = False
) -> T:
    """Check a value against a type. The error names the field, under `at`."""
    try:
        return msgspec.convert(value, kind, strict=strict, from_attributes=from_attributes)
    except msgspec.ValidationError as error:
        place = _PLACE.search(str(error))
        absent = _MISSING.search(str(error))
        param = (at + (place[1] if place else "") + (f".{absent[1]}" if absent else "")).strip(".")
        if absent:
            raise missing(param) from None
        why = f"Invalid {param or 'request'!r}: {_PLACE.sub('', str(error))[:300]}."
        raise Problem(why, param=param or None) from None


def missing(param: str) -> Problem:
    why = f"Missing required parameter: {param!r}."
    return Problem(why, code="missing_required_parameter", param=param)


def check_storable(value: msgspec.Struct) -> None:
    """Refuse what the log could not write, or could not read back.

    It is for what a program has built, as a constructor checks no types. What was converted from
    JSON needs no such check.
    """
    for name in value.__struct_fields__:
        try:
            msgspec.json.encode(getattr(value, name))
        except (UnicodeError, TypeError, RecursionError) as error:
            why = f"Invalid {name!r}: it must be Unicode text or other JSON data: {error}."
            raise Problem(why, param=name) from None
    convert(msgspec.json.decode(msgspec.json.encode(value)), type(value))
