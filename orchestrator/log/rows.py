"""A row of the log: a run of events, split into facts and content, and chained by hash.

    digest = sha256(salt + content)
    hash   = sha256(previous hash + seq as 4 bytes + digest + log id + facts)

The chain covers content only through its salted digest, so erasing content and salt breaks nothing
and leaves nothing to guess from.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple, cast, get_args

from msgspec import Raw, json
from msgspec.structs import fields, force_setattr, replace

from orchestrator.core.events import Event
from orchestrator.log.keyring import Keyring
from orchestrator.memory.large_json import json_pieces

GENESIS = bytes(32)  # what precedes a log that has no parent

_CONTENT = {kind: f for kind in get_args(Event) for f in fields(kind) if f.name == "content"}
_EMPTY = {kind: field.default for kind, field in _CONTENT.items()}
_CONTENT_DECODERS: dict[type, json.Decoder[Any]] = {
    kind: json.Decoder(field.type) for kind, field in _CONTENT.items()
}
_encode = json.Encoder().encode
_decode_facts = json.Decoder(list[Event]).decode
_decode_parts = json.Decoder(list[Raw]).decode


class Row(NamedTuple):
    log_id: str
    seq: int
    facts: bytes  # a JSON array of events
    content: bytes | None  # a JSON array with each event's content, or null for one that has none
    salt: bytes | None
    digest: bytes
    hash: bytes
    seal: bytes | None


_new_row = partial(tuple.__new__, Row)


def rows_of(records: Iterable[Iterable[Any]]) -> list[Row]:
    """From a database's own rows. `Row(*record)` takes twice as long, and a log has many."""
    return list(map(_new_row, records))


def content_digest(salt: bytes, content: bytes) -> bytes:
    return sha256(salt + content).digest()


def chain_hash(previous: bytes, log_id: str, seq: int, digest: bytes, facts: bytes) -> bytes:
    return sha256(b"".join((previous, seq.to_bytes(4), digest, log_id.encode(), facts))).digest()


class EncodedStart:
    """A row's content as far as its first event, written and hashed ahead because it is large."""

    def __init__(self, content: object) -> None:
        self.salt = os.urandom(16)
        self._content = bytearray(b"[")
        self._hash = sha256(self.salt + self._content)
        for piece in json_pieces(content):
            self._content += piece
            self._hash.update(piece)
        self._length = len(self._content)

    def completed(self, others: list[object]) -> tuple[bytes, bytes]:
        """The whole content, and its digest. It is good until the next call."""
        rest = b"," + _encode(others)[1:] if others else b"]"
        whole = self._hash.copy()
        whole.update(rest)
        self._content[self._length :] = rest
        return cast(bytes, self._content), whole.digest()  # a copy would stall the loop


def pack(
    log_id: str,
    seq: int,
    previous: bytes,
    events: Sequence[Event],
    *,
    stored: bool = True,
    sealed_by: Keyring | None = None,
    start: EncodedStart | None = None,
) -> Row:
    bare: list[Event] = []
    contents: list[object] = []
    for event in events:
        empty = _EMPTY.get(type(event))
        bare.append(event if empty is None else replace(event, content=empty))
        contents.append(getattr(event, "content", None))
    facts = _encode(bare)
    content, salt, digest = None, None, GENESIS
    if start:
        salt = start.salt
        content, digest = start.completed(contents[1:])
    elif stored:
        content, salt = _encode(contents), os.urandom(16)
        digest = content_digest(salt, content)
    link = chain_hash(previous, log_id, seq, digest, facts)
    seal = sealed_by.seal(link) if sealed_by else None
    return Row(log_id, seq, facts, content, salt, digest, link, seal)


def unpack(row: Row) -> list[Event]:
    events = _decode_facts(row.facts)
    if row.content is not None:
        for event, part in zip(events, _decode_parts(row.content), strict=True):
            if decoder := _CONTENT_DECODERS.get(type(event)):
                force_setattr(event, "content", decoder.decode(part))
    return events
