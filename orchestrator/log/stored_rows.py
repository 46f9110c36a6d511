"""How a row lies in a table: its facts and content may be deflated, and shared text left out.

What is deflated begins with the byte 1, which JSON cannot. In place of a shared text stands a
*mark*: a JSON string that begins with an escaped slash, which our encoder never writes. A text may
hold marks too. The SQL view `events` reads both forms as well.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from isal import isal_zlib

from orchestrator.log.rows import Row, parts_of
from orchestrator_migrations.phrases import PHRASES

KEY_LENGTH = 22

_MARK = b'"\\/'
_MARK_BYTES = len(_MARK) + KEY_LENGTH + 1
DEFLATED = b"\x01"
# More would stall the loop, and be slow in the SQL view. Postgres compresses it in its own way.
_MOST_DEFLATING_BYTES = 192 * 1024


class StoredRow(NamedTuple):
    log_id: str
    seq: int
    facts: bytes
    content: bytes | None
    salt: bytes | None
    digest: bytes
    hash: bytes
    seal: bytes | None
    ends: int | None  # the `seq` after its last event. Format 1 has neither this nor `size`
    size: int | None  # of its content as it was hashed


def as_stored(row: Row) -> StoredRow:
    """With nothing deflated or shared."""
    size = None if row.content is None else len(row.content)
    return StoredRow(*row, row.seq + len(parts_of(row.facts)), size)


def deflated(data: bytes) -> bytes:
    if len(data) > _MOST_DEFLATING_BYTES:
        return data
    # ISA-L takes a third of zlib's time, for a few percent more bytes.
    deflater = isal_zlib.compressobj(wbits=-zlib.MAX_WBITS, zdict=PHRASES)
    return DEFLATED + deflater.compress(data) + deflater.flush()


def inflated(data: bytes) -> bytes:
    """What is damaged is returned as it is, and so is no JSON and does not match its hash."""
    if data[:1] != DEFLATED:
        return data
    inflater = zlib.decompressobj(-zlib.MAX_WBITS, zdict=PHRASES)
    try:
        plain = inflater.decompress(data[1:], _MOST_DEFLATING_BYTES + 1)
    except zlib.error:
        return data
    return plain if inflater.eof and not inflater.unused_data else data


def mark(key: str) -> bytes:
    return b'%b%b"' % (_MARK, key.encode())


def marks_in(data: bytes) -> Iterator[tuple[int, str]]:
    """Each one's place and key."""
    place = data.find(_MARK)
    while place >= 0:
        key = data[place + len(_MARK) : place + _MARK_BYTES - 1]
        yield place, key.decode("ascii", "ignore").replace("\0", "")  # it may be damaged
        place = data.find(_MARK, place + _MARK_BYTES)


def keys_in(data: bytes) -> list[str]:
    return [key for _, key in marks_in(data)]


def filled(content: bytes, texts: Mapping[str, bytes], most_bytes: int) -> bytes:
    """With texts in place of marks. Raises `LookupError` if they are missing or damaged."""
    pieces: list[bytes | memoryview] = []
    left = most_bytes
    # A history is a chain of texts as long as it has turns, which is too deep for recursion.
    open_texts = {"": (memoryview(content), marks_in(content), 0)}
    while open_texts:
        key, (data, marks, start) = open_texts.popitem()
        place, inner = next(marks, (len(data), None))
        pieces.append(data[start:place])
        left -= place - start
        if left < 0:
            raise LookupError("The texts are larger than the row was.")
        if inner is not None:
            open_texts[key] = (data, marks, place + _MARK_BYTES)
            if inner in open_texts or len(texts[inner]) <= _MARK_BYTES:
                raise LookupError("A text holds itself, or nothing of its own.")
            open_texts[inner] = (memoryview(texts[inner]), marks_in(texts[inner]), 0)
    return b"".join(pieces)
