"""Encrypted values that every replica shares: OAuth tokens, sign-ins, and relayed answers."""

from __future__ import annotations

from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from sqlalchemy import Executable, delete, select, update

from orchestrator.log.database import Database
from orchestrator.log.keyring import Keyring
from orchestrator.log.schema import oauth_values

_ROW = oauth_values.c


class ValueKey(NamedTuple):
    id: str
    kind: str  # it and the rest are only for lists
    tenant: str | None = None
    user: str | None = None


class OAuthValues:
    def __init__(self, database: Database, keyring: Keyring) -> None:
        self._database = database
        self._keyring = keyring

    async def get(self, value_id: str) -> str | None:
        return (await self._read(value_id))[1]

    async def replace(
        self, key: ValueKey, expected: str | None, value: str | None, seconds: int | None = None
    ) -> bool:
        """Write `value`, or delete for None, unless somebody has changed it from `expected`."""
        database = self._database
        if seconds and expected is None:
            await database.run(delete(oauth_values).where(_ROW.expires_at < database.now))
        data, found = await self._read(key.id)
        if found != expected:
            return False
        # Each write has a nonce of its own, so equal bytes show that nobody wrote meanwhile.
        unchanged = (_ROW.id == key.id) & (_ROW.data == data)
        statement: Executable = delete(oauth_values).where(unchanged).returning(_ROW.id)
        if value is not None:
            written = {
                "data": self._keyring.encrypt(value.encode(), _context(key.id)),
                "expires_at": None if seconds is None else database.now + seconds * 1000,
            }
            if data is None:
                adding = database.insert(oauth_values).values(
                    id=key.id, kind=key.kind, tenant=key.tenant, user_id=key.user, **written
                )
                statement = adding.on_conflict_do_nothing().returning(_ROW.id)
            else:
                statement = update(oauth_values).where(unchanged).values(written).returning(_ROW.id)
        async with database.transaction() as connection:
            return (await connection.execute(statement)).first() is not None

    async def remove(self, value_id: str) -> None:
        await self._database.run(delete(oauth_values).where(_ROW.id == value_id))

    async def page(
        self, kind: str, tenant: str | None, user: str | None, after: str, limit: int
    ) -> list[tuple[str, str | None]]:
        """Ids and values, by id."""
        query = select(_ROW.id, _ROW.data).where(_ROW.kind == kind, _ROW.id > after)
        if tenant is not None:
            query = query.where(_ROW.tenant == tenant)
        if user is not None:
            query = query.where(_ROW.user_id == user)
        rows = await self._database.run(query.order_by(_ROW.id).limit(limit))
        return [(row.id, self._decrypted(row.id, row.data)) for row in rows]

    async def _read(self, value_id: str) -> tuple[bytes | None, str | None]:
        has_expired = _ROW.expires_at <= self._database.now
        rows = await self._database.run(select(_ROW.data, has_expired).where(_ROW.id == value_id))
        if not rows:
            return None, None
        data, expired = rows[0]
        return data, None if expired else self._decrypted(value_id, data)

    def _decrypted(self, value_id: str, data: bytes) -> str | None:
        try:
            return self._keyring.decrypt(data, _context(value_id)).decode()
        except InvalidTag:  # its secret has been retired, so that user signs in again
            return None


def _context(value_id: str) -> bytes:
    return b"oauth " + value_id.encode()
