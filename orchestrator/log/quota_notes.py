"""The table through which processes tell each other what they have counted against quotas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import delete, func, select

from orchestrator import clock
from orchestrator.log.database import TIMEOUT_SECONDS, Database, DatabaseUnavailable
from orchestrator.log.schema import leases, quota_notes

_COMMIT_MS = 3000  # a note may appear this long after its time
# It runs ten times a second, and SQLAlchemy would cost several times what Postgres does.
_SWAP = """WITH moment AS (SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint AS now),
    added AS (
        INSERT INTO quota_notes SELECT $1, now, $2 FROM moment WHERE $2::bytea IS NOT NULL
        ON CONFLICT DO NOTHING
    )
    SELECT array_prepend(
        (now, (SELECT count(*) FROM leases WHERE expires_at > now)),
        ARRAY(SELECT (id, at, data) FROM quota_notes WHERE at > $3 AND id <> ALL ($4) ORDER BY at)
    ) FROM moment"""
_Found = tuple[int, int, Sequence[Any]]  # the time, the number of processes, and the new notes


class QuotaNews(NamedTuple):
    others: int  # processes that hold a lease
    notes: list[tuple[int, bytes]]  # each with its age in milliseconds, oldest first


class QuotaNotes:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.read_at = 0  # by the database's clock, as are all times here
        self._seen: dict[str, int] = {}
        self._own = clock.new_id("note", clock.now())
        self._written = 0

    async def swap(self, own: bytes | None) -> QuotaNews:
        """Add our note, and get the others' new ones. After a failure, give the same again."""
        name = f"{self._own}.{self._written}"
        after = self.read_at - _COMMIT_MS
        self._seen = {seen: at for seen, at in self._seen.items() if at > after}
        swap = self._swap_in_sqlite if self._database.file else self._swap_in_postgres
        now, processes, rows = await swap(name, own, after)
        self._written += 1
        self.read_at = now
        notes = []
        for found, at, data in rows:
            self._seen[found] = at
            if not found.startswith(self._own):
                notes.append((now - at, data))
        return QuotaNews(max(processes - 1, 0), notes)

    async def remove_older_than(self, age_ms: int) -> None:
        old = select(quota_notes.c.id).where(quota_notes.c.at < self.read_at - age_ms)
        unlocked = old.with_for_update(skip_locked=True).correlate(None)
        await self._database.run(delete(quota_notes).where(quota_notes.c.id.in_(unlocked)))

    async def _swap_in_postgres(self, name: str, own: bytes | None, after: int) -> _Found:
        values = (name, own, after, list(self._seen))
        try:
            async with self._database.link() as link:
                found = await link.postgres.value(_SWAP, *values, seconds=TIMEOUT_SECONDS)
        except self._database.faults as error:
            raise DatabaseUnavailable(error) from error
        now, processes = found[0]
        return now, processes, found[1:]

    async def _swap_in_sqlite(self, name: str, own: bytes | None, after: int) -> _Found:
        database = self._database
        if own:
            adding = database.insert(quota_notes).values(id=name, at=database.now, data=own)
            await database.run(adding.on_conflict_do_nothing())
        live = select(database.now, func.count()).where(leases.c.expires_at > database.now)
        now, processes = (await database.run(live))[0]
        notes = quota_notes.c
        new = select(quota_notes).where(notes.at > after, notes.id.not_in(self._seen))
        return now, processes, await database.run(new.order_by(notes.at))
