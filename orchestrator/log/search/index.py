"""Keeping the search index up with the log.

No commit knows of it. The first search starts it, at the present. From there it grows both ways:
over what has come since, and back through what was there before, each newest first. Any process may
add to it. A search does for a moment, so that it finds what has just been written, and a server's
chore does the rest.

Entries are written under the lock that erasures take, and only if their content is still there.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import anyio
from msgspec import Struct
from sqlalchemy import (
    ColumnElement,
    delete,
    exists,
    func,
    select,
    text,
    update,
)
from sqlalchemy.ext.asyncio import AsyncConnection

from orchestrator import clock
from orchestrator.concurrency.beat import next_beat
from orchestrator.core.problems import Problem
from orchestrator.log.database import TIMEOUT_SECONDS, DatabaseUnavailable, sending_seconds
from orchestrator.log.failures import is_read_only, sqlstate
from orchestrator.log.reader import Reader
from orchestrator.log.schema import (
    all_rows,
    log_rows,
    responses,
    search_entries,
    search_progress,
    search_tags,
)
from orchestrator.log.search import sqlite
from orchestrator.log.search.documents import Contents, Document
from orchestrator.log.search.erasure import ERASURE_LOCK, SERVER_TAG
from orchestrator.log.search.terms import every_term

Mode = Literal["auto", "on", "off"]

_BATCH = 50
_PORTION_BYTES = 64 * 1024  # a write keeps erasures waiting, and on SQLite every commit
_POLL_SECONDS = 2
_FIRST_SECONDS = 1  # so that the first search of a small log covers all of it
_SEARCH_SECONDS = 0.05
# A response's first commit comes after the time in its id, and clocks differ.
_LATE_MS = 60_000
_VERY_LATE_MS = 15 * 60_000  # the chore looks this far back now and then
_SWEEP_SECONDS = 300
_WORK_FOR_A_BYTE = 4  # a byte takes the database longer to index than to receive
_NOT_PERMITTED = "42501"
_entries = search_entries.c
_progress = search_progress.c


class Coverage(Struct, frozen=True):
    """What a search has covered."""

    complete: bool
    reaches: int | None = None  # older responses are not in the index yet
    behind: bool = False  # nor are some of the newer ones


class SearchIndex:
    def __init__(self, reader: Reader, mode: Mode = "auto") -> None:
        self.mode = mode
        self._reader = reader
        self._database = reader.database
        self._searched = anyio.Event()

    async def prepare(self, seconds: float = 0, since: int = 0) -> Coverage:
        """Before a search back to `since`. It may spend `seconds` on older responses too."""
        if self.mode == "off":
            raise Problem('Search is switched off by the setting search_index = "off".', status=409)
        try:
            if await self._start():
                seconds = max(seconds, _FIRST_SECONDS)
            deadline = time.monotonic() + max(seconds, _SEARCH_SECONDS)
            behind = not await self._add_newer(deadline)
            if seconds:
                await self._add_older(deadline, since=since)
        except DatabaseUnavailable as problem:
            if not _may_only_read(problem.__cause__):
                raise
            behind = True
        finally:
            self._searched.set()
        progress = await self._progress()
        if progress and progress.oldest <= clock.first_id("resp", since):
            return Coverage(complete=not behind, behind=behind)
        if not progress:
            return Coverage(False, clock.now(), behind)
        # Rounded up, since it is the time of a response that may be another tenant's.
        minutes = math.ceil(clock.time_of(progress.oldest) / 60_000)
        return Coverage(False, minutes * 60_000, behind)

    async def is_in_use(self) -> bool:
        return self.mode != "off" and bool(await self._progress())

    async def keep_up(self) -> None:
        """A server's chore. It does nothing until the index has been started."""
        if self.mode == "off":
            return
        swept = time.monotonic()
        while True:
            with suppress(DatabaseUnavailable):
                if self.mode == "on":
                    await self._start()
                elif not await self._progress():
                    await self._searched.wait()
                    self._searched = anyio.Event()
                sweep = time.monotonic() - swept > _SWEEP_SECONDS
                swept = time.monotonic() if sweep else swept
                await self._add_newer(math.inf, _VERY_LATE_MS if sweep else 0, gently=True)
                if not await self._add_older(time.monotonic() + _POLL_SECONDS, gently=True):
                    continue
            await next_beat(_POLL_SECONDS)

    async def rebuild(self, progress: Callable[[int], None] = lambda responses: None) -> None:
        """Empty it, and fill it again if it is wanted."""
        wanted = self.mode == "on" or (self.mode == "auto" and bool(await self._progress()))
        await self._database.within(None, self._clear)
        if wanted:
            await self._start()
            await self._add_older(math.inf, progress=progress)
            await self._add_newer(math.inf)

    async def _progress(self) -> Any:
        found = await self._database.run(select(search_progress))
        return found[0] if found else None

    async def _start(self) -> bool:
        if await self._progress():
            return False
        until = clock.now() - _LATE_MS
        row = self._database.insert(search_progress).values(
            id=1, oldest=clock.first_id("resp", until), until=until, stale=False, merging=False
        )

        async def create() -> None:
            async with self._database.transaction() as connection:
                for statement in sqlite.CREATE if self._database.file else ():
                    await connection.exec_driver_sql(statement)
                started = await connection.execute(row.on_conflict_do_nothing())
                if started.rowcount and not self._database.file:
                    filler = {"response_id": "", "provisional": False, "periods": ""}
                    await connection.execute(
                        search_entries.insert(), filler | {"terms": every_term()}
                    )

        await self._database.within(TIMEOUT_SECONDS, create)
        return True

    async def _clear(self) -> None:
        tables = (search_progress, search_entries, search_tags)
        if self._database.file:
            statements = [*sqlite.DROP, *(f"DELETE FROM {table.name}" for table in tables)]
        else:
            statements = [f"TRUNCATE {', '.join(table.name for table in tables)}"]
        async with self._database.transaction(idle_seconds=0) as connection:
            await self._lock(connection)
            for statement in statements:
                await connection.exec_driver_sql(statement)

    async def _add_newer(self, deadline: float, look_back: int = 0, gently: bool = False) -> bool:
        """What has begun or ended since the last time. False if time ran out."""
        progress = await self._progress()
        if not progress:
            return True
        until = clock.now() - _LATE_MS
        key = responses.c.id
        recent = key >= clock.first_id("resp", progress.until - look_back)
        unlisted = ~exists().where(_entries.response_id == key)
        provisional = select(_entries.response_id).where(text("provisional"))
        have_ended = self._database.among_found(key, provisional) & responses.c.worker.is_(None)
        for wanted in (recent & unlisted, have_ended):
            batch = await self._newest(wanted)
            while batch:
                await self._add(batch, gently)
                batch = await self._newest(wanted & (key < batch[-1]))
                if batch and time.monotonic() > deadline:
                    return False
        if until - progress.until > _LATE_MS // 2:
            await self._database.run(update(search_progress).values(until=until))
        return True

    async def _add_older(
        self,
        deadline: float,
        *,
        since: int = 0,
        gently: bool = False,
        progress: Callable[[int], None] = lambda responses: None,
    ) -> bool:
        """False if time ran out."""
        while True:
            found = await self._progress()
            if not found or found.oldest <= clock.first_id("resp", since):
                return True
            if time.monotonic() > deadline:
                return False
            batch = await self._newest(responses.c.id < found.oldest)
            if batch:
                await self._add(batch, gently)
            moved = update(search_progress).values(oldest=batch[-1] if len(batch) == _BATCH else "")
            await self._database.run(moved.where(_progress.oldest == found.oldest))
            progress(len(batch))

    async def _newest(self, wanted: ColumnElement[bool]) -> list[str]:
        query = select(responses.c.id).where(wanted).order_by(responses.c.id.desc()).limit(_BATCH)
        return [row.id for row in await self._database.run_planned(query)]

    async def _add(self, response_ids: Sequence[str], gently: bool) -> None:
        began = time.monotonic()
        documents = await Contents(self._reader).documents(response_ids)
        for portion, size in _portions(documents):
            seconds = TIMEOUT_SECONDS + sending_seconds(_WORK_FOR_A_BYTE * size)
            await self._database.within(seconds, partial(self._write, portion))
            if gently:  # at least half of the time is left to requests
                await anyio.sleep(time.monotonic() - began)
                began = time.monotonic()

    async def _lock(self, connection: AsyncConnection) -> None:
        if not self._database.file:
            await connection.execute(select(func.pg_advisory_xact_lock(ERASURE_LOCK)))

    async def _write(self, documents: Sequence[Document]) -> None:
        among = self._database.among
        keys = [each.response_id for each in documents]
        logs = {key for d in documents for key in (d.response_id, d.conversation) if key}
        theirs = among(_entries.response_id, keys)
        unerased = select(all_rows.c.log_id).where(
            among(all_rows.c.log_id, logs), all_rows.c.seq == 0, all_rows.c.salt.is_not(None)
        )
        async with self._database.transaction() as connection:
            await self._lock(connection)
            again = await connection.scalars(
                select(_entries.response_id).where(theirs, _entries.provisional)
            )
            await connection.execute(
                delete(search_entries).where(among(_entries.response_id, set(again)))
            )
            done = set(await connection.scalars(select(_entries.response_id).where(theirs)))
            kept = set(await connection.scalars(unerased))
            new = [each for each in documents if each.response_id not in done]
            outdated = await self._outdated(connection, new)
            entries = [entry for each in new for entry in _entries_of(each, kept, outdated)]
            tags = [
                {"tag": tag, "response_id": each.response_id}
                for each in new
                for tag in each.tags
                if each.response_id in kept or tag.startswith(SERVER_TAG)
            ]
            if entries:
                await connection.execute(search_entries.insert().inline(), entries)
            if tags:
                adding = self._database.insert(search_tags).on_conflict_do_nothing()
                await connection.execute(adding, tags)

    async def _outdated(
        self, connection: AsyncConnection, documents: Sequence[Document]
    ) -> set[str]:
        """Those whose earlier turn is now erased or hidden, or whose conversation has grown."""
        among = self._database.among
        earlier = {each.follows for each in documents if each.follows}
        unerased = among(responses.c.id, earlier) & responses.c.erased_at.is_(None)
        still_there = set(await connection.scalars(select(responses.c.id).where(unerased)))
        outdated = {d.response_id for d in documents if d.follows and d.follows not in still_there}
        for each in documents:
            if each.conversation_end is not None:
                row = log_rows.c
                later = exists().where(
                    row.log_id == each.conversation, row.seq > each.conversation_end
                )
                if await connection.scalar(select(later)):
                    outdated.add(each.response_id)
        return outdated


def _portions(documents: Sequence[Document]) -> Iterator[tuple[list[Document], int]]:
    portion: list[Document] = []
    size = 0
    for document in documents:
        portion.append(document)
        size += len(document.entry) + len(document.added)
        if size >= _PORTION_BYTES or document is documents[-1]:
            yield portion, size
            portion = []
            size = 0


def _entries_of(
    document: Document, kept: set[str], outdated: set[str]
) -> Iterator[dict[str, object]]:
    """One at least, which shows that the response has been seen."""
    row = {
        "response_id": document.response_id,
        "conversation": None,
        "follows": document.follows,
        "provisional": document.running or document.response_id in outdated,
        "periods": document.periods,
    }
    if document.response_id not in kept:
        yield {**row, "periods": "", "terms": b""}
        return
    yield {**row, "terms": document.entry}
    if document.added and document.conversation in kept:
        yield {**row, "terms": document.added, "conversation": document.conversation}


def _may_only_read(error: BaseException | None) -> bool:
    """As an auditor's connection may. It searches what others have indexed."""
    if error is None:
        return False
    on_sqlite = getattr(getattr(error, "orig", None), "sqlite_errorname", "")
    return is_read_only(error) or sqlstate(error) == _NOT_PERMITTED or "READONLY" in on_sqlite
