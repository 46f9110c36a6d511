"""Reading a request's JSON, within limits, into a type."""

from __future__ import annotations

from typing import Any

import anyio
import msgspec
from starlette.requests import ClientDisconnect, Request

from orchestrator.core.problems import Problem
from orchestrator.intake.capacity import Share
from orchestrator.settings import Settings

Json = dict[str, Any]
_VALUE_BYTES = 32  # of text that costs as much memory, over a response's life, as one value
_UNMARKED = bytes(set(range(256)) - set(b'"{[,'))


async def read_json(request: Request, settings: Settings, share: Share) -> Json:
    limit = settings.max_body_bytes
    declared = request.headers.get("content-length", "")
    size = int(declared) if declared.isdecimal() else 0
    parts = []
    if size <= limit:
        share.expect(size)  # only what arrives is counted, so a claim alone keeps nobody out
        size = 0
        try:
            with anyio.move_on_after(settings.max_upload_seconds) as upload:
                async for part in request.stream():
                    size += len(part)
                    if size > limit:
                        break
                    share.grow(len(part))
                    parts.append(part)
        except ClientDisconnect:
            raise Problem("The caller left.", status=499, code="caller_left") from None
        if upload.cancelled_caught:
            why = f"The body took over max_upload_seconds ({settings.max_upload_seconds:g})."
            raise Problem(why, status=408, code="request_timeout")
    if size > limit:
        why = f"The request body is over max_body_bytes ({limit})."
        raise Problem(why, status=413, code="request_too_large")
    data = b"".join(parts)
    parts.clear()
    return parse_json(data, settings, share)


def parse_json(data: bytes, settings: Settings, share: Share) -> Json:
    """Values are counted first: parsed, a body of tiny ones is dozens of times its size."""
    max_nesting = settings.max_nesting
    max_values = settings.max_json_values
    containers = data.count(b"{") + data.count(b"[")
    values = containers + data.count(b",")  # at most: some are in strings
    if values > max_values:
        values = _count_values(data, max_values)
    if values > max_values:
        why = f"The request has more JSON values than max_json_values ({max_values})."
        raise Problem(why, status=413, code="request_too_large")
    share.grow(values * _VALUE_BYTES)
    try:
        value = msgspec.json.decode(data)
        too_deep = containers > max_nesting and _deeper(value, max_nesting)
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


def _count_values(data: bytes, limit: int) -> int:
    """Brackets and commas outside strings. Past the limit, any number that is past it too."""
    unescaped = data.replace(b"\\\\", b"..").replace(b'\\"', b"..")
    marks = unescaped.translate(None, _UNMARKED)
    quotes = marks.count(b'"')
    if quotes > 4 * limit:  # a value and its key have four at most
        return quotes
    return sum(map(len, marks.split(b'"')[::2]))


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


def without_nulls(value: Json) -> Json:
    """Clients send null for what they leave to the default."""
    return {key: each for key, each in value.items() if each is not None}


def unsupported(param: str, why: str = "") -> Problem:
    message = f"{param!r} is not supported. {why}".strip()
    return Problem(message, code="unsupported_parameter", param=param)
