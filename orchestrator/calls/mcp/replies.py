"""Reads an MCP server's HTTP bodies, as JSON or as server-sent events, in bounded memory."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import pydantic_core

from orchestrator.core.problems import Problem
from orchestrator.memory.budget import Share, current_share

MAX_LIST_BYTES = 16 * 1024 * 1024
FULL_SIZE = "orchestrator/full-size"  # in the `_meta` of a result whose end was not kept

_IS_ERROR = re.compile(rb'"isError"\s*:\s*true')
_FIRST_ID = re.compile(rb'\s*\{[^{]*"id":\s*(\d+)')
_LAST_ID = re.compile(rb'"id":\s*(\d+)[^{}]*\}\s*$')
_REPLY_START = re.compile(rb'\s*\{\s*"jsonrpc"[^{]*"result"\s*:')
_MAX_FIELD = 1024
_UNCOUNTED_BYTES = 16 * 1024
_ORDINARY_BYTES = 256 * 1024  # so much of a reply may use the margin of the process's memory
_COPIES = 2  # as bytes, and parsed


class Payload:
    """One message. Past `limit`, or what there is memory for, its bytes are counted and dropped.

    It counts towards the process's memory until it is closed.
    """

    def __init__(self, limit: int) -> None:
        self._full_limit = limit
        self._share: Share | None = None
        self.close()

    def close(self) -> None:
        """Empty it. It may then take the next message."""
        self.size = 0
        self.limit = self._full_limit
        self._kept = bytearray()
        self._tail = b""
        self._is_error = False
        if self._share:
            self._share.resize(0)

    @property
    def is_cut(self) -> bool:
        return self.size > self.limit

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if self.size > _UNCOUNTED_BYTES and len(self._kept) < self.limit:
            self._make_room(min(self.size, self.limit))
        self._kept += chunk[: self.limit - len(self._kept)]
        if self.is_cut:
            window = (self._tail or bytes(self._kept[-32:])) + chunk
            self._is_error |= bool(_IS_ERROR.search(window))
            self._tail = window[-32:]

    def _make_room(self, size: int) -> None:
        if self._share is None:
            owner = current_share.get()
            if owner is None:
                return
            self._share = owner.beside()
        self._share.urgent = size <= _ORDINARY_BYTES
        try:
            self._share.grow(size * _COPIES - self._share.size)
        except Problem:
            self.limit = max(len(self._kept), _UNCOUNTED_BYTES)

    def text(self) -> str:
        return self._kept.decode(errors="replace")

    def json(self) -> Any:
        """Raises ValueError or RecursionError. Its strings are always valid Unicode."""
        try:
            return msgspec.json.decode(self._kept)
        except ValueError:
            # Servers do send broken UTF-8, and half of a surrogate pair where they cut a string.
            value = json.loads(self.text().removeprefix("\ufeff"), strict=False)
            lenient = json.dumps(value, ensure_ascii=False)
            mended = lenient.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            return json.loads(mended)

    def begins_as_reply(self) -> bool:
        return _REPLY_START.match(self._kept[:128]) is not None

    def reply_id(self) -> int | None:
        """Of a reply that cannot be decoded. Servers write it before the result, or after."""
        found = _FIRST_ID.match(self._kept[:64]) or _LAST_ID.search(self._tail)
        return int(found[1]) if found else None

    def start_of_result(self) -> dict[str, Any] | None:
        """The text that a cut reply begins with, as a tool's result. None if it is not one."""
        message = pydantic_core.from_json(self.text(), allow_partial="trailing-strings")
        result = message.get("result") if isinstance(message, dict) else None
        if not isinstance(result, dict) or not {"content", "structuredContent"} & set(result):
            return None
        content = result.get("content")
        texts = [_text_of(block) for block in content] if isinstance(content, list) else []
        # Beside an image, structured content is most often that image again.
        if not content and "structuredContent" in result:
            texts = [msgspec.json.encode(result["structuredContent"]).decode()]
        return {
            "resultType": "complete",
            "content": [{"type": "text", "text": text} for text in texts if text],
            "isError": self._is_error or result.get("isError") is True,
            "_meta": {FULL_SIZE: self.size},
        }


def _text_of(block: Any) -> str:
    match block:
        case {"text": str(text)} | {"resource": {"text": str(text)}}:
            return text
    return ""


class ResumableEvents:
    """Server-sent events, with what it takes to resume their stream."""

    def __init__(self, limit: int) -> None:
        self.last_id = ""
        self.retry_seconds = 1.0
        self._limit = limit
        self._data = Payload(limit)
        self._given = self._data
        self.close()

    def close(self) -> None:
        """The stream has ended. An unfinished event is dropped, and another stream may follow."""
        self._given.close()
        self._data.close()
        self._kind = "message"
        self._id: str | None = None
        self._data = Payload(self._limit)
        self._line = b""
        self._in_data = False  # the rest of this line goes straight to `_data`
        self._after_return = False

    def feed(self, chunk: bytes) -> Iterator[tuple[str, Payload]]:
        """Each payload is closed when the next is asked for."""
        if self._after_return:
            chunk = chunk.removeprefix(b"\n")
        self._after_return = chunk.endswith(b"\r")
        for piece in chunk.splitlines(keepends=True):
            text = piece.rstrip(b"\r\n")
            ended = len(text) < len(piece)
            self._extend_line(text, ended)
            if not ended:
                return
            line = self._line
            in_data = self._in_data
            self._line = b""
            self._in_data = False
            if line:
                self._read_field(line)
            elif not in_data:
                kind = self._kind
                data = self._data
                self.last_id = self.last_id if self._id is None else self._id
                self._kind = "message"
                self._data = Payload(self._limit)
                if data.size:
                    self._given = data
                    yield kind, data
                    data.close()

    def _extend_line(self, text: bytes, ended: bool) -> None:
        if self._in_data:
            self._data.add(text)
            return
        line = (self._line + text).removeprefix(b"\xef\xbb\xbf")
        if line.startswith(b"data:") and (ended or len(line) > len(b"data:")):
            if self._data.size:
                self._data.add(b"\n")
            self._data.add(line[len(b"data:") :].removeprefix(b" "))
            self._line = b""
            self._in_data = True
        else:
            self._line = line[:_MAX_FIELD]

    def _read_field(self, line: bytes) -> None:
        name, _, rest = line.decode(errors="replace").partition(":")
        value = rest.removeprefix(" ")
        if name == "event":
            self._kind = value or "message"
        elif name == "id" and value.isprintable():
            self._id = value
        elif name == "retry" and value.isdecimal():
            self.retry_seconds = min(max(int(value), 100), 30_000) / 1000
