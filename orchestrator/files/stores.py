"""Vector stores: which files they hold, in which batches, and how far each has been read."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, NamedTuple

import anyio
from msgspec import json
from sqlalchemy import BigInteger, ColumnElement, and_, cast, func, select, text, update
from sqlalchemy.ext.asyncio import AsyncConnection

from orchestrator import clock
from orchestrator.core.access import Caller
from orchestrator.core.problems import Problem, not_found
from orchestrator.files.chunks import Chunking, of_file
from orchestrator.files.filters import Value
from orchestrator.files.keywords import SQLITE_INDEX
from orchestrator.files.own_files import BY_NAME
from orchestrator.files.rows import AnyRow, FilePaging, in_transaction, page_of, seen_by, storable
from orchestrator.files.uploads import Uploads, files_of
from orchestrator.files.wakeup import Wakeup
from orchestrator.log.database import Database
from orchestrator.log.file_tables import (
    file_batches,
    file_chunks,
    files,
    store_files,
    take_out,
    vector_stores,
)

DAY_MS = 86_400_000
_ACTIVITY_MS = 60_000  # a search notes its time no more often than this
_CHUNKS_AT_ONCE = 64
_store = vector_stores.c
_file = store_files.c


class Addition(NamedTuple):
    file_id: str
    attributes: Mapping[str, Value] = {}
    chunking: Chunking = Chunking()


class FileCounts(NamedTuple):
    files: Counter[str]  # by status
    text_bytes: int


def has_expired(store: AnyRow) -> bool:
    return bool(store.expired or (store.expires_at and store.expires_at <= clock.now()))


def check_not_expired(store: AnyRow, param: str | None = None) -> None:
    if has_expired(store):
        why = f"The vector store {store.id!r} has expired. Create another."
        raise Problem(why, code="vector_store_expired", param=param)


class Stores:
    def __init__(self, database: Database, uploads: Uploads, wakeup: Wakeup) -> None:
        self._database = database
        self._uploads = uploads
        self._wakeup = wakeup

    async def create(
        self,
        caller: Caller,
        additions: Sequence[Addition] = (),
        *,
        name: str = "",
        description: str | None = None,
        metadata: Mapping[str, str] = {},
        idle_days: int | None = None,
    ) -> AnyRow:
        now = clock.now()
        row = vector_stores.insert().values(
            id=clock.new_id("vs", now),
            tenant=caller.tenant,
            owner=caller.user,
            name=name,
            description=description,
            metadata=json.encode(metadata).decode(),
            salt=os.urandom(16),
            created_at=now,
            last_active_at=now,
            idle_days=idle_days,
            expires_at=idle_days and now + idle_days * DAY_MS,
            expired=False,
        )

        async def write(connection: AsyncConnection) -> AnyRow:
            for statement in SQLITE_INDEX if self._database.file else ():
                await connection.exec_driver_sql(statement)
            store = (await connection.execute(row.returning(vector_stores))).one()
            await self._add(connection, store, caller, additions, None)
            return store

        store = await in_transaction(self._database, write)
        self._wakeup.set()
        return store

    async def get(self, store_id: str, caller: Caller, param: str | None = None) -> AnyRow:
        store = await self.find(store_id, caller)
        if store is None:
            raise not_found("vector store", store_id[:100], param)
        return store

    async def find(self, store_id: str, caller: Caller) -> AnyRow | None:
        query = select(vector_stores).where(seen_by(vector_stores, caller))
        if store_id.startswith(BY_NAME):  # not a user's, who could put other files under that name
            named = (_store.name == storable(store_id)) & (_store.owner == caller.confined_to)
            query = query.where(named).order_by(_store.id.desc()).limit(1)
        else:
            query = query.where(_store.id == storable(store_id))
        return next(iter(await self._database.run(query)), None)

    async def page(self, caller: Caller, page: FilePaging) -> tuple[Sequence[AnyRow], bool]:
        query = select(vector_stores).where(seen_by(vector_stores, caller))
        return await page_of(self._database, query, _store.id, page)

    async def change(self, store: AnyRow, changes: Mapping[str, Any]) -> AnyRow:
        """Any change counts as activity."""
        check_not_expired(store)
        now = clock.now()
        values = {**changes, "last_active_at": now}
        days = changes.get("idle_days", cast(_store.idle_days, BigInteger))
        values["expires_at"] = None if days is None else days * DAY_MS + now
        changing = update(vector_stores).where(_store.id == store.id).values(values)
        for changed in await self._database.run(changing.returning(vector_stores)):
            if changes.get("idle_days"):
                self._wakeup.set()
            return changed
        raise not_found("vector store", store.id)

    async def note_use(self, store: AnyRow) -> None:
        if clock.now() - store.last_active_at > _ACTIVITY_MS:
            await self.change(store, {})

    async def add(
        self, store: AnyRow, caller: Caller, additions: Sequence[Addition], *, batch: bool = False
    ) -> str | None:
        """All or none. It returns the batch's id. A file that is there already is read again."""
        await self.change(store, {})
        now = clock.now()
        batch_id = clock.new_id("vsfb", now) if batch else None

        async def write(connection: AsyncConnection) -> None:
            # The lock keeps a deletion from missing these files.
            there = select(_store.id).where(_store.id == store.id).with_for_update()
            if not await connection.scalar(there):
                raise not_found("vector store", store.id)
            if batch_id:
                row = {"id": batch_id, "store_id": store.id, "created_at": now, "cancelled": False}
                await connection.execute(file_batches.insert(), row)
            await self._add(connection, store, caller, additions, batch_id)

        await in_transaction(self._database, write)
        self._wakeup.set()
        return batch_id

    async def _add(
        self,
        connection: AsyncConnection,
        store: AnyRow,
        caller: Caller,
        additions: Sequence[Addition],
        batch_id: str | None,
    ) -> None:
        by_id = {storable(each.file_id): each for each in additions}
        if not by_id:
            return
        among = self._database.among
        named = select(files.c.id, files.c.size).where(among(files.c.id, by_id), files_of(caller))
        found = await connection.execute(named.with_for_update(read=True))
        sizes = {row.id: row.size for row in found}
        for file_id in by_id.keys() - sizes.keys():
            raise not_found("file", file_id[:100], "file_id")
        await take_out(connection, among(_file.file_id, by_id) & (_file.store_id == store.id))
        await self._uploads.allowance.take(connection, store.tenant, sum(sizes.values()))
        rows = [
            {
                "store_id": store.id,
                "file_id": file_id,
                "batch_id": batch_id,
                "tenant": store.tenant,
                "size": sizes[file_id],
                "created_at": clock.now(),
                "attributes": json.encode(each.attributes).decode(),
                "chunk_tokens": each.chunking.tokens,
                "overlap_tokens": each.chunking.overlap,
                "status": "in_progress",
                "pending": True,
            }
            for file_id, each in by_id.items()
        ]
        await connection.execute(store_files.insert().inline(), rows)

    async def tallies(
        self, store_ids: Sequence[str], batch_id: str | None = None
    ) -> list[FileCounts]:
        sums = select(_file.store_id, _file.status, func.count(), func.sum(_file.text_bytes))
        sums = sums.where(self._database.among(_file.store_id, store_ids))
        if batch_id:
            sums = sums.where(_file.batch_id == batch_id)
        counts: dict[str, Counter[str]] = {store_id: Counter() for store_id in store_ids}
        sizes: Counter[str] = Counter()
        for row in await self._database.run(sums.group_by(_file.store_id, _file.status)):
            counts[row.store_id][row.status] = row[2]
            sizes[row.store_id] += int(row[3])
            self._resume_if(row.status == "in_progress")
        return [FileCounts(counts[store_id], sizes[store_id]) for store_id in store_ids]

    async def until_read(self, store_ids: Sequence[str], seconds: float) -> None:
        unread = select(_file.number).where(
            self._database.among(_file.store_id, store_ids),
            text("pending"),
            _file.status == "in_progress",
        )
        deadline = anyio.current_time() + seconds
        pause = 0.01
        while await self._database.run(unread.limit(1)) and anyio.current_time() < deadline:
            self._wakeup.set()
            await anyio.sleep(pause)
            pause = min(pause * 1.5, 0.5)

    def _resume_if(self, unfinished: bool) -> None:
        """Whoever was reading the file may have ended, with nobody here told of it."""
        if unfinished:
            self._wakeup.set()

    async def file(self, store: AnyRow, file_id: str) -> AnyRow:
        query = select(store_files).where(_is_file(store, file_id))
        for file in await self._database.run(query):
            self._resume_if(file.pending)
            return file
        raise not_found("file of this vector store", file_id[:100])

    async def files(
        self,
        store: AnyRow,
        page: FilePaging,
        status: str | None = None,
        batch_id: str | None = None,
    ) -> tuple[Sequence[AnyRow], bool]:
        query = select(store_files).where(_file.store_id == store.id)
        if status:
            query = query.where(_file.status == status)
        if batch_id:
            query = query.where(_file.batch_id == batch_id)
        # By id, so that a cursor still works once its file has been deleted.
        return await page_of(self._database, query, _file.file_id, page)

    async def set_attributes(
        self, store: AnyRow, file_id: str, attributes: Mapping[str, Value]
    ) -> AnyRow:
        changing = update(store_files).where(_is_file(store, file_id))
        await self._database.run(changing.values(attributes=json.encode(attributes).decode()))
        return await self.file(store, file_id)

    async def text_of(self, file: AnyRow) -> AsyncIterator[str]:
        """As it was read, in pieces."""
        key = file_chunks.c.number
        query = select(key, file_chunks.c.overlap, file_chunks.c.text)
        query = query.where(of_file(file_chunks, file.number)).order_by(key).limit(_CHUNKS_AT_ONCE)
        after = 0
        while rows := await self._database.run(query.where(key > after)):
            yield "".join(row.text[row.overlap :] for row in rows)
            after = rows[-1].number

    async def batch(self, store: AnyRow, batch_id: str) -> AnyRow:
        named = (file_batches.c.id == storable(batch_id)) & (file_batches.c.store_id == store.id)
        for batch in await self._database.run(select(file_batches).where(named)):
            return batch
        raise not_found("file batch", batch_id[:100])

    async def cancel(self, batch: AnyRow) -> None:
        """Its files that have been read stay. The others are left pending, to be cleared up."""

        async def write(connection: AsyncConnection) -> None:
            ours = (_file.store_id == batch.store_id) & (_file.batch_id == batch.id)
            unread = update(store_files).where(ours, _file.status == "in_progress")
            if (await connection.execute(unread.values(status="cancelled"))).rowcount:
                named = update(file_batches).where(file_batches.c.id == batch.id)
                await connection.execute(named.values(cancelled=True))

        await in_transaction(self._database, write)
        self._wakeup.set()


def _is_file(store: AnyRow, file_id: str) -> ColumnElement[bool]:
    return and_(_file.file_id == storable(file_id), _file.store_id == store.id)
