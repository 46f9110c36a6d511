"""Deleting files and stores: on request, when they expire, and when they have aged.

One transaction deletes a file's bytes and takes it out of every search. Its chunks go afterwards,
a few at a time, so that no commit waits long. Any process carries that on.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio
from sqlalchemy import ColumnElement, delete, exists, func, select, text, true, update
from sqlalchemy.ext.asyncio import AsyncConnection

from orchestrator import clock
from orchestrator.core.access import Caller
from orchestrator.files.chunks import of_file
from orchestrator.files.rows import in_transaction, owner_named, seen_by
from orchestrator.files.stores import DAY_MS
from orchestrator.files.wakeup import Wakeup
from orchestrator.log.container_tables import containers
from orchestrator.log.database import Database, DatabaseUnavailable
from orchestrator.log.file_tables import (
    file_batches,
    file_chunks,
    file_vectors,
    files,
    remove_containers,
    remove_files,
    store_files,
    take_out,
    vector_stores,
)
from orchestrator.log.store import Store

_CHUNKS_AT_ONCE = 128
_ROWS_AT_ONCE = 16
_REQUEST_SECONDS = 2  # a request deletes chunks for so long, and leaves the rest to the chore
_RETRY_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 3600
_ALWAYS = true()
_store = vector_stores.c
_MAY_EXPIRE = text("vector_stores.expires_at IS NOT NULL AND NOT expired")  # as in its index

Step = Callable[..., Awaitable[object]]


async def delete_chunks(
    database: Database,
    number: int,
    deadline: float = math.inf,
    only_if: ColumnElement[bool] = _ALWAYS,
) -> bool:
    """Those of one row of `store_files`, with their vectors. False if time ran out."""
    for table in (file_vectors, file_chunks):
        key = table.c.number
        some = select(key).where(of_file(table, number)).limit(_CHUNKS_AT_ONCE)
        deleting = delete(table).where(key.in_(some), only_if).returning(key)
        while await database.run(deleting):
            if anyio.current_time() > deadline:
                return False
    return True


async def _empty_stores(connection: AsyncConnection, which: ColumnElement[bool]) -> None:
    named = select(_store.id).where(which)
    await connection.execute(update(vector_stores).where(which).values(expired=True))
    await take_out(connection, store_files.c.store_id.in_(named))
    await connection.execute(delete(file_batches).where(file_batches.c.store_id.in_(named)))


async def _remove_stores(connection: AsyncConnection, which: ColumnElement[bool]) -> None:
    await _empty_stores(connection, which)
    await connection.execute(delete(vector_stores).where(which))


class Removal:
    def __init__(self, store: Store, wakeup: Wakeup, retention_days: float | None) -> None:
        self._database = store.database
        self._scrubber = store.scrubber
        self._wakeup = wakeup
        self._retention_days = retention_days

    async def delete_file(self, file_id: str) -> None:
        await self._each(remove_files, files.c.id, files.c.id == file_id)
        await self._finish_request()

    async def delete_store(self, store_id: str) -> None:
        await self._each(_remove_stores, _store.id, _store.id == store_id)
        await self._finish_request()

    async def delete_container(self, container_id: str) -> None:
        await self._each(remove_containers, containers.c.id, containers.c.id == container_id)
        await self._finish_request()

    async def take_out(self, number: int) -> None:
        which = store_files.c.number == number
        await in_transaction(self._database, partial(take_out, which=which))
        await self._finish_request()

    async def erase_user(self, caller: Caller, user: str) -> tuple[int, int]:
        """How many files and how many stores were theirs."""
        their_files = seen_by(files, caller) & (files.c.owner == owner_named(user))
        their_stores = seen_by(vector_stores, caller) & (_store.owner == owner_named(user))
        file_count = await self._each(remove_files, files.c.id, their_files)
        store_count = await self._each(_remove_stores, _store.id, their_stores)
        theirs = seen_by(containers, caller) & (containers.c.owner == owner_named(user))
        await self._each(remove_containers, containers.c.id, theirs)
        await self._finish_request()
        return file_count, store_count

    async def prune(self, *, dry_run: bool = False) -> tuple[int, int]:
        """Stores that have been idle for the period, and files as old that no other store has."""
        assert self._retention_days
        cutoff = clock.now() - int(self._retention_days * DAY_MS)
        in_use = exists().where(
            store_files.c.file_id == files.c.id,
            store_files.c.store_id == _store.id,
            _store.last_active_at >= cutoff,
        )
        aged = (files.c.created_at < cutoff) & ~in_use
        idle = _store.last_active_at < cutoff
        if dry_run:
            counts = (select(func.count()).where(each).scalar_subquery() for each in (aged, idle))
            file_count, store_count = (await self._database.run(select(*counts)))[0]
        else:
            store_count = await self._each(_remove_stores, _store.id, idle)
            file_count = await self._each(remove_files, files.c.id, aged)
            await self._delete_leftovers(changed=bool(file_count or store_count))
        return file_count, store_count

    async def keep_removing(self) -> None:
        """A chore. It sleeps until something is due, or it is woken."""
        pause = min((self._retention_days or math.inf) * DAY_MS / 10_000, _LONGEST_PAUSE_SECONDS)
        next_pruning = 0 if self._retention_days else math.inf
        while True:
            woken = self._wakeup.next
            seconds: float = _RETRY_SECONDS
            with suppress(DatabaseUnavailable):
                if anyio.current_time() >= next_pruning:
                    await self.prune()
                    next_pruning = anyio.current_time() + max(pause, 0.1)
                seconds = min(await self._expire(), next_pruning - anyio.current_time())
            with anyio.move_on_after(seconds):
                await woken.wait()
                await anyio.sleep(_RETRY_SECONDS / 4)  # so that many wake-ups are one

    async def _expire(self) -> float:
        """It returns the seconds until the next expiry."""
        now = clock.now()
        count = await self._each(remove_files, files.c.id, files.c.expires_at <= now)
        count += await self._each(
            remove_containers, containers.c.id, containers.c.expires_at <= now
        )
        await self._each(_empty_stores, _store.id, (_store.expires_at <= now) & _MAY_EXPIRE)
        await self._delete_leftovers(changed=bool(count))
        first = (
            select(func.min(files.c.expires_at)).where(files.c.expires_at.is_not(None)),
            select(func.min(_store.expires_at)).where(_MAY_EXPIRE),
            select(func.min(containers.c.expires_at)),
        )
        times = (await self._database.run(select(*(each.scalar_subquery() for each in first))))[0]
        return float(min(filter(None, times), default=math.inf) - clock.now()) / 1000

    async def _each(self, step: Step, key: ColumnElement[str], which: ColumnElement[bool]) -> int:
        count = 0
        while found := await self._database.run(select(key).where(which).limit(_ROWS_AT_ONCE)):
            some = self._database.among(key, [row[0] for row in found])
            await in_transaction(self._database, partial(step, which=some))
            count += len(found)
        return count

    async def _finish_request(self) -> None:
        self._wakeup.set()
        await self._delete_leftovers(anyio.current_time() + _REQUEST_SECONDS, changed=True)

    async def _delete_leftovers(self, deadline: float = math.inf, *, changed: bool) -> None:
        number = store_files.c.number
        removed = select(number).where(store_files.c.store_id.is_(None)).limit(1)
        while anyio.current_time() < deadline and (found := await self._database.run(removed)):
            changed = True
            if await delete_chunks(self._database, found[0].number, deadline):
                await self._database.run(delete(store_files).where(number == found[0].number))
        if changed:
            await self._scrubber.scrub()
