"""The events of a running response that have not been packed yet.

Each commit of a running response adds a row to `hot_rows`. The commit that ends it writes all those
events again as one *packed* row of `log_rows`, and deletes the hot ones in the same statement. A
long response is packed every 128 KB. The events from one packed row to the next are a *segment*.

Hot and packed rows are hashed alike. The hot rows chain from the last packed row, and so does the
row that takes their place. All rows of a segment have one salt, by which a checkpoint of the hot
rows can be checked against the packed one.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from hashlib import sha256

from msgspec import json

from orchestrator.core.events import DeltasReceived, Event
from orchestrator.log.keyring import Keyring
from orchestrator.log.rows import (
    GENESIS,
    SALT_BYTES,
    chain_hash,
    content_digest,
    facts_and_contents,
    joined,
)
from orchestrator.log.sharing import Sharing
from orchestrator.log.stored_rows import StoredRow, deflated
from orchestrator.memory.budget import is_large
from orchestrator.memory.large_json import json_pieces

MOST_BYTES = 128 * 1024
_WORTH_DEFLATING_BYTES = 1536  # below this it would save little
_DELTAS_FACTS = {
    channel: facts_and_contents([DeltasReceived(channel=channel)])[0]
    for channel in ("reasoning", "text", "call", None)
}
_encode = json.Encoder().encode
_new_row = partial(tuple.__new__, StoredRow)  # in half the time of `StoredRow(*fields)`

# What one commit adds: its facts, and its content as it is hashed and with marks, less any opening.
_Part = tuple[bytes, bytes, bytes]


class Opening:
    """A response's request, encoded and hashed ahead of its first row, since it may be large."""

    __slots__ = ("content", "hash", "salt", "size")

    def __init__(self, content: object) -> None:
        self.salt = os.urandom(SALT_BYTES)
        self.hash = sha256(self.salt + b"[")
        self.content = b""  # as it is stored. If it is large, `Sharing` writes that
        self.size = 0
        for piece in json_pieces(content) if is_large() else [_encode(content)]:
            self.hash.update(piece)
            self.content = b"" if self.size else piece
            self.size += len(piece)


class Segment:
    __slots__ = ("_bytes", "_cut", "_log_id", "_opening", "_parts", "_previous", "_salt", "_seq")

    def __init__(
        self, log_id: str, seq: int, previous: bytes, stored: bool, opening: Opening | None = None
    ) -> None:
        """It begins at event `seq`, after the hash `previous`. `opening` is its first content."""
        self._log_id = log_id
        self._seq = seq
        self._previous = previous
        self._opening = opening
        self._salt = opening.salt if opening else os.urandom(SALT_BYTES) if stored else None
        self._parts: list[_Part] = []
        self._bytes = 0  # of those, as they are stored
        self._cut: _Part = (b"", b"", b"")

    @property
    def has_hot_rows(self) -> bool:
        return bool(self._parts)

    def cut_deltas(self, seq: int, head: bytes, event: DeltasReceived) -> StoredRow | None:
        """A quick `cut` for most rows of a stream. None if this one is not like those."""
        salt = self._salt
        if salt is None or not self._parts:
            return None
        facts = _DELTAS_FACTS[event.channel]
        content = _encode([event.content])
        if self._bytes + len(content) > MOST_BYTES:
            return None
        self._cut = (facts, content, content)
        digest = content_digest(salt, content)
        link = chain_hash(head, self._log_id, seq, digest, facts)
        row = (self._log_id, seq, facts, content, salt, digest, link, None, seq + 1, len(content))
        return _new_row(row)

    def cut(
        self,
        seq: int,
        head: bytes,
        events: Sequence[Event],
        sharing: Sharing | None,
        *,
        last: bool,
        deflates: bool,
        sealed_by: Keyring | None,
    ) -> tuple[StoredRow, bool]:
        """The row that commits these events, and whether it is hot. Nothing changes yet."""
        facts, contents = facts_and_contents(events)
        opening = None if self._parts else self._opening
        plain = marked = b""
        if self._salt:
            first = 1 if opening else 0
            plain = marked = _encode(contents[first:])
            if sharing:
                marked = sharing.listings(events[first:], contents[first:], plain)
        part = (facts, plain, marked)
        ends = seq + len(events)
        if not last and self._bytes + len(facts) + len(marked) <= MOST_BYTES:
            self._cut = part
            return self._row(seq, head, ends, [part], opening, None), True
        parts = [*self._parts, part]
        row = self._row(self._seq, self._previous, ends, parts, self._opening, sealed_by)
        content = row.content
        if deflates and len(row.facts) + len(content or b"") > _WORTH_DEFLATING_BYTES:
            row = row._replace(facts=deflated(row.facts), content=content and deflated(content))
        return row, False

    def keep_cut(self) -> None:
        """The hot row that was cut last has been committed."""
        facts, _, marked = self._cut
        self._parts.append(self._cut)
        self._bytes += len(facts) + len(marked)

    def _row(
        self,
        seq: int,
        previous: bytes,
        ends: int,
        parts: Sequence[_Part],
        opening: Opening | None,
        sealed_by: Keyring | None,
    ) -> StoredRow:
        all_facts, plains, markeds = zip(*parts, strict=True)
        facts = joined(all_facts)
        content = None
        size = None
        digest = GENESIS
        if self._salt:
            content, size, digest = _content_of(plains, markeds, opening, self._salt)
        link = chain_hash(previous, self._log_id, seq, digest, facts)
        seal = sealed_by.seal(link) if sealed_by else None
        row = (self._log_id, seq, facts, content, self._salt, digest, link, seal, ends, size)
        return _new_row(row)


def _content_of(
    plains: Sequence[bytes], markeds: Sequence[bytes], opening: Opening | None, salt: bytes
) -> tuple[bytes, int, bytes]:
    """As it is stored, and its size and digest without marks."""
    if opening and plains[0] == b"[]":  # the request was committed alone
        plains = plains[1:] or [b"[]"]
        markeds = markeds[1:] or [b"[]"]
    plain = joined(plains)
    marked = plain if markeds == plains else joined(markeds)
    if opening is None:
        running = sha256(salt)
        running.update(plain)
        return marked, len(plain), running.digest()
    comma = b"" if plain == b"[]" else b","
    running = opening.hash.copy()
    running.update(comma)
    running.update(memoryview(plain)[1:])
    content = b"".join((b"[", opening.content, comma, memoryview(marked)[1:]))
    return content, opening.size + len(comma) + len(plain), running.digest()
