"""Preparing a request for the log: what of it is stored already, and which response it extends.

Both go by hashes of its input as it was before each of its last few replies. With the tenant, such
a hash names that history as a shared text. With the caller and the gist of the reply that follows,
it is the `reply_digest` of the response that gave that reply. One query asks for them all.

To extend a response puts the request in that session for lists and audit. It grants nothing, and
each is erased at its own age.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from hashlib import sha256
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Struct, json
from sqlalchemy import Text, bindparam, literal_column, null, select, union_all

from orchestrator.core.access import Caller
from orchestrator.core.events import RequestContent
from orchestrator.core.items import Item
from orchestrator.core.request import Request
from orchestrator.core.resending import gist, last_replies, leading_instructions
from orchestrator.log.database import Database
from orchestrator.log.failures import DatabaseBusy
from orchestrator.log.keyring import Keyring
from orchestrator.log.schema import SESSION, responses, texts
from orchestrator.log.segment import Opening
from orchestrator.log.sharing import SHARED_BYTES, History, Sharing, may_hold_texts
from orchestrator.log.texts import KnownTexts
from orchestrator.memory.budget import is_large
from orchestrator.memory.large_json import json_pieces
from orchestrator.memory.large_work import aside_if_large

_HISTORIES = 16  # an edit further back than this many turns stores the history's small items again
_REPLIES = 4  # a client may add turns of its own making
_encode = json.Encoder().encode


def _lookup() -> Any:
    keys = [bindparam(f"key{n}", type_=Text) for n in range(_HISTORIES + 1)]
    parts: list[Any] = []
    for n in range(_REPLIES):
        newest = (
            select(responses.c.id, SESSION.label("session"), responses.c.tenant)
            .where(responses.c.reply_digest == bindparam(f"reply{n}"))
            .order_by(responses.c.created_at.desc())
            .limit(literal_column("1"))
        )
        parts.append(select(literal_column(str(n)), newest.subquery()))
    stored = select(null(), texts.c.key, null(), null()).where(texts.c.key.in_(keys))
    return union_all(*parts, stored)


_LOOKUP = _lookup()


class Extended(NamedTuple):
    id: str
    session: str


class Prepared(Struct):
    """What a response's journal needs to write its request."""

    opening: Opening
    sharing: Sharing | None = None  # if it may have anything to share
    history: History | None = None
    asked: bytes | None = None  # the caller and the input, if its history may be sent again

    def share(self, content: RequestContent, found: Container[str] = ()) -> None:
        if not self.sharing:
            return
        size = self.opening.size
        if size >= SHARED_BYTES if self.history else may_hold_texts(content, size):
            self.opening.content = self.sharing.request(content, self.history, found)


Prepare = Callable[[], Prepared]


def reply_digest(keyring: Keyring, asked: bytes, reply: Iterable[Item]) -> int:
    return int.from_bytes(keyring.short_digest(asked + gist(reply))[:8], signed=True)


class Preparer:
    def __init__(self, database: Database, keyring: Keyring, known: KnownTexts) -> None:
        self._database = database
        self._keyring = keyring
        self._known = known

    async def begin(
        self, content: RequestContent, caller: Caller, lists_tools: bool
    ) -> tuple[Prepare, Extended | None]:
        """For a request that is to be stored. Also the response that it extends.

        Work that needs neither a thread nor the database is left for the returned function, so
        that the engine need not wait for it.
        """
        if not (is_large() or _reply_places(content.request)):
            return partial(self._prepare_at_once, content, caller, lists_tools), None
        prepared, replies = await aside_if_large(self._read, content, caller, lists_tools)
        found: Container[str] = ()
        extended = None
        if prepared.history:
            found, extended = await self._look_up(prepared.history, replies, caller.tenant)
        if prepared.sharing:
            await aside_if_large(prepared.share, content, found)
        return lambda: prepared, extended

    def _prepare_at_once(
        self, content: RequestContent, caller: Caller, lists_tools: bool
    ) -> Prepared:
        prepared, _ = self._read(content, caller, lists_tools)
        prepared.share(content)
        return prepared

    def _read(
        self, content: RequestContent, caller: Caller, lists_tools: bool
    ) -> tuple[Prepared, list[int]]:
        """Also the digests of the replies that it may extend, the latest first."""
        request = content.request
        items = request.input
        prepared = Prepared(Opening(content))
        places = _reply_places(request)
        if lists_tools or places or may_hold_texts(content, prepared.opening.size):
            deflates = not self._database.file
            prepared.sharing = Sharing(self._keyring, caller.realm, self._known, deflates=deflates)
        if not _is_stateless(request):
            return prepared, []
        first = leading_instructions(items)
        if places and places[0] == first:  # a greeting that the client has put there
            del places[0]
        *earlier, whole = _hashes(items, first, [*places, len(items)])
        user = (request.safety_identifier, request.user)
        who = _encode(["reply", caller.realm, caller.key_id, user])
        if not request.store:  # so that no visible session begins with a hidden turn
            who += b"hidden"
        prepared.asked = who + whole
        if not (places and prepared.sharing):
            return prepared, []
        key_of = partial(prepared.sharing.key_of, b"history")
        keys = dict(zip(places, map(key_of, earlier), strict=True))
        prepared.history = History(key_of(whole), keys)
        latest = islice(zip(reversed(places), reversed(earlier), strict=True), _REPLIES)
        replies = [reply_digest(self._keyring, who + hashed, items[at:]) for at, hashed in latest]
        return prepared, replies

    async def _look_up(
        self, history: History, replies: list[int], tenant: str
    ) -> tuple[set[str], Extended | None]:
        """The keys of the histories that are stored, and the response that it extends."""
        keys = [history.whole, *history.earlier.values()]
        values: dict[str, object] = {f"key{n}": "" for n in range(_HISTORIES + 1)}
        values |= {f"key{n}": key for n, key in enumerate(keys)}
        values |= {f"reply{n}": replies[n] if n < len(replies) else None for n in range(_REPLIES)}
        try:
            rows = await self._database.run(_LOOKUP, values)
        except DatabaseBusy:  # the request can do without
            return set(), None
        matches = sorted(tuple(row) for row in rows if row[3] == tenant)
        extended = Extended(*matches[0][1:3]) if matches else None
        return {row[1] for row in rows if row[0] is None}, extended


def _is_stateless(request: Request) -> bool:
    return not (request.previous_response_id or request.conversation)


def _reply_places(request: Request) -> list[int]:
    """Where the last replies of a resent history begin."""
    items = request.input
    return last_replies(items, _HISTORIES) if len(items) > 1 and _is_stateless(request) else []


def _hashes(items: Sequence[Item], start: int, ends: Iterable[int]) -> list[bytes]:
    """Of the items' JSON from `start` up to each end. It does not depend on the other ends."""
    running = sha256()
    hashes = []
    for end in ends:
        # A list's brackets are left out, and a comma follows each part.
        last = b""
        for piece in json_pieces(items[start:end]) if is_large() else [_encode(items[start:end])]:
            running.update(last)
            last = piece if last else piece[1:]
        running.update(last[:-1] + b",")
        hashes.append(running.digest())
        start = end
    return hashes
