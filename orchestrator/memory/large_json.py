"""Writing large JSON a piece at a time. The bytes are those that one call would give.

A value is encoded with a mark in place of each long string or list. The marks are filled in later,
piece by piece, so that no call is long and the whole need never be in memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from orchestrator.core.items import Logprob
from orchestrator.memory.budget import is_large
from orchestrator.memory.large_work import give_way

PIECE_BYTES = 256 * 1024
_LONG_TEXT = 16 * 1024
_LONG_LIST = 32
_MARK = b"\0"  # JSON has it only as an escape
_encode = json.Encoder().encode


class LateJson:
    """`encode` leaves marks if the work in hand is large, and `pieces` fills them in."""

    def __init__(self) -> None:
        self._left_out: list[Any] = []

    @property
    def has_marks(self) -> bool:
        return bool(self._left_out)

    def encode(self, value: object) -> bytes:
        return self.outline(value) if is_large() else _encode(value)

    def outline(self, value: object) -> bytes:
        return _encode(self._marked(value))

    def pieces(self, outline: bytes) -> Iterator[bytes]:
        """Each is of about `PIECE_BYTES`, but for the last."""
        gathered = bytearray()
        for part in self._parts(outline):
            gathered += part
            if len(gathered) >= PIECE_BYTES:
                yield bytes(gathered)
                gathered.clear()
                give_way()
        if gathered:
            yield bytes(gathered)

    def clear(self) -> None:
        self._left_out.clear()

    def _parts(self, outline: bytes) -> Iterator[bytes | memoryview]:
        for index, part in enumerate(outline.split(_MARK)):
            if index % 2:
                yield from _written(self._left_out[int(part)])
            else:
                yield part

    def _marked(self, value: Any) -> Any:
        kind = type(value)
        if kind is str or kind is Raw:
            return self._mark(value) if len(value) > _LONG_TEXT else value
        if kind is list:
            if len(value) > _LONG_LIST:
                return self._mark(value)
            return list(map(self._marked, value)) if value else value
        if kind is dict:
            return dict(zip(value, map(self._marked, value.values()), strict=True))
        if isinstance(value, Struct) and kind is not Logprob:
            changed = {}
            for name in value.__struct_fields__:
                given = getattr(value, name)
                marked = self._marked(given) if given else given
                # `omit_defaults` goes by identity, so a field with no mark has to stay as it is.
                if marked is not given and (type(marked) is Raw or marked != given):
                    changed[name] = marked
            return replace(value, **changed) if changed else value
        return value

    def _mark(self, value: object) -> Raw:
        self._left_out.append(value)
        return Raw(b"%b%d%b" % (_MARK, len(self._left_out) - 1, _MARK))


def _written(value: str | Raw | list[Any]) -> Iterator[bytes | memoryview]:
    if isinstance(value, Raw):
        whole = memoryview(value)
        for start in range(0, len(whole), PIECE_BYTES):
            yield whole[start : start + PIECE_BYTES]
    elif isinstance(value, str):
        yield b'"'
        for start in range(0, len(value), PIECE_BYTES):
            yield _encode(value[start : start + PIECE_BYTES])[1:-1]
        yield b'"'
    else:
        for start in range(0, len(value), _LONG_LIST):
            late = LateJson()
            yield b"," if start else b"["
            yield from late._parts(late.outline(value[start : start + _LONG_LIST])[1:-1])
        yield b"]"


def json_pieces(value: object) -> Iterator[bytes]:
    late = LateJson()
    return late.pieces(late.outline(value))


def encode_gently(value: object) -> bytes | bytearray:
    """All of the JSON, made in pieces if the work in hand is large."""
    if not is_large():
        return _encode(value)
    whole = bytearray()
    for piece in json_pieces(value):
        whole += piece
    return whole
