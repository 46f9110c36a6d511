"""Leases, by the database's clock. A worker without one can commit nothing."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import anyio
from sqlalchemy import bindparam, delete, exists, func, select, text, update

from orchestrator import clock
from orchestrator.core.events import VERSION
from orchestrator.diagnostics import get_logger
from orchestrator.log.database import Database, DatabaseUnavailable
from orchestrator.log.schema import leases, responses

logger = get_logger(__name__)

NOBODY = ""  # the worker of a response that has been handed over

# Hops from worker to worker in the index: every process asks this once a second, so
# its cost must not grow with the number of running responses.
_GONE = text("""WITH RECURSIVE busy (name) AS (
    SELECT min(worker) FROM responses WHERE worker IS NOT NULL
    UNION ALL
    SELECT (SELECT min(worker) FROM responses WHERE worker > name) FROM busy WHERE name IS NOT NULL
) SELECT name FROM busy WHERE name IS NOT NULL AND name NOT IN (SELECT worker FROM leases)""")
_HELD = select(responses.c.id, responses.c.cancel_requested).where(
    responses.c.worker == bindparam("holder")
)


class Orphan(NamedTuple):
    id: str
    cancel_requested: bool | None
    credentials: bytes | None
    worker: str  # who has adopted it. Under any other lease it may be somebody else's


class LeaseTimes(NamedTuple):
    """Times by the database's clock, in milliseconds."""

    now: int
    up_since: int
    first_expiry: int | None  # among the other workers' leases


class Leases:
    def __init__(
        self, database: Database, seconds: float, on_fence: Callable[[], None] = lambda: None
    ) -> None:
        self._on_fence = on_fence
        self._database = database
        self._expiry = database.now + int(seconds * 1000)
        self._patience = max(seconds / 4, 2)  # leaves time for a second try on a new connection
        others = leases.c.worker != bindparam("asker")
        self._reading = select(database.now, database.up_since, func.min(leases.c.expires_at))
        self._reading = self._reading.where(others)

    async def take(self) -> str:
        worker = clock.new_id("worker", clock.now())
        row = self._database.insert(leases).values(worker=worker, expires_at=self._expiry)
        await self._database.run(row.on_conflict_do_nothing())
        return worker

    async def renew(self, worker: str) -> bool:
        """False once the worker has been fenced."""
        renewal = update(leases).where(leases.c.worker == worker).values(expires_at=self._expiry)
        try:
            renewed = await self._database.run(
                renewal.returning(leases.c.worker), seconds=self._patience
            )
        except DatabaseUnavailable as problem:
            # A database that heard us give up was only slow, or had us wait for a lock.
            timed_out = isinstance(problem.__cause__, TimeoutError)
            if timed_out and not self._database.pool.closed_in_order:
                self._database.drop_connections()
            raise
        return bool(renewed)

    async def release(self, worker: str) -> None:
        await self._database.run(delete(leases).where(leases.c.worker == worker), seconds=2)

    async def read(self, worker: str) -> LeaseTimes:
        return LeaseTimes(*(await self._database.poll(self._reading, asker=worker))[0])

    async def fence(self, expired_before: int, *, sparing: str) -> None:
        """The time is given: held up by an outage, this would otherwise fence the living too."""
        expired = (leases.c.expires_at < expired_before) & (leases.c.worker != sparing)
        await self._database.run(delete(leases).where(expired))
        self._on_fence()

    async def held_by(self, worker: str) -> list[tuple[str, bool | None]]:
        """The worker's running responses, and whether each is to be cancelled."""
        return [(row[0], row[1]) for row in await self._database.poll(_HELD, holder=worker)]

    async def adopt(
        self, worker: str, limit: int, *, background: bool, but: Collection[str]
    ) -> list[Orphan]:
        """Give `worker` running responses whose own has no lease, if we understand their events."""
        gone = [row[0] for row in await self._database.poll(_GONE)]
        if not gone:
            return []
        orphans = select(responses.c.id).where(
            responses.c.worker.in_(gone), responses.c.version <= VERSION, responses.c.id.not_in(but)
        )
        if not background:
            orphans = orphans.where(~responses.c.background | responses.c.cancel_requested)
        share = orphans.limit(limit).with_for_update(skip_locked=True).correlate(None)
        adoption = update(responses).where(
            responses.c.id.in_(share), exists().where(leases.c.worker == worker)
        )
        columns = (responses.c[name] for name in Orphan._fields)
        adopted = await self._database.run(adoption.values(worker=worker).returning(*columns))
        return [Orphan(*row) for row in adopted]

    async def give_up(self, response_id: str, worker: str) -> None:
        ours = (responses.c.id == response_id) & (responses.c.worker == worker)
        await self._database.run(update(responses).where(ours).values(worker=NOBODY))

    async def request_cancel(self, response_id: str) -> None:
        running = (responses.c.id == response_id) & responses.c.worker.is_not(None)
        await self._database.run(update(responses).where(running).values(cancel_requested=True))


class OwnLease:
    """This process's lease. After a fence it is a new one, under a new name."""

    def __init__(self, leases: Leases, worker: str) -> None:
        self.worker = worker
        self.has_peers = False  # did another worker hold one, when recovery last looked?
        self._leases = leases
        self._renewing = asyncio.Lock()

    async def renew(self) -> None:
        """Return once `worker` names a live lease."""
        async with self._renewing:
            if not await self._leases.renew(self.worker):
                logger.warning("lease lost", worker=self.worker)
                self.worker = await self._leases.take()


@asynccontextmanager
async def hold_lease(leases: Leases) -> AsyncIterator[OwnLease]:
    lease = OwnLease(leases, await leases.take())
    try:
        yield lease
    finally:
        with anyio.CancelScope(shield=True), suppress(DatabaseUnavailable):  # then it expires
            await leases.release(lease.worker)
