"""Reading a request's JSON, within limits, into a type."""

from __future__ import annotations

import re
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from orchestrator.core.problems import Problem
from orchestrator.settings import Settings

Json = dict[str, Any]
T = TypeVar("T")
_PLACE = re.compile(r" - at `(?:key` in `)?\$([^`]*)`$")
_MISSING = re.compile(r"missing required field `(\w+)`")


async def read_json(request: Request, settings: Settings) -> Json:
    limit = settings.max_body_bytes
    declared = request.headers.get("content-length", "")
    size, parts = int(declared) if declared.isdecimal() else 0, []
    if size <= limit:
        size = 0
        try:
            async for part in request.stream():
                parts.append(part)
                if (size := size + len(part)) > limit:
                    break
        except ClientDisconnect:
            raise Problem("The caller left.", status=499, code="caller_left") from None
    if size > limit:
        why = f"The request body is over max_body_bytes ({limit})."
        raise Problem(why, status=413, code="request_too_large")
    return parse_json(b"".join(parts), settings.max_nesting)


def parse_json(data: bytes, max_nesting: int) -> Json:
    try:
        value = msgspec.json.decode(data)
        too_deep = data.count(b"{") + data.count(b"[") > max_nesting and _deeper(value, max_nesting)
    except RecursionError:
        too_deep = True
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Problem(f"The request is not valid JSON: {error}", code="invalid_json") from None
    if too_deep:
        why = f"The request is nested deeper than max_nesting ({max_nesting})."
        raise Problem(why, code="limit_exceeded")
    if not isinstance(value, dict):
        raise Problem("The request must be a JSON object.", code="invalid_json")
    return value


def _deeper(value: Any, limit: int) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(limit):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True


def convert(value: Any, kind: type[T], at: str = "", *, strict: bool = True) -> T:
    """Check a value against a type. The error names the field, under `at`."""
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        place, absent = _PLACE.search(str(error)), _MISSING.search(str(error))
        param = (at + (place[1] if place else "") + (f".{absent[1]}" if absent else "")).strip(".")
        if absent:
            raise missing(param) from None
        why = f"Invalid {param or 'request'!r}: {_PLACE.sub('', str(error))[:300]}."
        raise Problem(why, param=param or None) from None


def without_nulls(value: Json) -> Json:
    """Clients send null for what they leave to the default."""
    return {key: each for key, each in value.items() if each is not None}


def missing(param: str) -> Problem:
    why = f"Missing required parameter: {param!r}."
    return Problem(why, code="missing_required_parameter", param=param)


def unsupported(param: str, why: str = "") -> Problem:
    message = f"{param!r} is not supported. {why}".strip()
    return Problem(message, code="unsupported_parameter", param=param)
