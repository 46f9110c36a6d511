"""Dividing a text into chunks, and how they are numbered.

A token is taken to be four bytes of UTF-8: a store serves any model, so no one tokenizer is right.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy import ColumnElement, Table

# A chunk's number is that of its row in `store_files`, and then so many bits for its place.
PLACE_BITS = 20
_TOKEN_BYTES = 4
_BOUNDARIES = (b"\n\n", b"\n", "。".encode(), b". ", b" ")  # the best first


class Chunking(NamedTuple):
    """By default several chunks fit a small model's context, and one fits an embedding model's."""

    tokens: int = 400
    overlap: int = 80


class Chunk(NamedTuple):
    text: str
    overlap: int  # how many of its first characters the chunk before has too
    end: int  # in the text's bytes


def chunks_of(text: bytes, chunking: Chunking) -> Iterator[Chunk]:
    size = chunking.tokens * _TOKEN_BYTES
    overlap = chunking.overlap * _TOKEN_BYTES
    start = 0
    end = 0
    while end < len(text):
        repeated = len(text[start:end].decode())
        end = len(text)
        if start + size < end:
            end = _boundary(text, start + size * 3 // 4, start + size)
        yield Chunk(text[start:end].decode(), repeated, end)
        start = _boundary(text, end - overlap, end - overlap // 2) if end < len(text) else end


def _boundary(text: bytes, first: int, last: int) -> int:
    for boundary in _BOUNDARIES:
        at = text.rfind(boundary, first, last)
        if at >= 0:
            return at + len(boundary)
    while text[last] & 0xC0 == 0x80:  # inside a character
        last -= 1
    return last


def of_file(table: Table, number: int) -> ColumnElement[bool]:
    """The chunks or the vectors of one row of `store_files`."""
    first = number << PLACE_BITS
    return table.c.number.between(first, first + (1 << PLACE_BITS) - 1)
