"""Connections, and whose turn it is to have one.

The lease, the commits and the chores each have a pool of one. Everything else shares one pool, in
which the process's own work goes first, and then the tenant that holds the fewest. Tenants never
hold all of it, and one tenant never holds all that tenants may.

The chores that use the shared pool wake together, and each would open a connection that then stays.
So they work `patiently`: they wait a moment for one that is open already.

If the database allows fewer connections than we would open, the shared pool shrinks to what it has,
and gives one up whenever a pool of one is turned away. It tries to grow again after a while.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import anyio
from sqlalchemy.ext.asyncio import AsyncConnection

from orchestrator.concurrency.waiting import Work, cancelled_once
from orchestrator.log.failures import DatabaseBusy, is_out_of_connections

# The tenant whose request is being served. None for the process's own work.
asking_tenant: ContextVar[str | None] = ContextVar("asking_tenant", default=None)
_is_patient: ContextVar[bool] = ContextVar("is_patient", default=False)
T = TypeVar("T")

WAIT_SECONDS = 5  # for a tenant's turn
PATIENT_SECONDS = 0.25  # for an open connection, before another is opened
_SHRUNK_SECONDS = 30
_READ_ONLY_SECONDS = 1  # a session stays read-only after the spell in which it began


@contextmanager
def as_own_work() -> Iterator[None]:
    """For a step of a request that must not be turned away, since it is half done."""
    token = asking_tenant.set(None)
    try:
        yield
    finally:
        asking_tenant.reset(token)


async def patiently(work: Work[T]) -> T:
    """For work that no request waits for."""
    token = _is_patient.set(True)
    try:
        return await work()
    finally:
        _is_patient.reset(token)


class PooledConnection(NamedTuple):
    """One connection, as SQLAlchemy and as the driver have it."""

    connection: AsyncConnection
    postgres: Any  # a `PostgresConnection`, or None on SQLite

    @property
    def is_usable(self) -> bool:
        postgres = self.postgres
        if postgres is None:
            return not self.connection.invalidated
        if postgres.read_only and time.monotonic() - postgres.opened_at > _READ_ONLY_SECONDS:
            return False
        return not postgres.is_closed()

    async def close(self) -> None:
        with anyio.move_on_after(3, shield=True), suppress(Exception):
            await cancelled_once(self._close, unhurried=self.postgres is None)
        if self.postgres:
            self.postgres.terminate()

    async def _close(self) -> None:
        if self.postgres:
            with suppress(Exception):
                await self.postgres.close()
        await self.connection.invalidate()
        await self.connection.close()


class Pool:
    def __init__(
        self,
        connect: Callable[[], Awaitable[PooledConnection]],
        size: int,
        *,
        ahead_of: Pool | None = None,
    ) -> None:
        self.closed_in_order = False  # did the database see the last failed connection go?
        self._connect = connect
        self._full_size = size
        self._ahead_of = ahead_of
        self._shrunk_size = size
        self._shrunk_until = 0.0
        self._idle: list[PooledConnection] = []
        self._turns = 0
        self._waking = 0  # turns whose holders have yet to take a connection, which may be idle
        self._held: dict[str | None, int] = {}  # by tenant
        self._waiting: dict[str | None, dict[asyncio.Future[None], None]] = {}
        self._turn_ended: asyncio.Event | None = None  # while patient work waits
        self._closed = False

    @property
    def _size(self) -> int:
        return self._shrunk_size if time.monotonic() < self._shrunk_until else self._full_size

    async def take(self, tenant: str | None) -> PooledConnection:
        """Always `give_back` what this returns."""
        self.closed_in_order = False
        if not self._turns and self._idle and self._idle[-1].is_usable:  # as for most commits
            self._begin_turn(tenant)
            return self._idle.pop()
        if _is_patient.get():
            await self._wait_for_open_link()
        while True:
            if self._has_room_for(tenant):
                self._begin_turn(tenant)
            else:
                await self._wait_for_turn(tenant)
            try:
                return await self._link()
            except BaseException as error:
                others = self._turns - 1 + len(self._idle)
                crowded = is_out_of_connections(error)
                if crowded:
                    self._shrink_to(others)
                self._end_turn(tenant)
                if crowded and self._ahead_of:
                    await self._ahead_of._give_one_up()
                if not (crowded and others):
                    raise

    async def give_back(
        self, link: PooledConnection, tenant: str | None, *, failed: bool = False
    ) -> None:
        try:
            connections = self._turns - self._waking + len(self._idle)
            if failed or self._closed or connections > self._size:
                await link.close()
                self.closed_in_order = bool(link.postgres and link.postgres.closed_in_order)
            else:
                self._idle.append(link)
        finally:
            self._end_turn(tenant)

    async def close_idle(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def close(self) -> None:
        self._closed = True
        await self.close_idle()

    async def _link(self) -> PooledConnection:
        while self._idle:
            link = self._idle.pop()
            if link.is_usable:
                return link
            await link.close()
        return await self._connect()

    def _shrink_to(self, size: int) -> None:
        self._shrunk_size = max(min(size, self._size), 1)
        self._shrunk_until = time.monotonic() + _SHRUNK_SECONDS

    async def _give_one_up(self) -> None:
        self._shrink_to(self._turns + len(self._idle) - 1)
        if self._idle:
            await self._idle.pop().close()

    def _has_room_for(self, tenant: str | None) -> bool:
        size = self._size
        if self._turns >= size:
            return False
        if tenant is None:
            return True
        held = self._held
        of_tenants = self._turns - held.get(None, 0)
        return of_tenants < max(size - 1, 1) and held.get(tenant, 0) < max(size - 2, 1)

    async def _wait_for_open_link(self) -> None:
        with anyio.move_on_after(PATIENT_SECONDS):
            while not self._idle and 0 < self._turns < self._size:
                self._turn_ended = self._turn_ended or asyncio.Event()
                await self._turn_ended.wait()

    async def _wait_for_turn(self, tenant: str | None) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, {})[turn] = None
        try:
            with anyio.move_on_after(None if tenant is None else WAIT_SECONDS):
                await turn
                return
            raise DatabaseBusy
        except BaseException:
            if turn.done() and not turn.cancelled():
                self._end_turn(tenant)
            elif turn in self._waiting.get(tenant, ()):
                del self._waiting[tenant][turn]
                if not self._waiting[tenant]:
                    del self._waiting[tenant]
            raise
        finally:
            if turn.done() and not turn.cancelled():
                self._waking -= 1

    def _begin_turn(self, tenant: str | None) -> None:
        self._turns += 1
        self._held[tenant] = self._held.get(tenant, 0) + 1

    def _end_turn(self, tenant: str | None) -> None:
        self._turns -= 1
        self._held[tenant] -= 1
        if not self._held[tenant]:
            del self._held[tenant]
        if self._turn_ended:
            self._turn_ended.set()
            self._turn_ended = None
        while self._waiting:
            able = [each for each in self._waiting if self._has_room_for(each)]
            if not able:
                return
            chosen = min(able, key=lambda each: -1 if each is None else self._held.get(each, 0))
            queue = self._waiting.pop(chosen)
            turn = next(iter(queue))
            del queue[turn]
            if queue:
                self._waiting[chosen] = queue  # now behind those that hold as many
            if not turn.done():
                self._begin_turn(chosen)
                self._waking += 1
                turn.set_result(None)
