"""Each server's copy of the table of API keys."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from hashlib import sha256

import anyio
from sqlalchemy import func, select

from orchestrator.concurrency.beat import until_beat
from orchestrator.core.access import DEFAULT_TENANT, Caller, KeyLimits
from orchestrator.diagnostics import get_logger
from orchestrator.log.api_keys import PREFIX, ApiKey, list_keys, seed_key
from orchestrator.log.database import Database, DatabaseUnavailable
from orchestrator.log.schema import api_keys

logger = get_logger(__name__)

POLL_SECONDS = 0.5
_PAUSE_SECONDS = 0.02  # between two looks, however many unknown keys arrive
# No key is ever removed, so these change whenever the table does.
_VERSION = select(func.count(), func.count(api_keys.c.revoked_at), func.sum(api_keys.c.changes))


def _start_of(key: ApiKey) -> bytes:
    """How the key begins, if `create_key` made it."""
    return (PREFIX + key.id.removeprefix("key_")).encode()


class KnownKeys:
    """Answers from memory. Only a key that it does not know makes it look at the database."""

    def __init__(self, database: Database, *, takes_tokens: bool = False) -> None:
        self.required = True  # until the table is seen to be empty
        self.limits: dict[str, KeyLimits] = {}  # by id, of the valid keys that have any
        self._takes_tokens = takes_tokens
        self._database = database
        self._valid: dict[bytes, ApiKey] = {}
        self._found: dict[bytes, tuple[ApiKey, Caller]] = {}
        self._by_id: dict[str | None, ApiKey] = {}
        self._seeded_id: str | None = None
        self._version: tuple[int, ...] | None = None
        self._asked = asyncio.Event()
        self._looked = asyncio.Event()  # set at the end of the next look to begin
        self._reachable = True

    def remembered(self, key: bytes) -> Caller | None:
        """Of a key that `find` has found since the table last changed, if it has not expired."""
        found = self._found.get(sha256(key).digest())
        return found[1] if found and not found[0].has_expired() else None

    def find(self, key: bytes) -> ApiKey | None:
        """A key that an operator chose works only while it is set, so a changed one is gone."""
        found = self._valid.get(sha256(key).digest())
        if found and (found.id == self._seeded_id or key.startswith(_start_of(found))):
            self._found[found.hash] = (found, found.caller())
            return found
        return None

    def by_id(self, key_id: str) -> ApiKey | None:
        return self._by_id.get(key_id)

    def all(self) -> list[ApiKey]:
        """Oldest first, with those that have lapsed."""
        return list(self._by_id.values())

    def has_lapsed(self, key_id: str | None) -> bool:
        """Has it been revoked, or expired? What it began must then stop."""
        key = self._by_id.get(key_id)
        return key is not None and (key.revoked_at is not None or key.has_expired())

    def current(self, caller: Caller) -> Caller | None:
        """A caller whom a key let in earlier, on today's terms. None if they would not be now."""
        key = self._by_id.get(caller.key_id)
        if key is None:
            return None if self.required else caller
        return None if self.has_lapsed(key.id) else key.caller(caller.traceparent)

    async def catch_up(self) -> None:
        """Wait until every key that was made before now is known."""
        self._asked.set()
        await self.next_look()
        if not self._reachable:
            raise DatabaseUnavailable("the key cannot be checked")

    async def next_look(self) -> None:
        await self._looked.wait()

    async def load(self) -> None:
        version = await self._read_version()
        if version == self._version:
            return
        keys = await self._only_added(version)
        if not keys:
            keys = await list_keys(self._database)
            self._valid = {}
            self._found = {}
            self._by_id = {}
            self.limits = {}
        valid = [key for key in keys if key.revoked_at is None]
        self._valid |= {key.hash: key for key in valid}
        self._by_id |= {key.id: key for key in keys}
        limits = {key.id: key.caller().limits for key in valid}
        self.limits = self.limits | {key_id: each for key_id, each in limits.items() if each}
        # Emptying the table by hand must not open a running server.
        was_required = self.required and self._version is not None
        self.required = bool(keys) or self._takes_tokens or was_required
        self._version = version

    async def _read_version(self) -> tuple[int, ...]:
        return tuple((await self._database.poll(_VERSION))[0])

    async def _only_added(self, version: tuple[int, ...]) -> list[ApiKey]:
        """The new keys, if they are the whole change. Otherwise none, and all must be read."""
        if not (self._by_id and self._version and version[1:] == self._version[1:]):
            return []
        newest = next(reversed(self._by_id.values()))
        recent = await list_keys(self._database, newest.created_at)
        added = [key for key in recent if key.id not in self._by_id]
        # A key from a machine whose clock is behind is not among them. One that was made after
        # `version` was read could then make up the count.
        is_all = len(self._by_id) + len(added) == version[0]
        return added if is_all and await self._read_version() == version else []

    async def open(self, seed: str) -> None:
        """Load the keys, after adding the operator's own if there is one."""
        if seed.strip():
            key = await seed_key(self._database, seed.strip(), DEFAULT_TENANT)
            self._seeded_id = key.id
            if key.revoked_at:
                logger.warning("ORCHESTRATOR_API_KEY is a revoked key", key=key.id)
            elif len(seed.strip()) < 16:
                logger.warning("ORCHESTRATOR_API_KEY is short enough to guess", key=key.id)
        await self.load()

    async def watch(self) -> None:
        while True:
            with anyio.move_on_after(until_beat(POLL_SECONDS)):
                await self._asked.wait()
            was_asked = self._asked.is_set()
            self._asked.clear()
            looked = self._looked
            self._looked = asyncio.Event()
            reachable = False
            try:
                with suppress(DatabaseUnavailable):
                    await self.load()
                    reachable = True
            finally:  # callers wait for this look, however it ends
                self._reachable = reachable
                looked.set()
            if was_asked:
                await anyio.sleep(_PAUSE_SECONDS)
