"""Reading a request's JSON, within limits, into a type."""

from __future__ import annotations

import re
import zlib
from codecs import BOM_UTF8
from contextlib import suppress
from typing import Any

import anyio
import msgspec
from starlette.requests import ClientDisconnect, Request

from orchestrator.api.compression import content_encoding, decompressed
from orchestrator.core.problems import Problem
from orchestrator.memory.budget import Share
from orchestrator.memory.large_work import aside_if_large, give_way
from orchestrator.memory.weights import VALUE_BYTES, WIDEST, weigh
from orchestrator.settings import Settings

Json = dict[str, Any]
ARRIVED = "orchestrator.arrived"  # in a request's state, under `serve`: its body is all here
_CHECKSUM = "orchestrator.checksum"  # in a request's scope, once reading its body has begun
_CHECKSUM_SECONDS = 0.1
_COPIES = 3  # of a body's text, at the least: parsed, as a row of the log, and as a prompt
_PIECE_BYTES = 1024 * 1024
_WEIGHED_BYTES = 256 * 1024  # for a smaller body, assuming the widest characters costs little
_HALF_PAIR = re.compile(
    rb"\\ud(?:[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f][0-9a-f]{2})", re.IGNORECASE
)
_UNMARKED = bytes(set(range(256)) - set(b'"{[,'))


async def read_json(request: Request, settings: Settings, share: Share) -> Json:
    return await parse_json(await read_body(request, settings, share), settings, share)


async def read_body(request: Request, settings: Settings, share: Share) -> bytearray:
    """It is counted only while it arrives, so count it again before the next wait."""
    limit = settings.max_body_bytes
    headers = request.headers
    declared = headers.get("content-length", "")
    size = int(declared) if declared.isdecimal() else 0
    header = headers.get("content-encoding")
    encoding = content_encoding(header) if header else None
    if size > limit:
        raise _too_large(limit)
    # Only what arrives is counted, so a claim alone keeps nobody out.
    share.expect(size * _COPIES)
    if ARRIVED in request.scope.get("state", ()):
        data = await _receive(request, limit, share)
    else:
        with anyio.move_on_after(settings.max_upload_seconds) as upload:
            data = await _receive(request, limit, share)
        if upload.cancelled_caught:
            why = f"The body took over max_upload_seconds ({settings.max_upload_seconds:g})."
            raise Problem(why, status=408, code="request_timeout")
    size = len(data)
    if encoding:
        data = await _expanded(data, encoding, limit, share)
        size += len(data)
    share.resize(share.size - size * _COPIES)
    return data


async def _receive(request: Request, limit: int, share: Share) -> bytearray:
    request.scope[_CHECKSUM] = None
    data = bytearray()
    checksum = 0
    while True:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise Problem("The caller left.", status=499, code="caller_left")
        part = message.get("body", b"")
        if len(data) + len(part) > limit:
            raise _too_large(limit)
        share.grow(len(part) * _COPIES)
        data += part
        checksum = zlib.crc32(part, checksum)
        if not message.get("more_body"):
            request.scope[_CHECKSUM] = checksum
            return data


async def checksum_of(request: Request) -> int | None:
    """Of the whole body. One that was not read is passed through if it is small and prompt."""
    if _CHECKSUM not in request.scope:
        request.scope[_CHECKSUM] = None
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) <= _PIECE_BYTES:
            checksum = 0
            with anyio.move_on_after(_CHECKSUM_SECONDS), suppress(ClientDisconnect):
                async for part in request.stream():
                    checksum = zlib.crc32(part, checksum)
                request.scope[_CHECKSUM] = checksum
    found: int | None = request.scope[_CHECKSUM]
    return found


async def _expanded(data: bytearray, encoding: str, limit: int, share: Share) -> bytearray:
    plain = bytearray()
    for piece in decompressed(data, encoding):
        if len(plain) + len(piece) > limit:
            raise _too_large(limit)
        share.grow(len(piece) * _COPIES)
        plain += piece
        await anyio.lowlevel.checkpoint()
    return plain


def _too_large(limit: int) -> Problem:
    why = f"The request body is over max_body_bytes ({limit})."
    return Problem(why, status=413, code="request_too_large")


async def parse_json(data: bytes | bytearray, settings: Settings, share: Share) -> Json:
    """What the result takes is counted first: a body can be dozens of times its size as objects."""
    before = share.size
    size = len(data)
    share.grow(size * _COPIES)
    containers, values, wide = await aside_if_large(_survey, data, settings)
    share.grow(values * VALUE_BYTES + wide * size * WIDEST)
    value = await aside_if_large(_decode, data, containers, settings.max_nesting)
    if wide and size > _WEIGHED_BYTES:
        held = (await aside_if_large(weigh, value)).held
        share.resize(min(share.size, before + held + size * (_COPIES - 1)))
    share.body = share.size - before
    return value


def _survey(data: bytes | bytearray, settings: Settings) -> tuple[int, int, bool]:
    """At most how many containers and values it has, and whether it may have wide characters."""
    max_values = settings.max_json_values
    containers = data.count(b"{") + data.count(b"[")
    give_way()
    values = containers + data.count(b",")  # at most: some are in strings
    if values > max_values or (values * VALUE_BYTES > len(data) > _PIECE_BYTES):
        values = _count_values(data, max_values)
    if values > max_values:
        why = f"The request has more JSON values than max_json_values ({max_values})."
        raise Problem(why, status=413, code="request_too_large")
    give_way()
    return containers, values, not data.isascii() or (b"\\" in data and b"\\u" in data)


def _decode(data: bytes | bytearray, containers: int, max_nesting: int) -> Json:
    try:
        value = _loads(data)
        give_way()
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


def _loads(data: bytes | bytearray) -> Any:
    """A client that cuts text within an emoji sends half of it, in every later request too."""
    if data.startswith(BOM_UTF8):
        data = data[len(BOM_UTF8) :]
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        if b"\xff" in data:  # it is no UTF-8, so that byte is free to stand for a backslash
            raise
        whole, halves = _HALF_PAIR.subn(rb"\\ufffd", data.replace(b"\\\\", b"\xff"))
        give_way()
        value = msgspec.json.decode(whole.replace(b"\xff", b"\\\\")) if halves else None
        history = value.get("messages", value.get("input")) if type(value) is dict else None
        if type(history) is list and len(history) > 1:
            return value
        raise


def _count_values(data: bytes | bytearray, limit: int, piece_bytes: int = _PIECE_BYTES) -> int:
    """Brackets and commas outside strings. Past the limit, any number that is past it too."""
    values = 0
    quotes = 0
    escaped = False  # the last piece ended in the middle of an escape
    for start in range(0, len(data), piece_bytes):
        piece = data[start + escaped : start + piece_bytes].replace(b"\\\\", b"..")
        escaped = piece.endswith(b"\\")
        runs = bytes(piece).replace(b'\\"', b"..").translate(None, _UNMARKED).split(b'"')
        values += sum(map(len, runs[quotes % 2 :: 2]))
        quotes += len(runs) - 1
        if values > limit or quotes > 4 * limit:  # a value and its key have four at most
            return max(values, quotes)
    return values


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
