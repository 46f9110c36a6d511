"""API keys. The database holds their hashes, and each server a copy of that table."""

from __future__ import annotations

import asyncio
import re
from contextlib import suppress
from hashlib import sha256
from secrets import token_hex
from typing import NamedTuple

import anyio
from sqlalchemy import func, select, update

from orchestrator import clock
from orchestrator.core.access import DEFAULT_TENANT
from orchestrator.core.problems import Problem
from orchestrator.diagnostics import get_logger
from orchestrator.log.database import Database, DatabaseUnavailable
from orchestrator.log.schema import api_keys
from orchestrator.log.weak_secrets import is_placeholder

logger = get_logger(__name__)

PREFIX = "orch_"
POLL_SECONDS = 0.5
_PAUSE_SECONDS = 0.02  # between two looks, however many unknown keys arrive
_TENANT = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@:-]{0,127}")
# Keys are only ever added and revoked, so these two counts change whenever the table does.
_VERSION = select(func.count(), func.count(api_keys.c.revoked_at))


class ApiKey(NamedTuple):
    id: str
    hash: bytes
    tenant: str
    auditor: bool
    created_at: int
    revoked_at: int | None


async def create_key(database: Database, tenant: str, *, auditor: bool = False) -> str:
    """Return the key, which cannot be read again. Its id is `key_` and its first 12 digits."""
    digits = token_hex(30)
    await _add(database, f"key_{digits[:12]}", PREFIX + digits, tenant, auditor)
    return PREFIX + digits


def _start_of(key: ApiKey) -> bytes:
    """How the key begins, if `create_key` made it."""
    return (PREFIX + key.id.removeprefix("key_")).encode()


async def seed_key(database: Database, key: str, tenant: str) -> ApiKey:
    """Add a key that the operator chose, unless it is known. A revoked one stays revoked."""
    if not re.fullmatch(r"[!-~]+", key):
        raise Problem("ORCHESTRATOR_API_KEY must be ASCII with no spaces, to fit in a header.")
    if is_placeholder(key):
        raise Problem("ORCHESTRATOR_API_KEY is the name of a variable, and not its value.")
    return await _add(database, f"key_{token_hex(6)}", key, tenant, False)


async def _add(database: Database, key_id: str, key: str, tenant: str, auditor: bool) -> ApiKey:
    if not _TENANT.fullmatch(tenant):
        raise Problem(
            "A tenant's name has up to 128 letters, digits and . _ @ : - and starts with a "
            "letter or digit."
        )
    row = ApiKey(key_id, sha256(key.encode()).digest(), tenant, auditor, clock.now(), None)
    await database.run(database.insert(api_keys).values(row._asdict()).on_conflict_do_nothing())
    return ApiKey(*(await database.run(select(api_keys).where(api_keys.c.hash == row.hash)))[0])


async def list_keys(database: Database) -> list[ApiKey]:
    found = await database.run(select(api_keys).order_by(api_keys.c.created_at, api_keys.c.id))
    return [ApiKey(*row) for row in found]


async def revoke_key(database: Database, id_or_key: str) -> ApiKey:
    given = id_or_key.encode(errors="replace")
    named = api_keys.c.hash == sha256(given).digest()
    if re.fullmatch(r"key_[0-9a-f]+", id_or_key):
        named |= api_keys.c.id == id_or_key
    at = func.coalesce(api_keys.c.revoked_at, clock.now())
    revoking = update(api_keys).where(named).values(revoked_at=at).returning(*api_keys.c)
    found = await database.run(revoking)
    if not found:
        raise Problem("There is no such key. `orchestrator keys list` shows their ids.")
    return ApiKey(*found[0])


class KnownKeys:
    """Answers from memory. Only a key that it does not know makes it look at the database."""

    def __init__(self, database: Database) -> None:
        self.required = True  # until the table is seen to be empty
        self._database = database
        self._valid: dict[bytes, ApiKey] = {}
        self._valid_ids: set[str] = set()
        self._revoked_ids: set[str] = set()
        self._seeded_id: str | None = None
        self._version = (-1, -1)
        self._asked = asyncio.Event()
        self._looked = asyncio.Event()  # set at the end of the next look to begin
        self._reachable = True

    def find(self, key: bytes) -> ApiKey | None:
        """A key that an operator chose works only while it is set, so a changed one is gone."""
        found = self._valid.get(sha256(key).digest())
        if found and (found.id == self._seeded_id or key.startswith(_start_of(found))):
            return found
        return None

    def is_revoked(self, key_id: str | None) -> bool:
        return key_id in self._revoked_ids

    def admits(self, key_id: str | None) -> bool:
        """Would a caller who was let in with this key, or with none, still be?"""
        return key_id in self._valid_ids if self.required else True

    async def catch_up(self) -> None:
        """Wait until every key that was made before now is known."""
        self._asked.set()
        await self._looked.wait()
        if not self._reachable:
            raise DatabaseUnavailable("the key cannot be checked")

    async def load(self) -> None:
        count, revoked = (await self._database.run(_VERSION))[0]
        if (count, revoked) != self._version:
            keys = await list_keys(self._database)
            self._valid = {key.hash: key for key in keys if key.revoked_at is None}
            self._valid_ids = {key.id for key in self._valid.values()}
            self._revoked_ids = {key.id for key in keys if key.revoked_at is not None}
            # Emptying the table by hand must not open a running server.
            self.required = bool(keys) or (self.required and self._version[0] >= 0)
            self._version = (count, revoked)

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
            with anyio.move_on_after(POLL_SECONDS):
                await self._asked.wait()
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
            await anyio.sleep(_PAUSE_SECONDS)
