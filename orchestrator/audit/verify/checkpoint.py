"""A checkpoint: the head of every log at one moment, signed, to be kept away from the database.

Logs only grow, and erasure changes no hash, so each of these rows must be there for ever after.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Container, Iterator
from hashlib import sha256
from itertools import islice
from pathlib import Path

from msgspec import DecodeError, Struct, json

from orchestrator import clock
from orchestrator.audit.verify.report import Finding
from orchestrator.audit.verify.seals import TrustedKeys
from orchestrator.audit.verify.tables import Tables
from orchestrator.audit.verify.verifier import BATCH
from orchestrator.log.keyring import Keyring

_CONTEXT = b"orchestrator checkpoint 1"


class _Head(Struct, tag="head"):
    log: str
    seq: int
    hash: bytes


class _CheckpointHeader(Struct, tag="checkpoint"):
    version: int
    at: str


class _Seal(Struct, tag="seal"):
    seal: bytes  # of the SHA-256 of every line before it


_decode = json.Decoder(_CheckpointHeader | _Head | _Seal).decode
_lines = json.Encoder().encode_lines


async def write_checkpoint(tables: Tables, keyring: Keyring) -> AsyncGenerator[bytes]:
    lines = _lines([_CheckpointHeader(1, clock.iso(clock.now()))])
    digest = sha256(lines)
    yield lines
    async for batch in tables.heads():
        hashes = await tables.hashes(list(batch.items()))
        lines = _lines([_Head(*place, link) for place, link in sorted(hashes.items())])
        digest.update(lines)
        yield lines
    yield _lines([_Seal(keyring.seal(digest.digest(), _CONTEXT))])


async def check_checkpoint(
    path: Path, tables: Tables, keys: TrustedKeys, only: Container[str] | None = None
) -> AsyncIterator[Finding]:
    fault = _seal_fault(path, keys)
    if fault:
        yield Finding(path.name, None, fault)
        return
    heads = (head for head in _heads(path) if only is None or head.log in only)
    while batch := list(islice(heads, BATCH)):
        hashes = await tables.hashes([(head.log, head.seq) for head in batch])
        for head in batch:
            found = hashes.get((head.log, head.seq))
            if found != head.hash:
                fate = "removed" if found is None else "rewritten"
                yield Finding(head.log, head.seq, f"It was {fate} after the checkpoint was made.")


def _seal_fault(path: Path, keys: TrustedKeys) -> str | None:
    digest = sha256()
    last = b""
    with path.open("rb") as file:
        for line in file:
            digest.update(last)
            last = line
    try:
        closing = _decode(last)
    except (DecodeError, UnicodeDecodeError, RecursionError):
        closing = None
    if not isinstance(closing, _Seal):
        return "This is not a whole checkpoint: it does not end with a seal."
    return keys.fault(closing.seal, digest.digest(), _CONTEXT)


def _heads(path: Path) -> Iterator[_Head]:
    with path.open("rb") as file:
        yield from (entry for entry in map(_decode, file) if isinstance(entry, _Head))
