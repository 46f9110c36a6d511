"""Reading the log. It needs no secret, engine or tool."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from msgspec import json
from sqlalchemy import (
    JSON,
    ColumnElement,
    FromClause,
    Integer,
    Table,
    Text,
    bindparam,
    cast,
    exists,
    func,
    literal_column,
    select,
)

from orchestrator import clock
from orchestrator.core.access import Caller, Ownership
from orchestrator.core.events import Event, Requested
from orchestrator.core.fold import fold
from orchestrator.core.ids import is_log_id
from orchestrator.core.problems import Problem
from orchestrator.core.state import State
from orchestrator.log.database import Database
from orchestrator.log.row_query import PORTION_BYTES, RowQuery, size_of
from orchestrator.log.rows import Row, events_in, events_to_fold, parts_of
from orchestrator.log.schema import all_rows, log_rows, responses, templates
from orchestrator.log.trimming import only_history, only_history_if_sound, without_request
from orchestrator.memory.large_work import aside_if_large

MAX_NAMED_BYTES = 128 * 1024 * 1024
_PAGE_ROWS = 1024  # a query costs as much as some hundreds of rows
_IDS_PER_QUERY = 200
_SMALL_TOGETHER_BYTES = 512 * 1024
_RUNS_TO_KEEP_A_PLAN = 6  # Postgres plans a statement anew for each of its first five
_HAS_ROWS = exists().where(log_rows.c.log_id == bindparam("root"))
_IS_THERE = select(_HAS_ROWS)
_ERASED_IN = select(
    exists().where(responses.c.root == bindparam("root"), responses.c.erased_at.is_not(None))
    | ~_HAS_ROWS  # it has been purged since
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


def _ancestry() -> Any:
    start = select(responses.c.id, responses.c.parent, literal_column("0", Integer).label("depth"))
    chain = start.where(responses.c.id == bindparam("last")).cte(recursive=True)
    older = select(responses.c.id, responses.c.parent, chain.c.depth + literal_column("1"))
    older = older.where(responses.c.id == chain.c.parent, chain.c.id != bindparam("first"))
    chain = chain.union_all(older)
    return select(chain.c.id).order_by(chain.c.depth.desc())


_ANCESTRY = _ancestry()


def is_no_fork(rows: FromClause) -> ColumnElement[bool]:
    return ~func.coalesce(rows.c.called_by, "").startswith("resp_")


def owned_by(caller: Caller) -> ColumnElement[bool]:
    """`Caller.owns`, for rows of `responses`."""
    of_tenant = responses.c.tenant == caller.tenant
    return of_tenant & (responses.c.owner == caller.user) if caller.confined else of_tenant


class Stored(NamedTuple):
    """A response, folded from its rows."""

    state: State
    last: Row
    final_hash: bytes | None  # the hash of the row that ended it, where its children start
    size: int

    @property
    def seq(self) -> int:
        """Of the next event."""
        return self.last.seq + len(parts_of(self.last.facts))


def restore(rows: Sequence[Row]) -> Stored:
    state = fold(events_to_fold(rows))
    # Only tombstones can follow the end, which is the first row with a seal.
    final_hash = next((row.hash for row in rows if row.seal), None) if state.ended else None
    size = sum(len(row.content or b"") for row in rows)
    return Stored(state, rows[-1]._replace(content=None), final_hash, size)


def _events_of(rows: Sequence[Row]) -> list[Event]:
    return [event for row in rows for event in events_in(row)]


def _restore_each(rows: Sequence[Row]) -> dict[str, Stored]:
    return {key: restore(list(own)) for key, own in groupby(rows, lambda row: row.log_id)}


async def _load_sized(query: RowQuery, ids: list[str], size: int) -> dict[str, Stored]:
    page = await query.of_size({"ids": ids}, size)
    return await aside_if_large(partial(_restore_each, page.rows))


class Pages(ABC):
    """All that it takes to replay a response."""

    @abstractmethod
    def pages(self, log_id: str, start: int = 0) -> AsyncIterator[list[Row]]:
        """A log's rows that begin at event `start` or later, a bounded number at a time."""

    async def rows(self, log_id: str) -> list[Row]:
        return [row async for page in self.pages(log_id) for row in page]


class Logs(Pages):
    """Somewhere to read logs from: the database, or an exported bundle."""

    @abstractmethod
    async def lineage(self, response_id: str, since: str = "") -> list[str]:
        """The ids of a session: the response's ancestors, oldest first, and then its own.

        If `since` is among them, the list may begin there.
        """

    @abstractmethod
    async def template(self, digest: str) -> str | None: ...

    async def events(self, log_id: str) -> list[Event]:
        return await aside_if_large(partial(_events_of, await self.rows(log_id)))

    async def load(self, response_id: str) -> Stored | None:
        rows = await self.rows(response_id) if response_id.startswith("resp_") else []
        return await aside_if_large(partial(restore, rows)) if rows else None

    async def load_many(self, response_ids: Iterable[str]) -> dict[str, Stored]:
        return {key: stored for key in response_ids if (stored := await self.load(key))}

    async def load_portions(
        self, response_ids: Sequence[str], *, only_items: bool = False
    ) -> AsyncIterator[dict[str, Stored]]:
        """`load_many`, in order and a few at a time, for a reader who keeps only part of each.

        With `only_items`, instructions and tools may be left out.
        """
        yield await self.load_many(response_ids)

    async def small_logs(self, log_ids: Sequence[str]) -> dict[str, list[Row]]:
        """All the rows of as many of the first of these as are small together, and have ended."""
        return {}

    async def earlier_in_session(self, requested: Requested) -> list[str]:
        """Newest first, and with other branches. It is a hint for reading ahead, and no proof."""
        return []

    async def ownership(self, response_id: str) -> Ownership | None:
        """None if it is not there, or cannot be looked up."""
        return None

    async def has(self, conversation_id: str) -> bool:
        """False only if one that was there has been purged."""
        return True

    async def has_erasure(self, root: str) -> bool:
        """False only if no response of the session can have been erased."""
        return True


def from_start(rows: Table) -> ColumnElement[bool]:
    return (rows.c.log_id == bindparam("log_id")) & (rows.c.seq >= bindparam("start"))


def _at_either_end(rows: Table) -> ColumnElement[bool]:
    kept = log_rows.alias()
    last = select(func.max(kept.c.seq)).where(kept.c.log_id == bindparam("log_id"))
    return (rows.c.log_id == bindparam("log_id")) & rows.c.seq.in_([0, last.scalar_subquery()])


def _first_and_small(database: Database, rows: Table) -> ColumnElement[bool]:
    return _named(database, rows) & (rows.c.seq == 0) & (size_of(rows) <= bindparam("bytes"))


def _news_query(database: Database) -> RowQuery:
    """It takes a JSON object: for each log's id, the first event that is wanted of it."""
    given = bindparam("wanted", type_=Text)
    each = func.json_each(given) if database.file else func.json_each_text(cast(given, JSON))
    wanted = each.table_valued("key", "value")
    start = cast(wanted.c.value, Integer)

    def not_yet_read(rows: Table) -> ColumnElement[bool]:
        own = rows.c.log_id == wanted.c.key
        if rows is not log_rows:
            return own & (rows.c.seq >= start)
        # A packed row may begin before that event, and end after it.
        earlier = rows.alias()
        around = select(func.max(earlier.c.seq)).correlate(wanted)
        around = around.where(earlier.c.log_id == wanted.c.key, earlier.c.seq <= start)
        first = func.coalesce(around.scalar_subquery(), start)
        return own & (rows.c.seq >= first) & (func.coalesce(rows.c.ends, rows.c.seq + 1) > start)

    return RowQuery(database, not_yet_read, for_each=wanted, trim=without_request)


def _named(database: Database, rows: Table) -> ColumnElement[bool]:
    return database.among_bound(rows.c.log_id, "ids")


async def earlier_in_session(database: Database, requested: Requested) -> list[str]:
    query = select(responses.c.id).where(
        responses.c.root == (requested.root or requested.id),
        responses.c.root != responses.c.id,  # as in the index by root
        responses.c.id < requested.id,
    )
    found = await database.run(query.order_by(responses.c.id.desc()))
    return [row.id for row in found if isinstance(row.id, str)]


class Reader(Logs):
    def __init__(self, database: Database) -> None:
        self.database = database
        self._logs = RowQuery(database, partial(_named, database))
        self._histories = RowQuery(database, partial(_named, database), trim=only_history)
        self._page = RowQuery(database, from_start)
        self._ends = RowQuery(database, _at_either_end, content=False)
        self._first_rows = RowQuery(
            database, partial(_first_and_small, database), trim=only_history_if_sound
        )
        self._facts = RowQuery(database, partial(_named, database), content=False)
        self._news = _news_query(database)

    async def pages(self, log_id: str, start: int = 0) -> AsyncIterator[list[Row]]:
        more = is_log_id(log_id)
        while more:
            found, more = await self._page.page({"log_id": log_id, "start": start}, _PAGE_ROWS)
            if found:
                start = found[-1].seq + 1
                yield found

    async def load_many(self, response_ids: Iterable[str]) -> dict[str, Stored]:
        loaded: dict[str, Stored] = {}
        async for portion in self.load_portions(list(response_ids)):
            loaded |= portion
        return loaded

    async def load_portions(
        self, response_ids: Sequence[str], *, only_items: bool = False
    ) -> AsyncIterator[dict[str, Stored]]:
        query = self._histories if only_items else self._logs
        for start in range(0, len(response_ids), _IDS_PER_QUERY):
            wanted = list(response_ids[start : start + _IDS_PER_QUERY])
            rows, sizes = await query.rows_or_sizes({"ids": wanted})
            if not sizes:
                yield _restore_each(rows)
                continue
            portion = []
            size = 0
            for key in wanted:
                portion.append(key)
                size += sizes[key]
                if size >= PORTION_BYTES or key == wanted[-1]:
                    yield await _load_sized(query, portion, size)
                    portion = []
                    size = 0

    async def small_logs(self, log_ids: Sequence[str]) -> dict[str, list[Row]]:
        wanted = list(filter(is_log_id, log_ids))
        rows, sizes = await self._logs.rows_or_sizes({"ids": wanted})
        if sizes:
            totals = accumulate(sizes[key] for key in wanted)
            wanted = wanted[: sum(total <= _SMALL_TOGETHER_BYTES for total in totals)]
            rows = await self._logs.all({"ids": wanted}) if len(wanted) > 2 else []
        logs = {key: list(own) for key, own in groupby(rows, lambda row: row.log_id)}
        return {key: own for key, own in logs.items() if own[-1].seal}

    async def sizes(self, log_ids: Sequence[str]) -> dict[str, int]:
        """How many bytes of content each log has, without reading them."""
        key = all_rows.c.log_id
        query = select(key, func.sum(size_of(all_rows))).group_by(key)
        found = await self.database.run(query.where(self.database.among(key, log_ids)))
        return {log_id: size or 0 for log_id, size in found}

    async def load_named(self, response_ids: Collection[str], caller: Caller) -> dict[str, Stored]:
        """The caller's responses that a request names. A few bytes can name a great deal."""
        wanted = list(response_ids)
        own = []
        for start in range(0, len(wanted), _IDS_PER_QUERY):
            named = self.database.among(responses.c.id, wanted[start : start + _IDS_PER_QUERY])
            query = select(responses.c.id).where(named, owned_by(caller))
            own += [row.id for row in await self.database.run(query)]
        if len(own) > 1 and sum((await self.sizes(own)).values()) > MAX_NAMED_BYTES:
            why = (
                f"The responses that this input refers to hold over {MAX_NAMED_BYTES} bytes. "
                "Send the items themselves, or use previous_response_id."
            )
            raise Problem(why, status=413, code="request_too_large", param="input")
        return await self.load_many(own)

    async def ends(self, log_id: str) -> list[Row]:
        """A log's first row, and its last one that is not hot, without their content."""
        return await self._ends.all({"log_id": log_id}) if is_log_id(log_id) else []

    async def first_rows(self, log_ids: Sequence[str], most_bytes: int) -> list[Row]:
        """Those that have content, up to that size. Instructions and tools may be left out."""
        return await self._first_rows.all({"ids": list(log_ids), "bytes": most_bytes})

    async def facts(self, log_ids: Sequence[str]) -> AsyncIterator[list[Row]]:
        """The rows of each of these logs in turn, without their content."""
        for start in range(0, len(log_ids), _IDS_PER_QUERY):
            found = await self._facts.all({"ids": list(log_ids[start : start + _IDS_PER_QUERY])})
            for _, rows in groupby(found, lambda row: row.log_id):
                yield list(rows)

    async def news(self, wanted: Mapping[str, int]) -> dict[str, list[Row]]:
        """For many logs at once, the rows that hold a given event or later ones, less requests."""
        found = await self._news.all({"wanted": json.encode(wanted).decode()})
        return {key: list(rows) for key, rows in groupby(found, lambda row: row.log_id)}

    async def lineage(self, response_id: str, since: str = "") -> list[str]:
        if not is_log_id(response_id):
            return []
        found = await self.database.run(_ANCESTRY, {"last": response_id, "first": since})
        return [row.id for row in found]

    async def children(self, parent: Requested) -> list[str]:
        """The visible responses that continue one, newest first."""
        # Ids sort by time, so an index bounds the search. An hour allows for unequal clocks.
        since = clock.new_id("resp", parent.at - 3_600_000)
        query = select(responses.c.id).where(
            responses.c.tenant == parent.tenant,
            NOT_HIDDEN,
            responses.c.id > since,
            responses.c.root == (parent.root or parent.id),
            responses.c.root != responses.c.id,  # as in the index by root
            responses.c.parent == parent.id,
            is_no_fork(responses),
        )
        return [row.id for row in await self.database.run(query.order_by(responses.c.id.desc()))]

    async def ownership(self, response_id: str) -> Ownership | None:
        columns = select(responses.c.tenant, ~NOT_HIDDEN, responses.c.owner)
        found = await self.database.run(columns.where(responses.c.id == response_id))
        return Ownership(*found[0]) if found else None

    async def later_in_session(self, requested: Requested) -> list[str]:
        query = select(responses.c.id).where(
            responses.c.root == (requested.root or requested.id),
            responses.c.root != responses.c.id,  # as in the index by root
            responses.c.id > requested.id,
        )
        return [row.id for row in await self.database.run(query)]

    async def earlier_in_session(self, requested: Requested) -> list[str]:
        return await earlier_in_session(self.database, requested)

    async def called_by(self, call_ids: Sequence[str], tenant: str) -> list[str]:
        """The visible responses that these calls began."""
        theirs = self.database.among(responses.c.called_by, call_ids)
        query = select(responses.c.id).where(responses.c.tenant == tenant, NOT_HIDDEN, theirs)
        return [row.id for row in await self.database.run(query)]

    async def visible_to(
        self, caller: Caller, after: str | None, limit: int, *, oldest_first: bool
    ) -> list[str]:
        key = responses.c.id
        query = select(key).where(owned_by(caller), NOT_HIDDEN)
        if after:
            query = query.where(key > after if oldest_first else key < after)
        found = await self.database.run(
            query.order_by(key if oldest_first else key.desc()).limit(limit)
        )
        return [row.id for row in found]

    async def has_erasure(self, root: str) -> bool:
        return await self.database.holds(_ERASED_IN, root=root)

    async def warm_up(self) -> None:
        """Plan the check that follow-ups wait for, on one connection. A pooler keeps no plan."""
        for _ in range(_RUNS_TO_KEEP_A_PLAN):
            await self.has_erasure("")

    async def has(self, conversation_id: str) -> bool:
        return await self.database.holds(_IS_THERE, root=conversation_id)

    async def last_erasure(self) -> int:
        """The stamp of the latest one. Stamps grow in the order of commits."""
        return int((await self.database.run(_ERASURES))[0][0] or 0)

    async def erased_after(self, stamp: int) -> tuple[int, dict[str, str]]:
        """The next responses to have been erased, each with its root, and their last stamp."""
        found = await self.database.poll(_ERASED_AFTER, stamp=stamp)
        last = max((erased_at for _, _, erased_at in found), default=stamp)
        return last, {response_id: root for response_id, root, _ in found}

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
