"""Decoding a compressed request body, a piece at a time, so that its reader can stop at a limit."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Generator, Iterator

from orchestrator.core.problems import Problem

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PIECE_BYTES = 256 * 1024
_MOST_FRAMES = 1024  # empty ones would cost time, and never reach a limit on size
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_ENCODINGS = ("gzip", "x-gzip", "deflate", "zstd")


def content_encoding(header: str) -> str | None:
    encoding = header.strip().lower()
    if encoding in ("", "identity", "utf-8"):  # some clients put the charset here
        return None
    if encoding not in _ENCODINGS:
        why = f"Content-Encoding {encoding[:64]!r} is not read. Use gzip, deflate, zstd or none."
        raise Problem(why, status=415, code="unsupported_encoding")
    return encoding


def decompressed(data: bytes | bytearray, encoding: str) -> Iterator[bytes]:
    read_frame = _zstd_frame if encoding == "zstd" else _zlib_frame
    rest = memoryview(data)
    try:
        for _ in range(_MOST_FRAMES):
            rest = yield from read_frame(rest)
            if not rest:
                return
        fault = f"it has over {_MOST_FRAMES} frames"
    except (zlib.error, zstd.ZstdError):
        fault = "it is damaged, or is not compressed in that way"
    except EOFError:
        fault = "it is cut short"
    raise Problem(f"The body is not valid {encoding}: {fault}.", code="invalid_encoding")


def _zlib_frame(data: memoryview) -> Generator[bytes, None, memoryview]:
    """It returns what follows the frame."""
    reader = zlib.decompressobj(_GZIP_OR_ZLIB)
    at = 0
    while not reader.eof:
        given = reader.unconsumed_tail or data[at : at + _PIECE_BYTES]
        at += 0 if reader.unconsumed_tail else len(given)
        piece = reader.decompress(given, _PIECE_BYTES)
        if not (piece or given):
            raise EOFError
        yield piece
    return data[at - len(reader.unused_data) :]


def _zstd_frame(data: memoryview) -> Generator[bytes, None, memoryview]:
    reader = zstd.ZstdDecompressor()
    at = 0
    while not reader.eof:
        given = data[at : at + _PIECE_BYTES * reader.needs_input]
        if reader.needs_input and not given:
            raise EOFError
        at += len(given)
        yield reader.decompress(given, _PIECE_BYTES)
    return data[at - len(reader.unused_data) :]
