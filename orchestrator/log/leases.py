"""Leases, by the database's clock. A worker without one can commit nothing."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import delete, exists, select, update

from orchestrator import clock
from orchestrator.core.events import VERSION
from orchestrator.log.database import Database
from orchestrator.log.schema import leases, responses

NOBODY = ""  # the worker of a response that has been handed over


class Running(NamedTuple):
    id: str
    worker: str
    cancel_requested: bool | None
    credentials: bytes | None


class Leases:
    def __init__(self, database: Database, seconds: float) -> None:
        self._database = database
        self._expiry = database.now + int(seconds * 1000)
        self._running = select(*(responses.c[name] for name in Running._fields))

    async def take(self) -> str:
        worker = clock.new_id("worker", clock.now())
        row = self._database.insert(leases).values(worker=worker, expires_at=self._expiry)
        await self._database.run(row.on_conflict_do_nothing())
        return worker

    async def renew(self, worker: str) -> bool:
        """False once the worker has been fenced."""
        renewal = update(leases).where(leases.c.worker == worker).values(expires_at=self._expiry)
        return bool(await self._database.run(renewal.returning(leases.c.worker)))

    async def release(self, worker: str) -> None:
        await self._database.run(delete(leases).where(leases.c.worker == worker))

    async def fence_expired(self) -> None:
        await self._database.run(delete(leases).where(leases.c.expires_at < self._database.now))

    async def held_by(self, worker: str) -> list[tuple[str, bool | None]]:
        """The worker's running responses, and whether each is to be cancelled."""
        mine = select(responses.c.id, responses.c.cancel_requested)
        found = await self._database.run(mine.where(responses.c.worker == worker))
        return [(row[0], row[1]) for row in found]

    async def orphans(self, limit: int, *, background: bool) -> list[Running]:
        """Running responses whose worker has no lease, and whose events we understand."""
        query = self._running.where(
            responses.c.worker.is_not(None),
            ~exists().where(leases.c.worker == responses.c.worker),
            responses.c.version <= VERSION,
        )
        if not background:
            query = query.where(~responses.c.background | responses.c.cancel_requested)
        return [Running(*row) for row in await self._database.run(query.limit(limit))]

    async def move(self, response_id: str, old: str, new: str) -> bool:
        """Of several workers that try, one succeeds."""
        moving = update(responses).where(responses.c.id == response_id, responses.c.worker == old)
        return bool(await self._database.run(moving.values(worker=new).returning(responses.c.id)))

    async def request_cancel(self, response_id: str) -> None:
        running = (responses.c.id == response_id) & responses.c.worker.is_not(None)
        await self._database.run(update(responses).where(running).values(cancel_requested=True))
