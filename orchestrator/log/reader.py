"""Reading the log. It needs no secret, engine or tool."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from msgspec import json
from sqlalchemy import ARRAY, Text, any_, bindparam, exists, func, literal, null, select, text

from orchestrator import clock
from orchestrator.core.events import Ended, Event, Requested
from orchestrator.core.fold import fold
from orchestrator.core.ids import is_log_id
from orchestrator.core.problems import Problem
from orchestrator.core.state import State
from orchestrator.log.counted import PORTION_BYTES, CountedQuery
from orchestrator.log.database import Database
from orchestrator.log.rows import Row, unpack
from orchestrator.log.schema import log_rows, responses, templates
from orchestrator.memory.large_work import aside_if_large

MAX_NAMED_BYTES = 128 * 1024 * 1024
_PAGE_ROWS = 1024  # a query costs as much as some hundreds of rows
_IDS_PER_QUERY = 200
_PAGE = (
    select(log_rows)
    .where(log_rows.c.log_id == bindparam("log_id"), log_rows.c.seq >= bindparam("start"))
    .order_by(log_rows.c.seq)
    .limit(_PAGE_ROWS)
)
_NEWS = """SELECT r.* FROM {each}(:wanted) w CROSS JOIN log_rows r
WHERE r.log_id = w.key AND r.seq >= CAST(w.value AS integer) ORDER BY r.log_id, r.seq"""
_ERASED_IN = select(
    exists().where(responses.c.root == bindparam("root"), responses.c.erased_at.is_not(None))
)
_ERASURES = select(func.max(responses.c.erased_at)).where(responses.c.erased_at.is_not(None))
_NEXT_STAMPS = (  # whole stamps: the responses that were erased together share one
    select(responses.c.erased_at)
    .where(responses.c.erased_at > bindparam("stamp"))
    .order_by(responses.c.erased_at)
    .limit(_PAGE_ROWS)
    .correlate(None)
)
_ERASED_AFTER = select(responses.c.id, responses.c.root, responses.c.erased_at).where(
    responses.c.erased_at > bindparam("stamp"), responses.c.erased_at.in_(_NEXT_STAMPS)
)
NOT_HIDDEN = responses.c.visible & responses.c.erased_at.is_(None)  # `Ownership.hidden`, in SQL


class Stored(NamedTuple):
    """A response, folded from its rows."""

    state: State
    seq: int  # of the next event
    head: bytes  # the last row's hash
    final_hash: bytes | None  # the hash of the row that ended it, where its children start
    size: int


def restore(rows: Sequence[Row]) -> Stored:
    events: list[Event] = []
    final_hash = None
    for row in rows:
        events += unpack(row)
        if isinstance(events[-1], Ended):
            final_hash = row.hash
    size = sum(len(row.content or b"") for row in rows)
    return Stored(fold(events), len(events), rows[-1].hash, final_hash, size)


def _events_of(rows: Sequence[Row]) -> list[Event]:
    return [event for row in rows for event in unpack(row)]


def _restore_each(rows: Sequence[Row]) -> dict[str, Stored]:
    return {key: restore(list(own)) for key, own in groupby(rows, lambda row: row.log_id)}


class Logs(ABC):
    """Somewhere to read logs from: the database, or an exported bundle."""

    @abstractmethod
    def pages(self, log_id: str, start: int = 0) -> AsyncIterator[list[Row]]:
        """A log's rows from event `start` on, a bounded number at a time."""

    @abstractmethod
    async def lineage(self, response_id: str) -> list[str]:
        """The ids of a session: the response's ancestors, oldest first, and then its own."""

    @abstractmethod
    async def template(self, digest: str) -> str | None: ...

    async def rows(self, log_id: str) -> list[Row]:
        return [row async for page in self.pages(log_id) for row in page]

    async def events(self, log_id: str) -> list[Event]:
        return await aside_if_large(partial(_events_of, await self.rows(log_id)))

    async def load(self, response_id: str) -> Stored | None:
        rows = await self.rows(response_id) if response_id.startswith("resp_") else []
        return await aside_if_large(partial(restore, rows)) if rows else None

    async def load_many(self, response_ids: Iterable[str]) -> dict[str, Stored]:
        return {key: stored for key in response_ids if (stored := await self.load(key))}

    async def load_portions(self, response_ids: Sequence[str]) -> AsyncIterator[dict[str, Stored]]:
        """`load_many`, in order and a few at a time, for a reader who keeps only part of each."""
        yield await self.load_many(response_ids)

    async def has_erasure(self, root: str) -> bool:
        """False only if no response of the session can have been erased."""
        return True


class Reader(Logs):
    def __init__(self, database: Database) -> None:
        self.database = database
        key = log_rows.c.log_id
        # On Postgres each length of an IN list would cost a round trip to prepare.
        named = key == any_(bindparam("ids", type_=ARRAY(Text)))
        if database.file:
            named = key.in_(bindparam("ids", expanding=True))
        logs = select(log_rows).where(named).order_by(key, log_rows.c.seq)
        self._logs = CountedQuery(database, logs)
        self._page = CountedQuery(database, _PAGE)
        self._news = text(_NEWS.format(each="json_each" if database.file else "json_each_text"))

    async def pages(self, log_id: str, start: int = 0) -> AsyncIterator[list[Row]]:
        while is_log_id(log_id):
            found, more = await self._page.portion({"log_id": log_id, "start": start})
            if found:
                yield found
            if len(found) < _PAGE_ROWS and not more:
                return
            start = found[-1].seq + 1

    async def load_many(self, response_ids: Iterable[str]) -> dict[str, Stored]:
        loaded: dict[str, Stored] = {}
        async for portion in self.load_portions(list(response_ids)):
            loaded |= portion
        return loaded

    async def load_portions(self, response_ids: Sequence[str]) -> AsyncIterator[dict[str, Stored]]:
        for start in range(0, len(response_ids), _IDS_PER_QUERY):
            wanted = list(response_ids[start : start + _IDS_PER_QUERY])
            rows = await self._logs.if_small({"ids": wanted})
            if rows is not None:
                yield _restore_each(rows)
                continue
            sizes = await self.sizes(wanted)
            portion = []
            size = 0
            for key in wanted:
                portion.append(key)
                size += sizes.get(key, 0)
                if size >= PORTION_BYTES or key == wanted[-1]:
                    yield await self._load_sized(portion, size)
                    portion = []
                    size = 0

    async def _load_sized(self, response_ids: list[str], size: int) -> dict[str, Stored]:
        rows = await self._logs.of_size({"ids": response_ids}, size)
        return await aside_if_large(partial(_restore_each, rows))

    async def sizes(self, log_ids: Sequence[str]) -> dict[str, int]:
        """How many bytes of content each log has, without reading them."""
        key = log_rows.c.log_id
        query = select(key, func.sum(func.length(log_rows.c.content))).group_by(key)
        found = await self.database.run(query.where(self.database.among(key, log_ids)))
        return {log_id: size or 0 for log_id, size in found}

    async def load_named(self, response_ids: Collection[str], tenant: str) -> dict[str, Stored]:
        """A tenant's responses that a request names. A few bytes can name a great deal."""
        wanted = list(response_ids)
        own = []
        for start in range(0, len(wanted), _IDS_PER_QUERY):
            named = self.database.among(responses.c.id, wanted[start : start + _IDS_PER_QUERY])
            query = select(responses.c.id).where(named, responses.c.tenant == tenant)
            own += [row.id for row in await self.database.run(query)]
        if len(own) > 1 and sum((await self.sizes(own)).values()) > MAX_NAMED_BYTES:
            why = (
                f"The responses that this input refers to hold over {MAX_NAMED_BYTES} bytes. "
                "Send the items themselves, or use previous_response_id."
            )
            raise Problem(why, status=413, code="request_too_large", param="input")
        return await self.load_many(own)

    async def ends(self, log_id: str) -> list[Row]:
        """A log's first and last rows, without their content."""
        own = log_rows.c.log_id == log_id
        last = select(func.max(log_rows.c.seq)).where(own).correlate(None).scalar_subquery()
        columns = (null() if each.name == "content" else each for each in log_rows.c)
        query = select(*columns).where(own, log_rows.c.seq.in_([0, last])).order_by(log_rows.c.seq)
        return [Row(*row) for row in await self.database.run(query)] if is_log_id(log_id) else []

    async def news(self, wanted: Mapping[str, int]) -> dict[str, list[Row]]:
        """For many logs at once, the rows from a given event on."""
        found = await self.database.run(self._news, {"wanted": json.encode(wanted).decode()})
        return {key: [Row(*row) for row in rows] for key, rows in groupby(found, lambda r: r[0])}

    async def lineage(self, response_id: str) -> list[str]:
        if not is_log_id(response_id):
            return []
        start = select(responses.c.id, responses.c.parent, literal(0).label("depth"))
        chain = start.where(responses.c.id == response_id).cte(recursive=True)
        older = select(responses.c.id, responses.c.parent, chain.c.depth + 1)
        chain = chain.union_all(older.where(responses.c.id == chain.c.parent))
        found = await self.database.run(select(chain.c.id).order_by(chain.c.depth.desc()))
        return [row.id for row in found]

    async def children(self, parent: Requested) -> list[str]:
        """The visible responses that continue one, newest first."""
        # Ids sort by time, so an index bounds the search. An hour allows for unequal clocks.
        since = clock.new_id("resp", parent.at - 3_600_000)
        query = select(responses.c.id).where(
            responses.c.tenant == parent.tenant,
            NOT_HIDDEN,
            responses.c.id > since,
            responses.c.parent == parent.id,
        )
        return [row.id for row in await self.database.run(query.order_by(responses.c.id.desc()))]

    async def visible_to(
        self, tenant: str, after: str | None, limit: int, *, oldest_first: bool
    ) -> list[str]:
        key = responses.c.id
        query = select(key).where(responses.c.tenant == tenant, NOT_HIDDEN)
        if after:
            query = query.where(key > after if oldest_first else key < after)
        found = await self.database.run(
            query.order_by(key if oldest_first else key.desc()).limit(limit)
        )
        return [row.id for row in found]

    async def has_erasure(self, root: str) -> bool:
        return await self.database.holds(_ERASED_IN, root=root)

    async def last_erasure(self) -> int:
        """The stamp of the latest one. Stamps grow in the order of commits."""
        return int((await self.database.run(_ERASURES))[0][0] or 0)

    async def erased_after(self, stamp: int) -> tuple[int, dict[str, str]]:
        """The next responses to have been erased, each with its root, and their last stamp."""
        found = await self.database.run(_ERASED_AFTER, {"stamp": stamp})
        last = max((row.erased_at for row in found), default=stamp)
        return last, {row.id: row.root for row in found}

    async def roots(self, log_ids: Sequence[str]) -> dict[str, str]:
        """For each log, the id of its session or conversation."""
        roots = {log_id: log_id for log_id in log_ids}
        for start in range(0, len(log_ids), _IDS_PER_QUERY):
            named = self.database.among(responses.c.id, log_ids[start : start + _IDS_PER_QUERY])
            found = await self.database.run(select(responses.c.id, responses.c.root).where(named))
            roots |= {row.id: row.root for row in found}
        return roots

    async def template(self, digest: str) -> str | None:
        found = await self.database.run(
            select(templates.c.source).where(templates.c.hash == digest)
        )
        return found[0].source.decode() if found else None
