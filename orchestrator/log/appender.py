"""Appending to conversations' logs, which any process may do at any time.

A row is signed with the hash before it, so it must be made for the place that it takes. The events
that wait for one conversation in this process go in together, as one statement. If another process
has taken their place, the second try holds the conversation's lock, and so cannot lose again.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import anyio
from msgspec import json
from sqlalchemy import bindparam, func, null, select
from sqlalchemy.ext.asyncio import AsyncConnection

from orchestrator.core.events import Erased, Event
from orchestrator.log.commit_statement import FLUSHED
from orchestrator.log.database import TIMEOUT_SECONDS, Database, sending_seconds
from orchestrator.log.failures import SMALL_BYTES, DatabaseUnavailable, sqlstate
from orchestrator.log.keyring import Keyring
from orchestrator.log.rows import GENESIS, Row, encode_row, events_in
from orchestrator.log.schema import log_rows
from orchestrator.log.stored_rows import as_stored, inflated

_LOCKS = 0x636F6E76  # any number
_INSERT = f"""WITH locked AS (SELECT pg_advisory_xact_lock({_LOCKS}, hashtext($1)) WHERE {FLUSHED})
INSERT INTO log_rows SELECT r.* FROM locked, unnest($2::log_rows[]) r"""
_LOCK = select(func.pg_advisory_xact_lock(_LOCKS, func.hashtext(bindparam("log_id"))))
_OWN = log_rows.c.log_id == bindparam("log_id")
WITHOUT_CONTENT = select(*(null() if n == "content" else log_rows.c[n] for n in Row._fields))
_LAST = WITHOUT_CONTENT.where(_OWN).order_by(log_rows.c.seq.desc()).limit(1)
_HASHES = select(log_rows.c.hash).where(_OWN, log_rows.c.seq >= bindparam("start"))


class End(NamedTuple):
    """Where a log ended when it was last seen."""

    seq: int = 0
    head: bytes = GENESIS
    erased: bool = False


def end_after(last: Row) -> End:
    events = events_in(last._replace(facts=inflated(last.facts), content=None))
    return End(last.seq + len(events), last.hash, isinstance(events[-1], Erased))


@dataclass(eq=False)
class _Unwritten:
    event: Event
    size: int
    sent: Row | None = None  # it may have gone in, unless `done`
    done: bool = False


@dataclass
class _Queue:
    turn: anyio.Lock = field(default_factory=anyio.Lock)
    waiting: list[_Unwritten] = field(default_factory=list)
    end: End | None = None


class Appender:
    def __init__(self, database: Database, keyring: Keyring) -> None:
        self._database = database
        self._keyring = keyring
        self._queues: dict[str, _Queue] = {}

    async def end_of(self, log_id: str) -> End:
        found = await self._database.run(_LAST, {"log_id": log_id})
        return end_after(Row(*found[0])) if found else End()

    async def append(self, log_id: str, event: Event, seen: End | None = None) -> int | None:
        """Add a sealed event. Return its place, or None if the conversation is erased.

        `seen` saves a read, and does no harm if it is out of date.
        """
        own = _Unwritten(event, len(json.encode(event)))
        queue = self._queues.setdefault(log_id, _Queue())
        queue.waiting.append(own)
        if seen and (queue.end is None or seen.seq > queue.end.seq):
            queue.end = seen
        try:
            with anyio.fail_after(TIMEOUT_SECONDS + sending_seconds(_size(queue.waiting))):
                await queue.turn.acquire()
            try:
                if not own.done:
                    batch = _batch(queue, own)
                    await self._database.write(own.size, partial(self._write, log_id, queue, batch))
            finally:
                queue.turn.release()
        except TimeoutError as error:
            raise DatabaseUnavailable(error) from error
        finally:
            queue.waiting.remove(own)
            if not queue.waiting:
                del self._queues[log_id]
        return own.sent.seq if own.sent else None

    async def _write(self, log_id: str, queue: _Queue, batch: list[_Unwritten]) -> None:
        database = self._database
        if not database.file and not any(each.sent for each in batch):
            try:
                return await self._write_at_known_end(log_id, queue, batch)
            except database.faults as error:
                if not _may_try_again(error):
                    raise
        while True:
            try:
                idle_seconds = TIMEOUT_SECONDS + sending_seconds(_size(batch))
                async with database.transaction(idle_seconds) as connection:
                    end = await self._write_locked(connection, log_id, batch)
                return _finish(queue, batch, end)
            except DatabaseUnavailable as problem:
                if sqlstate(problem.__cause__) != "23505":  # a tombstone is added without the lock
                    raise

    async def _write_at_known_end(
        self, log_id: str, queue: _Queue, batch: list[_Unwritten]
    ) -> None:
        end = queue.end or await self.end_of(log_id)
        if rows := self._place(log_id, end, batch):
            seconds = TIMEOUT_SECONDS + sending_seconds(_size(batch))
            async with self._database.link() as link:
                stored = list(map(as_stored, rows))
                await link.postgres.value(_INSERT, log_id, stored, seconds=seconds)
            end = end_after(rows[-1])
        _finish(queue, batch, end)

    async def _write_locked(
        self, connection: AsyncConnection, log_id: str, batch: list[_Unwritten]
    ) -> End:
        named = {"log_id": log_id}
        if not self._database.file:
            await connection.execute(_LOCK, named)
        if places := [each.sent.seq for each in batch if each.sent]:
            found = await connection.execute(_HASHES, named | {"start": min(places)})
            present = set(found.scalars())
            batch = [each for each in batch if not (each.sent and each.sent.hash in present)]
        last = (await connection.execute(_LAST, named)).first()
        end = end_after(Row(*last)) if last else End()
        rows = self._place(log_id, end, batch)
        if not rows:
            return end
        await connection.execute(log_rows.insert(), [as_stored(row)._asdict() for row in rows])
        return end_after(rows[-1])

    def _place(self, log_id: str, end: End, batch: list[_Unwritten]) -> list[Row]:
        rows = []
        head = end.head
        for seq, each in enumerate(batch, end.seq):
            each.sent = None
            if not end.erased:
                each.sent = encode_row(log_id, seq, head, [each.event], sealed_by=self._keyring)
                head = each.sent.hash
                rows.append(each.sent)
        return rows


def _batch(queue: _Queue, own: _Unwritten) -> list[_Unwritten]:
    """A large event goes alone, so that no other fails with it."""
    if own.size > SMALL_BYTES:
        return [own]
    return [each for each in queue.waiting if not each.done and each.size <= SMALL_BYTES]


def _size(waiting: list[_Unwritten]) -> int:
    return sum(each.size for each in waiting)


def _finish(queue: _Queue, batch: list[_Unwritten], end: End) -> None:
    queue.end = end
    for each in batch:
        each.done = True


def _may_try_again(error: BaseException) -> bool:
    """The place was taken, or the connection was read-only or gone."""
    state = sqlstate(error)
    return state in ("23505", "25006", "57P01") or state[:2] in ("08", "")
